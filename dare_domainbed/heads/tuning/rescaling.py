"""Scaling each domain by its own statistics, as DARE does, but a column at a time.

A domain's mean and variance also follow its class shares. So its columns are brought to the moments
that the training domains would have with the same shares, and not to 0 and 1.
"""

from dataclasses import replace

import numpy as np

from dare_domainbed.heads.layer import Layer
from dare_domainbed.heads.training_set import TrainingSet

_ROUNDS = 4
# Added to both variances, so that a column that is nearly constant in a domain is not blown up.
_VARIANCE_FLOOR = 0.05
# Guessed class shares this far from the training ones are adapted to wholly, and not at all.
_SKEW_FROM, _SKEW_TO = 0.3, 0.5


def class_averages(values: np.ndarray, data: TrainingSet, weights: np.ndarray) -> np.ndarray:
    """Give each class's weighted mean of `values`, or zeros if it has no weight."""
    members = [np.flatnonzero(data.codes == code) for code in range(len(data.classes))]
    shares = [(weights[rows] / (weights[rows].sum() or 1)).astype(values.dtype) for rows in members]
    return np.stack([one @ values[rows] for one, rows in zip(shares, members, strict=True)])


def class_variances(columns: np.ndarray, data: TrainingSet, weights: np.ndarray) -> np.ndarray:
    """Give each class's variance in each column, less what the shifts of domains add to it."""
    residuals = columns - class_averages(columns, data, weights)[data.codes]
    for rows in data.domains.rows:
        residuals[rows] -= np.average(residuals[rows], 0, data.domains.weights[rows])
    return class_averages(residuals**2, data, weights)


def _correction(
    columns: np.ndarray,
    weights: np.ndarray,
    shares: np.ndarray,
    means: np.ndarray,
    variances: np.ndarray,
    trust: float = 1.0,
) -> tuple[np.ndarray, np.ndarray]:
    """Give the stretch and the shift that take `columns` to the moments of these class shares."""
    mean, expected_mean = weights @ columns, shares @ means
    variance = weights @ (columns - mean) ** 2
    expected = shares @ (variances + (means - expected_mean) ** 2)
    stretch = ((expected + _VARIANCE_FLOOR) / (variance + _VARIANCE_FLOOR)) ** (trust / 2)
    shift = mean + trust * (expected_mean - mean) - stretch * mean
    return stretch.astype(columns.dtype), shift.astype(columns.dtype)


def rescaled_domains(columns: np.ndarray, data: TrainingSet) -> np.ndarray:
    """Rescale each training domain, whose class shares are known."""
    weights, result = data.row_weights(), np.empty_like(columns)
    moments = class_averages(columns, data, weights), class_variances(columns, data, weights)
    for rows in data.domains.rows:
        own = weights[rows] / weights[rows].sum()
        shares = np.bincount(data.codes[rows], own, len(data.classes))
        stretch, shift = _correction(columns[rows], own, shares, *moments)
        result[rows] = columns[rows] * stretch + shift
    return result


def rescaled_layer(layer: Layer, mapped: np.ndarray, trust: float) -> Layer:
    """Rescale a new domain, by turns guessing its class shares and matching its moments to them.

    The result moves from `layer` to the one that was fitted on rescaled domains, by `trust`.
    """
    feature_map, state, n_rows = layer.feature_map, layer.state, len(mapped)
    assert feature_map
    known, width = state["class_shares"], len(feature_map.shift)
    columns, moments = mapped[:, :width], (state["class_means"][:, :width], state["variances"])

    def shares_of(scores: np.ndarray) -> np.ndarray:
        return np.bincount(scores.argmax(1), minlength=len(known)) / n_rows

    shares = shares_of(mapped @ layer.weight.T + layer.bias)
    skew = np.abs(shares - known).sum() / 2 / (1 - known.min())
    trust *= float(np.interp(skew, [_SKEW_FROM, _SKEW_TO], [1, 0])) * n_rows / (n_rows + len(known))
    weight = layer.weight + trust * (state["rescaled_weight"] - layer.weight)
    bias = layer.bias + trust * (state["rescaled_bias"] - layer.bias)
    evenly = np.full(n_rows, 1 / n_rows)
    stretch, shift = _correction(columns, evenly, shares, *moments, trust)
    for _ in range(_ROUNDS - 1 if trust else 0):
        shares = shares_of(feature_map.expanded(columns * stretch + shift) @ weight.T + bias)
        stretch, shift = _correction(columns, evenly, shares, *moments, trust)
    stretch, shift = feature_map.stretch * stretch, feature_map.shift * stretch + shift
    return Layer(weight, bias, feature_map=replace(feature_map, stretch=stretch, shift=shift))
