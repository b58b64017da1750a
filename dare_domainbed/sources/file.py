"""Features that the user has already: no images, and no network."""

from pathlib import Path

import msgspec

from dare_domainbed.data.feature_files import read_features
from dare_domainbed.data.features import Features
from dare_domainbed.evaluation.source import FeatureSource
from dare_domainbed.notices import warnings_noted
from dare_domainbed.store.inputs import Inputs
from dare_domainbed.store.records import FEATURES_FILE, Lineage, Record


class FileSource(FeatureSource):
    """Its heads are known by its content, so a moved file keeps them and an edited one does not."""

    can_be_reread = True

    def __init__(self, path: Path) -> None:
        with warnings_noted() as self._warnings:
            self.description, self._file = str(path.absolute()), read_features(path)
        self.dataset = path.resolve().name if path.is_dir() else path.stem
        self.seen_domains = self._file.seen_domains

    def load(self) -> Features:
        return self._file.features

    @property
    def name(self) -> str:
        return self.digest

    @property
    def variant(self) -> tuple[str, ...]:
        return (self.digest,)

    def outdates(self, head: Record) -> bool:
        assert head.source
        return head.source.checkpoint == self.description and head.source.origin != self.digest

    def unseen_envs(self) -> list[int]:
        return [e for e in range(len(self.features.domain_names)) if e not in self.seen_domains]

    def lineage(self) -> Lineage:
        return msgspec.structs.replace(super().lineage(), backbone=FEATURES_FILE, data=self.digest)

    def recorded_inputs(self) -> Inputs:
        return msgspec.structs.replace(super().recorded_inputs(), warnings=tuple(self._warnings))
