"""Adapting a head to a new domain: by one of its strategies, and with a few labels."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from dare_domainbed.heads.layer import Labelled, Layer
from dare_domainbed.heads.normalizing import normalized
from dare_domainbed.heads.tuning.labelling import MOST_CANDIDATES, correction, most_informative
from dare_domainbed.heads.tuning.novelty import novelty_to_map
from dare_domainbed.heads.tuning.rescaling import rescaled_layer
from dare_domainbed.heads.tuning.self_training import (
    MOST_ROWS,
    NONE,
    SourceModel,
    TargetDomain,
    TargetGeometry,
    sample_of,
)
from dare_domainbed.heads.validation import check_count

RESCALE = "rescale"


def adapted_layers(
    layer: Layer,
    mapped: np.ndarray,
    strategies: Sequence[str],
    extent: float = 1.0,
    labels: Tensor | None = None,
) -> Iterator[Layer]:
    """Yield the layer that each strategy makes of these mapped rows.

    `extent`, from 0 to 1, is how far the layer may move. `labels` are those of the first rows.
    """
    state = layer.state
    source = SourceModel.of(layer.weight, layer.bias, state["class_means"], state["class_shares"])
    rows = torch.from_numpy(mapped).to(source.weight)
    target = TargetDomain(source, rows, layer.n_features, extent)
    for strategy in strategies:
        if strategy == NONE or extent == 0:
            yield layer.frozen()
        elif strategy == RESCALE:
            yield rescaled_layer(layer, mapped, extent)
        else:
            model = target.adapted(strategy, labels)
            yield replace(layer.frozen(), weight=model.weight.numpy(), bias=model.bias.numpy())


def _follow_strategy(
    layer: Layer, X: np.ndarray, labels: Tensor | None = None
) -> tuple[Layer, np.ndarray]:
    """Adapt by the layer's own strategy. Give the new layer, and the rows as it maps them."""
    if not layer.config.adapter:
        return layer, np.array(normalized(X, layer.feature_map or layer.config.normalizer))
    if not layer.feature_map:
        return layer.adapt(X), np.array(normalized(X, layer.config.normalizer))
    mapped = layer.feature_map.array(X)
    extent = novelty_to_map(layer.feature_map, mapped)
    [new_layer] = adapted_layers(layer, mapped, [layer.config.settings["way"]], extent, labels)
    if new_layer.feature_map is not layer.feature_map:  # Rescaling changes the map.
        mapped = normalized(X, new_layer.feature_map)
    return new_layer, mapped


def adapted(layer: Layer, X: np.ndarray, labelled: Labelled | None = None) -> Layer:
    """Give the layer for the domain of the rows `X`.

    `labelled` has rows of the same domain, which may be among `X`, and their classes' places.
    """
    if labelled is None or not len(labelled[0]):
        new_layer, _ = _follow_strategy(layer, sample_of(X))
        return new_layer
    labelled_rows, codes = labelled
    order = np.random.default_rng(0).permutation(len(labelled_rows))
    labelled_rows = labelled_rows[order].astype(X.dtype)
    labels = torch.from_numpy(np.eye(len(layer.bias), dtype=layer.weight.dtype)[codes[order]])
    # A row that came twice would be its own nearest neighbour.
    copies = {row.tobytes() for row in labelled_rows}
    other_rows = [row for row in sample_of(X) if row.tobytes() not in copies]

    new_layer, mapped = _follow_strategy(layer, np.vstack([labelled_rows, *other_rows]), labels)
    scores = torch.from_numpy(mapped @ new_layer.weight.T + new_layer.bias)
    weight, bias = correction(torch.from_numpy(mapped).to(labels), scores, labels)
    return replace(
        new_layer, weight=new_layer.weight + weight.numpy(), bias=new_layer.bias + bias.numpy()
    )


def suggested(layer: Layer, X: np.ndarray, count: int) -> np.ndarray:
    """Give the numbers of the rows most worth labelling, the best first. At most, give all."""
    check_count("n", count)
    order = np.random.default_rng(0).permutation(len(X))
    new_layer, mapped = _follow_strategy(layer, X[order[:MOST_ROWS]])
    geometry = TargetGeometry.of(torch.from_numpy(mapped[:, : X.shape[1]]), len(layer.bias))
    if geometry is None:
        return order[:count]
    directions = geometry.directions()[:MOST_CANDIDATES]
    scores = torch.from_numpy(mapped[:MOST_CANDIDATES] @ new_layer.weight.T + new_layer.bias)
    uncertainty = 1 - scores.softmax(1).amax(1)
    chosen = most_informative(directions, uncertainty, count)
    return np.concatenate([order[chosen], np.delete(order, chosen)])[:count]
