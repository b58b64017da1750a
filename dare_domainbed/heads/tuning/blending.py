"""Blending probes and DARE heads into one layer, by how each does on held-out training domains."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy.special import log_softmax, softmax

from dare_domainbed.heads.base import LinearClassifier
from dare_domainbed.heads.classifiers import DAREClassifier, LinearProbe
from dare_domainbed.heads.linalg import product
from dare_domainbed.heads.training_set import TrainingSet
from dare_domainbed.heads.tuning.cross_validation import Fold, folds_of

# (l2, DARE's shrinkage or None for a probe), for features of mean variance 1.
MEMBERS = (
    *((l2, shrinkage) for shrinkage in (None, 0.9) for l2 in (0.3, 0.03, 0.003)),
    (0.03, 0.5),
)
N_CANDIDATES = 2 * len(MEMBERS)
# A member's weight falls by a factor of e for each such step of accuracy below the best.
_ACCURACY_STEP = 0.015
_NEGLIGIBLE_WEIGHT = 0.01
# The plain rows must lead by this much, since normalized ones travel better to far domains.
_LEAD_OF_PLAIN_ROWS = 0.01
# Where fewer rows than this lie outside the largest class, accuracies differ by as much less.
_USUAL_MINORITY = 0.4
# The folds only rank the members, so they need fewer digits.
_FOLD_SLACK = 10


@dataclass(frozen=True)
class Linear:
    """Scores of mean zero for some of a training set's classes, given by their codes."""

    weight: np.ndarray
    bias: np.ndarray
    codes: np.ndarray

    def scores(self, rows: np.ndarray) -> np.ndarray:
        # In torch, since NumPy's threads would spin against those that the solver uses.
        left, right = torch.from_numpy(rows), torch.from_numpy(self.weight)
        dtype = torch.promote_types(left.dtype, right.dtype)
        return product(left.to(dtype), right.to(dtype).T).numpy() + self.bias

    def is_right(self, rows: np.ndarray, codes: np.ndarray) -> np.ndarray:
        return self.codes[self.scores(rows).argmax(1)] == codes


def _mix(layers: Sequence[Linear], weights: np.ndarray) -> Linear:
    weight, bias = (
        np.tensordot(weights, parts, 1).astype(parts[0].dtype)
        for parts in ([one.weight for one in layers], [one.bias for one in layers])
    )
    return Linear(weight, bias, layers[0].codes)


def _fit_members(
    members: Sequence[tuple[float, float | None]], data: TrainingSet, **solver: Any
) -> list[LinearClassifier]:
    heads = [
        DAREClassifier(shrinkage, l2=l2, prior="uniform", **solver)
        if shrinkage
        else LinearProbe(l2, **solver)
        for l2, shrinkage in members
    ]
    for kind in (LinearProbe, DAREClassifier):
        if batch := [head for head in heads if isinstance(head, kind)]:
            batch[0]._fit_batch(batch, data)
    return heads


def _of_unit_spread(
    heads: Sequence[LinearClassifier], data: TrainingSet, codes: np.ndarray
) -> list[Linear]:
    """Scale each head's scores to a spread of 1 on its training rows, so that they can be added."""
    shares, layers = data.row_weights(), []
    for head in heads:
        layer = Linear(*head._layer(), codes)
        spread = math.sqrt(shares @ layer.scores(data.domains.X).var(1)) or 1.0
        layers.append(Linear(layer.weight / spread, layer.bias / spread, codes))
    return layers


class _View:
    """The training rows as they are or normalized, with every member cross-validated on them."""

    def __init__(self, data: TrainingSet, folds: Sequence[Fold], **solver: Any) -> None:
        self.data, self.by_fold = data, []
        for fold in folds:
            part, codes = data.reweighted(fold.kept.astype(float)), np.unique(data.codes[fold.kept])
            self.by_fold.append(_of_unit_spread(_fit_members(MEMBERS, part, **solver), part, codes))
        # A few domains are a noisy guide to the next one, so in_domain rows count as much.
        unseen, in_domain = (
            [np.concatenate(f.held_out) for f in folds],
            [f.in_domain for f in folds],
        )
        scored = [self._accuracies(rows) for rows in (unseen, in_domain) if sum(map(len, rows))]
        self.accuracies = np.mean(scored or [np.zeros(len(MEMBERS))], axis=0)

    def _accuracies(self, by_fold: Sequence[np.ndarray]) -> np.ndarray:
        shares, right = self.data.row_weights(), np.zeros(len(MEMBERS))
        for layers, rows in zip(self.by_fold, by_fold, strict=True):
            X, y = self.data.domains.X[rows], self.data.codes[rows]
            right += [shares[rows] @ layer.is_right(X, y) for layer in layers]
        return right / shares[np.concatenate(by_fold)].sum()


def _sharpness(layers: Sequence[Linear], folds: Sequence[Fold], data: TrainingSet) -> float:
    """Find the factor that makes the scores of held-out rows the best log-probabilities."""
    parts, shares = [], data.row_weights()
    for layer, fold in zip(layers, folds, strict=True):
        rows = np.concatenate(fold.held_out)
        rows = rows[np.isin(data.codes[rows], layer.codes)]
        places = np.arange(len(rows)), np.searchsorted(layer.codes, data.codes[rows])
        parts.append((layer.scores(data.domains.X[rows]).astype(float), places, shares[rows]))

    def loss(factor: float) -> float:
        return -sum(log_softmax(factor * z, 1)[at] @ weights for z, at, weights in parts)

    if not any(len(weights) for *_, weights in parts):
        return 1.0
    # A coarse answer is enough, and does not move with the rounding of the loss.
    return min(np.geomspace(0.05, 10, 24).tolist(), key=loss)


class Blend:
    """The members that did well in cross-validation, as one layer on the rows of `data`."""

    def __init__(self, given: TrainingSet, tol: float, max_iter: int) -> None:
        self.folds = folds_of(given)
        variance = given.domains.mean_variance()
        if not math.isfinite(variance):
            raise ValueError("X is so large that its variance overflows. Scale the features down.")
        deviation = math.sqrt(variance) or 1.0
        dtype = np.promote_types(given.domains.X.dtype, np.float32)
        scaled = given.domains.with_rows(np.divide(given.domains.X, deviation, dtype=dtype))
        plain, normalized = (
            _View(data, self.folds, tol=_FOLD_SLACK * tol, max_iter=max_iter)
            for data in (given.with_domains(scaled), given.normalized())
        )
        lead = plain.accuracies.max() - normalized.accuracies.max()
        room = min((1 - given.class_shares().max()) / _USUAL_MINORITY, 1) or 1
        view = plain if lead > room * _LEAD_OF_PLAIN_ROWS or not self.folds else normalized
        self.data = view.data
        self.unit = deviation if view is plain else 1.0
        """What the caller's rows were divided by, if they were not normalized."""
        weights = softmax(view.accuracies / (room * _ACCURACY_STEP))
        chosen = np.flatnonzero(weights > _NEGLIGIBLE_WEIGHT)
        self.weights = weights[chosen] / weights[chosen].sum()
        by_fold = [[layers[at] for at in chosen] for layers in view.by_fold]
        blends = [_mix(layers, self.weights) for layers in by_fold]
        factors = self.weights * _sharpness(blends, self.folds, self.data)
        self.by_fold = [_mix(layers, factors) for layers in by_fold]
        """The same blend as each fold learnt it."""
        members = [MEMBERS[at] for at in chosen]
        self.heads = _fit_members(members, self.data, tol=tol, max_iter=max_iter)
        every = np.arange(len(given.classes))
        self.layer = _mix(_of_unit_spread(self.heads, self.data, every), factors)

    @classmethod
    def of(cls, data: TrainingSet, tol: float, max_iter: int) -> "Blend":
        if (key := ("blend", tol, max_iter)) not in data.shared:
            data.shared[key] = cls(data, tol, max_iter)
        return data.shared[key]
