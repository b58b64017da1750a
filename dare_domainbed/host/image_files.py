"""Which of DomainBed's datasets the fast loader knows, and their files and rows.

A class counts only if it is the very one that we know, since a subclass may do anything. Describing
any other raises `UnknownData`.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch.utils.data import ConcatDataset, Subset
from torchvision.datasets import ImageFolder
from torchvision.datasets.folder import default_loader

from dare_domainbed.data.images import as_rgb
from dare_domainbed.host.patches.own_datasets import ListedImages
from dare_domainbed.loading.choice import asks_for_fast, open_feed
from dare_domainbed.loading.inputs import DomainRows, ImageFiles, bare_rgb
from dare_domainbed.loading.loaders import plan_in_order
from dare_domainbed.loading.recipes import UnknownData, recipe_of
from dare_domainbed.networks.extraction import batch_size
from dare_domainbed.store.job import Hparams


def _is_upstreams(dataset: Any, class_name: str, *attributes: str) -> bool:
    """Say whether this is of a class of DomainBed's, to which a fork has added no attribute."""
    return type(dataset).__name__ == class_name and set(vars(dataset)) == set(attributes)


def _joined(parts: Sequence[ImageFiles]) -> ImageFiles:
    """Give the files of several folders as one domain's."""
    if len({(part.reader, part.recipe) for part in parts}) > 1:
        raise UnknownData("the parts of one of its domains have different transforms")
    samples = [sample for part in parts for sample in part.samples]
    return ImageFiles(samples, parts[0].reader, parts[0].recipe)


def image_files(env: Any) -> ImageFiles:
    """Describe one domain of a dataset."""
    if type(env) is ListedImages:
        return ImageFiles(env.samples, as_rgb, recipe_of(env.transform))
    if type(env) is ImageFolder:
        if env.loader is not default_loader or env.target_transform is not None:
            raise UnknownData("it reads its images or its labels in a way of its own")
        return ImageFiles(env.samples, bare_rgb, recipe_of(env.transform))
    # Spawrious joins folders of one class each.
    if type(env) is ConcatDataset:
        return _joined([image_files(part) for part in env.datasets])
    attributes = "folder_path", "class_index", "image_paths", "transform"
    if _is_upstreams(env, "CustomImageFolder", *attributes):
        samples = [(path, env.class_index) for path in env.image_paths]
        return ImageFiles(samples, bare_rgb, recipe_of(env.transform))
    raise UnknownData(f"its domains are of the class {type(env).__name__}")


def _is_split(dataset: Any) -> bool:
    """Say whether this is DomainBed's split, which hands on its parent's rows as they are."""
    if not _is_upstreams(dataset, "_SplitDataset", "underlying_dataset", "keys"):
        return False
    row = object(), object()
    try:
        return type(dataset)([None, row], [1])[0] == row
    except Exception:  # A fork's does something to the row.
        return False


def rows_of(dataset: Any, envs: Sequence[Any]) -> DomainRows:
    """Trace a split, or a part of one, back to the rows of one of the `envs`."""
    for domain, env in enumerate(envs):
        if dataset is env:
            return DomainRows(domain, range(len(env)))
    if type(dataset) is Subset:
        parent = rows_of(dataset.dataset, envs)
        chosen = dataset.indices
    elif _is_split(dataset):
        parent = rows_of(dataset.underlying_dataset, envs)
        chosen = dataset.keys
    else:
        raise UnknownData(f"its splits are of a class {type(dataset).__name__} of their own")
    return DomainRows(parent.domain, [parent.numbers[row] for row in chosen])


@contextmanager
def fast_pass(
    envs: Sequence[Any], hparams: Hparams, number: int, device: torch.device
) -> Iterator[Iterator[Any] | None]:
    """Give the batches of one pass over whole domains, or None if the stock loader is to read them.

    Each image is read once, so none is held. The pass's `number` seeds its augmentation.
    """
    feed = None
    if asks_for_fast(hparams):
        with suppress(UnknownData):
            domains = [image_files(env) for env in envs]
            feed = open_feed(domains, hparams.get("loader_workers"), hold=False)
    if feed is None:
        yield None
        return
    parts = [rows_of(env, envs) for env in envs]
    with feed:
        yield feed.batches(plan_in_order(parts, batch_size(device), f"pass {number}"), device)
