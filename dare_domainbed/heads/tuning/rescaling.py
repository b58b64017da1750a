"""Scaling each domain by its own statistics, as DARE does, but a column at a time.

A domain's mean and variance also follow its class shares. So its columns are brought to the moments
that the training domains would have with the same shares, and not to 0 and 1.
"""

from dataclasses import dataclass, replace

import numpy as np

from dare_domainbed.heads.layer import Layer
from dare_domainbed.heads.training_set import TrainingSet

_ROUNDS = 4
# Added to both variances, so that a column that is nearly constant in a domain is not blown up.
_VARIANCE_FLOOR = 0.05
# Guessed class shares this far from the training ones are adapted to wholly, and not at all.
_SKEW_RANGE = (0.3, 0.5)


@dataclass(frozen=True)
class _ClassMoments:
    """Each class's mean and variance in each column, as (classes, columns)."""

    means: np.ndarray
    variances: np.ndarray


def class_averages(
    values: np.ndarray, data: TrainingSet, weights: np.ndarray, groups: np.ndarray | None = None
) -> np.ndarray:
    """Give each class's weighted mean of `values`, or zeros if it has no weight.

    Classes that have the same number in `groups` get their common mean.
    """
    if groups is None:
        groups = np.arange(len(data.classes))
    group_of_row = groups[data.codes]
    averages = []
    for group in groups:
        rows = np.flatnonzero(group_of_row == group)
        shares = weights[rows] / (weights[rows].sum() or 1)
        averages.append(shares.astype(values.dtype) @ values[rows])
    return np.stack(averages)


def class_variances(
    columns: np.ndarray, data: TrainingSet, weights: np.ndarray, groups: np.ndarray | None = None
) -> np.ndarray:
    """Give each class's variance in each column, less what the shifts of domains add to it."""
    residuals = columns - class_averages(columns, data, weights, groups)[data.codes]
    for rows in data.domains.rows:
        residuals[rows] -= np.average(residuals[rows], 0, data.domains.weights[rows])
    return class_averages(residuals**2, data, weights, groups)


def _stretch_and_shift(
    columns: np.ndarray,
    weights: np.ndarray,
    class_shares: np.ndarray,
    moments: _ClassMoments,
    extent: float = 1.0,
) -> tuple[np.ndarray, np.ndarray]:
    """Give what takes `columns` towards the moments of these class shares, wholly at `extent` 1."""
    mean = weights @ columns
    variance = weights @ (columns - mean) ** 2
    expected_mean = class_shares @ moments.means
    expected_variance = class_shares @ (moments.variances + (moments.means - expected_mean) ** 2)
    ratio = (expected_variance + _VARIANCE_FLOOR) / (variance + _VARIANCE_FLOOR)
    stretch = ratio ** (extent / 2)
    shift = mean + extent * (expected_mean - mean) - stretch * mean
    return stretch.astype(columns.dtype), shift.astype(columns.dtype)


def rescaled_domains(columns: np.ndarray, data: TrainingSet) -> np.ndarray:
    """Rescale each training domain, whose class shares are known."""
    weights = data.row_weights()
    moments = _ClassMoments(
        class_averages(columns, data, weights), class_variances(columns, data, weights)
    )
    rescaled = np.empty_like(columns)
    for rows in data.domains.rows:
        row_shares = weights[rows] / weights[rows].sum()
        class_shares = np.bincount(data.codes[rows], row_shares, len(data.classes))
        stretch, shift = _stretch_and_shift(columns[rows], row_shares, class_shares, moments)
        rescaled[rows] = columns[rows] * stretch + shift
    return rescaled


def _guessed_shares(scores: np.ndarray) -> np.ndarray:
    """Give each class's share of the predictions."""
    return np.bincount(scores.argmax(1), minlength=scores.shape[1]) / len(scores)


def rescaled_layer(layer: Layer, mapped: np.ndarray, extent: float) -> Layer:
    """Rescale a new domain, by turns guessing its class shares and matching its moments to them.

    The result moves from `layer` to the one that was fitted on rescaled domains, by `extent`.
    """
    feature_map = layer.feature_map
    assert feature_map
    n_rows = len(mapped)
    width = len(feature_map.shift)
    columns = mapped[:, :width]
    moments = _ClassMoments(layer.state["class_means"][:, :width], layer.state["variances"])

    # A skewed target is followed less, and so is a small one.
    training_shares = layer.state["class_shares"]
    shares = _guessed_shares(mapped @ layer.weight.T + layer.bias)
    skew = np.abs(shares - training_shares).sum() / 2 / (1 - training_shares.min())
    extent *= float(np.interp(skew, _SKEW_RANGE, [1, 0])) * n_rows / (n_rows + len(shares))

    weight = layer.weight + extent * (layer.state["rescaled_weight"] - layer.weight)
    bias = layer.bias + extent * (layer.state["rescaled_bias"] - layer.bias)
    even_weights = np.full(n_rows, 1 / n_rows)
    stretch, shift = _stretch_and_shift(columns, even_weights, shares, moments, extent)
    if extent:
        for _ in range(_ROUNDS - 1):
            rescaled = feature_map.expanded(columns * stretch + shift)
            shares = _guessed_shares(rescaled @ weight.T + bias)
            stretch, shift = _stretch_and_shift(columns, even_weights, shares, moments, extent)
    rescaled_map = replace(
        feature_map,
        stretch=feature_map.stretch * stretch,
        shift=feature_map.shift * stretch + shift,
    )
    return Layer(weight, bias, feature_map=rescaled_map)
