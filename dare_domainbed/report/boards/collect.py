"""The whole path from folders to boards, with every warning that belongs to them."""

from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import chain

from dare_domainbed.notices import warn
from dare_domainbed.report.boards import warnings
from dare_domainbed.report.boards.board import (
    ACCURACY,
    Board,
    Measure,
    Rule,
    average_board,
)
from dare_domainbed.report.boards.domains import DomainNames, Names
from dare_domainbed.report.boards.filters import filtered_entries
from dare_domainbed.report.boards.published import (
    published_algorithms,
    published_rows,
    unlike_published,
)
from dare_domainbed.report.boards.selection import (
    dataset_boards,
    is_set_up_for,
    remeasure,
    validate,
)
from dare_domainbed.report.boards.warnings import warn_of_doubtful_cells
from dare_domainbed.store import launches
from dare_domainbed.store.sweeps import Sweeps


def collect(
    sweeps: Sweeps,
    rules: Sequence[Rule],
    declared: Callable[[str], Names | None],
    data_folders: Mapping[int, str],
    *,
    metric: Measure = ACCURACY,
    select_by: Measure = ACCURACY,
    datasets: Collection[str] | None = None,
    algorithms: Collection[str] | None = None,
    baseline: str | None = None,
    published_latex: str = "",
    every_rule: bool = True,
) -> list[Board]:
    """Give ranked boards, rule by rule. Without `every_rule`, only for those that have jobs."""
    finished, published = sweeps.results, published_algorithms(published_latex)
    every = [*sweeps.results, *sweeps.unfinished]
    names = DomainNames(declared, known := launches.of_results(every))
    entries = filtered_entries(
        sweeps, data_folders, names.tables(every), datasets, algorithms, baseline, published
    )
    advice = " (--include_unfinished takes them in)"
    sweeps.require(finished, "There is no finished run to report.", advice)
    warnings.of_launches(sweeps.results, known)
    envs = {}
    for dataset, rows in entries.items():
        results = [result for entry in rows for result in entry.all_results()]
        envs[dataset] = names.columns(results)
        warnings.within_dataset(dataset, rows)
    warnings.across_datasets(entries)

    if not every_rule:
        every = [*sweeps.results, *sweeps.unfinished]
        rules = [rule for rule in rules if is_set_up_for(rule, every)] or rules
    validation = validate(chain(*entries.values()), rules, select_by)
    by_dataset = [
        dataset_boards(rules, d, envs[d], rows, validation) for d, rows in entries.items()
    ]
    remeasure(list(chain(*by_dataset)), metric)

    boards: list[Board] = []
    compared = set()
    for of_rule in zip(*by_dataset, strict=True):
        for board in of_rule:
            if rows_there := published_rows(published_latex, board, algorithms):
                board.rows += rows_there
                compared.add(board.dataset)
        boards += [*of_rule, average_board(of_rule)] if len(of_rule) > 1 else of_rule
    for dataset in entries if published_latex else ():
        if dataset in compared:
            unlike_published(dataset, entries[dataset])
        else:
            warn(f"DomainBed published no matching rows for {dataset}.")
    warn_of_doubtful_cells(boards)
    for board in boards:
        board.rank(metric.lower_is_better)
    return boards
