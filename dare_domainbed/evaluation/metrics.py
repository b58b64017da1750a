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
from typing import Any, TypeVar

import numpy as np

from dare_domainbed.evaluation.predictions import Predictions, softmax

_CALIBRATION_BINS = 15
_ROWS_AT_ONCE, _SPLITS_AT_ONCE = 100_000, 200

Key = TypeVar("Key")
Value = float | str  # A number, or the reason why there is none.


def _sklearn() -> Any:
    return importlib.import_module("sklearn.metrics")  # It takes a second, and accuracy needs none.


def _by_class(score: str, reduce: Callable[..., Any], splits: Sequence[Predictions]) -> list[Value]:
    """Score all splits in one call, each with classes of its own, since a call alone takes 5 ms."""
    width = 1 + int(max(max(one.labels.max(), one.predicted.max()) for one in splits))
    counts = [np.unique(one.labels * width + one.predicted, return_counts=True) for one in splits]
    offsets = width * np.repeat(range(len(splits)), [len(pairs) for pairs, _ in counts])
    pairs, weights = map(np.concatenate, zip(*counts, strict=True))
    labels, predicted = offsets + pairs // width, offsets + pairs % width
    present, function = np.unique(labels), getattr(_sklearn(), score)
    scores = function(labels, predicted, labels=present, average=None, sample_weight=weights)
    return [float(reduce(scores[present // width == at])) for at in range(len(splits))]


def _auroc(of: Predictions) -> Value:
    if not of.logits.size:
        return "auroc needs every class's probability, and those were too many to store"
    if len(present := np.unique(of.labels)) < 2:
        return "auroc needs two classes, and a split has only one"
    probabilities = softmax(of.logits)
    # This is `roc_auc_score`, less the checks that take two thirds of its time.
    curve = partial(_sklearn().roc_curve, pos_label=True, drop_intermediate=False)
    curves = (curve(of.labels == k, probabilities[:, k]) for k in present)
    return float(np.mean([_sklearn().auc(false, true) for false, true, _ in curves]))


def _nll(of: Predictions) -> float:
    _, likelihood = of.probabilities
    return _sklearn().log_loss(np.ones_like(of.labels), likelihood.astype(float), labels=[0, 1])


def _ece(of: Predictions) -> float:
    confidence, _ = of.probabilities
    bins = np.ceil(confidence * _CALIBRATION_BINS).astype(int)
    gaps = np.bincount(bins, (of.predicted == of.labels) - confidence)
    return float(np.abs(gaps).sum() / len(bins))


def _of_probabilities(score: Callable[[Predictions], Value]) -> Callable[..., list[Value]]:
    lack = "this metric needs probabilities, and the head has no predict_proba"
    return lambda splits: [score(one) if one.has_probabilities else lack for one in splits]


@dataclass(frozen=True)
class Metric:
    """How a metric is computed, and how it is shown."""

    name: str
    title: str
    function: Callable[[Sequence[Predictions]], Iterable[Value]]
    lower_is_better: bool = False
    scale: int = 100
    decimals: int = 1

    def of(self, splits: Sequence[Predictions]) -> list[Value]:
        """Give each split's value as it is shown, which is NaN for a head that gives NaN."""
        sound = [not np.isnan(one.probabilities[0]).any() for one in splits]
        found = iter(self.function(list(compress(splits, sound))) if any(sound) else ())
        values = (next(found) if is_sound else math.nan for is_sound in sound)
        return [value if isinstance(value, str) else self.scale * value for value in values]

    def of_each(self, splits: Iterable[tuple[Key, Predictions | str]]) -> dict[Key, Value]:
        """Score more splits than fit in memory. A reason in the place of one is passed on."""
        values: dict[Key, Value] = {}
        batch: dict[Key, Predictions] = {}
        for key, split in splits:
            if isinstance(split, str):
                values[key] = split
                continue
            batch[key] = split
            n_rows = sum(len(one.labels) for one in batch.values())
            if n_rows > _ROWS_AT_ONCE or len(batch) == _SPLITS_AT_ONCE:
                values.update(zip(batch, self.of(list(batch.values())), strict=True))
                batch.clear()
        return values | dict(zip(batch, self.of(list(batch.values())), strict=True))


ACCURACY = Metric("accuracy", "Accuracy (%)", partial(map, Predictions.accuracy))
_EVERY = (
    ACCURACY,
    Metric(
        "balanced_accuracy", "Balanced accuracy (%)", partial(_by_class, "recall_score", np.mean)
    ),
    Metric("worst_class", "Worst class's accuracy (%)", partial(_by_class, "recall_score", np.min)),
    Metric("macro_f1", "Macro F1 (%)", partial(_by_class, "f1_score", np.mean)),
    Metric("auroc", "AUROC (%)", _of_probabilities(_auroc)),
    Metric(
        "nll",
        "Negative log-likelihood",
        _of_probabilities(_nll),
        lower_is_better=True,
        scale=1,
        decimals=3,
    ),
    Metric("ece", "Calibration error (%)", _of_probabilities(_ece), lower_is_better=True),
)
METRICS = {metric.name: metric for metric in _EVERY}
