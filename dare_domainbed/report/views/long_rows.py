"""Boards in long form, with a row for each cell: for CSV, JSON and Python."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypedDict

from dare_domainbed.evaluation.metrics import ACCURACY
from dare_domainbed.report.boards.board import Board, Cell, Row
from dare_domainbed.report.statistics import Difference
from dare_domainbed.report.views.layout import Placed
from dare_domainbed.report.views.view import View, backbones

# Its keys are trial, folder, step, hparams_seed and hparams, and the name of the metric. A head may
# have choice and backbone_score too.
SelectedRun = dict[str, Any]


class LeaderboardRow(TypedDict, total=False):
    """One cell. Keys past `note` are there, in every row, only if they tell something."""

    selection: str
    dataset: str
    algorithm: str
    test_env: str
    mean: float | None
    stderr: float | None
    n_trials: int
    n_draws: int
    note: str
    difference: float | None
    difference_low: float | None
    difference_high: float | None
    p_value: float | None
    n_pairs: int
    selected: list[SelectedRun]
    metric: str
    select_by: str
    backbone: str
    full_name: str
    row_group: str
    column_group: str
    n_test_rows: int | None


class _Informative(NamedTuple):
    """Which of the optional keys would tell something in these boards."""

    backbone: bool
    full_name: bool
    n_test_rows: bool


def _informative_keys(boards: Sequence[Board]) -> _Informative:
    has_long_labels = False
    has_sizes = False
    for board in boards:
        for row in board.rows:
            has_long_labels |= any(entry.distinguishing for entry in row.entries)
            has_sizes |= any(cell.test_sizes() for cell in row.cells)
    return _Informative(any(map(backbones, boards)), has_long_labels, has_sizes)


def _selected_runs(cell: Cell, metric: str) -> list[SelectedRun]:
    """Describe the run that the rule selected in each trial."""
    runs = []
    for trial, (result, record, _) in cell.selected.items():
        run = {
            "trial": trial,
            metric: cell.estimate.by_trial[trial],
            "folder": str(result.folder),
            "step": result.backbone_step(record.step),
            "hparams_seed": result.job.hparams_seed,
            "hparams": result.last.hparams,
        }
        if record.fit.choice:
            run["choice"] = record.fit.choice
        if trial in cell.backbone_scores:
            run["backbone_score"] = cell.backbone_scores[trial]
        runs.append(run)
    return runs


def _of_row(
    board: Board, row: Row, placed: Placed, view: View, informative: _Informative
) -> list[LeaderboardRow]:
    """Give a long row for each cell that is shown of one row."""
    differences = view.differences(board, row)
    backbone = backbones(board).get(row.label, "")
    found = []
    for column in view.estimates_of(board):
        if board.is_averages and column.index_before < len(row.cells):
            continue  # It is that dataset's own Avg.
        cell = row.with_average()[column.index_before]
        fields = LeaderboardRow(
            selection=board.rule.key,
            dataset=board.dataset,
            algorithm=placed.name,
            test_env=column.name,
            mean=cell.estimate.mean,
            stderr=cell.estimate.stderr,
            n_trials=cell.estimate.n_trials,
            n_draws=min(cell.draws) if cell.estimate.n_trials else 0,
            note=cell.why_empty if cell.estimate.mean is None else row.unranked,
        )
        if view.baseline:
            difference = differences[column.index_before] if differences else Difference(None, 0)
            fields["difference"] = difference.mean
            fields["difference_low"] = difference.low
            fields["difference_high"] = difference.high
            fields["p_value"] = difference.p_value
            fields["n_pairs"] = difference.n_pairs
        if view.show_hparams:
            fields["selected"] = _selected_runs(cell, view.metric.name)
        if view.metric is not ACCURACY or view.select_by is not ACCURACY:
            fields["metric"] = view.metric.name
            fields["select_by"] = view.select_by.name
        if informative.backbone:
            fields["backbone"] = backbone
        if informative.full_name:
            fields["full_name"] = row.entries[0].long_label if row.entries else row.label
        if view.layout.rows.groups or view.layout.columns.groups:
            fields["row_group"] = placed.group
            fields["column_group"] = column.group
        if informative.n_test_rows:
            fields["n_test_rows"] = min(cell.test_sizes(), default=None)
        found.append(fields)
    return found


def long_rows(boards: Sequence[Board], view: View) -> list[LeaderboardRow]:
    """Give a row for each cell that the view shows. All have the same keys."""
    informative = _informative_keys(boards)
    found = []
    for board in boards:
        for row, placed in view.rows_of(board):
            found += _of_row(board, row, placed, view, informative)
    return found
