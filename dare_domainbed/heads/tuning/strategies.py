"""Choosing how to adapt: each training domain plays the target, as it is and made hard."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy import stats

from dare_domainbed.heads.layer import Layer
from dare_domainbed.heads.normalizing import normalized
from dare_domainbed.heads.training_set import TrainingSet
from dare_domainbed.heads.tuning.adapting import RESCALE, adapted_layers
from dare_domainbed.heads.tuning.blending import Blend
from dare_domainbed.heads.tuning.cross_validation import (
    distinct_class_sizes,
    distinct_rows,
    row_hashes,
)
from dare_domainbed.heads.tuning.grouping import class_groups
from dare_domainbed.heads.tuning.novelty import novelty
from dare_domainbed.heads.tuning.rescaling import class_averages, class_variances
from dare_domainbed.heads.tuning.self_training import CENTRE, NONE, SELF_TRAIN
from dare_domainbed.heads.tuning.views import most_centres

OF_EMBEDDINGS = (NONE, CENTRE, SELF_TRAIN)
OF_TABLES = (NONE, RESCALE, SELF_TRAIN)

# The kinds of target that a held-out domain plays.
AS_IS = "as it is"
BALANCED = "balanced accuracy"
SKEWED = "skewed"
ONE_CLASS = "one class"

# The points of accuracy that a strategy may lose on average.
_BEARABLE_LOSS = {AS_IS: 0.5, BALANCED: 2.0, SKEWED: 2.0, ONE_CLASS: 2.0}
# The points that it may lose on its worst domain, beyond what it gains on average.
_BEARABLE_LOSS_OF_A_DOMAIN = 3.0
# Where there is no shift to mend, self-training can only lose. Classes that form clusters
# still keep all but this share of their accuracy above chance.
_LOSS_WITH_NO_SHIFT = 1 / 8
# Several domains that are all alike give no reason to expect a shift, and so to take that risk.
# Two classes are held to the same, since they may be the two sides of one cluster.
_LARGEST_ALLOWANCE = 0.5
_CONFIDENCE = 0.95
# The ratio of the commonest class to the rarest in a skewed target.
_SKEW = 20
_N_ONE_CLASS_TARGETS = 3
# The size of a target grows with the classes, within these bounds.
_ROWS_PER_CLASS = 20
_FEWEST_ROWS = 2_000
_MOST_ROWS = 8_000
_DOMAINS_PER_FOLD = {OF_EMBEDDINGS: 2, OF_TABLES: 4}


def _class_groups(blend: Blend) -> np.ndarray:
    """Give the groups of classes that share their stored moments. Every fold uses the same."""
    data = blend.data
    if "class groups" not in data.shared:
        first_view = blend.mapped.numpy()[:, : data.domains.n_features]
        means = class_averages(first_view, data, data.row_weights())
        data.shared["class groups"] = class_groups(means, distinct_class_sizes(data))
    return data.shared["class groups"]


def adapting_layer(blend: Blend, rescaled: Blend | None, fold: int | None = None) -> Layer:
    """Give the layer that a fold learnt, or the final one, with all that adapting needs."""
    data = blend.data
    mapped = blend.mapped.numpy()
    groups = _class_groups(blend)
    weights = data.row_weights()
    if fold is not None:
        weights = weights * blend.folds[fold].kept
    weight, bias = blend.layer_of(fold)
    class_means = class_averages(mapped, data, weights, groups)
    # The means of many radial features could be solved for the rows. Adapting needs only the
    # scores that they give, so just their part in the span of the weights is kept.
    radial = slice(len(blend.feature_map.shift), None)
    basis, _ = np.linalg.qr(weight[:, radial].T.astype(np.float64))
    class_means[:, radial] = class_means[:, radial] @ basis @ basis.T
    state = {
        "class_means": class_means,
        "class_shares": np.bincount(data.codes, weights / weights.sum(), len(data.classes)),
    }
    if rescaled:
        columns = mapped[:, : len(blend.feature_map.shift)]
        state["variances"] = class_variances(columns, data, weights, groups)
        state["rescaled_weight"], state["rescaled_bias"] = rescaled.layer_of(fold)
    return Layer(weight, bias, state=state, feature_map=blend.feature_map)


def _target_sample(data: TrainingSet, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Give some rows and their weights. Copies merge, lest they be each other's neighbours."""
    most = int(np.clip(_ROWS_PER_CLASS * len(data.classes), _FEWEST_ROWS, _MOST_ROWS))
    keys = row_hashes(data)[rows] * len(data.classes) + data.codes[rows]
    _, firsts, copies = np.unique(keys, return_index=True, return_inverse=True)
    weights = np.bincount(copies, data.domains.weights[rows])
    return rows[firsts[:most]], weights[:most]


def _targets(codes: np.ndarray, random: np.random.Generator) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the kinds of target that rows of these labels can play, with a mask for each."""
    yield AS_IS, np.ones(len(codes), bool)
    present, places = np.unique(codes, return_inverse=True)
    shares = random.permutation(np.geomspace(1, 1 / _SKEW, len(present)))
    reversed_shares = 1 / _SKEW / shares
    draws = random.random(len(codes))
    for kept_shares in (shares, reversed_shares):
        mask = draws < kept_shares[places]
        if mask.any():
            yield SKEWED, mask
    for code in random.permutation(present)[:_N_ONE_CLASS_TARGETS]:
        yield ONE_CLASS, codes == code


def _guesses(
    layer: Layer, X: np.ndarray, mapped: np.ndarray, strategies: tuple[str, ...]
) -> np.ndarray:
    """Give the class that each strategy names once it has adapted, as (strategies, rows)."""
    guesses = []
    for adapted in adapted_layers(layer, mapped, strategies):
        rows = mapped
        if adapted.feature_map is not layer.feature_map:  # Rescaling changes the map.
            rows = normalized(X, adapted.feature_map)
        guesses.append((rows @ adapted.weight.T + adapted.bias).argmax(1))
    return np.stack(guesses)


class _Rehearsal:
    """Adapts each fold's layer to its held-out domains, and notes the accuracies."""

    def __init__(self, blend: Blend, rescaled: Blend | None) -> None:
        self._blend = blend
        self._rescaled = rescaled
        self._random = np.random.default_rng(0)
        self.strategies = OF_TABLES if rescaled else OF_EMBEDDINGS
        self.accuracies: dict[str, list[np.ndarray]] = defaultdict(list)
        """For each kind of target, and each target of that kind, every strategy's accuracy."""
        self.allowances: list[float] = []

    def play_fold(self, number: int) -> None:
        """Let the held-out domains of one fold play the target."""
        blend = self._blend
        data = blend.data
        fold = blend.folds[number]
        seen = np.unique(data.codes[fold.kept])
        layer = adapting_layer(blend, self._rescaled, number).of_classes(seen)
        chance = 100 * layer.state["class_shares"].max()

        first_view = blend.mapped.numpy()[:, : data.domains.n_features]
        sample = distinct_rows(data)[0][: most_centres(blend.feature_map, len(data.classes))]
        training_rows = first_view[sample[fold.kept[sample]]]
        for domain in fold.held_out[: _DOMAINS_PER_FOLD[self.strategies]]:
            rows, weights = _target_sample(data, domain)
            self._play_domain(layer, seen, rows, weights)
            unadapted = self.accuracies[AS_IS][-1][0]
            likeness = 1 - novelty(first_view[rows], training_rows)
            self.allowances.append(likeness * _LOSS_WITH_NO_SHIFT * max(unadapted - chance, 0))

    def _play_domain(
        self, layer: Layer, seen: np.ndarray, rows: np.ndarray, weights: np.ndarray
    ) -> None:
        """Score every strategy on each kind of target that these rows can play."""
        data = self._blend.data
        mapped = self._blend.mapped.numpy()
        for kind, mask in _targets(data.codes[rows], self._random):
            target = rows[mask]
            codes = data.codes[target]
            guesses = _guesses(layer, data.domains.X[target], mapped[target], self.strategies)
            right = seen[guesses] == codes
            self.accuracies[kind].append(100 * np.average(right, 1, weights[mask]))
            if kind == AS_IS:
                balancing = weights / np.bincount(codes, weights)[codes]
                self.accuracies[BALANCED].append(100 * np.average(right, 1, balancing))


@dataclass(frozen=True)
class StrategyGains:
    """The points that each strategy gained over no adaptation, on held-out training domains."""

    strategies: tuple[str, ...]
    gains: dict[str, np.ndarray]
    """For each kind of target, (targets, strategies)."""
    allowances: np.ndarray
    """What self-training may lose on each domain, because it was much like the other ones."""

    @classmethod
    def of(cls, blend: Blend, rescaled: Blend | None) -> "StrategyGains":
        """Try every strategy on the held-out domains of the blend's folds."""
        rehearsal = _Rehearsal(blend, rescaled)
        for number in range(len(blend.folds)):
            rehearsal.play_fold(number)
        gains = {}
        for kind, by_target in rehearsal.accuracies.items():
            accuracies = np.array(by_target)
            gains[kind] = accuracies - accuracies[:, :1]
        allowances = np.array(rehearsal.allowances)
        if len(blend.data.domains) > 1 or len(blend.data.classes) == 2:
            allowances = np.minimum(allowances, _LARGEST_ALLOWANCE)
        return cls(rehearsal.strategies, gains, allowances)

    def means(self) -> dict[str, dict[str, float]]:
        """Give each strategy's mean gain on each kind of target."""
        means: dict[str, dict[str, float]] = {}
        for place, strategy in enumerate(self.strategies):
            means[strategy] = {}
            for kind, gains in self.gains.items():
                means[strategy][kind] = float(gains[:, place].mean())
        return means

    def _gains_by_domain(self, strategy: str) -> np.ndarray:
        return self.gains[AS_IS][:, self.strategies.index(strategy)]

    def _is_safe(self, strategy: str, allowance: float) -> bool:
        """Say whether the strategy's mean loss is bearable on every kind of target."""
        means = self.means()[strategy]
        return all(gain + allowance >= -_BEARABLE_LOSS[kind] for kind, gain in means.items())

    def strategy(self) -> str:
        """Give the safe strategy that gains most, of those whose gain is beyond doubt.

        On an embedding self-training need only be safe, since far domains gain more than these.
        """
        if not self.gains:
            return NONE
        if self.strategies == OF_EMBEDDINGS and self._is_safe(SELF_TRAIN, self.allowances.mean()):
            gains = self._gains_by_domain(SELF_TRAIN) + self.allowances
            if gains.min() + gains.mean() >= -_BEARABLE_LOSS_OF_A_DOMAIN:
                return SELF_TRAIN
        sure_gains = {NONE: 0.0}
        for strategy in self.strategies:
            gains = self._gains_by_domain(strategy)
            if len(gains) > 1 and self._is_safe(strategy, 0):
                margin = stats.t.ppf(_CONFIDENCE, len(gains) - 1) * stats.sem(gains)
                sure_gains[strategy] = gains.mean() - margin
        return max(sure_gains, key=sure_gains.__getitem__)
