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
    are_numbers_or_text,
    as_labels,
    check_class_weight,
    check_count,
    check_features,
    check_flag,
    check_number,
    to_numpy,
)

Classifier = TypeVar("Classifier", bound="LinearClassifier")

# What scikit-learn's check of `X` notes on an estimator.
_ATTRIBUTES_OF_X = ("n_features_in_", "feature_names_in_")


class LinearClassifier(ClassifierMixin, BaseEstimator):
    """A head that is one linear layer once fitted, on the rows that `normalizer_` gives."""

    __metadata_request__fit: ClassVar = FIT_REQUESTS

    tol: float
    max_iter: int
    device: Any
    class_weight: Any
    check_labels: bool
    coef_: np.ndarray
    intercept_: np.ndarray
    normalize = False
    normalizer_: Any = None

    def check_params(self) -> None:
        """Raise a `ValueError` for an argument that no data could be fitted with."""
        check_number("tol", self.tol, 1e-30, 1e30)
        check_count("max_iter", self.max_iter)
        check_flag("normalize", self.normalize)
        check_flag("check_labels", self.check_labels)
        check_class_weight(self.class_weight)

    def _batch_key(self) -> Hashable:
        """Give a key. Heads of one class with equal keys are fitted together."""
        return None

    @classmethod
    def _fit_batch(cls, heads: Sequence[Any], data: TrainingSet) -> None:
        """Fit heads that have one key, on rows that are checked, weighted and normalized."""
        raise NotImplementedError

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "coef_")

    def fit(
        self: Classifier, X: Any, y: Any, sample_domain: Any = None, sample_weight: Any = None
    ) -> Classifier:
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
        weight, bias = self._layer()
        if isinstance(self.normalizer_, FeatureMap):
            return Layer(weight, bias, feature_map=self.normalizer_)
        return Layer(weight, bias, LayerConfig(self.normalizer_))

    def _layer(self) -> tuple[np.ndarray, np.ndarray]:
        """Give the weight and the bias, with a row for each class."""
        return for_each_class(self.coef_), for_each_class(self.intercept_)

    def _set_layer(self, weight: np.ndarray, bias: np.ndarray) -> None:
        """Keep a layer as scikit-learn does, with one row for two classes."""
        if len(weight) == 2:
            weight = np.diff(weight, axis=0)
            bias = np.diff(bias)
        self.coef_ = weight
        self.intercept_ = bias

    def decision_function(self, X: Any) -> np.ndarray:
        """Give each class's logit. For two classes, give the second's less the first's."""
        check_is_fitted(self)
        X = check_features(self, X)
        if isinstance(self.normalizer_, FeatureMap):
            scores = self.normalizer_.scores(X, self.coef_, self.intercept_)
        else:
            scores = normalized(X, self.normalizer_) @ self.coef_.T + self.intercept_
        return scores[:, 0] if len(self.classes_) == 2 else scores

    def predict_proba(self, X: Any) -> np.ndarray:
        """Give each row's probability of each of `classes_`."""
        scores = self.decision_function(X)
        if scores.ndim == 1:
            return expit(np.stack([-scores, scores], 1))
        return softmax(scores, 1)

    def predict(self, X: Any) -> np.ndarray:
        """Give each row's likeliest class."""
        scores = self.decision_function(X)
        if scores.ndim == 1:
            return self.classes_[(scores > 0).astype(int)]
        return self.classes_[scores.argmax(1)]

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Give the accuracy on `X` and `y`."""
        check_is_fitted(self)
        y = np.asarray(as_labels(y))
        sample_weight = to_numpy(sample_weight)
        if are_numbers_or_text(y) or are_numbers_or_text(self.classes_):
            return super().score(X, y, sample_weight)
        predicted = self.predict(X)
        check_consistent_length(predicted, y.ravel())
        return float(np.average(predicted == y.ravel(), weights=sample_weight))


def _checking_key(head: LinearClassifier) -> Hashable:
    """Give a key that is equal for heads that can share one checked copy of the data."""
    return "checked", str(head.device), bool(head.check_labels)


def _preparation_key(head: LinearClassifier) -> Hashable:
    """Give a key that is equal for heads that weigh and normalize the rows alike."""
    return "prepared", bool(head.normalize), repr(head.class_weight)


def _checked(head: LinearClassifier, data: TrainingData) -> tuple[TrainingSet, dict[str, Any]]:
    """Check the rows once for each device. Give them, and what scikit-learn notes of X."""
    key = _checking_key(head)
    if key not in data.shared:
        checked = TrainingSet.of(head, data.X, data.y, data.sample_domain, data.sample_weight)
        noted = {name: getattr(head, name) for name in _ATTRIBUTES_OF_X if hasattr(head, name)}
        data.shared[key] = checked, noted
    return data.shared[key]


def _prepared(head: LinearClassifier, data: TrainingSet) -> TrainingSet:
    """Give the rows as this head weighs and normalizes them."""
    if not head.normalize and head.class_weight is None:
        return data
    key = _preparation_key(head)
    if key not in data.shared:
        prepared = data
        if head.class_weight is not None:
            prepared = prepared.class_weighted(head.class_weight)
        if head.normalize:
            prepared = prepared.normalized()
        data.shared[key] = prepared
    return data.shared[key]


def _fit_together(heads: Sequence[LinearClassifier], data: TrainingData) -> None:
    """Sort the heads into batches that can share their work, and fit each batch."""
    # Work on copies, so that a refused or interrupted fit leaves every head as it was.
    drafts = [copy.copy(head) for head in heads]
    batches: dict[object, list[LinearClassifier]] = {}
    for draft in drafts:
        draft.check_params()
        key = type(draft), _checking_key(draft), draft._batch_key(), _preparation_key(draft)
        batches.setdefault(key, []).append(draft)
    for batch in batches.values():
        checked, noted = _checked(batch[0], data)
        prepared = _prepared(batch[0], checked)
        for draft in batch:
            draft.__dict__.pop("feature_names_in_", None)
            draft.__dict__.update(noted)
            draft.normalizer_ = prepared.normalizer
        batch[0]._fit_batch(batch, prepared)
    for head, draft in zip(heads, drafts, strict=True):
        head.__dict__ = draft.__dict__
