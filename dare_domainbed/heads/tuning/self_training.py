"""Moving a linear head to a domain of which only unlabelled rows are known.

Nothing here holds a rows-by-rows matrix, and past `MOST_ROWS` the cost stops growing.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from scipy import sparse
from torch import Tensor
from torch.nn.functional import normalize, pad

from dare_domainbed.heads.linalg import product
from dare_domainbed.heads.tuning.labelling import Corrector

NONE, CENTRE, SELF_TRAIN = "none", "centre", "self-train"
MOST_ROWS = 30_000
_SHRINKAGE = 0.5
_ROUNDS = 4
_NEIGHBOURS, _SMOOTHING, _SMOOTHING_STEPS = 5, 0.8, 15
_STEPS_FOR_ROWS = 3
_SPREAD_OF_SCORES, _SHARPENING = 3, 4
_PULL_TO_SHARES = 0.5
# With this many target rows a class, each counts as much as what was learnt before.
_ROWS_TO_CENTRE, _ROWS_TO_RETRAIN = 1, 5
# Sure guesses this far from the training shares are taken as a skew: not at all, and wholly.
_SKEW_FROM, _SKEW_TO = 0.15, 0.35
_SIMILARITIES_AT_ONCE = 2**24


def sample_of(X: np.ndarray, most: int = MOST_ROWS) -> np.ndarray:
    return X[np.random.default_rng(0).choice(len(X), most, replace=False)] if len(X) > most else X


@dataclass(frozen=True)
class Source:
    """All that adapting needs of the training domains."""

    weight: Tensor  # (classes, width)
    bias: Tensor
    class_means: Tensor  # (classes, width)
    class_shares: Tensor

    @classmethod
    def of(
        cls, weight: np.ndarray, bias: np.ndarray, class_means: np.ndarray, class_shares: np.ndarray
    ) -> "Source":
        parts = weight - weight.mean(0), bias - bias.mean(), class_means, class_shares
        return cls(*(torch.from_numpy(np.array(part, weight.dtype, order="C")) for part in parts))

    def scores(self, rows: Tensor) -> Tensor:
        return product(rows, self.weight.T) + self.bias


def _guessed_shares(scores: Tensor, known: Tensor) -> tuple[Tensor, float]:
    """Give the classes' shares of the guesses, and their distance from `known`, from 0 to 1."""
    guessed = torch.bincount(scores.argmax(1), minlength=len(known)).to(known) / len(scores)
    return guessed, float((guessed - known).abs().sum() / 2 / (1 - known.min()))


def _neighbour_graph(rows: Tensor, count: int) -> sparse.csr_matrix:
    """Join each row to its nearest by cosine, with symmetric and normalized weights."""
    units, found = normalize(rows), []
    step = max(_SIMILARITIES_AT_ONCE // len(rows), 1)
    for start in range(0, len(rows), step):
        cosines = product(units[start : start + step], units.T)
        cosines.diagonal(start).fill_(-1)
        found.append(cosines.topk(count))
    weights, nearest = (torch.cat(parts).flatten() for parts in zip(*found, strict=True))
    starts = np.arange(0, len(nearest) + 1, count)
    entries = (weights.clamp(min=0) ** 3).numpy(), nearest.numpy(), starts
    graph = sparse.csr_matrix(entries, shape=(len(rows), len(rows)))
    graph += graph.T
    scale = sparse.diags(np.asarray(graph.sum(1)).ravel().clip(1e-12) ** -0.5)
    return scale @ graph @ scale


def _smoothed(
    values: Tensor, graph: sparse.csr_matrix, pull: float, steps: int = _SMOOTHING_STEPS
) -> Tensor:
    seed = smooth = values.numpy()
    for _ in range(steps):
        smooth = pull * (graph @ smooth) + (1 - pull) * seed
    return torch.from_numpy(smooth)


def _soft_labels(scores: Tensor, shares: Tensor, graph: sparse.csr_matrix, pull: float) -> Tensor:
    own = (scores * _SPREAD_OF_SCORES / scores.std().clamp(min=1e-12)).softmax(1)
    floor = 0.01 / len(shares)
    own *= ((shares + floor) / (own.mean(0) + floor)) ** _PULL_TO_SHARES
    smooth = _smoothed(own / own.sum(1, keepdim=True), graph, pull)
    return (_SHARPENING * smooth.clamp(min=1e-6).log()).softmax(1)


def _discriminant(white: Tensor, soft: Tensor, anchors: Tensor) -> tuple[Tensor, Tensor]:
    """Fit a linear discriminant to centred rows, whose shrunk covariance is the identity."""
    counts, sums = soft.sum(0)[:, None], product(soft.T, white)
    means = (sums + _ROWS_TO_RETRAIN * anchors) / (counts + _ROWS_TO_RETRAIN)
    # The scatter within classes is I - between' between, which Woodbury's identity inverts.
    between = sums * ((1 - _SHRINKAGE) / len(white) / (counts + 1)).sqrt()
    small = torch.eye(len(between)).to(between) - between @ between.T
    weight = means + means @ between.T @ torch.linalg.solve(small, between)
    bias = -(weight * means).sum(1) / 2
    return weight - weight.mean(0), bias - bias.mean()


class Geometry(NamedTuple):
    """The root of a target's shrunk covariance, its whitened rows, and their graph."""

    root: Tensor
    white: Tensor
    graph: sparse.csr_matrix

    @classmethod
    def of(cls, rows: Tensor, n_classes: int) -> "Geometry | None":
        """Rows that are all alike have none."""
        spread = rows - (mean := rows.mean(0))
        covariance = product(spread.T, spread) / len(spread)
        variance = float(covariance.diagonal().mean())
        if not variance > 1e-10 * float(mean.square().mean()):
            return None
        covariance *= 1 - _SHRINKAGE
        covariance.diagonal().add_(_SHRINKAGE * variance)
        root = torch.linalg.cholesky(covariance, upper=True)
        white = torch.linalg.solve_triangular(root, spread, upper=True, left=False).contiguous()
        count = int(np.clip(len(rows) / n_classes / 3, 1, _NEIGHBOURS))
        return cls(root, white, _neighbour_graph(white, count))

    def directions(self) -> Tensor:
        """Give each row a unit vector, which is near those of the other rows in its cluster."""
        return normalize(_smoothed(normalize(self.white), self.graph, _SMOOTHING, _STEPS_FOR_ROWS))


class Target:
    """Unlabelled rows of one domain. Self-training refits the weights of the first `width` columns.

    `novelty`, from 0 to 1, is how far the head may move at all.
    """

    def __init__(self, source: Source, rows: Tensor, width: int, novelty: float = 1.0) -> None:
        self._source, self._rows, self._mean = source, rows, rows.mean(0)
        self._width, self._novelty = width, novelty
        self._rows_a_class = len(rows) / len(source.bias)

    def adapted(self, strategy: str, labels: Tensor | None = None) -> Source:
        """Self-training learns from the one-hot `labels` of the first rows, if there are any."""
        if strategy == NONE:
            return self._source
        centred = self._centred()
        if strategy == CENTRE or self._geometry is None:
            return centred
        return self._self_trained(centred, labels)

    def _trust(self, rows_for_half: float) -> float:
        return self._rows_a_class / (self._rows_a_class + rows_for_half)

    def _shares(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        """Estimate the target's class shares: for centring, and for self-training."""
        known, at_home = self._source.class_shares, self._source.scores(self._source.class_means)
        guessed, distance = _guessed_shares(scores, known)
        # A far domain skews the guesses too, but it also weakens them.
        strength = float(scores.amax(1).mean() / (known @ at_home.amax(1)).clamp(min=1e-12))
        skew = float(np.interp(distance * min(strength, 1), [_SKEW_FROM, _SKEW_TO], [0, 1]))
        return known.lerp(guessed, skew), known.lerp(guessed, skew)

    def _centred(self) -> Source:
        """Follow the target's mean, less the part of it that its class shares explain."""
        source = self._source
        explaining, shares = self._shares(source.scores(self._rows))
        shift = (self._mean - explaining @ source.class_means) * self._trust(_ROWS_TO_CENTRE)
        bias = source.bias - self._novelty * (source.weight @ shift)
        return Source(source.weight, bias, source.class_means + shift, shares)

    @cached_property
    def _geometry(self) -> Geometry | None:
        return Geometry.of(self._rows[:, : self._width], len(self._source.bias))

    def _self_trained(self, source: Source, labels: Tensor | None) -> Source:
        """Refit on the target's own guessed labels, which neighbouring rows put right."""
        assert self._geometry
        (root, white, graph), trust = self._geometry, self._trust(_ROWS_TO_RETRAIN)
        offsets = (source.class_means - self._mean)[:, : self._width]
        anchors = torch.linalg.solve_triangular(root, offsets, upper=True, left=False)
        first = scores = source.scores(self._rows)
        share = trust * self._novelty
        corrected = None if labels is None else Corrector.of(self._geometry.directions(), labels)
        for _ in range(_ROUNDS):
            soft = _soft_labels(scores, source.class_shares, graph, _SMOOTHING * trust)
            weight, bias = _discriminant(white, corrected(soft) if corrected else soft, anchors)
            own = product(white, weight.T) + bias
            scale = share * first.std() / own.std().clamp(min=1e-12)
            scores = scale * own + (1 - share) * first
        weight = torch.linalg.solve_triangular(root, weight.T, upper=True).T
        weight = pad(weight, (0, len(self._mean) - self._width))
        return replace(
            source,
            weight=scale * weight + (1 - share) * source.weight,
            bias=scale * (bias - weight @ self._mean) + (1 - share) * source.bias,
        )


class _TargetWithNoMap(Target):
    """Stored heads with no feature map were cross-validated with this rule, and so keep it."""

    def _shares(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        guessed, distance = _guessed_shares(scores, known := self._source.class_shares)
        return guessed, known.lerp(guessed, float(np.interp(distance, [0.4, 0.6], [0, 1])))


def adapted_layer(X: np.ndarray, way: str, **arrays: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    source = Source.of(**arrays)
    rows = torch.tensor(sample_of(X), dtype=source.weight.dtype)
    adapted = _TargetWithNoMap(source, rows, X.shape[1]).adapted(way)
    return adapted.weight.numpy(), adapted.bias.numpy()
