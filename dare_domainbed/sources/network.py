"""What the sources with a network share: a dataset, extraction, and the cache of features."""

from abc import abstractmethod
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from dare_domainbed.data.features import Features
from dare_domainbed.data.kinds import DEALT_AT_RANDOM
from dare_domainbed.evaluation.source import FeatureSource
from dare_domainbed.files import json_digest
from dare_domainbed.host import job_data
from dare_domainbed.host.listing_order import LISTING_ORDER, listing_order
from dare_domainbed.networks.extraction import extract
from dare_domainbed.notices import warn
from dare_domainbed.store.features import FeatureCache, Origin
from dare_domainbed.store.records import Lineage


class NetworkSource(FeatureSource):
    """A network on one of DomainBed's datasets. Everything is loaded on first use."""

    variant: tuple[str, ...] = ()

    def __init__(self, data: job_data.DatasetRecipe, cache: FeatureCache) -> None:
        self.data, self.cache = data, cache
        self.hparams, self.data_dir = data.hparams, data.data_dir
        self._passes: dict[int, Features] = {}

    @property
    @abstractmethod
    def featurizer(self) -> Any: ...

    @property
    @abstractmethod
    def weights_digest(self) -> str: ...

    @cached_property
    def dataset(self) -> Any:
        return self.data.build()

    @cached_property
    def data_digest(self) -> str:
        return job_data.data_digest(self.dataset)

    @cached_property
    def origin(self) -> Origin:
        order = listing_order(self.dataset)
        return {
            "weights": self.weights_digest,
            "data": self.data_digest,
            "preprocessing": job_data.preprocessing(self.dataset),
            "input_size": self.hparams.get("timm_input_size"),
            **({LISTING_ORDER: order} if order else {}),
        }

    @cached_property
    def digest(self) -> str:
        # Heads of release 1 ignored class_balanced, so those must not pass for current.
        return json_digest([self.origin, "class_balanced"] if self.class_balanced else self.origin)

    def lineage(self) -> Lineage:
        return Lineage(
            checkpoint=self.description,
            sha256=self.weights_digest,
            origin=self.digest,
            data=None if self.data.name in DEALT_AT_RANDOM else self.data_digest,
            fine_tuned=bool(self.seen_domains),
        )

    def _extract(self, augmented_pass: int) -> Features:
        envs = dict(enumerate(self.dataset))
        if augmented_pass:
            augmented = self.data.build(augment=True)
            if job_data.preprocessing(augmented) == job_data.preprocessing(self.dataset):
                name = self.data.name
                warn(
                    f"DomainBed does not augment {name}, so augmented passes only repeat its rows."
                )
            envs = {env: augmented[env] for env in envs if env not in self.data.test_envs}
        return extract(self.featurizer, envs, augmented_pass, self.hparams.get("loader_workers"))

    def augmented(self, number: int) -> Features:
        if number not in self._passes:
            origin = {**self.origin, "augmented_pass": number}
            found = self.cache.get(f"{self.name}-{number}", origin, partial(self._extract, number))
            self._passes[number] = replace(found, class_names=job_data.class_names(self.dataset))
        return self._passes[number]

    def load(self) -> Features:
        return self.augmented(0)

    def discard_features(self, augmented_passes: int) -> None:
        for number in range(augmented_passes + 1):
            self.cache.discard(f"{self.name}-{number}")
