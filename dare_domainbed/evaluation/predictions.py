"""What a head says of some rows. Every metric is a function of it."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from dare_domainbed.data.features import Features

if TYPE_CHECKING:  # It imports torch, which the leaderboard does without.
    from dare_domainbed.evaluation.predictors import Predictor


@dataclass(frozen=True)
class Predictions:
    """Logits (rows, classes), beside the rows' true labels."""

    logits: np.ndarray
    labels: np.ndarray

    @classmethod
    def of(cls, predictor: "Predictor", scored: Features) -> "Predictions":
        return cls(predictor.logits(scored.X), scored.y)

    def predicted(self) -> np.ndarray:
        return self.logits.argmax(1)

    def probabilities(self) -> np.ndarray:
        shifted = np.exp(self.logits.astype(np.float64) - self.logits.max(1, keepdims=True))
        return shifted / shifted.sum(1, keepdims=True)

    def accuracy(self) -> float:
        return int((self.predicted() == self.labels).sum()) / len(self.labels)
