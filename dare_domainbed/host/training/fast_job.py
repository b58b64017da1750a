"""The fast loader in one run of DomainBed's training script."""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from dare_domainbed.host.image_files import image_files, rows_of
from dare_domainbed.host.training import train_script
from dare_domainbed.loading.choice import FAST, LOADER, STOCK, asks_for_fast, open_feed
from dare_domainbed.loading.inputs import DomainRows
from dare_domainbed.loading.loaders import Loader, ScoringLoader, TrainingLoader, plan_in_order
from dare_domainbed.loading.recipes import UnknownData
from dare_domainbed.notices import warn

_VARIABLE = "dare_fast_job"  # The script's global that holds it, so that it ends with the script.
_NEEDED_VARIABLES = ("args", "dataset", "device")
# A head's fit holds each row's features in float32: as scored, as joined, and twice in the solver.
_FIT_BYTES_PER_FEATURE = 4 * 4


class FastJob:
    """A job's feed, and the loaders that the script has built, in their order."""

    def __init__(self, script: Any) -> None:
        for name in _NEEDED_VARIABLES:
            if name not in script:
                raise UnknownData(f"this DomainBed's train.py has no {name}")
        dataset = script["dataset"]
        self._envs = [dataset[env] for env in range(len(dataset))]
        domains = [image_files(env) for env in self._envs]
        self._feed = open_feed(domains, script["hparams"].get("loader_workers"), hold=True)
        self._seed = script["args"].seed
        self._device = torch.device(script["device"])
        self.loaders: list[Loader] = []
        weakref.finalize(self, self._feed.close)

    def rows_of(self, dataset: Any) -> DomainRows:
        """Give the rows of a split, or raise `UnknownData`."""
        return rows_of(dataset, self._envs)

    def labels_of(self, dataset: Any) -> list[int]:
        """Give a split's labels, without reading an image."""
        rows = self.rows_of(dataset)
        samples = self._feed.domains[rows.domain].samples
        return [samples[row][1] for row in rows.numbers]

    def _next_name(self) -> str:
        return f"seed {self._seed} loader {len(self.loaders)}"

    def training_loader(self, dataset: Any, weights: Any, batch_size: int) -> Loader:
        """Stand in for an `InfiniteDataLoader`."""
        rows = self.rows_of(dataset)
        if not rows.numbers:
            raise UnknownData("one of its splits is empty")
        if weights is not None:
            weights = torch.as_tensor(weights).tolist()
        name = self._next_name()
        loader = TrainingLoader(self._feed, rows, batch_size, name, self._device, weights)
        self.loaders.append(loader)
        train_script.note_in_records(LOADER, FAST)
        return loader

    def scoring_loader(self, dataset: Any, batch_size: int) -> Loader:
        """Stand in for a `FastDataLoader`."""
        if not self.loaders:
            raise UnknownData("this DomainBed's train.py trains with a loader of its own")
        rows = self.rows_of(dataset)
        loader = ScoringLoader(self._feed, rows, batch_size, self._next_name(), self._device)
        self.loaders.append(loader)
        return loader

    def one_pass(
        self, splits: Sequence[Any], batch_size: int, device: torch.device
    ) -> Iterator[tuple[Tensor, Tensor]] | None:
        """Give these splits' rows in order, or None if one is no part of the job's dataset.

        Every call gives a row the same augmentation.
        """
        try:
            parts = [self.rows_of(split) for split in splits]
        except UnknownData:
            return None
        plan = plan_in_order(parts, batch_size, f"seed {self._seed} features")
        return self._feed.batches(plan, device)

    def leave_room_for(self, algorithm: Any) -> None:
        """Keep the memory free that the algorithm will need, if it is one that fits a head."""
        modules = [cls.__module__ for cls in type(algorithm).__mro__]
        if any(module.startswith("dare_domainbed.host.training.") for module in modules):
            n_features = sum(map(len, self._envs)) * algorithm.featurizer.n_outputs
            self._feed.reserved = n_features * _FIT_BYTES_PER_FEATURE


def current() -> FastJob | None:
    """Give the fast job of the script that is running, if it has one."""
    return train_script.variables().get(_VARIABLE)


def loaders() -> list[Loader]:
    """Give the fast loaders of the script that is running, in the order of their making."""
    job = current()
    return job.loaders if job else []


def _keep_stock(script: Any, reason: UnknownData) -> None:
    """Leave all of this job's loaders to DomainBed, and say why."""
    script[_VARIABLE] = None
    warn(f'This job keeps the stock loader, despite loader = "fast", since {reason}.')


def _begin() -> FastJob | None:
    """Give the script's fast job, and make it on the first call if its hparams ask for one."""
    script: Any = train_script.variables()
    if _VARIABLE not in script and asks_for_fast(script.get("hparams", {})):
        train_script.note_in_records(LOADER, STOCK)  # Until a training loader is ours.
        try:
            script[_VARIABLE] = FastJob(script)
        except UnknownData as reason:
            _keep_stock(script, reason)
    return current()


def known_labels(dataset: Any) -> list[int] | None:
    """Give a split's labels, if this is a fast job that knows the split."""
    job = _begin()
    if job:
        with suppress(UnknownData):
            return job.labels_of(dataset)
    return None


def loader_for(arguments: dict[str, Any], endless: bool) -> Loader | None:
    """Give the loader to stand in for one of DomainBed's with these arguments, if there is one."""
    job = _begin()
    if not job:
        return None
    try:
        if endless and set(arguments) == {"dataset", "weights", "batch_size", "num_workers"}:
            dataset = arguments["dataset"]
            return job.training_loader(dataset, arguments["weights"], arguments["batch_size"])
        if not endless and set(arguments) == {"dataset", "batch_size", "num_workers"}:
            return job.scoring_loader(arguments["dataset"], arguments["batch_size"])
        raise UnknownData("this DomainBed's loaders have arguments of their own")
    except UnknownData as reason:
        if not job.loaders:  # Otherwise it is a further loader, such as an algorithm's own.
            _keep_stock(train_script.variables(), reason)
        return None
