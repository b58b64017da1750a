"""Rebuilding the dataset that a job saw, and naming its content."""

import hashlib
import random
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch

from dare_domainbed.files import file_digest
from dare_domainbed.host import modules
from dare_domainbed.host.hparams import default_hparams
from dare_domainbed.host.patches.datasets import add_own_datasets
from dare_domainbed.store.job import Hparams

_SAMPLED_ROWS = 64
_READERS = 8


@dataclass(frozen=True)
class DatasetRecipe:
    """All that decides which inputs one of DomainBed's datasets gives."""

    name: str
    hparams: Hparams
    data_dir: Path | None
    seed: int = 0
    test_envs: Sequence[int] = ()

    def build(self, augment: bool = False) -> Any:
        datasets = modules.load("datasets")
        add_own_datasets(datasets)  # A sweep may have declared one since the import.
        kind = datasets.get_dataset_class(self.name)
        # The MNIST and Debug datasets are dealt out from the random state that the job began with.
        random.seed(self.seed)
        np.random.seed(self.seed)
        torch.manual_seed(self.seed)
        root = str(self.data_dir) if self.data_dir else None
        return kind(root, list(self.test_envs), {**self.hparams, "data_augmentation": augment})


@lru_cache(maxsize=16)
def _files_digest(samples: tuple[tuple[str, int], ...]) -> bytes:
    def of_share(start: int) -> bytes:
        share = samples[start::_READERS]
        lines = (f"{file_digest(Path(path))} {label}" for path, label in share)
        return hashlib.sha256("\n".join(lines).encode()).digest()

    with ThreadPoolExecutor(_READERS) as pool:
        return b"".join(pool.map(of_share, range(_READERS)))


def data_digest(dataset: Any) -> str:
    """Hash every image and label, in order; of a kind that hides its files, a sample of them."""
    digest = hashlib.sha256()
    for env in dataset:
        digest.update(f"{len(env)} rows".encode())
        if hasattr(env, "samples"):
            digest.update(_files_digest(tuple(env.samples)))
            continue
        rows = range(0, len(env), max(len(env) // _SAMPLED_ROWS, 1))
        parts = getattr(env, "tensors", None) or (part for row in rows for part in env[row])
        for part in parts:
            digest.update(np.ascontiguousarray(part).data)
    return digest.hexdigest()


def preprocessing(dataset: Any) -> list[str]:
    """Describe each domain's transform, leaving out what changes with torchvision's version."""

    def step_text(step: Any) -> str:
        shown = [getattr(step, name) for name in ("size", "mean", "std") if hasattr(step, name)]
        return f"{type(step).__name__}{shown or ''}"

    steps = (getattr(getattr(env, "transform", None), "transforms", ()) for env in dataset)
    return [" ".join(map(step_text, of_env)) for of_env in steps]


def class_names(dataset: Any) -> list[str]:
    return list(map(str, getattr(dataset[0], "classes", range(dataset.num_classes))))


def row_names(env: Any, domain: str) -> list[str]:
    """Name an image by its path, and any other row by its domain and number."""
    samples = getattr(env, "samples", None)
    return [path for path, _ in samples] if samples else [f"{domain}/{n}" for n in range(len(env))]


def domain_names(dataset: Any) -> list[str]:
    names = dataset.ENVIRONMENTS or ()
    return list(map(str, names if len(names) == len(dataset) else range(len(dataset))))


def _labels(env: Any) -> list[int]:
    if hasattr(env, "tensors"):
        return env.tensors[1].tolist()
    if hasattr(env, "datasets"):  # Spawrious joins folders.
        return [label for part in env.datasets for label in _labels(part)]
    if hasattr(env, "class_index"):
        return [env.class_index] * len(env)
    if hasattr(env, "indices") and hasattr(env.dataset, "y_array"):  # WILDS
        return env.dataset.y_array[env.indices].tolist()
    return getattr(env, "targets", None) or [int(env[row][1]) for row in range(len(env))]


def label_counts(name: str, data_dir: Path | None) -> dict[str, dict[str, int]]:
    """Count by domain and class, for a dataset that is not a plain folder of images."""
    dataset = DatasetRecipe(name, default_hparams("ERM", name), data_dir).build()
    return {
        domain: {str(label): n for label, n in sorted(Counter(_labels(env)).items())}
        for domain, env in zip(domain_names(dataset), dataset, strict=False)
    }
