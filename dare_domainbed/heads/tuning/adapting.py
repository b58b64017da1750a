"""Adapting a self-tuned head to unlabelled rows, by one of its strategies."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch

from dare_domainbed.heads.feature_map import radial
from dare_domainbed.heads.layer import Layer
from dare_domainbed.heads.tuning.rescaling import rescaled_layer
from dare_domainbed.heads.tuning.self_training import NONE, Source, Target, sample_of

RESCALE = "rescale"
# A target that overlaps the training rows this much is adapted to wholly, and not at all.
_OVERLAP_FROM, _OVERLAP_TO = 0.3, 0.8
_SIMILARITY_OF_COPIES = 1 - 1e-4


def novelty(rows: np.ndarray, training_rows: np.ndarray) -> float:
    """Give 1 if the rows are of a new domain, and 0 if they are mostly of the training domains.

    Among as many rows of each, a row's nearest neighbour is a training row half of the time if
    both come from one distribution, and never if they are far apart.
    """
    rows = sample_of(rows, len(training_rows) + 1)
    if len(rows) < 2 or not len(training_rows):
        return 1.0
    own = radial(rows, rows)
    own[own > _SIMILARITY_OF_COPIES] = 0
    overlap = 2 * np.mean(radial(rows, training_rows[: len(rows) - 1]).max(1) > own.max(1))
    return float(np.interp(overlap, [_OVERLAP_FROM, _OVERLAP_TO], [1, 0]))


def adapted_layers(
    layer: Layer, mapped: np.ndarray, strategies: Sequence[str], trust: float = 1.0
) -> Iterator[Layer]:
    """Give the layer that each strategy makes of these mapped rows. With no `trust`, none moves."""
    assert layer.feature_map
    state = layer.state
    source = Source.of(layer.weight, layer.bias, state["class_means"], state["class_shares"])
    rows = torch.from_numpy(mapped).to(source.weight)
    target = Target(source, rows, len(layer.feature_map.mean), trust)
    for strategy in strategies:
        if strategy == NONE or not trust:
            yield layer.frozen()
        elif strategy == RESCALE:
            yield rescaled_layer(layer, mapped, trust)
        else:
            found = target.adapted(strategy)
            yield replace(layer.frozen(), weight=found.weight.numpy(), bias=found.bias.numpy())


def adapted(layer: Layer, X: np.ndarray) -> Layer:
    """Adapt by the layer's own strategy, as far as the rows are new to it."""
    assert layer.feature_map
    mapped, centres = layer.feature_map.array(sample_of(X)), layer.feature_map.centres[0]
    trust = novelty(mapped[:, : X.shape[1]], centres)
    return next(adapted_layers(layer, mapped, [layer.config.settings["way"]], trust))
