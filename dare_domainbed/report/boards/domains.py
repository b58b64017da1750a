"""The names of a table's columns, as its runs recorded them."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path

from dare_domainbed.data.label_sets import same_domains
from dare_domainbed.experiments.settings import grouped
from dare_domainbed.notices import abridged, warn
from dare_domainbed.report.boards.board import apart_from_the_average
from dare_domainbed.store.launches import Launch
from dare_domainbed.store.records import RESULTS
from dare_domainbed.store.results import JobResult

Names = tuple[str, ...]


class DomainNames:
    """`declared` gives a dataset's domains as they are now, for runs that recorded none."""

    def __init__(
        self, declared: Callable[[str], Names | None], launches: Mapping[Path, Launch]
    ) -> None:
        self._declared, self.launches = cache(declared), launches
        self._latest: dict[tuple[str, str], Names] = {}

    def _of(self, result: JobResult) -> Names:
        dataset, launch = result.job.dataset, self.launches.get(result.folder)
        listed = tuple(launch.images.get(dataset, ())) if launch else ()
        of_own_folder = listed if launch and dataset in launch.folders else ()
        recorded = self._latest.get((dataset, result.last.inputs.data), result.last.inputs.domains)
        return recorded or of_own_folder or self._declared(dataset) or listed

    def _follow_renamings(self, results: Sequence[JobResult]) -> None:
        """Equal digests mean the same rows in the same order, so the latest names serve for all."""
        known = (one for one in results if one.last.inputs.data and one.last.inputs.domains)
        for data, runs in grouped(((r.job.dataset, r.last.inputs.data), r) for r in known).items():
            if len({run.last.inputs.domains for run in runs}) > 1:
                latest = max(runs, key=lambda run: (run.folder / RESULTS).stat().st_mtime)
                self._latest[data] = latest.last.inputs.domains

    def _distinct(self, results: Sequence[JobResult]) -> list[Names]:
        """Of names that abbreviate others, as A does art_painting, keep the short ones."""
        kept: list[Names] = []
        for names in sorted(set(map(self._of, results)) - {()}, key=lambda n: (len("".join(n)), n)):
            kept += [] if any(same_domains(short, names) for short in kept) else [names]
        return kept

    def tables(self, results: Sequence[JobResult]) -> dict[int, str]:
        """Give each run's table by its `id`. Runs whose columns would not match get their own."""
        self._follow_renamings(results)
        titles = {}
        for dataset, group in grouped((one.job.dataset, one) for one in results).items():
            namings = self._distinct(group)
            for result in group:
                own = (one for one in namings if same_domains(one, self._of(result)))
                names = next(own, ()) if len(namings) > 1 else ()
                titles[id(result)] = f"{dataset} ({abridged(names, 100)})" if names else dataset
        return titles

    def columns(self, results: Sequence[JobResult]) -> list[str]:
        """Name the domains of one table's runs."""
        n_envs = max(result.last.n_envs for result in results)
        names = next(iter(self._distinct(results)), ())
        if len(names) == n_envs:
            return [apart_from_the_average(name, "domain") for name in names]
        problem = (
            f"should have {len(names)} domains, but runs have {n_envs}" if names else "is unknown"
        )
        warn(f"The dataset {results[0].job.dataset} {problem}, so its environments are numbered.")
        return [str(env) for env in range(n_envs)]
