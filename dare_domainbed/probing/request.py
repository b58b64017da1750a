"""The one request for fitting: these heads, on that source, with this split.

A worker gets requests as JSON, which may have waited in a queue since an earlier release. So the
names of these classes and of their fields stay, and a new field needs a default.
"""

from collections.abc import Sequence
from pathlib import Path

import msgspec
import numpy as np
import torch

from dare_domainbed.data.columns import Columns
from dare_domainbed.data.splits import DEFAULT_HOLDOUT
from dare_domainbed.devices import CPU
from dare_domainbed.errors import UserError
from dare_domainbed.evaluation.source import FeatureSource
from dare_domainbed.host import declarations
from dare_domainbed.probing.held_out import held_out_domains
from dare_domainbed.probing.search import Search
from dare_domainbed.sources import catalog
from dare_domainbed.sources.file import FileSource
from dare_domainbed.store.features import FeatureCache
from dare_domainbed.store.job import Hparams, Job, env_numbers, held_out_sets
from dare_domainbed.store.results import read_finished

SourceAndJobs = tuple[FeatureSource, list[Job]]  # Each job stands for one trial and held-out set.


def _domains_of(dataset: str) -> Sequence[str]:
    """Give the names of a dataset's domains, or their numbers if it declares no names."""
    names = declarations.environments(dataset)
    if names:
        return names
    return [str(env) for env in range(declarations.n_environments(dataset))]


class SplitPlan(msgspec.Struct):
    """The trials and held-out sets."""

    n_trials: int
    pairs: bool
    """Whether pairs of domains are held out too, as leave-one-out selection needs."""
    test_envs: Sequence[int | str] = ()
    """By default, all."""
    holdout_fraction: float = DEFAULT_HOLDOUT

    def held_out(self, dataset: str, domains: Sequence[str] = ()) -> list[tuple[int, ...]]:
        """Give the sets of envs to hold out. The `domains` are by default the dataset's own."""
        domains = domains or _domains_of(dataset)
        wanted = env_numbers(self.test_envs, domains, dataset)
        return list(held_out_sets(len(domains), self.pairs, wanted))

    def jobs(self, dataset: str, overrides: Hparams, domains: Sequence[str] = ()) -> list[Job]:
        """Give a job for each trial and held-out set.

        Nothing trains these jobs. The names of stored heads hash them as ERM's.
        """
        held_out = self.held_out(dataset, domains)
        jobs = []
        for trial in range(self.n_trials):
            for envs in held_out:
                job = Job.swept(
                    dataset,
                    "ERM",
                    envs,
                    trial,
                    draw=0,
                    overrides=overrides,
                    holdout_fraction=self.holdout_fraction,
                )
                jobs.append(job)
        return jobs


class OnFile(msgspec.Struct, tag=True):
    """A features file."""

    path: str
    columns: Columns
    split: SplitPlan

    def open(
        self, data_dir: Path | None, cache: FeatureCache, device: torch.device
    ) -> SourceAndJobs:
        """Read the file, and hold out only domains that its network has not seen."""
        source = FileSource(Path(self.path), self.columns, sweep=cache.sweep)
        if not self.split.test_envs:
            source.require_known_network("--test_envs")
        envs = held_out_domains(source, self.split.test_envs, source.dataset)
        smallest_domain = np.bincount(source.features.domain).min()
        if int(smallest_domain * self.split.holdout_fraction) < 1:
            raise UserError(f"In {self.path}, a domain is too small for this holdout_fraction.")
        # A pair would hold out a second domain, which the network may have seen.
        pairs = self.split.pairs and not source.seen_domains
        split = msgspec.structs.replace(self.split, pairs=pairs, test_envs=envs)
        return source, split.jobs(source.dataset, {}, source.features.domain_names)


class OnPretrained(msgspec.Struct, tag=True):
    """A network that is not fine-tuned."""

    dataset: str
    network: str
    overrides: Hparams
    split: SplitPlan

    def open(
        self, data_dir: Path | None, cache: FeatureCache, device: torch.device
    ) -> SourceAndJobs:
        source = catalog.pretrained(
            self.dataset, self.overrides, data_dir, cache, self.network, device
        )
        return source, self.split.jobs(self.dataset, self.overrides)


class OnJob(msgspec.Struct, tag=True):
    """The "last", "selected" or "averaged" weights of a finished job, with that job's split."""

    dataset: str
    folder: str
    weights: str
    folder_keys: tuple[str, ...] = ()

    def open(
        self, data_dir: Path | None, cache: FeatureCache, device: torch.device
    ) -> SourceAndJobs:
        result = read_finished(Path(self.folder))
        if result is None:
            raise UserError(f"{self.folder} has no finished job. Move it away, and launch again.")
        source_class = catalog.OF_A_JOB[self.weights]
        source = source_class(result, data_dir, cache, self.folder_keys, device=device)
        return source, [result.job]


class Request(msgspec.Struct):
    """Heads go into the folder `sweep`. Features may be in one of the sweeps `also_in` already."""

    sweep: str
    search: Search
    source: OnFile | OnPretrained | OnJob
    data_dir: str | None = None
    also_in: Sequence[str] = ()

    def open(self, device: torch.device = CPU) -> SourceAndJobs:
        """Give the source of the features, and a job for each trial and held-out set."""
        cache = FeatureCache(Path(self.sweep), [Path(folder) for folder in self.also_in])
        data_dir = Path(self.data_dir) if self.data_dir else None
        return self.source.open(data_dir, cache, device)
