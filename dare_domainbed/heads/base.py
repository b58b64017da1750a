"""The scikit-learn protocol for our classifiers, and fitting any number of them together."""

import copy
import inspect
import warnings
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch
from scipy.special import expit, softmax
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.metadata_routing import MetadataRouter, get_routing_for_object
from sklearn.utils.validation import check_consistent_length, check_is_fitted, has_fit_parameter

from dare_domainbed.heads.designs import Design
from dare_domainbed.heads.inputs import (
    Domains,
    SettingError,
    check_features,
    check_number,
    check_training_set,
    to_numpy,
)
from dare_domainbed.heads.labels import are_usual, as_labels, encode
from dare_domainbed.heads.losses import Loss
from dare_domainbed.heads.solver import minimise
from dare_domainbed.heads.whitening import Spectra

MAX_LOGITS = 2_000_000_000
# The solver holds about 5 copies of the logits, and 25 of the weights.
_NUMBERS_PER_BLOCK = 400_000_000

Head = TypeVar("Head", bound="LinearClassifier")


@dataclass(frozen=True)
class TrainingSet:
    """Checked rows and labels by domain, with their decompositions."""

    domains: Domains
    spectra: Spectra
    classes: np.ndarray
    labels: list[torch.Tensor]

    def setting(self, heads: Sequence[Any], name: str) -> torch.Tensor:
        values = [float(getattr(head, name)) for head in heads]
        return torch.tensor(values, dtype=torch.float64, device=self.domains.device)

    def in_blocks(self, heads: Sequence[Head]) -> Iterator[Sequence[Head]]:
        """Split `heads` into batches whose working memory stays bounded."""
        each = len(self.classes) * (5 * sum(self.domains.sizes) + 25 * self.domains.n_features)
        size = max(_NUMBERS_PER_BLOCK // each, 1)
        return (heads[start : start + size] for start in range(0, len(heads), size))

    def solve(
        self,
        heads: Sequence[Head],
        design: Design,
        *losses: Loss,
        start: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Minimise each loss from where the one before ended, and give each head's weights."""
        l2, tol, max_iter = (self.setting(heads, name) for name in ("l2", "tol", "max_iter"))
        for loss in losses:
            solutions = minimise(design, loss, len(self.classes), l2, tol, max_iter, start)
            start = torch.stack([solution.weights for solution in solutions])
        for head, solution in zip(heads, solutions, strict=True):
            head.classes_ = self.classes.copy()
            head.objective_, head.n_iter_ = solution.objective, solution.n_iter
            head.converged_ = solution.converged
            if not solution.converged:
                message = f"{head!r} did not converge in {solution.n_iter} iterations."
                warnings.warn(f"{message} Raise max_iter or l2.", ConvergenceWarning, stacklevel=2)
        assert start is not None
        return start

    def as_stored(self, weights: torch.Tensor) -> torch.Tensor:
        """Two classes get one row, as scikit-learn has it."""
        return weights.diff(dim=-2) if len(self.classes) == 2 else weights


class LinearClassifier(ClassifierMixin, BaseEstimator):
    """A head that is one linear layer once fitted."""

    __metadata_request__fit: ClassVar = {"sample_domain": True}

    l2: float
    tol: float
    max_iter: int

    def _check_settings(self) -> None:
        check_number("l2", self.l2, 0, 1e30)
        check_number("tol", self.tol, 1e-30, 1e30)
        if not isinstance(self.max_iter, Integral) or self.max_iter < 1:
            raise SettingError("max_iter", f"must be a positive integer, not {self.max_iter!r}.")

    def _batch_key(self) -> Hashable:
        """Heads of one class with equal keys are fitted together."""
        return None

    @classmethod
    def _fit_batch(cls, heads: Sequence[Any], data: TrainingSet) -> None:
        raise NotImplementedError

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "coef_")

    def fit(self: Head, X: Any, y: Any, sample_domain: Any = None) -> Head:
        """Fit on features `X`, labels `y` and each row's domain (one domain if None)."""
        Fitter(X, y, sample_domain).fit([self])
        return self

    def decision_function(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        scores = check_features(self, X) @ self.coef_.T + self.intercept_
        return scores[:, 0] if len(self.classes_) == 2 else scores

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


def _training_set(head: LinearClassifier, X: Any, y: Any, sample_domain: Any) -> TrainingSet:
    domains, y = check_training_set(head, X, as_labels(y), sample_domain)
    classes, codes = encode(y)
    if len(classes) < 2:
        raise ValueError(f"y holds only one class, {classes.tolist()[0]!r}; a head needs two.")
    if len(classes) * len(y) > MAX_LOGITS:
        raise ValueError(
            f"{len(y):,} rows times {len(classes):,} classes is past the limit of {MAX_LOGITS:,}."
        )
    labels = [torch.from_numpy(codes[rows]).to(domains.device) for rows in domains.rows]
    return TrainingSet(domains, Spectra(domains), classes, labels)


def _passes_domains_on(head: Any) -> bool:
    """Say whether `head.fit` takes `sample_domain` among its keywords, as a `Pipeline` may."""
    parameters = inspect.signature(head.fit).parameters.values()
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        return False
    routing = get_routing_for_object(head)
    return not isinstance(routing, MetadataRouter) or bool(
        routing.consumes("fit", ["sample_domain"])
    )


class Fitter:
    """Fits groups of heads on one training set, which is checked and decomposed only once.

    A group's result does not depend on which groups came before it.
    """

    def __init__(self, X: Any, y: Any, sample_domain: Any) -> None:
        self._inputs = X, y, sample_domain
        self._by_device: dict[str, tuple[TrainingSet, dict[str, int | np.ndarray]]] = {}

    def fit(self, heads: Iterable[Any]) -> list[Any]:
        heads = list(heads)
        by_device: dict[str, list[LinearClassifier]] = {}
        for head in heads:
            if isinstance(head, LinearClassifier):
                by_device.setdefault(str(head.device), []).append(head)
            else:
                self._fit_foreign(head)
        for device, together in by_device.items():
            self._fit_together(together, device)
        return heads

    def _fit_foreign(self, head: Any) -> None:
        # On a copy: a head that standardises X in place would spoil every head after it.
        X, y, sample_domain = copy.deepcopy(self._inputs)
        routed = sample_domain is not None and _passes_domains_on(head)
        if routed or has_fit_parameter(head, "sample_domain"):
            head.fit(X, y, sample_domain=sample_domain)
        else:
            head.fit(X, y)

    def _fit_together(self, heads: Sequence[LinearClassifier], device: str) -> None:
        # Work on copies, so that a refused or interrupted fit leaves every head as it was.
        drafts = [copy.copy(head) for head in heads]
        batches: dict[tuple[type[LinearClassifier], Hashable], list[LinearClassifier]] = {}
        for draft in drafts:
            draft._check_settings()
            batches.setdefault((type(draft), draft._batch_key()), []).append(draft)
        if device not in self._by_device:
            data = _training_set(drafts[0], *self._inputs)
            names = ("n_features_in_", "feature_names_in_")
            self._by_device[device] = data, {k: v for k, v in vars(drafts[0]).items() if k in names}
        data, seen = self._by_device[device]
        for (kind, _), batch in batches.items():
            kind._fit_batch(batch, data)
        for head, draft in zip(heads, drafts, strict=True):
            fitted = {k: v for k, v in vars(draft).items() if k != "feature_names_in_"}
            head.__dict__ = {**fitted, **seen}


def fit_many(heads: Iterable[Any], X: Any, y: Any, sample_domain: Any = None) -> list[Any]:
    """Fit every head on the same data, and return them in order.

    The result is that of calling `fit` on each, within `tol`, but the classifiers of this package
    share their decompositions and matrix products. Other estimators are fitted one by one.
    """
    return Fitter(X, y, sample_domain).fit(heads)
