"""A classifier's checked training data, and solving batches of heads on it."""

import math
import warnings
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from sklearn.exceptions import ConvergenceWarning

from dare_domainbed.data.label_sets import RELABEL, label_mismatch
from dare_domainbed.heads.linalg import dependable
from dare_domainbed.heads.normalizing import Normalizer
from dare_domainbed.heads.solver.fit import Fit, Operators
from dare_domainbed.heads.solver.lbfgs import contrasts_of
from dare_domainbed.heads.solver.losses import CrossEntropy, Targets
from dare_domainbed.heads.validation import (
    Domains,
    as_labels,
    check_training_set,
    encode,
    weights_of_classes,
)
from dare_domainbed.heads.whitening.covariance import Spectra

MAX_LOGITS = 2_000_000_000
_LOGITS_IN_CACHE, _LOGITS_ON_A_GPU, _FEWEST_ROWS_A_PART = 2**19, 2**24, 512
# A float32 whitener can move the objective by a tenth of this.
_FINEST_FLOAT32_TOL = 1e-5

_labels_match = ContextVar("labels_match", default=False)


@contextmanager
def labels_known_to_match() -> Iterator[None]:
    """Turn off the check of labels, also in those of our heads that a user's head wraps."""
    token = _labels_match.set(True)
    try:
        yield
    finally:
        _labels_match.reset(token)


@dataclass(frozen=True)
class Solution:
    """One head's (classes, width) weights in float64, and the dtype that was enough for them."""

    weights: torch.Tensor
    dtype: torch.dtype

    def as_stored(self) -> torch.Tensor:
        """Two classes get one row, as scikit-learn has it."""
        return self.weights.diff(dim=0) if len(self.weights) == 2 else self.weights


def _targets(domains: Domains, codes: np.ndarray) -> list[Targets]:
    labels = (torch.from_numpy(codes[rows]).to(domains.device) for rows in domains.rows)
    return list(map(Targets, labels, domains.shares))


@dataclass(frozen=True)
class TrainingSet:
    """Checked rows and labels by domain, with their decompositions."""

    domains: Domains
    spectra: Spectra
    classes: np.ndarray
    codes: np.ndarray
    """Each row's place among the classes."""
    targets: list[Targets]
    normalizer: Normalizer | None = None
    """What the rows have been through."""
    shared: dict[Hashable, Any] = field(default_factory=dict)
    """Work on these rows that another head may need too."""

    @classmethod
    def of(cls, head: Any, X: Any, y: Any, sample_domain: Any, sample_weight: Any) -> "TrainingSet":
        domains, y = check_training_set(head, X, as_labels(y), sample_domain, sample_weight)
        data = cls._labelled(domains, y)
        if len(data.classes) * len(y) > MAX_LOGITS:
            raise ValueError(
                f"{len(y):,} rows times {len(data.classes):,} classes is past the limit of "
                f"{MAX_LOGITS:,}."
            )
        if head.check_labels and not _labels_match.get():
            data._check_labels()
        return data

    def _check_labels(self) -> None:
        present = (self.classes[np.unique(self.codes[rows])].tolist() for rows in self.domains.rows)
        if mismatch := label_mismatch(dict(zip(self.domains.names, present, strict=True))):
            raise ValueError(
                f"The domains' labels do not match. {mismatch} {RELABEL} If the labels are "
                "right, create the head with check_labels=False."
            )

    @classmethod
    def _labelled(
        cls, domains: Domains, y: np.ndarray, normalizer: Normalizer | None = None
    ) -> "TrainingSet":
        kept = np.sort(np.concatenate(domains.rows))
        codes = np.zeros(len(y), np.int64)
        classes, codes[kept] = encode(y[kept])
        if len(classes) < 2:
            raise ValueError(f"y holds only one class, {classes.tolist()[0]!r}; a head needs two.")
        return cls(domains, Spectra(domains), classes, codes, _targets(domains, codes), normalizer)

    def with_domains(self, domains: Domains, normalizer: Normalizer | None = None) -> "TrainingSet":
        spectra = Spectra(domains)
        return replace(self, domains=domains, spectra=spectra, normalizer=normalizer, shared={})

    def class_shares(self) -> np.ndarray:
        return np.bincount(self.codes, self.row_weights(), len(self.classes))

    def normalized(self) -> "TrainingSet":
        return self.with_domains(*self.domains.normalized())

    def reweighted(self, factors: np.ndarray) -> "TrainingSet":
        """Multiply each row's weight. A class that is left with none drops out."""
        domains = self.domains.reweighted(factors)
        return self._labelled(domains, self.classes[self.codes], self.normalizer)

    def subset(self, kept: np.ndarray) -> "TrainingSet":
        """Copy the `kept` rows, in float32 or wider."""
        old, places = self.domains, np.cumsum(kept) - 1
        named = zip(old.names, old.rows, strict=True)
        rows = {name: places[one[kept[one]]] for name, one in named if kept[one].any()}
        X = old.X[kept].astype(np.promote_types(old.X.dtype, np.float32), copy=False)
        domains = Domains(X, rows, old.device, old.weights[kept])
        return self._labelled(domains, self.classes[self.codes[kept]], self.normalizer)

    def regrouped(self, weights: np.ndarray) -> "TrainingSet":
        """Put parts of one size in the place of the domains, for a loss that is a weighted mean.

        Each part costs the solver a fixed number of calls, and a small one stays in the cache.
        """
        rows, device = np.concatenate(self.domains.rows), self.domains.device
        most = _LOGITS_IN_CACHE if device.type == "cpu" else _LOGITS_ON_A_GPU
        size = max(most // len(self.classes), _FEWEST_ROWS_A_PART)
        parts = np.array_split(rows, math.ceil(len(rows) / size))
        domains = Domains(self.domains.X, dict(enumerate(parts)), device, weights)
        return replace(self.with_domains(domains), targets=_targets(domains, self.codes))

    def class_weighted(self, class_weight: Any) -> "TrainingSet":
        totals = np.bincount(self.codes, self.domains.weights)
        weights = weights_of_classes(class_weight, self.classes, totals)
        if not weights.any():
            raise ValueError("Every class_weight is zero; a head needs two classes.")
        return self.reweighted(weights[self.codes])

    def row_weights(self) -> np.ndarray:
        """Give each row's share of a loss in which domains weigh equally."""
        weights = np.zeros(len(self.codes))
        for rows, total in zip(self.domains.rows, self.domains.totals, strict=True):
            weights[rows] = self.domains.weights[rows] / total / len(self.domains)
        return weights

    def setting(self, heads: Sequence[Any], name: str) -> torch.Tensor:
        return self.domains.shares[0].new_tensor([float(getattr(head, name)) for head in heads])

    def working_dtype(self, heads: Sequence[Any]) -> torch.dtype:
        if min(head.tol for head in heads) < _FINEST_FLOAT32_TOL:
            return torch.float64
        return dependable(self.domains.dtype, self.domains.device)

    def solve(
        self,
        heads: Sequence[Any],
        operators: Operators,
        losses: Sequence[CrossEntropy],
        only_l2_differs: bool = False,
    ) -> list[Solution]:
        """Minimise each loss from where the one before ended."""
        l2, tol, max_iter = (self.setting(heads, name) for name in ("l2", "tol", "max_iter"))
        weights = l2.new_zeros(len(heads), len(self.classes) - 1, len(operators.fast.penalised))
        contrasts = contrasts_of(weights)
        for loss in losses:
            fit = Fit(operators, loss, l2, tol, max_iter, weights).run(only_l2_differs)
            weights = fit.weights
        reports = torch.stack([fit.objective, fit.n_iter, fit.gap], 1).tolist()
        for head, (objective, n_iter, gap) in zip(heads, reports, strict=True):
            head.classes_ = self.classes.copy()
            head.objective_, head.n_iter_ = objective, int(n_iter)
            head.converged_ = bool(gap <= head.tol)
            if not head.converged_:
                remedy = "max_iter or l2" if n_iter >= head.max_iter else "tol or l2"
                message = (
                    f"{head!r} did not converge in {head.n_iter_} iterations: its objective may "
                    f"lie {gap:.2g} above the least. Raise {remedy}."
                )
                warnings.warn(message, ConvergenceWarning, stacklevel=2)
        return [
            Solution(one, torch.float64 if at in fit.refined else operators.fast.dtype)
            for at, one in enumerate(contrasts.T @ weights)
        ]
