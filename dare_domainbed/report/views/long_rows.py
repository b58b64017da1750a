"""Boards in long form, with a row for each cell: for CSV, JSON and Python."""

from collections.abc import Iterator, Sequence

from dare_domainbed.report.boards.board import ACCURACY, Board, Row
from dare_domainbed.report.render.document import LongRow
from dare_domainbed.report.statistics import Difference
from dare_domainbed.report.views.view import View, backbones


def selected_runs(row: Row, column: int, view: View) -> list[LongRow]:
    if column == len(row.cells):
        return []
    cell = row.cells[column]
    return [
        {
            "trial": trial,
            view.metric.name: cell.estimate.by_trial[trial],
            "folder": str(choice.result.folder),
            "step": choice.result.backbone_step(choice.record.step),
            "hparams_seed": choice.result.job.hparams_seed,
            "hparams": choice.result.last.hparams,
            **({"choice": choice.of_the_head} if choice.of_the_head else {}),
        }
        for trial, choice in cell.choices.items()
    ]


def _numbers(row: Row, column: int) -> LongRow:
    """`column` is that of a cell, or of the row's average."""
    estimate, cell = row.estimates()[column], row.cells[column] if column < len(row.cells) else None
    draws = [c.n_draws for c in cell.choices.values()] if cell and cell.choices else row.draws
    why_empty = cell.why_empty if cell else "a cell is missing"
    return {
        "mean": estimate.mean,
        "stderr": estimate.stderr,
        "n_trials": estimate.n_trials,
        "n_draws": min(draws) if estimate.n_trials else 0,
        "note": why_empty if estimate.mean is None else row.unranked,
    }


def _difference(found: Difference) -> LongRow:
    return {
        "difference": found.mean,
        "difference_low": found.low,
        "difference_high": found.high,
        "p_value": found.p_value,
        "n_pairs": found.n_pairs,
    }


def long_rows(boards: Sequence[Board], view: View) -> Iterator[LongRow]:
    """Every row has the same keys. Those past `note` are there only if they tell something."""
    has_variants = any(e.shown for board in boards for row in board.rows for e in row.entries)
    has_backbones = any(map(backbones, boards))
    has_groups = bool(view.layout.rows.groups or view.layout.columns.groups)
    cells = (pair for board in boards for row in board.rows for pair in enumerate(row.cells))
    has_sizes = any(cell.test_rows(env) for env, cell in cells)
    for board in boards:
        networks = backbones(board)
        for row, placed in view.rows_of(board):
            differences = view.differences(board, row)
            for column in view.estimates_of(board):
                if board.is_averages and column.at < len(row.cells):
                    continue  # It is that dataset's own Avg.
                line = {
                    "selection": board.rule.key,
                    "dataset": board.dataset,
                    "algorithm": placed.name,
                    "test_env": column.name,
                    **_numbers(row, column.at),
                }
                if view.baseline:
                    found = differences[column.at] if differences else Difference(None, 0)
                    line.update(_difference(found))
                if view.show_hparams:
                    line["selected"] = selected_runs(row, column.at, view)
                if view.metric is not ACCURACY or view.select_by is not ACCURACY:
                    line.update(metric=view.metric.name, select_by=view.select_by.name)
                if has_backbones:
                    line["backbone"] = networks.get(row.label, "")
                if has_variants:
                    line["full_name"] = row.entries[0].long_label if row.entries else row.label
                if has_groups:
                    line.update(row_group=placed.group, column_group=column.group)
                if has_sizes:
                    is_cell = column.at < len(row.cells)
                    sizes = row.cells[column.at].test_rows(column.at) if is_cell else set()
                    line["n_test_rows"] = min(sizes, default=None)
                yield line
