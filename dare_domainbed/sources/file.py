"""Features that the user has already: no images, and no network."""

from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from dare_domainbed.data.columns import Columns
from dare_domainbed.data.feature_files import FeatureFile, read_features, reread_features
from dare_domainbed.data.features import DATAFRAME, Features
from dare_domainbed.errors import UserError
from dare_domainbed.evaluation.source import FeatureSource
from dare_domainbed.notices import warn, warnings_kept
from dare_domainbed.store.inputs import RecordedInputs
from dare_domainbed.store.records import FEATURES_FILE, Provenance, Record
from dare_domainbed.store.results import jobs_in

if TYPE_CHECKING:
    import pandas as pd

_NOTHING_STATED = Columns()


class FileSource(FeatureSource):
    """Its heads are known by its content, so a moved file keeps them and an edited one does not."""

    def __init__(
        self,
        data: "Path | pd.DataFrame",
        columns: Columns = _NOTHING_STATED,
        to_compare: bool = True,
        *,
        sweep: Path | None = None,
    ) -> None:
        """Read and check `data`. If `sweep` has heads on it, it is read as it was for them."""
        self.columns = columns
        self.description = self.dataset = DATAFRAME
        if isinstance(data, Path):
            self.description = str(data.absolute())
            self.dataset = data.resolve().name if data.is_dir() else data.stem
        with warnings_kept() as self._warnings:
            if isinstance(data, Path) and sweep:
                self.file = self._read_for_sweep(data, sweep)
            else:
                self.file = read_features(data, columns, to_compare)
        for warning in self._warnings:
            warn(warning)
        self.seen_domains = self.file.seen_domains or ()
        if self.file.seen_domains is None and not to_compare:  # It may have seen any of them.
            self.seen_domains = range(len(self.features.domain_names))
        # A layer on an encoded table does not take the file's own columns.
        self.can_be_reread = self.features.categories is None

    def _is_namesake(self, head: Record) -> bool:
        """Say whether a head was fitted on a features file of this name."""
        is_of_a_file = head.source is not None and head.source.backbone == FEATURES_FILE
        return is_of_a_file and head.job.dataset == self.dataset

    def _stored_digests(self, sweep: Path) -> set[str]:
        """Give the digests of the sweep's heads that had this file's name and these options."""
        digests = set()
        for result in jobs_in(sweep):
            source = result.last.source
            if source and self._is_namesake(result.last) and source.columns == self.columns:
                digests.add(source.origin or "")
        return digests

    def _read_for_sweep(self, path: Path, sweep: Path) -> FeatureFile:
        """Read a file by today's rules, unless the sweep's heads had it by earlier ones."""
        stored = self._stored_digests(sweep)
        try:
            file = read_features(path, self.columns)
        except UserError as refusal:
            features = reread_features(path, self.columns, *stored) if stored else None
            if features is None:
                raise
            warn(f"{sweep} goes on with the file that its heads had, but: {refusal}")
            return FeatureFile(features)
        if not stored or file.features.digest() in stored:
            return file
        features = reread_features(path, self.columns, *stored)
        if features is None:  # The file was edited.
            return file
        self._warnings.clear()
        warn(
            f"{sweep} goes on with {path} as an earlier release read it, with every column and "
            "value that its heads had. For today's reading, fit into a new output_dir."
        )
        return FeatureFile(features)

    def load(self) -> Features:
        return self.file.features

    @property
    def name(self) -> str:
        return self.digest

    @property
    def folder_keys(self) -> tuple[str, ...]:
        return (self.digest,)

    def outdates(self, head: Record) -> bool:
        return self._is_namesake(head) and (head.source or Provenance()).origin != self.digest

    def require_known_network(self, flag: str) -> None:
        """Refuse one of our files that does not say which domains may be held out."""
        if self.file.seen_domains is None:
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
