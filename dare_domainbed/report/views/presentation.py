"""Boards as a document: their tables, the runs behind the cells, long-form rows and a plot."""

import json
from collections.abc import Sequence

from dare_domainbed.errors import UserError
from dare_domainbed.report.boards.board import USES_TEST_INPUTS, Board, Row, Scored
from dare_domainbed.report.boards.labels import short_value
from dare_domainbed.report.render.document import Best, Document, ReportTable
from dare_domainbed.report.render.plot import Panel
from dare_domainbed.report.statistics import TIE, span
from dare_domainbed.report.views.layout import FIRST_COLUMN, Placed
from dare_domainbed.report.views.long_rows import long_rows
from dare_domainbed.report.views.notes import notes_on
from dare_domainbed.report.views.view import BACKBONE_COLUMN, View, backbones

_BACKBONE_SCORE = (
    "Backbone's score is what the network under a head gets with its own last layer, at that step."
)


def _best_means(rows: Sequence[Row], view: View) -> dict[int, float]:
    """Give the best mean of each column in which ranked rows compete, by the column's index."""
    means_by_column: dict[int, list[float]] = {}
    for row in rows:
        for index, cell in enumerate(row.with_average()):
            if not row.unranked and cell.estimate.mean is not None:
                means_by_column.setdefault(index, []).append(cell.estimate.mean)
    best = min if view.metric.lower_is_better else max
    return {index: best(means) for index, means in means_by_column.items() if len(means) > 1}


def _cells(board: Board, row: Row, best_means: dict[int, float], view: View) -> list[str]:
    """Give a row's text under each of `view.headers`."""
    cells: list[str] = []
    backbone_by_label = backbones(board)
    if backbone_by_label:
        cells.append(short_value(backbone_by_label.get(row.label, "")))
    for index, cell in enumerate(row.with_average()):
        text = cell.estimate.text(view.digits)
        mean = cell.estimate.mean
        if not row.unranked and mean is not None and index in best_means:
            text = Best(text) if abs(best_means[index] - mean) < TIE else text
        cells.append(text)
    cells.append(span(cell.estimate.n_trials for cell in row.cells))
    cells.append(span(row.average.draws))
    if view.baseline:
        differences = view.differences(board, row)
        cells.append(differences[-1].text(view.digits) if differences else "")
    return cells


def _columns(board: Board, view: View) -> list[Placed]:
    """Arrange the columns. The backbone stands beside a row's name, unless the layout places it."""
    axis = view.columns_of(board)
    headers = view.headers(board)
    columns = axis.arrange(headers)
    if BACKBONE_COLUMN not in axis.placed_names():
        columns.sort(key=lambda column: headers[column.index_before] != BACKBONE_COLUMN)
    return columns


def _sections(shown: Sequence[tuple[Row, Placed]]) -> tuple[list[int], dict[int, str]]:
    """Give the rows that are set apart from those above, and the titles of the layout's groups."""
    breaks = []
    headings = {}
    for index, (row, placed) in enumerate(shown):
        row_above, placed_above = shown[max(index - 1, 0)]
        if row.unranked != row_above.unranked or placed.group != placed_above.group:
            breaks.append(index)
        if placed.group and (index == 0 or placed.group != placed_above.group):
            headings[index] = placed.group
    return breaks, headings


def _table(board: Board, view: View, title: str, notes: Sequence[str]) -> ReportTable:
    """Give a board's table of results."""
    shown = view.rows_of(board)
    columns = _columns(board, view)
    best_means = _best_means([row for row, _ in shown], view)
    shortened = view.shortened_labels(board)
    rows = []
    for row, placed in shown:
        name = shortened.get(row.label, placed.name)
        if row.unranked == USES_TEST_INPUTS and row.label not in view.layout.rows.rename:
            name += " (unranked)"
        cells = _cells(board, row, best_means, view)
        rows.append([name, *(cells[column.index_before] for column in columns)])

    headers = [view.columns_of(board).name_of(FIRST_COLUMN)]
    groups = [""]
    for column in columns:
        headers.append(column.name)
        groups.append(column.group)
    breaks, headings = _sections(shown)
    return ReportTable(title, headers, rows, notes, breaks, headings=headings, column_groups=groups)


def _searched_hparams(row: Row, run: Scored) -> str:
    """Give the run's values of the hparams that its row searched, or else what its head chose."""
    hparams = run.result.last.hparams or {}
    keys = sorted(hparams.keys() & row.entries[0].searched)
    if keys:
        return json.dumps({key: hparams[key] for key in keys})
    return run.record.fit.choice or "none searched"


def _selected_runs(board: Board, view: View) -> ReportTable:
    """List the run behind each cell and trial, for `--show_hparams`."""
    has_backbone_scores = any(cell.backbone_scores for cell in board.cells())
    rows = []
    for row, name in view.named_rows(board):
        for column in view.estimates_of(board):
            cell = row.with_average()[column.index_before]
            for trial, run in cell.selected.items():
                score = cell.estimate.by_trial[trial]
                fields = [name, column.name, str(trial), f"{score:.{view.digits}f}"]
                if has_backbone_scores:
                    own_score = cell.backbone_scores.get(trial)
                    fields.append("" if own_score is None else f"{own_score:.{view.digits}f}")
                fields.append(str(run.result.backbone_step(run.record.step)))
                fields.append(str(run.result.job.hparams_seed))
                fields.append(str(run.result.folder))
                fields.append(_searched_hparams(row, run))
                rows.append(fields)

    headers = ["Algorithm", "Test env", "Trial", view.metric.name.capitalize()]
    notes = []
    if has_backbone_scores:
        headers.append("Backbone's score")
        notes.append(_BACKBONE_SCORE)
    headers += ["Step", "Draw", "Folder", "Hparams"]
    return ReportTable(f"Selected runs. {view.title(board)}", headers, rows, notes, listing=True)


def _panel(board: Board, view: View, title: str) -> Panel:
    """Give a board's plot, without its empty rows."""
    columns = view.estimates_of(board)
    series = {}
    identities = {}
    for row, name in view.named_rows(board):
        estimates = [row.with_average()[column.index_before].estimate for column in columns]
        if all(estimate.mean is None for estimate in estimates):
            continue
        if row.unranked == USES_TEST_INPUTS:
            name += f" ({row.unranked})"
        series[name] = estimates
        identities[name] = row.label
    axis = "Dataset" if board.is_averages else "Held-out domain"
    ticks = [view.layout.columns.flat_name(column, columns) for column in columns]
    return Panel(title, axis, ticks, series, measure=view.metric.title, identities=identities)


def leaderboard_document(
    boards: Sequence[Board], warnings: Sequence[str], view: View, last_notes: Sequence[str] = ()
) -> Document:
    """Give the whole report. `view` must be one that was put `on` these boards."""
    rows = long_rows(boards, view)
    if not rows:
        raise UserError("The layout hides every cell.")
    shown = [board for board in boards if view.rows_of(board)]
    notes = [*notes_on(shown, view), *last_notes]
    caption = view.layout.caption
    tables = []
    panels = []
    for board in shown:
        title = view.title(board)
        if caption:
            title = caption if len(shown) == 1 else f"{caption} ({title})"
        tables.append(_table(board, view, title, notes if board is shown[-1] else []))
        if view.show_hparams:
            listing = _selected_runs(board, view)
            if listing.rows:
                tables.append(listing)
        panel = _panel(board, view, title)
        if panel.series:
            panels.append(panel)
    booktabs = view.layout.booktabs
    return Document("DomainBed leaderboard", tables, rows, panels, warnings, booktabs=booktabs)
