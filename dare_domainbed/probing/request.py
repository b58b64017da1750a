"""The one request for fitting: these heads, on that source, with this split.

Flags and specs both build these, and a worker gets one as JSON.
"""

from collections.abc import Iterator, Sequence
from itertools import product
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
from dare_domainbed.host.hparams import check_hparams
from dare_domainbed.networks.custom import is_custom
from dare_domainbed.networks.names import absolute_name
from dare_domainbed.notices import abridged
from dare_domainbed.probing.search import Search
from dare_domainbed.sources import catalog
from dare_domainbed.sources.file import FileSource
from dare_domainbed.store.features import FeatureCache
from dare_domainbed.store.job import Hparams, Job, env_numbers, held_out_sets
from dare_domainbed.store.results import jobs_in, read_finished

Work = tuple[FeatureSource, list[Job]]  # Each job stands for one trial and held-out set.


class SplitPlan(msgspec.Struct):
    """The trials and held-out sets."""

    n_trials: int
    pairs: bool
    test_envs: Sequence[int | str] = ()
    """By default, all."""
    holdout_fraction: float = DEFAULT_HOLDOUT

    def held_out(self, dataset: str, domains: Sequence[str] = ()) -> list[tuple[int, ...]]:
        if not (domains := domains or declarations.environments(dataset) or ()):
            domains = list(map(str, range(declarations.n_environments(dataset))))
        only = env_numbers(self.test_envs, domains, dataset)
        return list(held_out_sets(len(domains), self.pairs, only))

    def jobs(self, dataset: str, overrides: Hparams, domains: Sequence[str] = ()) -> list[Job]:
        # Nothing trains these. The names of stored heads hash them as ERM's.
        settings = {"overrides": overrides, "holdout_fraction": self.holdout_fraction}
        slots = product(range(self.n_trials), self.held_out(dataset, domains))
        return [Job.swept(dataset, "ERM", envs, trial, 0, **settings) for trial, envs in slots]


class OnFile(msgspec.Struct, tag=True):
    """A features file."""

    path: str
    columns: Columns
    split: SplitPlan

    def open(self, data_dir: Path | None, cache: FeatureCache, device: torch.device) -> Work:
        source, split = FileSource(Path(self.path), self.columns), self.split
        if not split.test_envs:
            source.require_known_network("--test_envs")
        names, seen = source.features.domain_names, set(source.seen_domains)
        unseen = [env for env in range(len(names)) if env not in seen]
        envs = env_numbers(split.test_envs, names, source.dataset) or unseen
        if not envs or seen.intersection(envs):
            trained_on = abridged(names[env] for env in sorted(seen))
            raise UserError(
                f"The network behind {self.path} was trained on {trained_on}. Hold out others."
            )
        if int(np.bincount(source.features.domain).min() * split.holdout_fraction) < 1:
            raise UserError(f"In {self.path}, a domain is too small for this holdout_fraction.")
        split = msgspec.structs.replace(split, pairs=split.pairs and not seen, test_envs=envs)
        return source, split.jobs(source.dataset, {}, names)


class OnPretrained(msgspec.Struct, tag=True):
    """A network that is not fine-tuned."""

    dataset: str
    network: str
    overrides: Hparams
    split: SplitPlan

    def open(self, data_dir: Path | None, cache: FeatureCache, device: torch.device) -> Work:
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

    def open(self, data_dir: Path | None, cache: FeatureCache, device: torch.device) -> Work:
        if not (result := read_finished(Path(self.folder))):
            raise UserError(f"{self.folder} has no finished job. Move it away, and launch again.")
        source_class = catalog.OF_A_JOB[self.weights]
        return source_class(result, data_dir, cache, self.folder_keys, device=device), [result.job]


class Request(msgspec.Struct):
    """Heads go into the folder `sweep`. Features may be in one of the sweeps `also_in` already."""

    sweep: str
    search: Search
    source: OnFile | OnPretrained | OnJob
    data_dir: str | None = None
    also_in: Sequence[str] = ()

    def open(self, device: torch.device = CPU) -> Work:
        cache = FeatureCache(Path(self.sweep), list(map(Path, self.also_in)))
        return self.source.open(Path(self.data_dir) if self.data_dir else None, cache, device)


def on_files(paths: Sequence[Path], columns: Columns, split: SplitPlan) -> list[OnFile]:
    by_stem: dict[str, Path] = {}
    for path in paths:
        if (other := by_stem.setdefault(path.stem, path)) != path:
            raise UserError(
                f"{other} and {path} would both be the dataset {path.stem}. Rename one."
            )
    return [OnFile(str(path.absolute()), columns, split) for path in by_stem.values()]


def _stored_name(network: str, sweep: Path) -> str:
    """Give the name by which the sweep's heads know this network, which may be a relative path."""
    jobs = jobs_in(sweep) if "/" in network else ()
    others = {one.job.overrides.get("timm_backbone") for one in jobs} - {network, None}
    return next(
        (name for name in sorted(map(str, others)) if absolute_name(name) == network), network
    )


def on_pretrained(
    datasets: Sequence[str],
    networks: Sequence[str],
    overrides: Hparams,
    split: SplitPlan,
    sweep: Path,
) -> Iterator[OnPretrained]:
    """The `networks` have absolute paths."""
    check_hparams(overrides)
    if "timm_input_size" in overrides and networks and all(map(is_custom, networks)):
        raise UserError(f"{networks[0]} has its own preprocessing, so remove timm_input_size.")
    for dataset, network in product(dict.fromkeys(datasets), dict.fromkeys(networks)):
        own = {**overrides, "timm_backbone": _stored_name(network, sweep)}
        if is_custom(network):
            own.pop("timm_input_size", None)
        yield OnPretrained(dataset, network, own, split)
