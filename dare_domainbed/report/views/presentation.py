"""Boards as a document: their tables, the runs behind the cells, long-form rows and a plot."""

import json
from collections.abc import Sequence
from itertools import product

from dare_domainbed.errors import UserError
from dare_domainbed.report.boards.board import USES_TEST_INPUTS, Board, Row
from dare_domainbed.report.boards.labels import short_value
from dare_domainbed.report.render.document import Best, Document, Table
from dare_domainbed.report.render.plot import Panel
from dare_domainbed.report.statistics import span
from dare_domainbed.report.views.layout import FIRST_COLUMN
from dare_domainbed.report.views.long_rows import long_rows
from dare_domainbed.report.views.notes import notes_on
from dare_domainbed.report.views.view import View, backbones

_TIE = 1e-9


def _bests(rows: Sequence[Row], view: View) -> list[float | None]:
    """Give each column's best mean, if it has a rival."""
    best = min if view.metric.lower_is_better else max
    columns = zip(*(row.with_average() for row in rows if not row.unranked), strict=True)
    means = ([c.estimate.mean for c in cells if c.estimate.mean is not None] for cells in columns)
    return [best(rivals) if len(rivals) > 1 else None for rivals in means]


def _cells(board: Board, row: Row, bests: Sequence[float | None], view: View) -> list[str]:
    cells: list[str] = []
    for column, estimate in enumerate(cell.estimate for cell in row.with_average()):
        best, text = None if row.unranked else bests[column], estimate.text(view.digits)
        wins = best is not None and estimate.mean is not None and abs(best - estimate.mean) < _TIE
        cells.append(Best(text) if wins else text)
    cells += [span(cell.estimate.n_trials for cell in row.cells), span(row.average.draws)]
    if view.baseline:
        differences = view.differences(board, row)
        cells.append(differences[-1].text(view.digits) if differences else "")
    return cells


def _table(board: Board, view: View, title: str, notes: Sequence[str]) -> Table:
    shown, axis = view.rows_of(board), view.columns_of(board)
    headers, bests = view.headers(board), _bests([row for row, _ in shown], view)
    columns, networks = axis.arrange(headers), backbones(board)
    shortened = view.shortened_labels(board)
    # The backbone belongs to a row's name, unless the layout places it.
    columns.sort(key=lambda one: headers[one.at] != "Backbone" or "Backbone" in axis.placing())
    rows, breaks, headings, before = [], [], {}, None
    for index, (row, placed) in enumerate(shown):
        if before and before != (row.unranked, placed.group):
            breaks.append(index)
        if placed.group and (not before or before[1] != placed.group):
            headings[index] = placed.group
        before, cells = (row.unranked, placed.group), _cells(board, row, bests, view)
        if networks:
            cells.insert(0, short_value(networks.get(row.label, "")))
        name = shortened.get(row.label, placed.name)
        if row.unranked == USES_TEST_INPUTS and row.label not in view.layout.rows.rename:
            name += " (unranked)"
        rows.append([name, *(cells[one.at] for one in columns)])
    names = [axis.name_of(FIRST_COLUMN), *(column.name for column in columns)]
    groups = ["", *(column.group for column in columns)]
    return Table(title, names, rows, notes, breaks, headings=headings, column_groups=groups)


def _selected_runs(board: Board, view: View) -> Table:
    rows = []
    for (row, name), column in product(view.named_rows(board), view.estimates_of(board)):
        cell = row.with_average()[column.at]
        for trial, (result, record, _) in cell.selected.items():
            hparams, keys = result.last.hparams or {}, row.entries[0].searched
            searched = {key: hparams[key] for key in sorted(hparams.keys() & keys)}
            value = f"{cell.estimate.by_trial[trial]:.{view.digits}f}"
            facts = result.backbone_step(record.step), result.job.hparams_seed, result.folder
            text = json.dumps(searched) if searched else record.fit.choice or "none searched"
            rows.append([name, column.name, str(trial), value, *map(str, facts), text])
    metric = view.metric.name.capitalize()
    headers = ["Algorithm", "Test env", "Trial", metric, "Step", "Draw", "Folder", "Hparams"]
    return Table(f"Selected runs. {view.title(board)}", headers, rows, listing=True)


def _panel(board: Board, view: View, title: str) -> Panel:
    columns, series, identities = view.estimates_of(board), {}, {}
    for row, name in view.named_rows(board):
        estimates = [row.with_average()[column.at].estimate for column in columns]
        if any(estimate.mean is not None for estimate in estimates):
            name += f" ({row.unranked})" if row.unranked == USES_TEST_INPUTS else ""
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
    notes = [*notes_on(shown, view), *last_notes]
    for board in shown:
        title = view.title(board)
        if caption := view.layout.caption:
            title = caption if len(shown) == 1 else f"{caption} ({title})"
        tables.append(_table(board, view, title, notes if board is shown[-1] else []))
        if view.show_hparams and (selected := _selected_runs(board, view)).rows:
            tables.append(selected)
        if (panel := _panel(board, view, title)).series:
            panels.append(panel)
    booktabs = view.layout.booktabs
    return Document("DomainBed leaderboard", tables, rows, panels, warnings, booktabs=booktabs)
