"""Every metric, as a function of what a head said of one split.

A mean over classes covers those that the split holds. An absent class has no recall to average, but
naming it is still an error, and its probability still counts.
"""

import importlib
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np

from dare_domainbed.evaluation.predictions import Predictions, softmax

_CALIBRATION_BINS = 15
# Splits are scored in batches of at most about this size.
_ROWS_AT_ONCE = 100_000
_SPLITS_AT_ONCE = 200

Key = TypeVar("Key")
MetricValue = float | str  # A number, or the reason why there is none.


def _sklearn() -> Any:
    """Import scikit-learn's metrics only now. That takes a second, and accuracy needs none."""
    return importlib.import_module("sklearn.metrics")


def _accuracies(splits: Sequence[Predictions]) -> list[MetricValue]:
    return [split.accuracy() for split in splits]


def _by_class(
    score: str, reduce: Callable[..., Any], splits: Sequence[Predictions]
) -> list[MetricValue]:
    """Give each split's `reduce` of its classes' scores by the scikit-learn function `score`.

    A call takes 5 ms, so all splits go into one, each with class numbers of its own.
    """
    n_classes = 1 + int(max(max(split.labels.max(), split.predicted.max()) for split in splits))
    labels = []
    predicted = []
    counts = []
    for number, split in enumerate(splits):
        pairs, count = np.unique(split.labels * n_classes + split.predicted, return_counts=True)
        labels.append(number * n_classes + pairs // n_classes)
        predicted.append(number * n_classes + pairs % n_classes)
        counts.append(count)
    present = np.unique(np.concatenate(labels))
    scores = getattr(_sklearn(), score)(
        np.concatenate(labels),
        np.concatenate(predicted),
        labels=present,
        average=None,
        sample_weight=np.concatenate(counts),
    )
    split_of_score = present // n_classes
    return [float(reduce(scores[split_of_score == number])) for number in range(len(splits))]


def _auroc(split: Predictions) -> MetricValue:
    """Give the mean area under the ROC curve of each class against the rest."""
    if not split.logits.size:
        return "auroc needs every class's probability, and those were too many to store"
    present = np.unique(split.labels)
    if len(present) < 2:
        return "auroc needs two classes, and a split has only one"
    probabilities = softmax(split.logits)
    areas = []
    for label in present:
        # This is `roc_auc_score`, less the checks that take two thirds of its time.
        false_positives, true_positives, _ = _sklearn().roc_curve(
            split.labels == label, probabilities[:, label], pos_label=True, drop_intermediate=False
        )
        areas.append(_sklearn().auc(false_positives, true_positives))
    return float(np.mean(areas))


def _nll(split: Predictions) -> float:
    """Give the mean negative log of the true class's probability."""
    _, likelihood = split.probabilities
    return _sklearn().log_loss(np.ones_like(split.labels), likelihood.astype(float), labels=[0, 1])


def _ece(split: Predictions) -> float:
    """Give the expected calibration error: the gap between confidence and accuracy, bin by bin."""
    confidence, _ = split.probabilities
    bins = np.ceil(confidence * _CALIBRATION_BINS).astype(int)
    gaps = np.bincount(bins, (split.predicted == split.labels) - confidence)
    return float(np.abs(gaps).sum() / len(bins))


def _of_probabilities(
    score: Callable[[Predictions], MetricValue], splits: Sequence[Predictions]
) -> list[MetricValue]:
    """Give each split's `score`, or a reason where the head has no probabilities."""
    reason = "this metric needs probabilities, and the head has no predict_proba"
    return [score(split) if split.has_probabilities else reason for split in splits]


@dataclass(frozen=True)
class Metric:
    """How a metric is computed, and how it is shown."""

    name: str
    title: str
    function: Callable[[Sequence[Predictions]], Iterable[MetricValue]]
    lower_is_better: bool = False
    scale: int = 100
    decimals: int = 1

    def of(self, splits: Sequence[Predictions]) -> list[MetricValue]:
        """Give each split's value as it is shown, which is NaN for a head that gives NaN."""
        values: list[MetricValue] = [math.nan] * len(splits)
        usable = {}
        for place, split in enumerate(splits):
            confidence, _ = split.probabilities
            if not np.isnan(confidence).any():
                usable[place] = split
        if usable:
            for place, value in zip(usable, self.function(list(usable.values())), strict=True):
                values[place] = value if isinstance(value, str) else self.scale * value
        return values

    def _of_batch(self, batch: dict[Key, Predictions]) -> dict[Key, MetricValue]:
        return dict(zip(batch, self.of(list(batch.values())), strict=True))

    def of_each(self, splits: Iterable[tuple[Key, Predictions | str]]) -> dict[Key, MetricValue]:
        """Score more splits than fit in memory. A reason in the place of one is passed on."""
        values: dict[Key, MetricValue] = {}
        batch: dict[Key, Predictions] = {}
        n_rows = 0
        for key, split in splits:
            if isinstance(split, str):
                values[key] = split
                continue
            batch[key] = split
            n_rows += len(split.labels)
            if n_rows > _ROWS_AT_ONCE or len(batch) == _SPLITS_AT_ONCE:
                values.update(self._of_batch(batch))
                batch.clear()
                n_rows = 0
        values.update(self._of_batch(batch))
        return values


ACCURACY = Metric("accuracy", "Accuracy (%)", _accuracies)
_EVERY = (
    ACCURACY,
    Metric(
        "balanced_accuracy", "Balanced accuracy (%)", partial(_by_class, "recall_score", np.mean)
    ),
    Metric("worst_class", "Worst class's accuracy (%)", partial(_by_class, "recall_score", np.min)),
    Metric("macro_f1", "Macro F1 (%)", partial(_by_class, "f1_score", np.mean)),
    Metric("auroc", "AUROC (%)", partial(_of_probabilities, _auroc)),
    Metric(
        "nll",
        "Negative log-likelihood",
        partial(_of_probabilities, _nll),
        lower_is_better=True,
        scale=1,
        decimals=3,
    ),
    Metric("ece", "Calibration error (%)", partial(_of_probabilities, _ece), lower_is_better=True),
)
METRICS = {metric.name: metric for metric in _EVERY}
