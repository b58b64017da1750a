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
    """Give the log of each class's share of the `kept` rows."""
    weights = data.reweighted(kept.astype(float)).row_weights()
    shares = torch.tensor(np.bincount(data.codes, weights, len(data.classes)))
    return shares.log().clamp(min=NEVER)


@dataclass(frozen=True)
class _ScoredRows:
    """Rows that the members did not learn from. Classes come before rows, for a quick softmax."""

    evidence: Tensor  # (members, classes, rows)
    log_shares: Tensor  # (classes, rows)
    labels: Tensor  # (classes, rows), one-hot
    weights: Tensor

    def brier(self, logits: Tensor) -> float:
        """Give the Brier score of (classes, rows) logits."""
        return float((logits.softmax(0) - self.labels).square().sum(0) @ self.weights)

    def brier_of_member(self, member: int, factor: float) -> float:
        return self.brier(factor * self.evidence[member] + self.log_shares)


def _score_folds(
    fitter: MemberFitter, folds: Sequence[Fold], fits: Sequence[Sequence[Evidence]], held_out: bool
) -> _ScoredRows:
    """Score the held-out domains of every fold, or else its in-domain validation rows."""
    data = fitter.data
    sampled = row_hashes(data) % len(fitter.mapped) < _MOST_SCORED_ROWS
    evidence = []
    log_shares = []
    labels = []
    weights = []
    for fold, members in zip(folds, fits, strict=True):
        rows = np.concatenate(fold.held_out) if held_out else fold.in_domain
        is_of_a_learnt_class = np.isin(data.codes[rows], data.codes[fold.kept])
        rows = rows[sampled[rows] & is_of_a_learnt_class]
        features = fitter.mapped[rows]
        evidence.append(torch.stack([member.scores(features).T for member in members]))
        log_shares.append(_log_shares(data, fold.kept)[:, None].expand(-1, len(rows)))
        codes = torch.from_numpy(data.codes[rows])
        labels.append(codes == torch.arange(len(data.classes))[:, None])
        weights.append(torch.tensor(data.row_weights()[rows]))

    def joined(parts: list[Tensor]) -> Tensor:
        return torch.cat(parts, -1).to(fitter.mapped)

    shares = joined(weights) / joined(weights).sum()
    return _ScoredRows(joined(evidence), joined(log_shares), joined(labels), shares)


def _weights_and_factors(held_out: _ScoredRows, in_domain: _ScoredRows) -> tuple[Tensor, Tensor]:
    """Give each member's weight, and the factor that calibrates it.

    The Brier score is taken as a share of that of the class shares alone. So unlike accuracy, it
    tells the members apart as well where one class has most of the rows.
    """

    def brier(member: int, factor: float) -> float:
        # A few domains are a noisy guide to the next one, so in-domain rows count as much.
        return held_out.brier_of_member(member, factor) + in_domain.brier_of_member(member, factor)

    scores = []
    for member in range(len(held_out.evidence)):
        scores.append([brier(member, factor) for factor in _FACTORS_OF_A_MEMBER])
    least, best_places = torch.tensor(scores).min(1)
    of_shares_alone = brier(member=0, factor=0) or 1
    weights = (-least / of_shares_alone / _SKILL_STEP).softmax(0)
    weights[weights < _NEGLIGIBLE_WEIGHT] = 0
    return weights / weights.sum(), torch.tensor(_FACTORS_OF_A_MEMBER)[best_places]


def _sharpness(held_out: _ScoredRows, multipliers: Tensor) -> float:
    """Give the factor that calibrates the members' sum on the held-out domains. A tie gives 1."""
    evidence = torch.tensordot(multipliers.to(held_out.evidence), held_out.evidence, 1)
    logits = evidence + held_out.log_shares
    candidates = [1.0, *_FACTORS_OF_THE_BLEND]
    return min(candidates, key=lambda factor: round(held_out.brier(factor * logits), 6))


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
        fitter = MemberFitter(feature_map, data, columns, max_iter)
        members = members_for(feature_map)
        self.feature_map = feature_map
        self.data = data
        self.mapped = fitter.mapped
        self.folds = folds_of(data)

        fits = [fitter.fit(members, fold.kept, _FOLD_SLACK * tol) for fold in self.folds]
        if self.folds:
            held_out = _score_folds(fitter, self.folds, fits, held_out=True)
            in_domain = _score_folds(fitter, self.folds, fits, held_out=False)
            weights, factors = _weights_and_factors(held_out, in_domain)
            self._sharpness = _sharpness(held_out, weights * factors)
        else:
            weights = torch.full([len(members)], 1 / len(members))
            factors = torch.ones(len(members))
            self._sharpness = 1.0
        chosen = weights.nonzero().flatten().tolist()
        self.weights = {members[place]: float(weights[place]) for place in chosen}
        self._multipliers = (weights * factors)[chosen].tolist()

        self._layers_of_folds = []
        for fit, fold in zip(fits, self.folds, strict=True):
            self._layers_of_folds.append(self._added([fit[place] for place in chosen], fold.kept))
        every_row = np.ones(len(columns), bool)
        self.layer = self._added(fitter.fit(list(self.weights), every_row, tol, whole), every_row)
        self.heads = fitter.heads

    def layer_of(self, fold: int | None) -> tuple[np.ndarray, np.ndarray]:
        """Give the weight and the bias of the blend as one fold learnt it, or as all rows did."""
        return self.layer if fold is None else self._layers_of_folds[fold]

    def _added(self, fits: Sequence[Evidence], kept: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Add up the chosen members and the class shares of the `kept` rows into one layer."""
        bias = _log_shares(self.data, kept).to(self.mapped)
        weight = bias.new_zeros(len(bias), self.mapped.shape[1])
        for fit, multiplier in zip(fits, self._multipliers, strict=True):
            weight[:, fit.place] += multiplier * fit.weight
            bias += multiplier * fit.bias
        return self._sharpness * weight.numpy(), self._sharpness * bias.numpy()
