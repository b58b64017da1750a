"""A classifier's checked training data, and solving batches of heads on it."""

import math
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from dare_domainbed.data.label_sets import RELABEL, label_mismatch
from dare_domainbed.heads.linalg import dependable, product
from dare_domainbed.heads.normalizing import Normalizer
from dare_domainbed.heads.solver.fit import BatchFit, Operators
from dare_domainbed.heads.solver.lbfgs import contrasts_of
from dare_domainbed.heads.solver.losses import CrossEntropy, DomainLabels
from dare_domainbed.heads.validation import (
    Domains,
    as_labels,
    check_training_set,
    encode,
    weights_of_classes,
)
from dare_domainbed.heads.whitening.covariance import Spectra

MAX_LOGITS = 2_000_000_000
# The size of a part of the rows, in logits, on a CPU and on a GPU.
_LOGITS_IN_CACHE = 2**19
_LOGITS_ON_A_GPU = 2**24
_FEWEST_ROWS_PER_PART = 512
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
    """Where one head's search ended."""

    weights: torch.Tensor
    """(classes, width), in float64."""
    dtype: torch.dtype
    """The precision that was enough to find them."""
    objective: float
    n_iter: int
    gap: float
    """A proven bound on how far the objective lies above the least."""

    def as_stored(self) -> torch.Tensor:
        """Give the weights, with one row for two classes, as scikit-learn has them."""
        return self.weights.diff(dim=0) if len(self.weights) == 2 else self.weights


def _targets(domains: Domains, codes: np.ndarray) -> list[DomainLabels]:
    """Give each domain's labels, on the device."""
    targets = []
    for rows, shares in zip(domains.rows, domains.shares, strict=True):
        targets.append(DomainLabels(torch.from_numpy(codes[rows]).to(domains.device), shares))
    return targets


@dataclass(frozen=True)
class TrainingSet:
    """Checked rows and labels by domain, with their decompositions."""

    domains: Domains
    spectra: Spectra
    classes: np.ndarray
    codes: np.ndarray
    """Each row's place among the classes."""
    targets: list[DomainLabels]
    normalizer: Normalizer | None = None
    """What the rows have been through."""
    shared: dict[Hashable, Any] = field(default_factory=dict)
    """Work on these rows that another head may need too."""

    @classmethod
    def of(cls, head: Any, X: Any, y: Any, sample_domain: Any, sample_weight: Any) -> "TrainingSet":
        """Check the arguments of `head.fit`."""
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
        """Refuse domains that seem to label their classes in different ways."""
        labels_by_domain = {}
        for name, rows in zip(self.domains.names, self.domains.rows, strict=True):
            labels_by_domain[name] = self.classes[np.unique(self.codes[rows])].tolist()
        mismatch = label_mismatch(labels_by_domain)
        if mismatch:
            raise ValueError(
                f"The domains' labels do not match. {mismatch} {RELABEL} If the labels are "
                "right, create the head with check_labels=False."
            )

    @classmethod
    def _labelled(
        cls, domains: Domains, y: np.ndarray, normalizer: Normalizer | None = None
    ) -> "TrainingSet":
        """Give the domains with the labels `y`. Only rows of some weight make a class."""
        kept = np.sort(np.concatenate(domains.rows))
        codes = np.zeros(len(y), np.int64)
        classes, codes[kept] = encode(y[kept])
        if len(classes) < 2:
            raise ValueError(f"y holds only one class, {classes.tolist()[0]!r}; a head needs two.")
        return cls(domains, Spectra(domains), classes, codes, _targets(domains, codes), normalizer)

    def with_domains(self, domains: Domains, normalizer: Normalizer | None = None) -> "TrainingSet":
        """Give the same labels with other features."""
        spectra = Spectra(domains)
        return replace(self, domains=domains, spectra=spectra, normalizer=normalizer, shared={})

    def normalized(self) -> "TrainingSet":
        """Give the rows one length."""
        domains, normalizer = self.domains.normalized()
        return self.with_domains(domains, normalizer)

    def in_usual_unit(self) -> tuple["TrainingSet", float]:
        """Give the rows, scaled up if their variance is very small, and the factor."""
        if "usual unit" not in self.shared:
            domains, scale = self.domains.in_usual_unit()
            scaled = None if scale == 1 else self.with_domains(domains, self.normalizer)
            self.shared["usual unit"] = scaled, scale
        scaled, scale = self.shared["usual unit"]
        return scaled or self, scale

    def reweighted(self, factors: np.ndarray) -> "TrainingSet":
        """Multiply each row's weight. A class that is left with none drops out."""
        domains = self.domains.reweighted(factors)
        return self._labelled(domains, self.classes[self.codes], self.normalizer)

    def class_weighted(self, class_weight: Any) -> "TrainingSet":
        """Multiply each row's weight by that of its class."""
        totals = np.bincount(self.codes, self.domains.weights)
        weights = weights_of_classes(class_weight, self.classes, totals)
        if not weights.any():
            raise ValueError("Every class_weight is zero; a head needs two classes.")
        return self.reweighted(weights[self.codes])

    def subset(self, kept: np.ndarray) -> "TrainingSet":
        """Copy the `kept` rows, in float32 or wider."""
        old = self.domains
        new_numbers = np.cumsum(kept) - 1
        rows_by_domain = {}
        for name, rows in zip(old.names, old.rows, strict=True):
            if kept[rows].any():
                rows_by_domain[name] = new_numbers[rows[kept[rows]]]
        X = old.X[kept].astype(np.promote_types(old.X.dtype, np.float32), copy=False)
        domains = Domains(X, rows_by_domain, old.device, old.weights[kept])
        return self._labelled(domains, self.classes[self.codes[kept]], self.normalizer)

    def regrouped(self, weights: np.ndarray) -> "TrainingSet":
        """Put parts of one size in the place of the domains, for a loss that is a weighted mean.

        Each part costs the solver a fixed number of calls, and a small one stays in the cache.
        """
        rows = np.concatenate(self.domains.rows)
        device = self.domains.device
        most_logits = _LOGITS_IN_CACHE if device.type == "cpu" else _LOGITS_ON_A_GPU
        size = max(most_logits // len(self.classes), _FEWEST_ROWS_PER_PART)
        parts = np.array_split(rows, math.ceil(len(rows) / size))
        domains = Domains(self.domains.X, dict(enumerate(parts)), device, weights)
        return replace(self.with_domains(domains), targets=_targets(domains, self.codes))

    def row_weights(self) -> np.ndarray:
        """Give each row's share of a loss in which domains weigh equally."""
        weights = np.zeros(len(self.codes))
        for rows, total in zip(self.domains.rows, self.domains.totals, strict=True):
            weights[rows] = self.domains.weights[rows] / total / len(self.domains)
        return weights

    def class_shares(self) -> np.ndarray:
        """Give each class's share of a loss in which domains weigh equally."""
        return np.bincount(self.codes, self.row_weights(), len(self.classes))

    def accuracies(self, weights: np.ndarray, biases: np.ndarray) -> np.ndarray:
        """Give the accuracy of linear layers on all rows together, each row by its own weight.

        `weights` is (layers, classes, width). `biases` is (alternatives, layers, classes), and the
        result is (alternatives, layers).
        """
        domains = self.domains
        stacked = torch.from_numpy(weights).flatten(0, 1).to(domains.device)
        stacked = stacked.to(dependable(stacked.dtype, domains.device))
        offsets = torch.from_numpy(biases).to(stacked)
        right = domains.means.new_zeros(biases.shape[:2])
        for domain, targets in enumerate(self.targets):
            start = 0
            for block in domains.blocks(domain, stacked.dtype, small=True):
                rows = slice(start, start + len(block))
                logits = product(stacked, block.T).view(*weights.shape[:2], -1)
                labels = targets.labels[rows].expand(len(weights), 1, -1)
                row_weights = targets.shares[rows] * domains.totals[domain]
                for alternative, offset in enumerate(offsets):
                    shifted = logits + offset[:, :, None]
                    is_right = shifted.gather(1, labels)[:, 0] == shifted.amax(1)
                    right[alternative] += is_right.double() @ row_weights
                start = rows.stop
        return right.cpu().numpy() / sum(domains.totals)

    def setting(self, heads: Sequence[Any], name: str) -> torch.Tensor:
        """Give each head's value of one argument, in float64 and on the device."""
        return self.domains.shares[0].new_tensor([float(getattr(head, name)) for head in heads])

    def working_dtype(self, heads: Sequence[Any]) -> torch.dtype:
        """Give the precision in which the search of these heads starts."""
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
        """Minimise each loss from where the one before ended, and give each head's last minimum."""
        l2 = self.setting(heads, "l2")
        tol = self.setting(heads, "tol")
        max_iter = self.setting(heads, "max_iter")
        weights = l2.new_zeros(len(heads), len(self.classes) - 1, len(operators.fast.penalised))
        for loss in losses:
            fit = BatchFit(operators, loss, l2, tol, max_iter, weights).run(only_l2_differs)
            weights = fit.weights
        by_class = contrasts_of(weights).T @ weights
        reports = torch.stack([fit.objective, fit.n_iter, fit.gap], 1).tolist()
        solutions = []
        for place, (objective, n_iter, gap) in enumerate(reports):
            dtype = torch.float64 if place in fit.refined else operators.fast.dtype
            solutions.append(Solution(by_class[place], dtype, objective, int(n_iter), gap))
        return solutions
