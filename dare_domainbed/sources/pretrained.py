"""A pretrained network that is never fine-tuned."""

from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset
from torchvision.datasets import ImageFolder

from dare_domainbed.data.features import Features
from dare_domainbed.data.images import is_plain
from dare_domainbed.devices import CPU
from dare_domainbed.files import json_digest
from dare_domainbed.host import job_data
from dare_domainbed.host.backbones.pretrained import pretrained_featurizer
from dare_domainbed.host.hparams import default_hparams
from dare_domainbed.host.job_data import DatasetSpec
from dare_domainbed.host.patches.own_datasets import ListedImages
from dare_domainbed.networks.extraction import extract
from dare_domainbed.networks.image_features import ImageNetwork, weights_digest
from dare_domainbed.sources.network import NetworkSource
from dare_domainbed.store.features import FeatureCache
from dare_domainbed.store.inputs import RecordedInputs
from dare_domainbed.store.job import Hparams
from dare_domainbed.store.records import Record


def _are_image_files(envs: list[Any]) -> bool:
    """Say whether every domain is a plain list of files, and all have one transform."""
    for env in envs:
        if type(env) not in (ImageFolder, ListedImages) or env.transform != envs[0].transform:
            return False
    return True


class PretrainedSource(NetworkSource):
    """It has seen no domain, so one deal of the data serves every trial and held-out set."""

    seen_domains = ()

    def __init__(
        self,
        dataset: str,
        overrides: Hparams,
        data_dir: Path | None,
        cache: FeatureCache,
        place: str = "",
        device: torch.device = CPU,
    ) -> None:
        """`place` is the backbone's name with an absolute path, if `overrides` has another."""
        hparams = {**default_hparams("ERM", dataset), **overrides}
        super().__init__(DatasetSpec(dataset, hparams, data_dir), cache, device)
        self._network = place or hparams.get("timm_backbone")
        self.description = self._network or "DomainBed's pretrained network"

    @property
    def name(self) -> str:
        shown = {key: self.hparams.get(key) for key in ("timm_backbone", "timm_input_size")}
        return json_digest([self.data.name, shown])

    @property
    def _located(self) -> Hparams:
        """The hparams, with a name of the backbone that holds in any working folder."""
        return {**self.hparams, "timm_backbone": self._network}

    @cached_property
    def recorded_inputs(self) -> RecordedInputs:
        return job_data.inputs_of(self.data.name, self.dataset, self._located, self.data_dir)

    def outdates(self, head: Record) -> bool:
        if not head.source or head.source.fine_tuned or head.job.dataset != self.data.name:
            return False
        keys = ("timm_backbone", "timm_input_size", "class_balanced")
        theirs = head.hparams or {}
        is_same_network = all(theirs.get(key) == self.hparams.get(key) for key in keys)
        return is_same_network and head.source.origin != self.digest

    @cached_property
    def featurizer(self) -> Any:
        return pretrained_featurizer(self.dataset.input_shape, self._located)

    @cached_property
    def weights_digest(self) -> str:
        return weights_digest(self.featurizer)

    def _extract(self, augmented_pass: int) -> Features:
        """Take plain passes over image files from the cache that `fit` and `predict` use too."""
        if augmented_pass:
            return super()._extract(augmented_pass)
        envs = list(self.inputs(augmented=False).values())
        if not _are_image_files(envs):
            return super()._extract(augmented_pass)
        paths = []
        labels = []
        for env in envs:
            for path, label in env.samples:
                # DomainBed neither turns nor flattens an image, so it must read such ones itself.
                is_read_alike = isinstance(env, ListedImages) or is_plain(path)
                paths.append(path if is_read_alike else "")
                labels.append(label)
        workers = self.hparams.get("loader_workers")
        network = ImageNetwork(self.featurizer, envs[0].transform, self.device)
        X, faults = network.features(paths, workers)
        if faults:  # The dataset reads these in its own way, or refuses them.
            rows = sorted(faults)
            rest: Subset = Subset(ConcatDataset(envs), rows)
            X[rows] = extract(self.featurizer, {0: rest}, 0, workers, self.device).X
        domain = np.repeat(np.arange(len(envs)), [len(env) for env in envs])
        return self._named(Features(X, np.array(labels), domain))
