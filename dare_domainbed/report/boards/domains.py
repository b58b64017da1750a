"""The names of a table's columns, as its runs recorded them."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from itertools import permutations
from pathlib import Path

from dare_domainbed.data.image_folders import same_domains
from dare_domainbed.experiments.settings import grouped
from dare_domainbed.notices import abridged, warn
from dare_domainbed.report.boards.board import apart_from_the_average
from dare_domainbed.store.launches import Launch
from dare_domainbed.store.records import RESULTS
from dare_domainbed.store.results import JobResult

Names = tuple[str, ...]
_MOST_NAMES_IN_A_TITLE = 100  # As many as a features file may have, so titles never coincide.


def _written_at(result: JobResult) -> float:
    return (result.folder / RESULTS).stat().st_mtime


class DomainNames:
    """Names runs' domains. For runs that recorded none, `declared` gives a dataset's own."""

    def __init__(
        self, declared: Callable[[str], Names | None], launches: Mapping[Path, Launch]
    ) -> None:
        self.launches = launches
        self._declared = cache(declared)
        self._renamed: dict[tuple[str, str], Names] = {}  # By dataset and digest of the data.

    def are_domainbeds(self, dataset: str, names: Sequence[str]) -> bool:
        """Say whether these are the dataset's declared domains, or DomainBed's folders for them."""
        declared = self._declared(dataset)
        return declared is not None and same_domains(declared, names)

    def _names_of(self, result: JobResult) -> Names:
        """Give the names from the surest source that has any."""
        dataset = result.job.dataset
        inputs = result.last.inputs
        recorded = self._renamed.get((dataset, inputs.data), inputs.domains)
        if recorded:
            return recorded
        launch = self.launches.get(result.folder)
        listed_at_launch = tuple(launch.images.get(dataset, ())) if launch else ()
        if launch and listed_at_launch and dataset in launch.folders:
            return listed_at_launch
        return self._declared(dataset) or listed_at_launch

    def _follow_renamings(self, results: Sequence[JobResult]) -> None:
        """Let the latest names serve for all runs with one digest: they have the same rows."""
        by_data = defaultdict(list)
        for result in results:
            if result.last.inputs.identifies_data and result.last.inputs.domains:
                by_data[result.job.dataset, result.last.inputs.data].append(result)
        for data, runs in by_data.items():
            if len({run.last.inputs.domains for run in runs}) > 1:
                self._renamed[data] = max(runs, key=_written_at).last.inputs.domains

    def _column_names(self, results: Sequence[JobResult]) -> dict[Names, Names]:
        """Map each naming of one dataset's runs to that of its table.

        Only DomainBed's folders join other names, its own for them: art_painting joins A.
        """
        namings = {self._names_of(result) for result in results} - {()}
        columns = {names: names for names in namings}
        for short, full in permutations(namings, 2):
            if same_domains(short, full):
                columns[full] = short
        return columns

    def tables(self, results: Sequence[JobResult]) -> dict[int, str]:
        """Give each run's table by its `id`. Runs whose columns would not match get their own."""
        self._follow_renamings(results)
        titles = {}
        for dataset, runs in grouped((result.job.dataset, result) for result in results).items():
            columns = self._column_names(runs)
            has_several_tables = len(set(columns.values())) > 1
            for result in runs:
                titles[id(result)] = dataset
                if has_several_tables and self._names_of(result):
                    names = columns[self._names_of(result)]
                    titles[id(result)] += f" ({abridged(names, _MOST_NAMES_IN_A_TITLE)})"
        return titles

    def columns(self, results: Sequence[JobResult]) -> list[str]:
        """Name the domains of one table's runs."""
        n_envs = max(result.last.n_envs for result in results)
        names = min(self._column_names(results).values(), default=())
        if len(names) == n_envs:
            return [apart_from_the_average(name, "domain") for name in names]
        if names:
            problem = f"should have {len(names)} domains, but runs have {n_envs}"
        else:
            problem = "is unknown"
        warn(f"The dataset {results[0].job.dataset} {problem}, so its environments are numbered.")
        return [str(env) for env in range(n_envs)]
