"""A board as a table, and the runs behind its cells as another."""

import json
from collections.abc import Sequence
from itertools import product

from dare_domainbed.report.boards.board import Board, Row
from dare_domainbed.report.boards.labels import short_value
from dare_domainbed.report.boards.published import PUBLISHED
from dare_domainbed.report.render.document import Best, Table
from dare_domainbed.report.statistics import span
from dare_domainbed.report.views.layout import FIRST_COLUMN
from dare_domainbed.report.views.long_rows import selected_runs
from dare_domainbed.report.views.notes import notes_on
from dare_domainbed.report.views.view import View, backbones

_TIE = 1e-9


def _bests(rows: Sequence[Row], view: View) -> list[float | None]:
    """Give each column's best mean, if it has a rival."""
    best = min if view.metric.lower_is_better else max
    columns = zip(*(row.estimates() for row in rows if not row.unranked), strict=True)
    means = ([one.mean for one in column if one.mean is not None] for column in columns)
    return [best(rivals) if len(rivals) > 1 else None for rivals in means]


def _cells(board: Board, row: Row, bests: Sequence[float | None], view: View) -> list[str]:
    cells: list[str] = []
    for column, estimate in enumerate(row.estimates()):
        best, text = None if row.unranked else bests[column], estimate.text(view.digits)
        wins = best is not None and estimate.mean is not None and abs(best - estimate.mean) < _TIE
        cells.append(Best(text) if wins else text)
    cells += [span(cell.estimate.n_trials for cell in row.cells), span(row.draws)]
    if view.baseline:
        differences = view.differences(board, row)
        cells.append(differences[-1].text(view.digits) if differences else "")
    return cells


def board_table(board: Board, view: View, title: str) -> Table:
    shown, axis = view.rows_of(board), view.columns_of(board)
    headers, bests = view.headers(board), _bests([row for row, _ in shown], view)
    columns, networks = axis.arrange(headers), backbones(board)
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
        apart = row.unranked not in ("", PUBLISHED) and row.label not in view.layout.rows.rename
        rows.append([placed.name + " (unranked)" * apart, *(cells[one.at] for one in columns)])
    return Table(
        title,
        [axis.name_of(FIRST_COLUMN), *(column.name for column in columns)],
        rows,
        notes_on(board, view),
        breaks,
        headings=headings,
        column_groups=["", *(column.group for column in columns)],
    )


def hparams_table(board: Board, view: View) -> Table:
    rows, name = [], view.metric.name
    for (row, placed), column in product(view.rows_of(board), view.estimates_of(board)):
        for run in selected_runs(row, column.at, view):
            hparams, keys = run["hparams"] or {}, row.entries[0].searched
            searched = {key: hparams[key] for key in sorted(hparams.keys() & keys)}
            value = f"{run[name]:.{view.digits}f}"
            facts = run["trial"], value, run["step"], run["hparams_seed"], run["folder"]
            text = json.dumps(searched) if searched else run.get("choice", "none searched")
            label = view.layout.rows.flat_name(placed)
            rows.append([label, column.name, *map(str, facts), text])
    headers = ["Algorithm", "Test env", "Trial", name.capitalize(), "Step", "Draw", "Folder"]
    return Table(f"Selected runs. {view.title(board)}", [*headers, "Hparams"], rows, listing=True)
