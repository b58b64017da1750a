"""Choosing how to adapt: each training domain plays the target, as it is and made hard."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy import stats

from dare_domainbed.heads.layer import Layer
from dare_domainbed.heads.normalizing import normalized
from dare_domainbed.heads.training_set import TrainingSet
from dare_domainbed.heads.tuning.adapting import RESCALE, adapted_layers, novelty
from dare_domainbed.heads.tuning.blending import Blend
from dare_domainbed.heads.tuning.cross_validation import row_hashes
from dare_domainbed.heads.tuning.rescaling import class_averages, class_variances
from dare_domainbed.heads.tuning.self_training import CENTRE, NONE, SELF_TRAIN
from dare_domainbed.heads.tuning.views import centre_rows

OF_EMBEDDINGS, OF_TABLES = (NONE, CENTRE, SELF_TRAIN), (NONE, RESCALE, SELF_TRAIN)
AS_IS, BALANCED, SKEWED, ONE_CLASS = "as it is", "balanced accuracy", "skewed", "one class"
# The points of accuracy that a strategy may lose: on average, and on its worst domain
# beyond what it gains on average.
_BEARABLE_LOSS = {AS_IS: 0.5, BALANCED: 2.0, SKEWED: 2.0, ONE_CLASS: 2.0}
_BEARABLE_LOSS_OF_A_DOMAIN = 3.0
# Where there is no shift to mend, self-training can only lose. Classes that form clusters
# still keep all but this share of their accuracy above chance.
_LOSS_WITH_NO_SHIFT = 1 / 8
# Several domains that are all alike give no reason to expect a shift, and so to take that risk.
# Two classes are held to the same, since they may be the two sides of one cluster.
_MOST_EXCUSED = 0.5
_CONFIDENCE = 0.95
_SKEW = 20
_LONE_CLASSES = 3
_ROWS_A_CLASS, _FEWEST_ROWS, _MOST_ROWS = 20, 2_000, 8_000
_DOMAINS_A_FOLD = {OF_EMBEDDINGS: 2, OF_TABLES: 4}


def adapting_layer(blend: Blend, rescaled: Blend | None, fold: int | None = None) -> Layer:
    """Give the layer that a fold learnt, or the final one, with all that adapting needs."""
    data, mapped = blend.data, blend.mapped.numpy()
    weights = data.row_weights() * (1 if fold is None else blend.folds[fold].kept)
    shares = np.bincount(data.codes, weights / weights.sum(), len(data.classes))
    state = {"class_means": class_averages(mapped, data, weights), "class_shares": shares}
    if rescaled:
        columns = mapped[:, : len(blend.feature_map.shift)]
        weight, bias = rescaled.layer if fold is None else rescaled.by_fold[fold]
        variances = class_variances(columns, data, weights)
        state |= {"variances": variances, "rescaled_weight": weight, "rescaled_bias": bias}
    weight, bias = blend.layer if fold is None else blend.by_fold[fold]
    return Layer(weight, bias, state=state, feature_map=blend.feature_map)


def _distinct(data: TrainingSet, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Give some rows and their weights. Copies merge, lest they be each other's neighbours."""
    most = int(np.clip(_ROWS_A_CLASS * len(data.classes), _FEWEST_ROWS, _MOST_ROWS))
    keys = row_hashes(data)[rows] * len(data.classes) + data.codes[rows]
    _, firsts, copies = np.unique(keys, return_index=True, return_inverse=True)
    return rows[firsts[:most]], np.bincount(copies, data.domains.weights[rows])[:most]


def _targets(codes: np.ndarray, random: np.random.Generator) -> Iterator[tuple[str, np.ndarray]]:
    """Give the targets that rows of these labels can play, with a mask for each."""
    yield AS_IS, np.ones(len(codes), bool)
    present, places = np.unique(codes, return_inverse=True)
    shares = random.permutation(np.geomspace(1, 1 / _SKEW, len(present)))
    luck = random.random(len(codes))
    masks = luck < shares[places], luck < (1 / _SKEW / shares)[places]
    yield from ((SKEWED, mask) for mask in masks if mask.any())
    for code in random.permutation(present)[:_LONE_CLASSES]:
        yield ONE_CLASS, codes == code


def _guesses(
    layer: Layer, X: np.ndarray, mapped: np.ndarray, strategies: tuple[str, ...]
) -> Iterator[np.ndarray]:
    """Give the classes that each strategy names, once it has adapted to these rows."""
    for one in adapted_layers(layer, mapped, strategies):
        is_rescaled = one.feature_map is not layer.feature_map
        rows = normalized(X, one.feature_map) if is_rescaled else mapped
        yield (rows @ one.weight.T + one.bias).argmax(1)


@dataclass(frozen=True)
class StrategyGains:
    """The points that each strategy gained over no adaptation, on held-out training domains."""

    strategies: tuple[str, ...]
    gains: dict[str, np.ndarray]
    """For each kind of target, (targets, strategies)."""
    excused: np.ndarray
    """What self-training may lose on each domain, because it was much like the other ones."""

    @classmethod
    def of(cls, blend: Blend, rescaled: Blend | None) -> "StrategyGains":
        data, random = blend.data, np.random.default_rng(0)
        strategies = OF_TABLES if rescaled else OF_EMBEDDINGS
        centres = centre_rows(data, blend.feature_map.centres.shape[1])
        first_view = blend.mapped.numpy()[:, : data.domains.n_features]
        accuracies, excused = defaultdict(list), []
        for at, fold in enumerate(blend.folds):
            seen = np.unique(data.codes[fold.kept])
            layer = adapting_layer(blend, rescaled, at).of_classes(seen)
            for domain in fold.held_out[: _DOMAINS_A_FOLD[strategies]]:
                rows, weights = _distinct(data, domain)
                for target, mask in _targets(data.codes[rows], random):
                    X, mapped = data.domains.X[rows[mask]], blend.mapped.numpy()[rows[mask]]
                    guesses = np.stack(list(_guesses(layer, X, mapped, strategies)))
                    right = seen[guesses] == (codes := data.codes[rows[mask]])
                    accuracies[target].append(100 * np.average(right, 1, weights[mask]))
                    if target == AS_IS:
                        evenly = weights / np.bincount(codes, weights)[codes]
                        accuracies[BALANCED].append(100 * np.average(right, 1, evenly))
                lead = accuracies[AS_IS][-1][0] - 100 * layer.state["class_shares"].max()
                new = novelty(first_view[rows], first_view[centres[fold.kept[centres]]])
                excused.append((1 - new) * _LOSS_WITH_NO_SHIFT * max(lead, 0))
        gains = {name: np.array(one) - np.array(one)[:, :1] for name, one in accuracies.items()}
        most = _MOST_EXCUSED if len(data.domains) > 1 or len(data.classes) == 2 else np.inf
        return cls(strategies, gains, np.minimum(excused, most))

    def means(self) -> dict[str, dict[str, float]]:
        return {
            strategy: {target: float(gains[:, at].mean()) for target, gains in self.gains.items()}
            for at, strategy in enumerate(self.strategies)
        }

    def _is_safe(self, strategy: str, excused: float) -> bool:
        means = self.means()[strategy]
        return all(gain + excused >= -_BEARABLE_LOSS[target] for target, gain in means.items())

    def strategy(self) -> str:
        """Give the safe strategy that gains most, of those whose gain is beyond doubt.

        On an embedding self-training need only be safe, since far domains gain more than these.
        """
        if not self.gains:
            return NONE
        by_domain = dict(zip(self.strategies, self.gains[AS_IS].T, strict=True))
        if self.strategies == OF_EMBEDDINGS and self._is_safe(SELF_TRAIN, self.excused.mean()):
            gains = by_domain[SELF_TRAIN] + self.excused
            if gains.min() + gains.mean() >= -_BEARABLE_LOSS_OF_A_DOMAIN:
                return SELF_TRAIN
        sure = {NONE: 0.0}
        for strategy, gains in by_domain.items():
            if len(gains) > 1 and self._is_safe(strategy, 0):
                margin = stats.t.ppf(_CONFIDENCE, len(gains) - 1) * stats.sem(gains)
                sure[strategy] = gains.mean() - margin
        return max(sure, key=sure.__getitem__)
