"""What the sources with a network share: a dataset, extraction, and the cache of features."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch

from dare_domainbed.data.digits import DEALT_AT_RANDOM
from dare_domainbed.data.features import Features
from dare_domainbed.data.stored_features import Origin
from dare_domainbed.evaluation.source import FeatureSource
from dare_domainbed.host import job_data
from dare_domainbed.host.image_files import fast_pass
from dare_domainbed.host.listing_order import LISTING_ORDER, listing_order
from dare_domainbed.loading.choice import FAST, LOADER, asks_for_fast
from dare_domainbed.networks.extraction import extract
from dare_domainbed.notices import warn
from dare_domainbed.store.features import FeatureCache, origin_digest
from dare_domainbed.store.records import Provenance


class NetworkSource(FeatureSource):
    """A network on one of DomainBed's datasets. Everything is loaded on first use."""

    folder_keys: tuple[str, ...] = ()
    can_be_reread = True

    def __init__(
        self, data: job_data.DatasetSpec, cache: FeatureCache, device: torch.device
    ) -> None:
        self.data = data
        self.cache = cache
        self.device = device
        self.hparams = data.hparams
        self.data_dir = data.data_dir
        self._passes: dict[int, Features] = {}

    @property
    @abstractmethod
    def featurizer(self) -> Any:
        """The torch module that maps a batch of inputs to features."""

    @property
    @abstractmethod
    def weights_digest(self) -> str:
        """A hash that changes whenever the featurizer's weights do."""

    @cached_property
    def dataset(self) -> Any:
        return self.data.build()

    @cached_property
    def data_digest(self) -> str:
        return job_data.data_digest(self.dataset)

    @cached_property
    def labels(self) -> tuple[np.ndarray, np.ndarray]:
        """Each row's class and domain, with no pass over the images."""
        by_env = [job_data.labels_of(env) for env in self.dataset]
        sizes = [len(labels) for labels in by_env]
        return np.concatenate(by_env), np.repeat(range(len(sizes)), sizes)

    @cached_property
    def origin(self) -> Origin:
        """All that decides the features. A stored file is reused only if it states the same."""
        origin = {
            "weights": self.weights_digest,
            "data": self.data_digest,
            "preprocessing": job_data.preprocessing(self.dataset),
            "input_size": self.hparams.get("timm_input_size"),
        }
        order = listing_order(self.dataset)
        if order:
            origin[LISTING_ORDER] = order
        return origin

    @cached_property
    def digest(self) -> str:
        return origin_digest(self.origin, self.class_balanced)

    def provenance(self) -> Provenance:
        return Provenance(
            checkpoint=self.description,
            sha256=self.weights_digest,
            origin=self.digest,
            data=None if self.data.name in DEALT_AT_RANDOM else self.data_digest,
            fine_tuned=bool(self.seen_domains),
        )

    def inputs(self, augmented: bool) -> Mapping[int, Any]:
        """Give each env's (input, label) pairs. Held-out domains have no augmented copies."""
        if not augmented:
            return dict(enumerate(self.dataset))
        dataset = self.data.build(augment=True)
        if job_data.preprocessing(dataset) == job_data.preprocessing(self.dataset):
            warn(
                f"DomainBed does not augment {self.data.name}, so augmented passes repeat its rows."
            )
        return {env: rows for env, rows in enumerate(dataset) if env not in self.data.test_envs}

    def _extract(self, augmented_pass: int) -> Features:
        """Run the network over the data. Pass 0 is unaugmented."""
        envs = self.inputs(augmented=augmented_pass > 0)
        workers = self.hparams.get("loader_workers")
        with fast_pass(list(envs.values()), self.hparams, augmented_pass, self.device) as batches:
            features = extract(self.featurizer, envs, augmented_pass, workers, self.device, batches)
        return self._named(features)

    def _named(self, features: Features) -> Features:
        """Add the dataset's names of the classes, the domains and the rows."""
        domains = job_data.domain_names(self.dataset)
        row_names = []
        for env in np.unique(features.domain).tolist():
            row_names += job_data.row_names(self.dataset[env], domains[env])
        return replace(
            features,
            class_names=job_data.class_names(self.dataset),
            domain_names=domains,
            row_names=np.array(row_names, object),
        )

    def augmented(self, number: int) -> Features:
        """Give the features of one pass, from memory, from a stored file, or newly extracted."""
        if number not in self._passes:
            origin = {**self.origin, "augmented_pass": number}
            if number and asks_for_fast(self.hparams):  # A plain pass is the same with either.
                origin[LOADER] = FAST
            found = self.cache.get(
                f"{self.name}-{number}", origin, partial(self._extract, number), self.seen_domains
            )
            self._passes[number] = found if found.class_names else self._named(found)
        return self._passes[number]

    def load(self) -> Features:
        return self.augmented(0)

    def discard_features(self, augmented_passes: int) -> None:
        for number in range(augmented_passes + 1):
            self.cache.discard(f"{self.name}-{number}")
