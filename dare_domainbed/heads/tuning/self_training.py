"""Moving a linear head to a domain of which only unlabelled rows are known.

Nothing here holds a rows-by-rows matrix, and past `MOST_ROWS` the cost stops growing.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from scipy import sparse
from torch import Tensor
from torch.nn.functional import normalize, pad

from dare_domainbed.heads.linalg import product
from dare_domainbed.heads.tuning.labelling import Corrector

NONE = "none"
CENTRE = "centre"
SELF_TRAIN = "self-train"
MOST_ROWS = 30_000

# How far the target's covariance is pulled to the identity times its mean variance.
_SHRINKAGE = 0.5
_ROUNDS = 4
_NEIGHBOURS = 5
# In each step of smoothing, a row takes this share of its value from its neighbours.
_SMOOTHING = 0.8
_STEPS_FOR_GUESSES = 15
_STEPS_FOR_ROWS = 3
# Scores are brought to this deviation before they become guesses, which are then raised to a power.
_SPREAD_OF_SCORES = 3
_SHARPENING = 4
# The guesses are moved this far towards the expected class shares, in logarithms.
_PULL_TO_SHARES = 0.5
# With this many target rows a class, the target counts as much as what was learnt before.
_ROWS_TO_CENTRE = 1
_ROWS_TO_RETRAIN = 5
# Sure guesses this far from the training shares are taken as a skew: not at all, and wholly.
_SKEW_RANGE = (0.15, 0.35)
_SIMILARITIES_AT_ONCE = 2**24


def sample_of(X: np.ndarray, most: int = MOST_ROWS) -> np.ndarray:
    """Give all rows, or a seeded sample of `most` of them."""
    if len(X) <= most:
        return X
    return X[np.random.default_rng(0).choice(len(X), most, replace=False)]


@dataclass(frozen=True)
class SourceModel:
    """All that adapting needs of the training domains."""

    weight: Tensor  # (classes, width)
    bias: Tensor
    class_means: Tensor  # (classes, width)
    class_shares: Tensor

    @classmethod
    def of(
        cls, weight: np.ndarray, bias: np.ndarray, class_means: np.ndarray, class_shares: np.ndarray
    ) -> "SourceModel":
        """Copy a layer's arrays, with logits that add up to zero over the classes."""

        def tensor(array: np.ndarray) -> Tensor:
            return torch.from_numpy(np.array(array, weight.dtype, order="C"))

        return cls(
            weight=tensor(weight - weight.mean(0)),
            bias=tensor(bias - bias.mean()),
            class_means=tensor(class_means),
            class_shares=tensor(class_shares),
        )

    def scores(self, rows: Tensor) -> Tensor:
        return product(rows, self.weight.T) + self.bias


def guessed_shares(scores: Tensor, expected: Tensor) -> tuple[Tensor, float]:
    """Give the classes' shares of the guesses, and their distance from `expected`, from 0 to 1."""
    guessed = torch.bincount(scores.argmax(1), minlength=len(expected)).to(expected) / len(scores)
    return guessed, float((guessed - expected).abs().sum() / 2 / (1 - expected.min()))


def _neighbour_graph(rows: Tensor, count: int) -> sparse.csr_matrix:
    """Join each row to its nearest by cosine, with symmetric and normalized weights."""
    directions = normalize(rows)
    step = max(_SIMILARITIES_AT_ONCE // len(rows), 1)
    similarities = []
    neighbours = []
    for start in range(0, len(rows), step):
        cosines = product(directions[start : start + step], directions.T)
        cosines.diagonal(start).fill_(-1)  # No row is its own neighbour.
        nearest = cosines.topk(count)
        similarities.append(nearest.values.flatten())
        neighbours.append(nearest.indices.flatten())
    weights = (torch.cat(similarities).clamp(min=0) ** 3).numpy()
    starts = np.arange(0, len(weights) + 1, count)
    graph = sparse.csr_matrix(
        (weights, torch.cat(neighbours).numpy(), starts), shape=(len(rows), len(rows))
    )
    graph += graph.T
    scale = sparse.diags(np.asarray(graph.sum(1)).ravel().clip(1e-12) ** -0.5)
    return scale @ graph @ scale


def _smoothed(values: Tensor, graph: sparse.csr_matrix, pull: float, steps: int) -> Tensor:
    """Mix each row's values with its neighbours', of which it takes the share `pull` each step."""
    original = values.numpy()
    smooth = original
    for _ in range(steps):
        smooth = pull * (graph @ smooth) + (1 - pull) * original
    return torch.from_numpy(smooth)


def _soft_labels(scores: Tensor, shares: Tensor, graph: sparse.csr_matrix, pull: float) -> Tensor:
    """Turn scores into guesses that lean to the class `shares` and agree with their neighbours."""
    guesses = (scores * _SPREAD_OF_SCORES / scores.std().clamp(min=1e-12)).softmax(1)
    floor = 0.01 / len(shares)
    guesses *= ((shares + floor) / (guesses.mean(0) + floor)) ** _PULL_TO_SHARES
    smooth = _smoothed(guesses / guesses.sum(1, keepdim=True), graph, pull, _STEPS_FOR_GUESSES)
    return (_SHARPENING * smooth.clamp(min=1e-6).log()).softmax(1)


def _discriminant(whitened: Tensor, soft_labels: Tensor, anchors: Tensor) -> tuple[Tensor, Tensor]:
    """Fit a linear discriminant to centred rows, whose shrunk covariance is the identity.

    A class with few rows stays near its mean in `anchors`.
    """
    counts = soft_labels.sum(0)[:, None]
    sums = product(soft_labels.T, whitened)
    means = (sums + _ROWS_TO_RETRAIN * anchors) / (counts + _ROWS_TO_RETRAIN)
    # The scatter within classes is I - between' between, which Woodbury's identity inverts.
    between = sums * ((1 - _SHRINKAGE) / len(whitened) / (counts + 1)).sqrt()
    small = torch.eye(len(between)).to(between) - between @ between.T
    weight = means + means @ between.T @ torch.linalg.solve(small, between)
    bias = -(weight * means).sum(1) / 2
    return weight - weight.mean(0), bias - bias.mean()


@dataclass(frozen=True)
class TargetGeometry:
    """The root of a target's shrunk covariance, its whitened rows, and their graph."""

    root: Tensor
    whitened: Tensor
    graph: sparse.csr_matrix

    @classmethod
    def of(cls, rows: Tensor, n_classes: int) -> "TargetGeometry | None":
        """Whiten the rows and join their neighbours. Give None if they are all alike."""
        mean = rows.mean(0)
        centred = rows - mean
        covariance = product(centred.T, centred) / len(centred)
        variance = float(covariance.diagonal().mean())
        if not variance > 1e-10 * float(mean.square().mean()):
            return None
        covariance *= 1 - _SHRINKAGE
        covariance.diagonal().add_(_SHRINKAGE * variance)
        root = torch.linalg.cholesky(covariance, upper=True)
        whitened = torch.linalg.solve_triangular(root, centred, upper=True, left=False).contiguous()
        # In a small target, many neighbours would reach into other classes.
        n_neighbours = int(np.clip(len(rows) / n_classes / 3, 1, _NEIGHBOURS))
        return cls(root, whitened, _neighbour_graph(whitened, n_neighbours))

    def directions(self) -> Tensor:
        """Give each row a unit vector, which is near those of the other rows in its cluster."""
        smooth = _smoothed(normalize(self.whitened), self.graph, _SMOOTHING, _STEPS_FOR_ROWS)
        return normalize(smooth)


class TargetDomain:
    """Unlabelled rows of one domain. Self-training refits the weights of the first `width` columns.

    `extent`, from 0 to 1, is how far the head may move at all.
    """

    def __init__(self, source: SourceModel, rows: Tensor, width: int, extent: float = 1.0) -> None:
        self._source = source
        self._rows = rows
        self._mean = rows.mean(0)
        self._width = width
        self._extent = extent
        self._rows_per_class = len(rows) / len(source.bias)

    def adapted(self, strategy: str, labels: Tensor | None = None) -> SourceModel:
        """Give the model after a strategy. The one-hot `labels` are those of the first rows."""
        if strategy == NONE:
            return self._source
        centred = self._centred()
        if strategy == CENTRE or self._geometry is None:
            return centred
        return self._self_trained(centred, self._geometry, labels)

    def _weight_of_target(self, rows_for_half: float) -> float:
        """Give what the target weighs beside the training rows: a half at so many rows a class."""
        return self._rows_per_class / (self._rows_per_class + rows_for_half)

    def _shares(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        """Estimate the target's class shares: for centring, and for self-training."""
        source = self._source
        guessed, distance = guessed_shares(scores, source.class_shares)
        # A far domain skews the guesses too, but it also weakens them.
        in_training = source.class_shares @ source.scores(source.class_means).amax(1)
        strength = float(scores.amax(1).mean() / in_training.clamp(min=1e-12))
        skew = float(np.interp(distance * min(strength, 1), _SKEW_RANGE, [0, 1]))
        shares = source.class_shares.lerp(guessed, skew)
        return shares, shares

    def _centred(self) -> SourceModel:
        """Follow the target's mean, less the part of it that its class shares explain."""
        source = self._source
        shares_for_centring, shares = self._shares(source.scores(self._rows))
        expected_mean = shares_for_centring @ source.class_means
        shift = (self._mean - expected_mean) * self._weight_of_target(_ROWS_TO_CENTRE)
        bias = source.bias - self._extent * (source.weight @ shift)
        return SourceModel(source.weight, bias, source.class_means + shift, shares)

    @cached_property
    def _geometry(self) -> TargetGeometry | None:
        return TargetGeometry.of(self._rows[:, : self._width], len(self._source.bias))

    def _self_trained(
        self, source: SourceModel, geometry: TargetGeometry, labels: Tensor | None
    ) -> SourceModel:
        """Refit on the target's own guessed labels, which neighbouring rows put right."""
        target_weight = self._weight_of_target(_ROWS_TO_RETRAIN)
        pull = _SMOOTHING * target_weight
        new_share = target_weight * self._extent
        offsets = (source.class_means - self._mean)[:, : self._width]
        anchors = torch.linalg.solve_triangular(geometry.root, offsets, upper=True, left=False)
        corrector = None if labels is None else Corrector.of(geometry.directions(), labels)

        old_scores = source.scores(self._rows)
        scores = old_scores
        for _ in range(_ROUNDS):
            soft_labels = _soft_labels(scores, source.class_shares, geometry.graph, pull)
            if corrector:
                soft_labels = corrector(soft_labels)
            weight, bias = _discriminant(geometry.whitened, soft_labels, anchors)
            new_scores = product(geometry.whitened, weight.T) + bias
            scale = new_share * old_scores.std() / new_scores.std().clamp(min=1e-12)
            scores = scale * new_scores + (1 - new_share) * old_scores

        # Fold the whitening and the centring into the layer.
        weight = torch.linalg.solve_triangular(geometry.root, weight.T, upper=True).T
        weight = pad(weight, (0, len(self._mean) - self._width))
        return replace(
            source,
            weight=scale * weight + (1 - new_share) * source.weight,
            bias=scale * (bias - weight @ self._mean) + (1 - new_share) * source.bias,
        )
