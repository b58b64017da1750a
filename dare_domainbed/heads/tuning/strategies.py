"""Choosing how far to adapt: each training domain plays the target, as it is and made hard."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

from dare_domainbed.heads.training_set import TrainingSet
from dare_domainbed.heads.tuning.blending import Blend, Linear
from dare_domainbed.heads.tuning.cross_validation import row_hashes
from dare_domainbed.heads.tuning.self_training import NONE, STRATEGIES, Source, Target

AS_IS, SKEWED, ONE_CLASS = "as it is", "skewed", "one class"
# The points of accuracy that a strategy may lose on each kind of target.
_BEARABLE_LOSS = {AS_IS: 0.5, SKEWED: 2.0, ONE_CLASS: 2.0}
_SKEW = 20
_LONE_CLASSES = 3
_MOST_DOMAINS_A_FOLD = 2
_ROWS_A_CLASS, _FEWEST_ROWS, _MOST_ROWS = 20, 2_000, 8_000


def source_of(layer: Linear, data: TrainingSet, kept: np.ndarray | float = 1.0) -> Source:
    """Give the layer with the means and shares of its classes among the `kept` rows."""
    weights, X = data.row_weights() * kept, data.domains.X
    totals = np.bincount(data.codes, weights, len(data.classes))[layer.codes]
    members = (np.flatnonzero((data.codes == code) & (weights > 0)) for code in layer.codes)
    means = np.stack([weights[rows] @ X[rows] for rows in members]) / totals[:, None]
    parts = layer.weight, layer.bias, means, totals / totals.sum()
    return Source(*(torch.from_numpy(part.astype(X.dtype)) for part in parts))


def _targets(codes: np.ndarray, random: np.random.Generator) -> Iterator[tuple[str, np.ndarray]]:
    """Give the kinds of target that rows of these labels can play, with a mask for each."""
    yield AS_IS, np.ones(len(codes), bool)
    present, places = np.unique(codes, return_inverse=True)
    shares, luck = (
        random.permutation(np.geomspace(1, 1 / _SKEW, len(present))),
        random.random(len(codes)),
    )
    yield SKEWED, luck < shares[places]
    yield SKEWED, luck < (1 / _SKEW / shares)[places]
    for code in random.permutation(present)[:_LONE_CLASSES]:
        yield ONE_CLASS, codes == code


@dataclass(frozen=True)
class StrategyGains:
    """What each strategy gained over no adaptation."""

    gains: dict[str, dict[str, float]]
    """In points, by strategy and then by kind of target."""

    @classmethod
    def of(cls, blend: Blend, given: TrainingSet) -> "StrategyGains":
        data, hashes, random = blend.data, row_hashes(given), np.random.default_rng(0)
        most = int(np.clip(_ROWS_A_CLASS * len(data.classes), _FEWEST_ROWS, _MOST_ROWS))
        accuracies: dict[str, list[list[float]]] = {}
        for fold, layer in zip(blend.folds, blend.by_fold, strict=True):
            source = source_of(layer, data, fold.kept)
            for domain in fold.held_out[:_MOST_DOMAINS_A_FOLD]:
                # Copies of a row would be one another's neighbours, so each plays once.
                _, firsts = np.unique(hashes[domain], return_index=True)
                domain = domain[firsts][:most]
                for kind, mask in _targets(data.codes[domain], random):
                    if mask.any():
                        scored = _accuracies(source, layer.codes, data, domain[mask])
                        accuracies.setdefault(kind, []).append(scored)
        means = {kind: 100 * np.mean(found, axis=0) for kind, found in accuracies.items()}
        return cls(
            {
                strategy: {kind: float(mean[at] - mean[0]) for kind, mean in means.items()}
                for at, strategy in enumerate(STRATEGIES)
            }
        )

    def strategy(self) -> str:
        """Give the boldest that was safe. Far domains gain more than training ones show."""
        for strategy in reversed(STRATEGIES):
            gains = self.gains[strategy]
            if gains and all(gain >= -_BEARABLE_LOSS[kind] for kind, gain in gains.items()):
                return strategy
        return NONE


def _accuracies(
    source: Source, codes: np.ndarray, data: TrainingSet, members: np.ndarray
) -> list[float]:
    rows = torch.from_numpy(data.domains.X[members])
    target = Target(source, rows)
    guesses = (target.adapted(strategy).scores(rows).argmax(1).numpy() for strategy in STRATEGIES)
    return [float(np.mean(codes[guessed] == data.codes[members])) for guessed in guesses]
