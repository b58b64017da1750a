"""`--datasets` and `--algorithms`: fewer rows, under the names that they have without a filter."""

from collections.abc import Collection, Iterable, Mapping
from itertools import chain

from dare_domainbed.errors import UserError, unknown_name
from dare_domainbed.experiments.settings import algorithm_name
from dare_domainbed.notices import warnings_kept
from dare_domainbed.report.boards.rows import Entry, entries_by_dataset
from dare_domainbed.store.results import JobResult
from dare_domainbed.store.sweeps import Sweeps


def _keep(sweeps: Sweeps, key: str, wanted: Collection[str]) -> None:
    def name(result: JobResult) -> str:
        return algorithm_name(getattr(result.job, key))

    present = set(map(name, [*sweeps.results, *sweeps.unfinished]))
    kept = set(map(algorithm_name, wanted))
    for missing in sorted(kept - present):
        raise unknown_name(f"{key} in these runs:", missing, present)
    sweeps.results = [result for result in sweeps.results if name(result) in kept]
    sweeps.unfinished = [result for result in sweeps.unfinished if name(result) in kept]


def _keep_algorithms(
    sweeps: Sweeps,
    asked: Collection[str],
    baseline: str | None,
    published: set[str],
    entries: Iterable[Entry],
) -> None:
    # A published algorithm may be asked for although it was not run.
    present = {algorithm_name(result.job.algorithm) for result in sweeps.results}
    if not (run_here := set(asked) - (published - present)):
        raise UserError(
            f"There are no runs of {', '.join(asked)} to set the published rows beside. Add "
            f"one of these to --algorithms: {', '.join(sorted(present))}."
        )
    wanted = algorithm_name(baseline or "")
    run_here |= {e.algorithm for e in entries if wanted in (e.label, e.long_label)} & present
    _keep(sweeps, "algorithm", run_here)


def filtered_entries(
    sweeps: Sweeps,
    data_folders: Mapping[int, str],
    tables: Mapping[int, str],
    datasets: Collection[str] | None,
    algorithms: Collection[str] | None,
    baseline: str | None,
    published: set[str],
) -> dict[str, list[Entry]]:
    """Give each dataset's rows, and take the other jobs out of `sweeps`. The baseline stays."""
    if not sweeps.results or not (datasets or algorithms):
        return entries_by_dataset(sweeps, data_folders, tables)
    with warnings_kept():  # They are given below, for the jobs that remain.
        whole = Sweeps(sweeps.results, sweeps.unfinished, sweeps.roots, sweeps.failed)
        named = entries_by_dataset(whole, data_folders, tables)
    if datasets:
        _keep(sweeps, "dataset", datasets)
    if algorithms:
        _keep_algorithms(sweeps, algorithms, baseline, published, chain(*named.values()))
    return {
        dataset: [one for one in named[dataset] if one.algorithm in {e.algorithm for e in rows}]
        for dataset, rows in entries_by_dataset(sweeps, data_folders, tables).items()
    }
