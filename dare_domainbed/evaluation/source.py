"""What every source of features tells about itself."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from types import MappingProxyType

import numpy as np

from dare_domainbed.data.features import Features
from dare_domainbed.errors import UserError
from dare_domainbed.files import json_digest
from dare_domainbed.store.inputs import RecordedInputs
from dare_domainbed.store.job import Hparams
from dare_domainbed.store.records import Provenance, Record


class FeatureSource(ABC):
    """Where features come from. A subclass gives `description`, `seen_domains` and `load`."""

    description: str
    seen_domains: Collection[int]
    """The domains whose rows, labelled or not, shaped the features."""

    can_be_reread: bool = False
    """Whether the leaderboard can find the features again. If not, heads store their logits."""

    # What its heads' records inherit from the job that trained it, if one did.
    hparams: Hparams = MappingProxyType({})
    data_dir: Path | None = None
    step: int = 0
    epoch: float = 0

    @abstractmethod
    def load(self) -> Features:
        """Give the features of every row, in the dataset's order."""

    @cached_property
    def features(self) -> Features:
        """The features of every row, loaded once."""
        return self.load()

    @cached_property
    def labels(self) -> tuple[np.ndarray, np.ndarray]:
        """Each row's class and domain."""
        return self.features.y, self.features.domain

    def augmented(self, number: int) -> Features:
        """Give an augmented copy of the rows of every domain that heads may train on."""
        raise UserError(f"{self.description} has no images, so it has no augmented passes.")

    def discard_features(self, augmented_passes: int) -> None:  # noqa: B027
        """Remove the files in which the features were kept, if there are any."""

    @property
    def class_balanced(self) -> bool:
        """Whether heads must weigh each domain's classes equally, as its job's batches did."""
        return bool(self.hparams.get("class_balanced"))

    @property
    def row_prefix(self) -> str:
        """What stands before a head's name on the leaderboard, such as `CORAL+`."""
        return ""

    @property
    def name(self) -> str:
        """The name of the source's files."""
        return json_digest(self.description)

    @property
    def folder_keys(self) -> tuple[str, ...]:
        """What tells its heads' folders from those of another source that serves the same jobs."""
        return (self.description,)

    @cached_property
    def digest(self) -> str:
        """A hash that changes whenever the features would, so that heads are fitted again."""
        return self.features.digest()

    def provenance(self) -> Provenance:
        """Give what a head's record says of where its features came from."""
        return Provenance(
            backbone=self.description,
            checkpoint=self.description,
            origin=self.digest,
            fine_tuned=bool(self.seen_domains),
            weights="none",
        )

    def outdates(self, head: Record) -> bool:
        """Say whether a stored head was fitted on this source as it was before some change."""
        return False

    @cached_property
    def recorded_inputs(self) -> RecordedInputs:
        """What a head's record says of the data."""
        sizes = np.bincount(self.features.domain).tolist()
        return RecordedInputs(tuple(self.features.domain_names), tuple(sizes), data=self.digest)


@dataclass
class GivenFeatures(FeatureSource):
    """Features that are in memory already."""

    given: Features
    seen_domains: Collection[int]
    description: str = "the features"

    def load(self) -> Features:
        return self.given
