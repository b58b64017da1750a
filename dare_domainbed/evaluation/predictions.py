"""What a head says of some rows. Every metric is a function of it."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from dare_domainbed.data.features import Features


class Scorer(Protocol):
    """A layer, or a fitted head."""

    def logits(self, X: np.ndarray) -> np.ndarray:
        """Give (rows, classes) scores, of which the largest is the prediction."""


def softmax(logits: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):  # A diverged network gives NaN or infinity.
        shifted = np.exp(logits.astype(np.float64) - logits.max(1, keepdims=True))
    return shifted / shifted.sum(1, keepdims=True)


@dataclass(frozen=True)
class Outcomes:
    """What the metrics read of each row. Only AUROC needs the logits, which may be too many."""

    labels: np.ndarray
    predicted: np.ndarray
    confidence: np.ndarray
    """The probability of the predicted class."""
    likelihood: np.ndarray
    """The probability of the true class."""
    logits: np.ndarray | None = None
    has_probabilities: bool = True
    """Otherwise only `predicted` means anything."""

    def accuracy(self) -> float:
        return int((self.predicted == self.labels).sum()) / len(self.labels)


@dataclass(frozen=True)
class Predictions:
    """Logits (rows, classes), beside the rows' true labels."""

    logits: np.ndarray
    labels: np.ndarray

    @classmethod
    def of(cls, predictor: Scorer, scored: Features) -> "Predictions":
        return cls(predictor.logits(scored.X), scored.y)

    def predicted(self) -> np.ndarray:
        return self.logits.argmax(1)

    def outcomes(self) -> Outcomes:
        probabilities, rows = softmax(self.logits), np.arange(len(self.labels))
        predicted = self.predicted()
        confidence, likelihood = probabilities[rows, predicted], probabilities[rows, self.labels]
        return Outcomes(self.labels, predicted, confidence, likelihood, self.logits)

    def accuracy(self) -> float:
        return int((self.predicted() == self.labels).sum()) / len(self.labels)
