"""Boards as a document: tables, long-form rows and a plot."""

from collections.abc import Sequence
from dataclasses import replace

from dare_domainbed.errors import UserError
from dare_domainbed.report.boards.board import Board
from dare_domainbed.report.boards.published import PUBLISHED
from dare_domainbed.report.render.document import Document
from dare_domainbed.report.render.plot import Panel
from dare_domainbed.report.views.long_rows import long_rows
from dare_domainbed.report.views.tables import board_table, hparams_table
from dare_domainbed.report.views.view import View


def _panel(board: Board, view: View, title: str) -> Panel:
    columns, series, identities = view.estimates_of(board), {}, {}
    for row, placed in view.rows_of(board):
        estimates = [row.estimates()[column.at] for column in columns]
        if any(estimate.mean is not None for estimate in estimates):
            apart = f" ({row.unranked})" if row.unranked not in ("", PUBLISHED) else ""
            name = view.layout.rows.flat_name(placed) + apart
            series[name], identities[name] = estimates, row.label
    axis = "Dataset" if board.is_averages else "Held-out domain"
    ticks = list(map(view.layout.columns.flat_name, columns))
    return Panel(title, axis, ticks, series, measure=view.metric.title, identities=identities)


def leaderboard_document(
    boards: Sequence[Board], warnings: Sequence[str], view: View, last_notes: Sequence[str] = ()
) -> Document:
    """`view` must be one that was put `on` these boards."""
    if not (rows := list(long_rows(boards, view))):
        raise UserError("The layout hides every cell.")
    tables, panels = [], []
    shown = [board for board in boards if view.rows_of(board)]
    for board in shown:
        title = view.title(board)
        if caption := view.layout.caption:
            title = caption if len(shown) == 1 else f"{caption} ({title})"
        table = board_table(board, view, title)
        last = last_notes if board is shown[-1] else ()
        tables.append(replace(table, notes=[*table.notes, *last]))
        if view.show_hparams and (selected := hparams_table(board, view)).rows:
            tables.append(selected)
        if (panel := _panel(board, view, title)).series:
            panels.append(panel)
    booktabs = view.layout.booktabs
    return Document("DomainBed leaderboard", tables, rows, panels, warnings, booktabs=booktabs)
