"""What a head says of some rows. Every metric is a function of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np

from dare_domainbed.data.features import Features


class Scorer(Protocol):
    """A layer, or a fitted head."""

    def logits(self, X: np.ndarray) -> np.ndarray:
        """Give (rows, classes) scores, of which the largest is the prediction."""


def softmax(logits: np.ndarray) -> np.ndarray:
    """Give each row's probabilities, in float64."""
    with np.errstate(invalid="ignore"):  # A diverged network gives NaN or infinity.
        shifted = np.exp(logits.astype(np.float64) - logits.max(1, keepdims=True))
    return shifted / shifted.sum(1, keepdims=True)


@dataclass
class Predictions:
    """Logits (rows, classes), beside the rows' true labels.

    Where logits were too many to store, they have no columns, and the two cached properties are
    set to what was stored in their place. Only AUROC needs more.
    """

    logits: np.ndarray
    labels: np.ndarray
    class_names: Sequence[str] = ()
    has_probabilities: bool = True
    """Otherwise only `predicted` means anything."""

    @classmethod
    def of(cls, predictor: Scorer, scored: Features) -> "Predictions":
        """Ask a layer or a fitted head about the `scored` rows."""
        if not hasattr(predictor, "answers"):
            return cls(predictor.logits(scored.X), scored.y)
        logits, predicted = predictor.answers(scored.X)
        predictions = cls(logits, scored.y)
        predictions.predicted = predicted  # A head with a threshold may not name its likeliest.
        return predictions

    @cached_property
    def predicted(self) -> np.ndarray:
        """Each row's predicted class."""
        return self.logits.argmax(1)

    @cached_property
    def probabilities(self) -> tuple[np.ndarray, np.ndarray]:
        """Each row's probability of the predicted class, and that of the true one."""
        by_class = softmax(self.logits)
        rows = np.arange(len(self.labels))
        return by_class[rows, self.predicted], by_class[rows, self.labels]

    def accuracy(self) -> float:
        """Give the share of the rows whose predicted class is the true one."""
        return int((self.predicted == self.labels).sum()) / len(self.labels)
