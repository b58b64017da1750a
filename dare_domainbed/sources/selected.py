"""A job's network at the step that the training domains' validation chose."""

from pathlib import Path

import msgspec

from dare_domainbed.sources.checkpoint import CheckpointSource
from dare_domainbed.store import checkpoint_files
from dare_domainbed.store.features import FeatureCache
from dare_domainbed.store.records import Provenance
from dare_domainbed.store.results import JobResult


class SelectedSource(CheckpointSource):
    """Its heads are paired with the job's own row under training-domain selection."""

    weights = "selected"

    @classmethod
    def of_result(
        cls, result: JobResult, data_dir: Path | None, cache: FeatureCache, *variant: str
    ) -> "SelectedSource":
        [path] = checkpoint_files.files_of(result, cls.weights)
        source = cls(checkpoint_files.selected(result.records), path, data_dir, cache, variant)
        source.step = result.last.step
        return source

    def provenance(self) -> Provenance:
        return msgspec.structs.replace(super().provenance(), step=self.record.step)
