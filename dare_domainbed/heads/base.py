"""The scikit-learn protocol for our classifiers, and fitting any number of them together."""

import copy
import inspect
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, ClassVar, TypeVar

import numpy as np
from scipy.special import expit, softmax
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.metadata_routing import MetadataRouter, get_routing_for_object
from sklearn.utils.validation import check_consistent_length, check_is_fitted, has_fit_parameter

from dare_domainbed.heads.class_weights import check_class_weight
from dare_domainbed.heads.forms import Arrays, Form
from dare_domainbed.heads.inputs import (
    FIT_REQUESTS,
    check_count,
    check_features,
    check_flag,
    check_number,
    to_numpy,
)
from dare_domainbed.heads.labels import are_usual, as_labels
from dare_domainbed.heads.normalizing import Normalizer, normalized
from dare_domainbed.heads.training_set import TrainingSet
from dare_domainbed.notices import warn

Head = TypeVar("Head", bound="LinearClassifier")


def for_each_class(rows: np.ndarray) -> np.ndarray:
    """Give two classes a row each, where scikit-learn keeps their difference."""
    return rows if len(rows) > 1 else np.r_[-rows, rows] / 2


class LinearClassifier(ClassifierMixin, BaseEstimator):
    """A head that is one linear layer once fitted, on the rows that `normalizer_` gives."""

    __metadata_request__fit: ClassVar = FIT_REQUESTS

    inner_fits: ClassVar[int] = 0
    """How many candidates a fit chooses among."""

    l2: float
    tol: float
    max_iter: int
    # Heads that release 1 pickled have none of these.
    normalize: bool = False
    class_weight: Any = None
    normalizer_: Normalizer | None = None

    def _check_settings(self) -> None:
        check_number("l2", self.l2, 0, 1e30)
        self._check_shared_settings()

    def _check_shared_settings(self) -> None:
        check_number("tol", self.tol, 1e-30, 1e30)
        check_count("max_iter", self.max_iter)
        check_flag("normalize", self.normalize)
        check_class_weight(self.class_weight)

    def _doubt(self, data: TrainingSet) -> str | None:
        """Say why this head may not suit the data."""
        return None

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
        Fitter(X, y, sample_domain, sample_weight).fit([self])
        return self

    def decision_function(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        rows = normalized(check_features(self, X), self.normalizer_)
        scores = rows @ self.coef_.T + self.intercept_
        return scores[:, 0] if len(self.classes_) == 2 else scores

    def _layer(self) -> tuple[np.ndarray, np.ndarray]:
        return for_each_class(self.coef_), for_each_class(self.intercept_)

    def _adapter(self) -> tuple[Form, Arrays]:
        """Give what `adapters` needs to do as `adapt` does, if this head has that."""
        raise NotImplementedError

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


def _takes(head: Any, keyword: str) -> bool:
    """Say whether `head.fit` takes `keyword`, by name or among others as a `Pipeline` may."""
    if has_fit_parameter(head, keyword):
        return True
    parameters = inspect.signature(head.fit).parameters.values()
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        return False
    routing = get_routing_for_object(head)
    return not isinstance(routing, MetadataRouter) or bool(routing.consumes("fit", [keyword]))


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


class Fitter:
    """Fits groups of heads on one training set, which is checked and decomposed only once.

    A group's result does not depend on which groups came before it.
    """

    def __init__(self, X: Any, y: Any, sample_domain: Any, sample_weight: Any = None) -> None:
        self._inputs = X, y, sample_domain, sample_weight
        self._by_device: dict[str, tuple[TrainingSet, dict[str, int | np.ndarray]]] = {}

    def fit(self, heads: Iterable[Any]) -> list[Any]:
        heads = list(heads)
        if self._inputs[-1] is not None:
            for head in heads:
                if not isinstance(head, LinearClassifier) and not _takes(head, "sample_weight"):
                    raise ValueError(f"{type(head).__name__}.fit does not take sample_weight.")
        by_device: dict[str, list[LinearClassifier]] = {}
        for head in heads:
            if isinstance(head, LinearClassifier):
                by_device.setdefault(str(head.device), []).append(head)
            else:
                self._fit_foreign(head)
        for device, together in by_device.items():
            self._fit_together(together, device)
        return heads

    def release(self) -> None:
        """Let go of the decompositions, and so of the memory that they hold on any device."""
        self._by_device.clear()

    def _fit_foreign(self, head: Any) -> None:
        # On a copy: a head that standardises X in place would spoil every head after it.
        X, y, sample_domain, sample_weight = copy.deepcopy(self._inputs)
        keywords = {} if sample_weight is None else {"sample_weight": sample_weight}
        routed = sample_domain is not None and _takes(head, "sample_domain")
        if routed or has_fit_parameter(head, "sample_domain"):
            keywords["sample_domain"] = sample_domain
        head.fit(X, y, **keywords)

    def _fit_together(self, heads: Sequence[LinearClassifier], device: str) -> None:
        # Work on copies, so that a refused or interrupted fit leaves every head as it was.
        drafts = [copy.copy(head) for head in heads]
        batches: dict[object, list[LinearClassifier]] = {}
        for draft in drafts:
            draft._check_settings()
            key = type(draft), draft._batch_key(), _preparation(draft)
            batches.setdefault(key, []).append(draft)
        if device not in self._by_device:
            data = TrainingSet.of(drafts[0], *self._inputs)
            names = ("n_features_in_", "feature_names_in_")
            self._by_device[device] = data, {k: v for k, v in vars(drafts[0]).items() if k in names}
        data, seen = self._by_device[device]
        for batch in batches.values():
            prepared = _prepared(data, batch[0])
            for doubt in filter(None, {draft._doubt(prepared) for draft in batch}):
                warn(doubt)
            for draft in batch:
                draft.normalizer_ = prepared.normalizer
            batch[0]._fit_batch(batch, prepared)
        for head, draft in zip(heads, drafts, strict=True):
            fitted = {k: v for k, v in vars(draft).items() if k != "feature_names_in_"}
            head.__dict__ = {**fitted, **seen}


def fit_many(
    heads: Iterable[Any], X: Any, y: Any, sample_domain: Any = None, sample_weight: Any = None
) -> list[Any]:
    """Fit every head on the same data, and return them in order.

    The result is that of calling `fit` on each, within `tol`, but the classifiers of this package
    share their decompositions and matrix products. Other estimators are fitted one by one.
    """
    return Fitter(X, y, sample_domain, sample_weight).fit(heads)
