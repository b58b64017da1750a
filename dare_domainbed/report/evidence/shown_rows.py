"""The rows and domains of one table that the evidence is given for."""

from collections.abc import Sequence
from typing import NamedTuple

from dare_domainbed.report.boards.board import Board
from dare_domainbed.report.boards.rows import Entry
from dare_domainbed.report.views.view import View
from dare_domainbed.store.results import JobResult


class ShownTable(NamedTuple):
    """A table's rows and domains, under the names that the reader sees."""

    dataset: str
    domains: dict[int, str]
    rows: dict[str, Entry]


def shown_tables(boards: Sequence[Board], view: View) -> list[ShownTable]:
    """Give each dataset's rows in the order of the first rule's ranking, less hidden ones.

    A published row has no jobs, and a row such as `ERM (last step)` has those of its backbone.
    """
    tables = []
    for board in boards:
        if board.rule is not boards[0].rule or board.is_averages:
            continue
        rows = {}
        for row, name in view.named_rows(board):
            if row.entries and not row.entries[0].step and row.entries[0].results:
                rows[name] = row.entries[0]
        domains = {}
        columns = view.estimates_of(board)
        for column in columns:
            if column.index_before < len(board.columns):
                domains[column.index_before] = view.layout.columns.flat_name(column, columns)
        if rows:
            tables.append(ShownTable(board.dataset, domains, rows))
    return tables


def holding_out(results: Sequence[JobResult], env: int) -> list[JobResult]:
    """Give the jobs that hold out this domain alone."""
    return [result for result in results if result.job.test_envs == (env,)]
