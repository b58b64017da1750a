"""DebugDigits and users' own folders as DomainBed datasets, and the hparams that datasets obey."""

import functools
import importlib
import inspect
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch.utils.data import TensorDataset
from torchvision import transforms

from dare_domainbed import digits
from dare_domainbed.errors import UserError
from dare_domainbed.host import declarations, own_datasets
from dare_domainbed.host.hparams import check_hparams


def add_dataset(datasets: Any, dataset: type) -> None:
    if not hasattr(datasets, dataset.__name__):
        dataset.__module__, dataset.__qualname__ = datasets.__name__, dataset.__name__
        setattr(datasets, dataset.__name__, dataset)
        datasets.DATASETS.append(dataset.__name__)


def _debug_digits(base: Any) -> type:
    class DebugDigits(base):
        N_STEPS = 301
        CHECKPOINT_FREQ = 100
        N_WORKERS = 0
        INPUT_SHAPE = digits.INPUT_SHAPE
        ENVIRONMENTS = list(digits.DOMAIN_NAMES)  # noqa: RUF012

        def __init__(self, root: str, test_envs: list[int], hparams: Mapping[str, Any]) -> None:
            super().__init__()
            self.input_shape, self.num_classes = digits.INPUT_SHAPE, digits.N_CLASSES
            domains = digits.rotated_digits()
            self.datasets = [TensorDataset(*map(torch.from_numpy, pair)) for pair in domains]

    return DebugDigits


def _obey_hparams(base: Any) -> None:
    """Subclasses keep hparams from the base's `__init__`, but `__new__` sees every argument."""

    def new(cls: type, *args: Any, **kwargs: Any) -> Any:
        dataset: Any = object.__new__(cls)
        hparams = kwargs.get("hparams", args[2] if len(args) > 2 else None)
        if isinstance(hparams, Mapping):
            check_hparams(hparams)
            if hparams.get("loader_workers") is not None:
                dataset.N_WORKERS = hparams["loader_workers"]
        return dataset

    base.__new__ = staticmethod(new)


def _watch_image_folders(image_folder: Any) -> None:
    original = image_folder.__init__

    @functools.wraps(original)
    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        if len({tuple(environment.classes) for environment in self.datasets}) > 1:
            warnings.warn(
                "The domains have different class folders, so their labels do not match and every "
                "accuracy will be wrong. `dare-domainbed doctor` names the folders.",
                stacklevel=2,
            )
        # Augmenting at 224 pixels, only to shrink the result, would take most of a small job.
        hparams = kwargs.get("hparams", args[-1] if args else None)
        if isinstance(hparams, Mapping) and (size := hparams.get("timm_input_size")):
            for environment in self.datasets:
                for step in getattr(environment.transform, "transforms", []):
                    if isinstance(step, transforms.Resize | transforms.RandomResizedCrop):
                        step.size = (size, size)

    image_folder.__init__ = init


def _draw_from_small_domains(loader: Any) -> None:
    """With fewer rows than one batch, DomainBed's loader would wait for ever for its first.

    It draws with replacement anyway, and does fill a batch if it is given weights.
    """
    original = loader.__init__

    @functools.wraps(original)
    def init(self: Any, dataset: Any, weights: Any, batch_size: int, *args: Any, **kw: Any) -> None:
        if weights is None and 0 < len(dataset) < batch_size:
            weights = [1.0] * len(dataset)
        original(self, dataset, weights, batch_size, *args, **kw)

    if list(inspect.signature(original).parameters)[1:4] == ["dataset", "weights", "batch_size"]:
        loader.__init__ = init


def add_own_datasets(datasets: Any) -> None:
    for name, folder in declarations.own_datasets().items():
        if name in datasets.DATASETS:
            continue
        if hasattr(datasets, name):
            raise UserError(f"DomainBed uses the name {name} itself. Give your dataset another.")
        add_dataset(datasets, own_datasets.dataset_class(datasets, name, folder))


def extend(datasets: Any) -> None:
    _obey_hparams(datasets.MultipleDomainDataset)
    _watch_image_folders(datasets.MultipleEnvironmentImageFolder)
    add_dataset(datasets, _debug_digits(datasets.MultipleDomainDataset))
    loaders = importlib.import_module("domainbed.lib.fast_data_loader")
    _draw_from_small_domains(loaders.InfiniteDataLoader)
    add_own_datasets(datasets)
