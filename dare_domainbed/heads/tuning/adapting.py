"""Adapting a head to a new domain: by one of its strategies, and with a few labels."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from dare_domainbed.heads.feature_map import radial
from dare_domainbed.heads.layer import Labelled, Layer
from dare_domainbed.heads.normalizing import normalized
from dare_domainbed.heads.tuning.labelling import MOST_CANDIDATES, correction, most_informative
from dare_domainbed.heads.tuning.rescaling import rescaled_layer
from dare_domainbed.heads.tuning.self_training import (
    MOST_ROWS,
    NONE,
    Geometry,
    Source,
    Target,
    sample_of,
)
from dare_domainbed.heads.validation import check_count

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
    layer: Layer,
    mapped: np.ndarray,
    strategies: Sequence[str],
    trust: float = 1.0,
    labels: Tensor | None = None,
) -> Iterator[Layer]:
    """Give the layer that each strategy makes of these mapped rows. With no `trust`, none moves."""
    state = layer.state
    source = Source.of(layer.weight, layer.bias, state["class_means"], state["class_shares"])
    target = Target(source, torch.from_numpy(mapped).to(source.weight), layer.n_features, trust)
    for strategy in strategies:
        if strategy == NONE or not trust:
            yield layer.frozen()
        elif strategy == RESCALE:
            yield rescaled_layer(layer, mapped, trust)
        else:
            found = target.adapted(strategy, labels)
            yield replace(layer.frozen(), weight=found.weight.numpy(), bias=found.bias.numpy())


def _adapted(layer: Layer, X: np.ndarray, labels: Tensor | None = None) -> tuple[Layer, np.ndarray]:
    """Adapt by the layer's own strategy, as far as the rows are new to it. Give them mapped too."""
    if not (layer.feature_map and layer.config.adapter):
        found = layer.adapt(X) if layer.config.adapter else layer
        return found, np.array(normalized(X, layer.feature_map or layer.config.normalizer))
    mapped, strategy = layer.feature_map.array(X), layer.config.settings["way"]
    trust = novelty(mapped[:, : X.shape[1]], layer.feature_map.centres[0])
    [found] = adapted_layers(layer, mapped, [strategy], trust, labels)
    is_rescaled = found.feature_map is not layer.feature_map
    return found, normalized(X, found.feature_map) if is_rescaled else mapped


def adapted(layer: Layer, X: np.ndarray, labelled: Labelled | None = None) -> Layer:
    """`labelled` has rows of the same domain, which may be among `X`, and their classes' places."""
    if labelled is None or not len(labelled[0]):
        return _adapted(layer, sample_of(X))[0]
    order = np.random.default_rng(0).permutation(len(labelled[0]))
    known, codes = labelled[0][order].astype(X.dtype), labelled[1][order]
    # A row that came twice would be its own nearest neighbour.
    copies = {row.tobytes() for row in known}
    others = [row for row in sample_of(X) if row.tobytes() not in copies]
    labels = torch.from_numpy(np.eye(len(layer.bias), dtype=layer.weight.dtype)[codes])
    found, mapped = _adapted(layer, np.vstack([known, *others]), labels)
    scores = torch.from_numpy(mapped @ found.weight.T + found.bias)
    weight, bias = correction(torch.from_numpy(mapped).to(labels), scores, labels)
    return replace(found, weight=found.weight + weight.numpy(), bias=found.bias + bias.numpy())


def suggested(layer: Layer, X: np.ndarray, count: int) -> np.ndarray:
    """Give the numbers of the rows most worth labelling, the best first. At most, give all."""
    check_count("n", count)
    order = np.random.default_rng(0).permutation(len(X))
    found, mapped = _adapted(layer, X[order[:MOST_ROWS]])
    if not (geometry := Geometry.of(torch.from_numpy(mapped[:, : X.shape[1]]), len(layer.bias))):
        return order[:count]
    units = geometry.directions()[:MOST_CANDIDATES]
    scores = torch.from_numpy(mapped[:MOST_CANDIDATES] @ found.weight.T + found.bias)
    chosen = most_informative(units, 1 - scores.softmax(1).amax(1), count)
    return np.r_[order[chosen], np.delete(order, chosen)][:count]
