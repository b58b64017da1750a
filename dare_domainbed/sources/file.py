"""Features that the user has already: no images, and no network."""

from functools import cached_property
from pathlib import Path

import msgspec

from dare_domainbed.data.columns import Columns
from dare_domainbed.data.feature_files import read_features
from dare_domainbed.data.features import Features
from dare_domainbed.errors import UserError
from dare_domainbed.evaluation.source import FeatureSource
from dare_domainbed.notices import warnings_noted
from dare_domainbed.store.inputs import RecordedInputs
from dare_domainbed.store.records import FEATURES_FILE, Provenance, Record


class FileSource(FeatureSource):
    """Its heads are known by its content, so a moved file keeps them and an edited one does not."""

    def __init__(
        self,
        path: Path,
        columns: Columns = Columns(),  # noqa: B008
        to_compare: bool = True,
        *,
        sweep: Path | None = None,
    ) -> None:
        self.sweep = sweep
        self.columns, self.description = columns, str(path.absolute())
        with warnings_noted() as self._warnings:
            self._file = read_features(path, columns, to_compare)
        self.dataset = path.resolve().name if path.is_dir() else path.stem
        self.seen_domains, self.n_unnamed = self._file.seen_domains or (), self._file.n_unnamed
        if self._file.seen_domains is None and not to_compare:  # It may have seen any of them.
            self.seen_domains = range(len(self.features.domain_names))
        # A layer on an encoded table does not take the file's own columns.
        self.can_be_reread = self.features.categories is None

    def load(self) -> Features:
        return self._file.features

    @property
    def name(self) -> str:
        return self.digest

    @property
    def folder_keys(self) -> tuple[str, ...]:
        return (self.digest,)

    def outdates(self, head: Record) -> bool:
        known = head.source or Provenance()
        is_namesake = known.backbone == FEATURES_FILE and head.job.dataset == self.dataset
        return is_namesake and known.origin != self.digest

    def require_known_network(self, flag: str) -> None:
        if self._file.seen_domains is None:
            raise UserError(
                f"{self.description} does not say which domains its network was trained on. Name "
                f"those that it never saw in {flag}."
            )

    def provenance(self) -> Provenance:
        return msgspec.structs.replace(
            super().provenance(), backbone=FEATURES_FILE, data=self.digest, columns=self.columns
        )

    @cached_property
    def recorded_inputs(self) -> RecordedInputs:
        return msgspec.structs.replace(super().recorded_inputs, warnings=tuple(self._warnings))
