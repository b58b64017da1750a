"""What our classifiers share: scikit-learn's protocol, and fitting many of them together."""

import copy
from collections.abc import Hashable, Sequence
from typing import Any, ClassVar, TypeVar

import numpy as np
from scipy.special import expit, softmax
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.validation import check_consistent_length, check_is_fitted

from dare_domainbed.heads.contract import FitInfo, TrainingData
from dare_domainbed.heads.feature_map import FeatureMap
from dare_domainbed.heads.layer import Layer, LayerConfig, for_each_class
from dare_domainbed.heads.normalizing import normalized
from dare_domainbed.heads.training_set import TrainingSet
from dare_domainbed.heads.validation import (
    FIT_REQUESTS,
    are_usual,
    as_labels,
    check_class_weight,
    check_count,
    check_features,
    check_flag,
    check_number,
    to_numpy,
)

Head = TypeVar("Head", bound="LinearClassifier")


class LinearClassifier(ClassifierMixin, BaseEstimator):
    """A head that is one linear layer once fitted, on the rows that `normalizer_` gives."""

    __metadata_request__fit: ClassVar = FIT_REQUESTS

    tol: float
    max_iter: int
    device: Any
    class_weight: Any
    check_labels: bool
    normalize = False
    normalizer_: Any = None

    def check_params(self) -> None:
        check_number("tol", self.tol, 1e-30, 1e30)
        check_count("max_iter", self.max_iter)
        check_flag("normalize", self.normalize)
        check_flag("check_labels", self.check_labels)
        check_class_weight(self.class_weight)

    def _batch_key(self) -> Hashable:
        """Heads of one class with equal keys are fitted together."""
        return None

    @classmethod
    def _fit_batch(cls, heads: Sequence[Any], data: TrainingSet) -> None:
        raise NotImplementedError

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "coef_")

    def fit(
        self: Head, X: Any, y: Any, sample_domain: Any = None, sample_weight: Any = None
    ) -> Head:
        """Fit on features `X`, labels `y` and each row's domain (one domain if None).

        A whole-number `sample_weight` counts as that many copies of its row.
        """
        _fit_together([self], TrainingData(X, y, sample_domain, sample_weight))
        return self

    @classmethod
    def fit_batch(cls, heads: Sequence["LinearClassifier"], data: TrainingData) -> None:
        """Fit several of this package's classifiers, which share decompositions and products."""
        _fit_together(heads, data)

    @property
    def fit_info_(self) -> FitInfo:
        return FitInfo(self.converged_)

    def to_layer(self) -> Layer:
        """Give this head as data alone, with a row for each of `classes_`."""
        if isinstance(self.normalizer_, FeatureMap):
            return Layer(*self._layer(), feature_map=self.normalizer_)
        return Layer(*self._layer(), LayerConfig(self.normalizer_))

    def decision_function(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        X = check_features(self, X)
        if isinstance(self.normalizer_, FeatureMap):
            scores = self.normalizer_.scores(X, self.coef_, self.intercept_)
        else:
            scores = normalized(X, self.normalizer_) @ self.coef_.T + self.intercept_
        return scores[:, 0] if len(self.classes_) == 2 else scores

    def _layer(self) -> tuple[np.ndarray, np.ndarray]:
        return for_each_class(self.coef_), for_each_class(self.intercept_)

    def _set_layer(self, weight: np.ndarray, bias: np.ndarray) -> None:
        self.coef_, self.intercept_ = (
            np.diff(part, axis=0) if len(part) == 2 else part for part in (weight, bias)
        )

    def predict_proba(self, X: Any) -> np.ndarray:
        scores = self.decision_function(X)
        return expit(np.stack([-scores, scores], 1)) if scores.ndim == 1 else softmax(scores, 1)

    def predict(self, X: Any) -> np.ndarray:
        scores = self.decision_function(X)
        return self.classes_[(scores > 0).astype(int) if scores.ndim == 1 else scores.argmax(1)]

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Give the accuracy on `X` and `y`."""
        check_is_fitted(self)
        y, sample_weight = np.asarray(as_labels(y)), to_numpy(sample_weight)
        if are_usual(y) or are_usual(self.classes_):
            return super().score(X, y, sample_weight)
        check_consistent_length(predicted := self.predict(X), y.ravel())
        return float(np.average(predicted == y.ravel(), weights=sample_weight))


def _checking(head: LinearClassifier) -> Hashable:
    return "checked", str(head.device), bool(head.check_labels)


def _preparation(head: LinearClassifier) -> Hashable:
    return "prepared", bool(head.normalize), repr(head.class_weight)


def _prepared(data: TrainingSet, head: LinearClassifier) -> TrainingSet:
    """Give the rows as this head weighs and normalizes them."""
    if not head.normalize and head.class_weight is None:
        return data
    if (key := _preparation(head)) not in data.shared:
        weighted = data if head.class_weight is None else data.class_weighted(head.class_weight)
        data.shared[key] = weighted.normalized() if head.normalize else weighted
    return data.shared[key]


def _training_set(head: LinearClassifier, data: TrainingData) -> tuple[TrainingSet, dict[str, Any]]:
    """Check and decompose the rows once for each device. Give also what scikit-learn notes of X."""
    if (key := _checking(head)) not in data.shared:
        checked = TrainingSet.of(head, data.X, data.y, data.sample_domain, data.sample_weight)
        names = ("n_features_in_", "feature_names_in_")
        data.shared[key] = checked, {k: v for k, v in vars(head).items() if k in names}
    return data.shared[key]


def _fit_together(heads: Sequence[LinearClassifier], data: TrainingData) -> None:
    # Work on copies, so that a refused or interrupted fit leaves every head as it was.
    drafts = [copy.copy(head) for head in heads]
    batches: dict[object, list[LinearClassifier]] = {}
    for draft in drafts:
        draft.check_params()
        key = type(draft), _checking(draft), draft._batch_key(), _preparation(draft)
        batches.setdefault(key, []).append(draft)
    for batch in batches.values():
        checked, seen = _training_set(batch[0], data)
        prepared = _prepared(checked, batch[0])
        for draft in batch:
            draft.__dict__.pop("feature_names_in_", None)
            draft.__dict__.update(seen, normalizer_=prepared.normalizer)
        batch[0]._fit_batch(batch, prepared)
    for head, draft in zip(heads, drafts, strict=True):
        head.__dict__ = draft.__dict__
