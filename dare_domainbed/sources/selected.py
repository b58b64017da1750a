"""The network of a finished job at the step that its training domains select."""

from contextlib import suppress
from pathlib import Path

import msgspec

from dare_domainbed.data.features import Features
from dare_domainbed.errors import UserError
from dare_domainbed.sources.checkpoint import CheckpointSource
from dare_domainbed.store import own_outputs
from dare_domainbed.store.features import FeatureCache
from dare_domainbed.store.records import Provenance


class SelectedSource(CheckpointSource):
    """The step that the training domains chose. Its heads are paired with the job's own row."""

    weights = "selected"
    _last_logits: Path | None = None

    def provenance(self) -> Provenance:
        return msgspec.structs.replace(super().provenance(), step=self.record.step)

    def _extract(self, augmented_pass: int) -> Features:
        features = super()._extract(augmented_pass)
        if self.cache.sweep and not augmented_pass and self.record is not self.result.last:
            with suppress(UserError):  # The last step may be gone or damaged. No head needs it.
                self._keep_last_logits(self.cache.sweep)
        return features

    def _keep_last_logits(self, sweep: Path) -> None:
        """Store the last step's logits. The oracle reports that step, and no head stands on it."""
        last = CheckpointSource(self.result, self.data_dir, FeatureCache(), device=self.device)
        last.dataset = self.dataset
        test_envs = self.record.job.test_envs
        scored = [(env, split) for env, split in self.splits if split == "out" or env in test_envs]
        logits = {}
        for part, predictions in last.predict(last.trained, scored).items():
            logits[own_outputs.split_key(part)] = predictions.logits
        self._last_logits = own_outputs.path_of(sweep, last.weights_digest, "logits")
        own_outputs.save(self._last_logits, logits)

    def discard_features(self, augmented_passes: int) -> None:
        super().discard_features(augmented_passes)
        if self._last_logits:  # Their labels were in the feature file.
            self._last_logits.unlink(missing_ok=True)
