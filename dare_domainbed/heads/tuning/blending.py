"""Blending the members into one layer, by how each does on held-out training domains."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from dare_domainbed.heads.feature_map import FeatureMap
from dare_domainbed.heads.layer import NEVER
from dare_domainbed.heads.training_set import TrainingSet
from dare_domainbed.heads.tuning.cross_validation import Fold, folds_of, row_hashes
from dare_domainbed.heads.tuning.members import Evidence, MemberFitter, members_for

# A member's weight falls by a factor of e for each such step of Brier skill below the best.
_SKILL_STEP = 0.02
_NEGLIGIBLE_WEIGHT = 0.01
# Coarse grids are enough, and their answers do not move with the rounding of a loss.
_FACTORS_OF_A_MEMBER = np.geomspace(0.1, 12, 12).tolist()
_FACTORS_OF_THE_BLEND = np.geomspace(0.2, 5, 17).tolist()
_MOST_SCORED_ROWS = 20_000
# The folds only rank the members, so they need fewer digits.
_FOLD_SLACK = 10


def _log_shares(data: TrainingSet, kept: np.ndarray) -> Tensor:
    weights = data.reweighted(kept.astype(float)).row_weights()
    shares = torch.tensor(np.bincount(data.codes, weights, len(data.classes)))
    return shares.log().clamp(min=NEVER)


@dataclass(frozen=True)
class _Scored:
    """Rows that the members did not learn from. Classes come before rows, for a quick softmax."""

    evidence: Tensor  # (members, classes, rows)
    log_shares: Tensor  # (classes, rows)
    labels: Tensor  # (classes, rows), one-hot
    weights: Tensor

    def brier(self, logits: Tensor) -> float:
        return float((logits.softmax(0) - self.labels).square().sum(0) @ self.weights)


def _scored(
    fitter: MemberFitter, folds: Sequence[Fold], fits: Sequence[Sequence[Evidence]], held_out: bool
) -> _Scored:
    """Score the held-out domains of every fold, or else its in-domain validation rows."""
    data, mapped, parts = fitter.data, fitter.mapped, []
    sampled = row_hashes(data) % len(mapped) < _MOST_SCORED_ROWS
    for fold, members in zip(folds, fits, strict=True):
        rows = np.concatenate(fold.held_out) if held_out else fold.in_domain
        rows = rows[sampled[rows] & np.isin(data.codes[rows], data.codes[fold.kept])]
        features, codes = mapped[rows], torch.from_numpy(data.codes[rows])
        evidence = torch.stack([member.scores(features).T for member in members])
        log_shares = _log_shares(data, fold.kept)[:, None].expand(-1, len(rows))
        labels = codes == torch.arange(len(data.classes))[:, None]
        parts.append((evidence, log_shares, labels, torch.tensor(data.row_weights()[rows])))
    *tensors, weights = (torch.cat(part, -1).to(mapped) for part in zip(*parts, strict=True))
    return _Scored(tensors[0], tensors[1], tensors[2], weights / weights.sum())


def _weights_and_factors(held_out: _Scored, in_domain: _Scored) -> tuple[Tensor, Tensor, float]:
    """Give each member's weight and the factor that calibrates it, and the factor of their sum.

    The Brier score is taken as a share of that of the class shares alone. So unlike accuracy, it
    tells the members apart as well where one class has most of the rows.
    """
    # A few domains are a noisy guide to the next one, so in-domain rows count as much.
    both = held_out, in_domain

    def brier(member: int, factor: float) -> float:
        return sum(one.brier(factor * one.evidence[member] + one.log_shares) for one in both)

    members = range(len(held_out.evidence))
    least, at = torch.tensor([[brier(m, f) for f in _FACTORS_OF_A_MEMBER] for m in members]).min(1)
    weights = (-least / (brier(0, 0) or 1) / _SKILL_STEP).softmax(0)
    weights[weights < _NEGLIGIBLE_WEIGHT] = 0
    weights, factors = weights / weights.sum(), torch.tensor(_FACTORS_OF_A_MEMBER)[at]
    evidence = torch.tensordot((weights * factors).to(held_out.evidence), held_out.evidence, 1)
    logits = evidence + held_out.log_shares
    sharpness = min(
        [1.0, *_FACTORS_OF_THE_BLEND], key=lambda f: round(held_out.brier(f * logits), 6)
    )
    return weights, factors, sharpness


class Blend:
    """The members that did well in cross-validation on a sample, as one layer."""

    def __init__(
        self,
        feature_map: FeatureMap,
        data: TrainingSet,
        columns: np.ndarray,
        whole: TrainingSet | None,
        tol: float,
        max_iter: int,
    ) -> None:
        """`columns` are the sample `data` in all views. `whole` has those of all rows, if more."""
        fitter, members = MemberFitter(feature_map, data, columns), members_for(feature_map)
        self.feature_map, self.data, self.mapped = feature_map, data, fitter.mapped
        self.folds = folds_of(data)
        rough = {"tol": _FOLD_SLACK * tol, "max_iter": max_iter}
        fits = [fitter.fit(members, fold.kept, None, **rough) for fold in self.folds]
        weights = torch.full([len(members)], 1 / len(members))
        factors, self._sharpness = torch.ones(len(members)), 1.0
        if self.folds:
            scored = (_scored(fitter, self.folds, fits, held_out) for held_out in (True, False))
            weights, factors, self._sharpness = _weights_and_factors(*scored)
        chosen = weights.nonzero().flatten().tolist()
        self.weights = {members[at]: float(weights[at]) for at in chosen}
        self._factors = (weights * factors)[chosen].tolist()
        self.by_fold = [
            self._added([fit[at] for at in chosen], fold.kept)
            for fit, fold in zip(fits, self.folds, strict=True)
        ]
        """The same blend as each fold learnt it."""
        every = np.ones(len(columns), bool)
        refitted = fitter.fit(list(self.weights), every, whole, tol=tol, max_iter=max_iter)
        self.layer, self.heads = self._added(refitted, every), fitter.heads

    def layer_of(self, fold: int | None) -> tuple[np.ndarray, np.ndarray]:
        return self.layer if fold is None else self.by_fold[fold]

    def _added(self, fits: Sequence[Evidence], kept: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        bias = _log_shares(self.data, kept).to(self.mapped)
        weight = bias.new_zeros(len(bias), self.mapped.shape[1])
        for fit, factor in zip(fits, self._factors, strict=True):
            weight[:, fit.place] += factor * fit.weight
            bias += factor * fit.bias
        return self._sharpness * weight.numpy(), self._sharpness * bias.numpy()
