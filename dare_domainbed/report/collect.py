"""The whole path from folders to boards, with every warning that belongs to them."""

from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import chain
from pathlib import Path

from dare_domainbed.data.label_sets import same_domains
from dare_domainbed.errors import UserError, unknown_name
from dare_domainbed.notices import warn, warnings_kept
from dare_domainbed.report import fairness, variants
from dare_domainbed.report.cells import dataset_boards, is_set_up_for, remeasure, validate
from dare_domainbed.report.doubts import warn_of_doubtful_cells
from dare_domainbed.report.entries import entries_by_dataset
from dare_domainbed.report.leaderboard import (
    ACCURACY,
    Board,
    Measure,
    Rule,
    apart_from_the_average,
    average_board,
)
from dare_domainbed.report.published import published_algorithms, published_rows, unlike_published
from dare_domainbed.store import provenance
from dare_domainbed.store.provenance import Provenance
from dare_domainbed.store.results import JobResult
from dare_domainbed.store.sweeps import Sweeps

EnvNames = Callable[[str], Sequence[str] | None]


def _keep(sweeps: Sweeps, key: str, wanted: Collection[str] | None) -> None:
    if not wanted:
        return

    def name(result: JobResult) -> str:
        return variants.algorithm_name(getattr(result.job, key))

    present = set(map(name, [*sweeps.results, *sweeps.unfinished]))
    kept = set(map(variants.algorithm_name, wanted))
    for missing in sorted(kept - present):
        raise unknown_name(f"{key} in these runs:", missing, present)
    sweeps.results = [result for result in sweeps.results if name(result) in kept]
    sweeps.unfinished = [result for result in sweeps.unfinished if name(result) in kept]


def _keep_algorithms(
    sweeps: Sweeps,
    asked: Collection[str],
    baseline: str | None,
    published_latex: str,
    data_folders: Mapping[int, str],
) -> None:
    # A published algorithm may be asked for although it was not run.
    present = {result.job.algorithm for result in sweeps.results}
    if not (run_here := set(asked) - (published_algorithms(published_latex) - present)):
        raise UserError(
            f"There are no runs of {', '.join(asked)} to set the published rows beside. Add "
            f"one of these to --algorithms: {', '.join(sorted(present))}."
        )
    with warnings_kept():  # They are given later, for the rows that remain.
        unremarked = Sweeps(sweeps.results, sweeps.unfinished, sweeps.roots)
        rows = entries_by_dataset(unremarked, data_folders).values()
    wanted = variants.algorithm_name(baseline or "")
    run_here |= {
        e.algorithm for entries in rows for e in entries if wanted in (e.label, e.long_label)
    }
    _keep(sweeps, "algorithm", run_here)


def environment_names(
    dataset: str, results: Sequence[JobResult], declared: EnvNames, known: Mapping[Path, Provenance]
) -> Sequence[str]:
    n_envs = max(result.last.n_envs for result in results)
    stated = {one.last.source.domains if one.last.source else () for one in results}
    namings = [*filter(None, [declared(dataset) if () in stated else (), *sorted(stated)])]
    if clash := next((one for one in namings if not same_domains(namings[0], one)), None):
        warn(
            f"{dataset}: some runs have the domains {', '.join(namings[0])} and others "
            f"{', '.join(clash)}. Its columns are numbered, and may not match between rows."
        )
        return [str(env) for env in range(n_envs)]
    if not (names := next(iter(namings), None)):
        recorded = (known[r.folder].images.get(dataset) for r in results if r.folder in known)
        names = sorted(next(filter(None, recorded), {}))
    if len(names) == n_envs:
        return [apart_from_the_average(name, "domain") for name in names]
    problem = f"should have {len(names)} domains, but runs have {n_envs}" if names else "is unknown"
    warn(f"The dataset {dataset} {problem}, so its environments are numbered.")
    return [str(env) for env in range(n_envs)]


def collect(
    sweeps: Sweeps,
    rules: Sequence[Rule],
    env_names: EnvNames,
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
    if finished := sweeps.results:
        _keep(sweeps, "dataset", datasets)
        if algorithms:
            _keep_algorithms(sweeps, algorithms, baseline, published_latex, data_folders)
    entries = entries_by_dataset(sweeps, data_folders)
    advice = " (--include_unfinished takes them in)"
    sweeps.require(finished, "There is no finished run to report.", advice)
    fairness.of_launches(sweeps.results, known := provenance.of_results(sweeps.results))
    envs = {}
    for dataset, rows in entries.items():
        results = [result for entry in rows for result in entry.all_results()]
        envs[dataset] = environment_names(dataset, results, env_names, known)
        fairness.within_dataset(dataset, rows)
    fairness.across_datasets(entries)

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
