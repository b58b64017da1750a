"""Every metric, as a function of what a head said of one split.

A mean over classes covers those that the split holds. An absent class has no recall to average, but
naming it is still an error, and its probability still counts.
"""

import importlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from dare_domainbed.evaluation.predictions import Outcomes, softmax

_CALIBRATION_BINS = 15


class Undefined(ValueError):
    """A metric has no value on a split. The message says why."""


def _sklearn() -> Any:
    return importlib.import_module("sklearn.metrics")  # It takes a second, and accuracy needs none.


def _by_class(score: str, of: Outcomes) -> np.ndarray:
    function = getattr(_sklearn(), score)
    return function(of.labels, of.predicted, labels=np.unique(of.labels), average=None)


def _auroc(of: Outcomes) -> float:
    if of.logits is None:
        raise Undefined("auroc needs every class's probability, and those were too many to store")
    if len(present := np.unique(of.labels)) < 2:
        raise Undefined("auroc needs two classes, and a split has only one")
    probabilities = softmax(of.logits)
    areas = [_sklearn().roc_auc_score(of.labels == k, probabilities[:, k]) for k in present]
    return float(np.mean(areas))


def _nll(of: Outcomes) -> float:
    return _sklearn().log_loss(np.ones_like(of.labels), of.likelihood.astype(float), labels=[0, 1])


def _ece(of: Outcomes) -> float:
    bins = np.ceil(of.confidence * _CALIBRATION_BINS).astype(int)
    return np.abs(np.bincount(bins, (of.predicted == of.labels) - of.confidence)).sum() / len(bins)


@dataclass(frozen=True)
class Metric:
    """How a metric is computed, and how it is shown."""

    title: str
    function: Callable[[Outcomes], float]
    lower_is_better: bool = False
    scale: int = 100
    decimals: int = 1

    def __call__(self, outcomes: Outcomes) -> float:
        """Give NaN for a head that gives NaN."""
        return math.nan if np.isnan(outcomes.confidence).any() else float(self.function(outcomes))


METRICS = {
    "accuracy": Metric("Accuracy (%)", Outcomes.accuracy),
    "balanced_accuracy": Metric(
        "Balanced accuracy (%)", lambda of: _by_class("recall_score", of).mean()
    ),
    "worst_class": Metric(
        "Worst class's accuracy (%)", lambda of: _by_class("recall_score", of).min()
    ),
    "macro_f1": Metric("Macro F1 (%)", lambda of: _by_class("f1_score", of).mean()),
    "auroc": Metric("AUROC (%)", _auroc),
    "nll": Metric("Negative log-likelihood", _nll, lower_is_better=True, scale=1, decimals=3),
    "ece": Metric("Calibration error (%)", _ece, lower_is_better=True),
}
