"""One record's predictions on each of its splits, from its layer or from its stored arrays."""

from dataclasses import dataclass

import numpy as np

from dare_domainbed.data.features import Features
from dare_domainbed.errors import UserError
from dare_domainbed.evaluation.predictions import Predictions
from dare_domainbed.heads.feature_map import FeatureMap
from dare_domainbed.heads.layer import Arrays
from dare_domainbed.heads.normalizing import Normalizer, normalized
from dare_domainbed.store.job import Job
from dare_domainbed.store.own_outputs import split_key
from dare_domainbed.store.records import Part, Record, accuracy_key

REFIT = "run fit-heads again with a new --output_dir"
# Rounding on another device or in another library flips one prediction, and this share of them.
_FLIPPED_SHARE = 0.005


class ScoredRows:
    """Features, and the rows of each split that a selection rule may read."""

    def __init__(self, features: Features, job: Job) -> None:
        self.features = features
        self.parts = job.holdout(features.domain).scored()
        self._X: dict[tuple[Part, Normalizer | None], np.ndarray] = {}

    def X(self, part: Part, normalizer: Normalizer | None) -> np.ndarray:
        """Give a split's rows. They are kept, since gathering them costs more than a head does."""
        key = (part, normalizer)
        if key not in self._X:
            self._X[key] = normalized(self.features.X[self.parts[part]], normalizer)
        return self._X[key]


@dataclass(frozen=True)
class JobPredictions:
    """One record's rows, and its layer or its stored predictions."""

    record: Record
    rows: ScoredRows
    arrays: Arrays
    normalizer: Normalizer | None = None

    def _logits(self, part: Part) -> np.ndarray:
        """Give a split's logits, with no columns if they were too many to store."""
        arrays = self.arrays
        feature_map = FeatureMap.stored(arrays)
        if feature_map:
            return feature_map.scores(self.rows.X(part, None), arrays["weight"], arrays["bias"])
        if "weight" in arrays:
            with np.errstate(all="ignore"):  # A backbone may have diverged.
                return self.rows.X(part, self.normalizer) @ arrays["weight"].T + arrays["bias"]
        return arrays.get(split_key(part), np.empty((len(self.rows.parts[part]), 0)))

    def _unchecked(self, part: Part) -> Predictions:
        features, arrays = self.rows.features, self.arrays
        key = split_key(part)
        logits = self._logits(part)
        labels = features.y[self.rows.parts[part]]
        found = Predictions(logits, labels, features.class_names, "no_probabilities" not in arrays)
        if not logits.size or f"{key}.predicted" in arrays:
            found.predicted = arrays[f"{key}.predicted"]
        if not logits.size:
            found.probabilities = arrays[f"{key}.confidence"], arrays[f"{key}.likelihood"]
        return found

    def of(self, part: Part) -> Predictions:
        """Give a split's predictions, but only if they have the accuracy that the record has."""
        try:
            found = self._unchecked(part)
            accuracy = found.accuracy()
            n_rows = len(found.probabilities[0])
        except (LookupError, ValueError, ZeroDivisionError) as error:
            raise UserError(f"its stored files do not fit one another; {REFIT}") from error
        # A training job validates on augmented images, so only its test envs can be compared.
        if self.record.source or part[0] in self.record.job.test_envs:
            recorded = self.record.accuracies.get(accuracy_key(*part), accuracy)
            if abs(accuracy - recorded) * n_rows > 1 + _FLIPPED_SHARE * n_rows:
                raise UserError(f"its stored files do not give its recorded accuracy; {REFIT}")
        return found
