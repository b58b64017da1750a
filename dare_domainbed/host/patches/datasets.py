"""DebugDigits and users' own folders as DomainBed datasets, and the hparams that datasets obey."""

import argparse
import importlib
import inspect
import sys
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch.utils.data import TensorDataset
from torchvision import transforms

from dare_domainbed.data import digits
from dare_domainbed.errors import UserError
from dare_domainbed.host import declarations
from dare_domainbed.host.hparams import check_hparams
from dare_domainbed.host.listing_order import LISTING_ORDER, listing_order
from dare_domainbed.host.patches import loading, own_datasets
from dare_domainbed.host.registration import wrapping
from dare_domainbed.host.training import loaders
from dare_domainbed.host.training.train_script import note_in_records
from dare_domainbed.store.job import Hparams


def _add_dataset(datasets: Any, dataset: type) -> None:
    """Add a class to DomainBed's datasets, unless the checkout has that name."""
    if not hasattr(datasets, dataset.__name__):
        dataset.__module__ = datasets.__name__
        dataset.__qualname__ = dataset.__name__
        setattr(datasets, dataset.__name__, dataset)
        datasets.DATASETS.append(dataset.__name__)


def add_digits(datasets: Any) -> None:
    """Add DebugDigits, since no stock dataset can be learnt without a download."""

    class DebugDigits(datasets.MultipleDomainDataset):
        """scikit-learn's digits at four angles."""

        N_STEPS = digits.N_STEPS
        CHECKPOINT_FREQ = digits.CHECKPOINT_FREQ
        N_WORKERS = 0
        INPUT_SHAPE = digits.INPUT_SHAPE
        ENVIRONMENTS = list(digits.DOMAIN_NAMES)  # noqa: RUF012

        def __init__(self, root: str, test_envs: list[int], hparams: Hparams) -> None:
            super().__init__()
            self.input_shape = digits.INPUT_SHAPE
            self.num_classes = digits.N_CLASSES
            self.datasets = []
            for x, y in digits.rotated_digits():
                self.datasets.append(TensorDataset(torch.from_numpy(x), torch.from_numpy(y)))

    _add_dataset(datasets, DebugDigits)


def obey_loader_workers(datasets: Any) -> None:
    """Check our hparams, and set N_WORKERS: 8 for each loader are too many for most allocations.

    Subclasses keep hparams from the base's `__init__`, but `__new__` sees every argument.
    """

    def new(cls: type, *args: Any, **kwargs: Any) -> Any:
        dataset: Any = object.__new__(cls)
        hparams = kwargs.get("hparams", args[2] if len(args) > 2 else None)
        if isinstance(hparams, Mapping):
            check_hparams(hparams)
            if hparams.get("loader_workers") is not None:
                dataset.N_WORKERS = hparams["loader_workers"]
        return dataset

    datasets.MultipleDomainDataset.__new__ = staticmethod(new)


def _set_size(transform: Any, size: int) -> None:
    """Make a composed transform give images of this many pixels a side."""
    for step in getattr(transform, "transforms", []):
        if isinstance(step, transforms.Resize | transforms.RandomResizedCrop):
            step.size = (size, size)


def watch_image_folders(datasets: Any) -> None:
    """Refuse labels that shift between domains, and load images at `timm_input_size`."""

    @wrapping(datasets.MultipleEnvironmentImageFolder, "__init__")
    def init(original: Any, self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        if len({tuple(environment.classes) for environment in self.datasets}) > 1:
            raise UserError(
                "The domains have different class folders, so their labels do not match and every "
                "accuracy would be wrong. `dare-domainbed doctor` names the folders."
            )
        # Augmenting at 224 pixels, only to shrink the result, would take most of a small job.
        hparams = kwargs.get("hparams", args[-1] if args else None)
        if isinstance(hparams, Mapping) and hparams.get("timm_input_size"):
            for environment in self.datasets:
                _set_size(environment.transform, hparams["timm_input_size"])


def draw_from_small_domains(datasets: Any) -> None:
    """Give weights to a domain with fewer rows than a batch, or its loader would wait for ever.

    It draws with replacement anyway, and does fill a batch if it is given weights.
    """
    loader = importlib.import_module("domainbed.lib.fast_data_loader").InfiniteDataLoader
    if list(inspect.signature(loader).parameters)[:3] != ["dataset", "weights", "batch_size"]:
        return

    @wrapping(loader, "__init__")
    def init(
        original: Any, self: Any, dataset: Any, weights: Any, batch_size: int, *args: Any, **kw: Any
    ) -> None:
        if weights is None and 0 < len(dataset) < batch_size:
            weights = [1.0] * len(dataset)
        original(self, dataset, weights, batch_size, *args, **kw)


def watch_loaders(datasets: Any) -> None:
    """Let a head learn the training rows, and use the pass that scores them for its own fit."""
    fast = importlib.import_module("domainbed.lib.fast_data_loader")
    if hasattr(fast.InfiniteDataLoader, "dare_rows"):  # `datasets` has been reloaded.
        return
    for cls in (fast.InfiniteDataLoader, fast.FastDataLoader):
        cls.dare_rows = None

        @wrapping(cls, "__init__")
        def init(original: Any, self: Any, dataset: Any, *args: Any, **kwargs: Any) -> None:
            original(self, dataset, *args, **kwargs)
            self.dare_rows = dataset

    @wrapping(fast.InfiniteDataLoader, "__iter__")
    def iterate(original: Any, self: Any) -> Iterator[Any]:
        for batch in original(self):
            loaders.note_labels(self, batch[1])
            yield batch

    @wrapping(importlib.import_module("domainbed.lib.misc"), "accuracy")
    def accuracy(original: Any, network: Any, loader: Any, *args: Any, **kwargs: Any) -> Any:
        with getattr(network, "dare_scoring", nullcontext)(loader) as batches:
            return original(network, batches, *args, **kwargs)


def allow_progress_bars(datasets: Any) -> None:
    """Give the script's stand-in for stderr the `isatty` that a head's own pass asks it for."""
    tee = getattr(importlib.import_module("domainbed.lib.misc"), "Tee", None)
    if tee and not hasattr(tee, "isatty"):
        tee.isatty = lambda self: False


def allow_percent_in_help(datasets: Any) -> None:
    """Let the training script start on Python 3.14, whose argparse refuses a bare % in its help."""
    if sys.version_info >= (3, 14):
        parsers: Any = argparse._ActionsContainer
        parsers._check_help = lambda self, action: None


def note_listing_order(datasets: Any) -> None:
    """Record the order of Spawrious's files. It is the directory's, so a copy has other splits."""

    @wrapping(datasets.SpawriousBenchmark, "__init__")
    def init(original: Any, self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        note_in_records(LISTING_ORDER, listing_order(self))


def add_own_datasets(datasets: Any) -> None:
    """Add the folders that the user has declared, so that no fork is needed for one's own data.

    A name that now means another folder is bound anew, and one that is no longer declared goes.
    """
    declared = declarations.own_datasets()
    for name in list(datasets.DATASETS):
        folder = getattr(vars(datasets).get(name), own_datasets.FOLDER, None)
        if folder and folder != declared.get(name):
            datasets.DATASETS.remove(name)
            delattr(datasets, name)
    for name, folder in declared.items():
        if name in datasets.DATASETS:
            continue
        if hasattr(datasets, name) and not hasattr(getattr(datasets, name), own_datasets.FOLDER):
            raise UserError(f"DomainBed uses the name {name} itself. Give your dataset another.")
        vars(datasets).pop(name, None)  # A reload of the module leaves ours behind.
        _add_dataset(datasets, own_datasets.dataset_class(datasets, name, folder))


PATCHES = {
    obey_loader_workers: "MultipleDomainDataset",
    watch_image_folders: "MultipleEnvironmentImageFolder",
    add_digits: "MultipleDomainDataset DATASETS",
    loading.offer_fast_loader: "MultipleDomainDataset",  # The next two wrap what this makes.
    draw_from_small_domains: "MultipleDomainDataset",
    watch_loaders: "MultipleDomainDataset",
    allow_progress_bars: "",
    allow_percent_in_help: "",
    note_listing_order: "SpawriousBenchmark",
    add_own_datasets: "MultipleEnvironmentImageFolder DATASETS",
}
