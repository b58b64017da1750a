"""What a head says of some rows. Every metric is a function of it."""

from dataclasses import dataclass

import numpy as np

from dare_domainbed.data.features import Features
from dare_domainbed.evaluation.predictors import Predictor


@dataclass(frozen=True)
class Predictions:
    """Logits (rows, classes), beside the rows' true labels."""

    logits: np.ndarray
    labels: np.ndarray

    @classmethod
    def of(cls, predictor: Predictor, scored: Features) -> "Predictions":
        return cls(predictor.logits(scored.X), scored.y)

    def accuracy(self) -> float:
        return int((self.logits.argmax(1) == self.labels).sum()) / len(self.labels)
