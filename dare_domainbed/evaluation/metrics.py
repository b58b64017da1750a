"""Every metric, as a function of what a head said of one split.

A mean over classes covers those that the split holds. An absent class has no recall to average, but
naming it is still an error, and its probability still counts.
"""

import importlib
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import compress
from typing import Any

import numpy as np

from dare_domainbed.evaluation.predictions import Outcomes, softmax

_CALIBRATION_BINS = 15


Value = float | str  # A number, or the reason why there is none.


def _sklearn() -> Any:
    return importlib.import_module("sklearn.metrics")  # It takes a second, and accuracy needs none.


def _over_classes(
    score: str, reduce: Callable[..., Any], splits: Sequence[Outcomes]
) -> list[Value]:
    """Score all splits in one call, each with classes of its own, since a call alone takes 5 ms."""
    width = 1 + int(max(max(one.labels.max(), one.predicted.max()) for one in splits))
    counts = [np.unique(one.labels * width + one.predicted, return_counts=True) for one in splits]
    offsets = width * np.repeat(range(len(splits)), [len(pairs) for pairs, _ in counts])
    pairs, weights = map(np.concatenate, zip(*counts, strict=True))
    labels, predicted = offsets + pairs // width, offsets + pairs % width
    present, function = np.unique(labels), getattr(_sklearn(), score)
    scores = function(labels, predicted, labels=present, average=None, sample_weight=weights)
    return [float(reduce(scores[present // width == at])) for at in range(len(splits))]


def _auroc(of: Outcomes) -> Value:
    if of.logits is None:
        return "auroc needs every class's probability, and those were too many to store"
    if len(present := np.unique(of.labels)) < 2:
        return "auroc needs two classes, and a split has only one"
    probabilities = softmax(of.logits)
    # This is `roc_auc_score`, less the checks that take two thirds of its time.
    curve = partial(_sklearn().roc_curve, pos_label=True, drop_intermediate=False)
    curves = (curve(of.labels == k, probabilities[:, k]) for k in present)
    return float(np.mean([_sklearn().auc(false, true) for false, true, _ in curves]))


def _nll(of: Outcomes) -> float:
    return _sklearn().log_loss(np.ones_like(of.labels), of.likelihood.astype(float), labels=[0, 1])


def _ece(of: Outcomes) -> float:
    bins = np.ceil(of.confidence * _CALIBRATION_BINS).astype(int)
    gaps = np.bincount(bins, (of.predicted == of.labels) - of.confidence)
    return float(np.abs(gaps).sum() / len(bins))


def _of_probabilities(score: Callable[[Outcomes], Value]) -> Callable[..., list[Value]]:
    lack = "this metric needs probabilities, and the head has no predict_proba"
    return lambda splits: [score(one) if one.has_probabilities else lack for one in splits]


@dataclass(frozen=True)
class Metric:
    """How a metric is computed, and how it is shown."""

    title: str
    function: Callable[[Sequence[Outcomes]], Iterable[Value]]
    lower_is_better: bool = False
    scale: int = 100
    decimals: int = 1

    def of(self, splits: Sequence[Outcomes]) -> list[Value]:
        """Give each split's value as it is shown, which is NaN for a head that gives NaN."""
        sound = [not np.isnan(one.confidence).any() for one in splits]
        found = iter(self.function(list(compress(splits, sound))) if any(sound) else ())
        values = (next(found) if is_sound else math.nan for is_sound in sound)
        return [value if isinstance(value, str) else self.scale * value for value in values]


METRICS = {
    "accuracy": Metric("Accuracy (%)", partial(map, Outcomes.accuracy)),
    "balanced_accuracy": Metric(
        "Balanced accuracy (%)", partial(_over_classes, "recall_score", np.mean)
    ),
    "worst_class": Metric(
        "Worst class's accuracy (%)", partial(_over_classes, "recall_score", np.min)
    ),
    "macro_f1": Metric("Macro F1 (%)", partial(_over_classes, "f1_score", np.mean)),
    "auroc": Metric("AUROC (%)", _of_probabilities(_auroc)),
    "nll": Metric(
        "Negative log-likelihood",
        _of_probabilities(_nll),
        lower_is_better=True,
        scale=1,
        decimals=3,
    ),
    "ece": Metric("Calibration error (%)", _of_probabilities(_ece), lower_is_better=True),
}
