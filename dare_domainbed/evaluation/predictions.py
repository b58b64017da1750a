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
        if not hasattr(predictor, "answers"):
            return cls(predictor.logits(scored.X), scored.y)
        logits, predicted = predictor.answers(scored.X)
        (found := cls(logits, scored.y)).predicted = predicted
        return found

    @cached_property
    def predicted(self) -> np.ndarray:
        return self.logits.argmax(1)

    @cached_property
    def probabilities(self) -> tuple[np.ndarray, np.ndarray]:
        """Each row's probability of the predicted class, and that of the true one."""
        every, rows = softmax(self.logits), np.arange(len(self.labels))
        return every[rows, self.predicted], every[rows, self.labels]

    def accuracy(self) -> float:
        return int((self.predicted == self.labels).sum()) / len(self.labels)
