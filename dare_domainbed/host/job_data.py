"""Rebuilding the dataset that a job saw, and naming its content."""

import hashlib
import os
import random
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torchvision.datasets import ImageFolder

from dare_domainbed.data import image_folders
from dare_domainbed.data.digests import files_digest
from dare_domainbed.data.digits import DEALT_AT_RANDOM
from dare_domainbed.data.folder_faults import faults_of
from dare_domainbed.data.image_folders import same_domains
from dare_domainbed.data.manifests import list_own
from dare_domainbed.host import declarations, modules
from dare_domainbed.host.hparams import default_hparams
from dare_domainbed.host.patches.datasets import add_own_datasets
from dare_domainbed.networks.names import absolute_name, local_weights_digest
from dare_domainbed.store.inputs import MAX_NAMED_CLASSES, RecordedInputs
from dare_domainbed.store.job import Hparams

_SAMPLED_ROWS = 64


@dataclass(frozen=True)
class DatasetSpec:
    """All that decides which inputs one of DomainBed's datasets gives."""

    name: str
    hparams: Hparams
    data_dir: Path | None
    seed: int = 0
    test_envs: Sequence[int] = ()

    def build(self, augment: bool = False) -> Any:
        """Build the dataset as a job with this seed does."""
        datasets = modules.load("datasets")
        add_own_datasets(datasets)  # A sweep may have declared one since the import.
        cls = datasets.get_dataset_class(self.name)
        # The MNIST and Debug datasets are dealt out from the random state that the job began with.
        random.seed(self.seed)
        np.random.seed(self.seed)
        torch.default_generator.manual_seed(self.seed)
        root = str(self.data_dir) if self.data_dir else None
        return cls(root, list(self.test_envs), {**self.hparams, "data_augmentation": augment})


def _files(env: Any) -> list[tuple[str, int]]:
    """Give its files and labels, if it lists them as ImageFolder does. A fork's may not."""
    match getattr(env, "samples", None):
        case [(str() | Path() as first, Integral()), *_] if os.path.isfile(first):
            return [(str(path), label) for path, label in env.samples]
    return []


def _arrays(env: Any) -> Iterator[Any]:
    """Give a domain's inputs and labels: all if it holds them as tensors, and else a sample."""
    if getattr(env, "tensors", None):
        yield from env.tensors
        return
    for row in range(0, len(env), max(len(env) // _SAMPLED_ROWS, 1)):
        yield from env[row]


def data_digest(dataset: Any) -> str:
    """Hash every image and label, in order; of a dataset that hides its files, a sample."""
    digest = hashlib.sha256()
    for env in dataset:
        digest.update(f"{len(env)} rows".encode())
        files = _files(env)
        if files:
            digest.update(files_digest(files))
            continue
        for array in _arrays(env):
            digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()


def _step_text(step: Any) -> str:
    shown = [getattr(step, name) for name in ("size", "mean", "std") if hasattr(step, name)]
    return f"{type(step).__name__}{shown or ''}"


def preprocessing(dataset: Any) -> list[str]:
    """Describe each domain's transform, leaving out what changes with torchvision's version."""
    descriptions = []
    for env in dataset:
        steps = getattr(getattr(env, "transform", None), "transforms", ())
        descriptions.append(" ".join(map(_step_text, steps)))
    return descriptions


def class_names(dataset: Any) -> list[str]:
    """Give the classes' names, or their numbers where the dataset has no names."""
    return list(map(str, getattr(dataset[0], "classes", range(dataset.num_classes))))


def row_names(env: Any, domain: str) -> list[str]:
    """Name an image by its path, and any other row by its domain and number."""
    return [path for path, _ in _files(env)] or [f"{domain}/{n}" for n in range(len(env))]


def domain_names(dataset: Any) -> list[str]:
    """Give the domains' names. DomainBed's own are right only if the folders sort as it expects."""
    names = list(map(str, dataset.ENVIRONMENTS or ()))
    folders = [Path(env.root).name for env in dataset if isinstance(env, ImageFolder)]
    if len(folders) == len(dataset) and not same_domains(names, folders):
        return folders
    return names if len(names) == len(dataset) else list(map(str, range(len(dataset))))


def is_of_files(dataset: Any) -> bool:
    return all(map(_files, dataset))


def _folder_warnings(name: str, data_dir: Path | None) -> tuple[str, ...]:
    folder = declarations.image_folder(name, data_dir)
    if not folder or not folder.exists():
        return ()
    findings = faults_of(name, list_own(folder), own=name in image_folders.declared())
    return tuple(finding.text for finding in findings if finding.level == "warning")


def inputs_of(name: str, dataset: Any, hparams: Hparams, data_dir: Path | None) -> RecordedInputs:
    """Give what a result records of its dataset and of any local weights."""
    classes = class_names(dataset)
    network = hparams.get("timm_backbone") or ""
    weights = local_weights_digest(network)
    return RecordedInputs(
        domains=tuple(domain_names(dataset)),
        sizes=tuple(map(len, dataset)),
        classes=tuple(classes) if len(classes) <= MAX_NAMED_CLASSES else (),
        data="" if name in DEALT_AT_RANDOM else data_digest(dataset),
        folder=str(image_folders.declared().get(name, "")),
        network=absolute_name(network) if weights else "",
        weights=weights,
        warnings=_folder_warnings(name, data_dir),
    )


def labels_of(env: Any) -> list[int]:
    """Give a domain's labels, without loading its images where that can be avoided."""
    if hasattr(env, "tensors"):
        return env.tensors[1].tolist()
    if hasattr(env, "datasets"):  # Spawrious joins folders.
        labels = []
        for part in env.datasets:
            labels += labels_of(part)
        return labels
    if hasattr(env, "class_index"):
        return [env.class_index] * len(env)
    if hasattr(env, "indices") and hasattr(env.dataset, "y_array"):  # WILDS
        return env.dataset.y_array[env.indices].tolist()
    return getattr(env, "targets", None) or [int(env[row][1]) for row in range(len(env))]


def label_counts(name: str, data_dir: Path | None) -> dict[str, dict[str, int]]:
    """Count by domain and class, for a dataset that is not a plain folder of images."""
    dataset = DatasetSpec(name, default_hparams("ERM", name), data_dir).build()
    counts = {}
    for domain, env in zip(domain_names(dataset), dataset, strict=False):
        counts[domain] = {str(label): n for label, n in sorted(Counter(labels_of(env)).items())}
    return counts
