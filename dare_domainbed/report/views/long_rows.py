"""Boards in long form, with a row for each cell: for CSV, JSON and Python."""

from collections.abc import Iterator, Sequence
from itertools import product

from dare_domainbed.evaluation.metrics import ACCURACY
from dare_domainbed.report.boards.board import Board, Cell
from dare_domainbed.report.render.document import LongRow
from dare_domainbed.report.statistics import Difference
from dare_domainbed.report.views.view import View, backbones


def _selected_runs(cell: Cell, metric: str) -> list[LongRow]:
    return [
        {
            "trial": trial,
            metric: cell.estimate.by_trial[trial],
            "folder": str(result.folder),
            "step": result.backbone_step(record.step),
            "hparams_seed": result.job.hparams_seed,
            "hparams": result.last.hparams,
            **({"choice": record.fit.choice} if record.fit.choice else {}),
        }
        for trial, (result, record, _) in cell.selected.items()
    ]


def long_rows(boards: Sequence[Board], view: View) -> Iterator[LongRow]:
    """Every row has the same keys. Those past `note` are there only if they tell something."""
    rows = [row for board in boards for row in board.rows]
    has_long_labels = any(entry.distinguishing for row in rows for entry in row.entries)
    has_sizes = any(cell.test_sizes() for row in rows for cell in row.cells)
    has_backbones = any(map(backbones, boards))
    for board in boards:
        networks = backbones(board)
        differences = {row.label: view.differences(board, row) for row in board.rows}
        for (row, placed), column in product(view.rows_of(board), view.estimates_of(board)):
            if board.is_averages and column.at < len(row.cells):
                continue  # It is that dataset's own Avg.
            cell = row.with_average()[column.at]
            line: LongRow = {
                "selection": board.rule.key,
                "dataset": board.dataset,
                "algorithm": placed.name,
                "test_env": column.name,
                "mean": cell.estimate.mean,
                "stderr": cell.estimate.stderr,
                "n_trials": cell.estimate.n_trials,
                "n_draws": min(cell.draws) if cell.estimate.n_trials else 0,
                "note": cell.why_empty if cell.estimate.mean is None else row.unranked,
            }
            if view.baseline:
                gaps = differences[row.label]
                gap = gaps[column.at] if gaps else Difference(None, 0)
                line.update(difference=gap.mean, difference_low=gap.low, difference_high=gap.high)
                line.update(p_value=gap.p_value, n_pairs=gap.n_pairs)
            if view.show_hparams:
                line["selected"] = _selected_runs(cell, view.metric.name)
            if view.metric is not ACCURACY or view.select_by is not ACCURACY:
                line.update(metric=view.metric.name, select_by=view.select_by.name)
            if has_backbones:
                line["backbone"] = networks.get(row.label, "")
            if has_long_labels:
                line["full_name"] = row.entries[0].long_label if row.entries else row.label
            if view.layout.rows.groups or view.layout.columns.groups:
                line.update(row_group=placed.group, column_group=column.group)
            if has_sizes:
                line["n_test_rows"] = min(cell.test_sizes(), default=None)
            yield line
