"""Every metric, as a function of predictions.

A mean over classes covers those that the split holds. An absent class has no recall to average, but
naming it is still an error, and its probability still counts.
"""

import importlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from dare_domainbed.evaluation.predictions import Predictions

_CALIBRATION_BINS = 15


def _sklearn() -> Any:
    return importlib.import_module("sklearn.metrics")  # It takes a second, and accuracy needs none.


def _by_class(score: str, of: Predictions) -> np.ndarray:
    function = getattr(_sklearn(), score)
    return function(of.labels, of.predicted(), labels=np.unique(of.labels), average=None)


def _auroc(of: Predictions) -> float:
    present, probabilities = np.unique(of.labels), of.probabilities()
    if len(present) < 2:
        return math.nan
    return float(
        np.mean([_sklearn().roc_auc_score(of.labels == k, probabilities[:, k]) for k in present])
    )


def _nll(of: Predictions) -> float:
    return _sklearn().log_loss(of.labels, of.probabilities(), labels=np.arange(of.logits.shape[1]))


def _ece(of: Predictions) -> float:
    confidence = of.probabilities().max(1)
    bins = np.ceil(confidence * _CALIBRATION_BINS).astype(int)
    return np.abs(np.bincount(bins, (of.predicted() == of.labels) - confidence)).sum() / len(bins)


@dataclass(frozen=True)
class Metric:
    """How a metric is computed, and how it is shown."""

    title: str
    function: Callable[[Predictions], float]
    lower_is_better: bool = False
    scale: int = 100
    decimals: int = 1

    def __call__(self, predictions: Predictions) -> float:
        """Give NaN where it is not defined."""
        return (
            float(self.function(predictions)) if np.isfinite(predictions.logits).all() else math.nan
        )


METRICS = {
    "accuracy": Metric("Accuracy (%)", Predictions.accuracy),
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
