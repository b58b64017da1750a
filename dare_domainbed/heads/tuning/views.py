"""Fitting the feature map: which views of the columns suit the training rows, and their scales."""

from dataclasses import replace

import numpy as np

from dare_domainbed.heads.feature_map import NORMALIZED, RANKS, FeatureMap
from dare_domainbed.heads.training_set import TrainingSet
from dare_domainbed.heads.tuning.cross_validation import NARROW, row_hashes

_MOST_CENTRES, _CENTRES_A_CLASS = 1_000, 125
_N_KNOTS = 33
# Sizes, as multiples of the size that three quarters of the columns stay under.
_OUTLYING, _IN_ANOTHER_UNIT = 6, 30
# The columns of an embedding have one unit, and perhaps one sign, but for so many of them.
_EXCEPTIONS = 0.02
_TINY = 1e-30


def _moments(X: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Give each column's mean, and its deviation, which is exactly zero for a constant one."""
    low, span = X.min(0), np.ptp(X, axis=0)
    if not np.isfinite(span).all():
        raise ValueError("X is so large that its range overflows. Scale the features down.")
    # Between 0 and 1, the squares can neither overflow nor underflow.
    unit = (X - low) / np.maximum(span, _TINY)
    unit -= (mean := weights.astype(X.dtype) @ unit)
    return low + span * mean, span * np.sqrt(weights.astype(X.dtype) @ np.square(unit, out=unit))


def _inverse(deviation: np.ndarray) -> np.ndarray:
    return (deviation > _TINY) / np.maximum(deviation, _TINY)


def _quantiles(column: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Give evenly spaced quantiles, and the rise in mean rank from each to the next."""
    values, places = np.unique(column, return_inverse=True)
    reached = np.cumsum(shares := np.bincount(places, weights))
    # The margin keeps the rounding of the weights from choosing between two values.
    at = np.searchsorted(reached, np.linspace(0, 1, _N_KNOTS) - 1e-9)
    return values[at], np.diff((reached - shares / 2)[at])


def _of_columns(X: np.ndarray, weights: np.ndarray) -> FeatureMap:
    """Give the views that suit `X`, as yet unscaled and with no centres."""
    mean, deviation = _moments(X, weights)
    found = FeatureMap(mean, _inverse(deviation), np.ones(1), np.zeros(1), np.empty(0))
    is_table = X.shape[1] < NARROW or not (varies := deviation > _TINY).any()
    if not is_table:
        size, low = np.hypot(mean, deviation), X.min(0)
        size /= np.quantile(size[varies], 0.75)
        outlying = size > _OUTLYING
        found = replace(
            found,
            origin=low * outlying,
            unit=np.where(outlying, np.median(deviation[varies]) * found.precision, 1),
            rooted=np.array([np.mean((low < 0) & ~outlying) <= _EXCEPTIONS]),
        )
        is_table = np.mean(varies & (size > _IN_ANOTHER_UNIT)) > _EXCEPTIONS
    if is_table:
        knots, rises = zip(*(_quantiles(column, weights) for column in X.T), strict=True)
        found = replace(found, knots=np.stack(knots, 1), rises=np.stack(rises, 1))
    return found.astype(X.dtype)


def n_centres(n_classes: int) -> int:
    """An embedding gets fewer with few classes, so that the kernel is no dearer than the probes."""
    return min(_CENTRES_A_CLASS * n_classes, _MOST_CENTRES)


def centre_rows(data: TrainingSet, count: int) -> np.ndarray:
    """Choose distinct rows at random, but the same ones in whatever order they come."""
    return np.unique(row_hashes(data), return_index=True)[1][:count]


def fit_feature_map(data: TrainingSet) -> tuple[FeatureMap, np.ndarray]:
    """Give a map whose views have a mean variance of 1, and the columns that it gives the rows."""
    X, weights = data.domains.X, data.row_weights()
    found = _of_columns(X, weights)
    columns, views = found.array(X, with_radial=False), found.views
    stretch, shift = np.ones_like(columns[0]), np.zeros_like(columns[0])
    if at := views.get(NORMALIZED):
        variance = np.mean(_moments(columns[:, at], weights)[1] ** 2)
        # Below this, the rows all point one way and differ by their rounding.
        stretch[at] = variance**-0.5 if variance > 1e-12 / X.shape[1] else 1
    if at := views.get(RANKS):
        mean, deviation = _moments(columns[:, at], weights)
        stretch[at], shift[at] = _inverse(deviation), -mean * _inverse(deviation)
    columns *= stretch
    columns += shift
    # On an embedding, a second set of radial basis features would cost much and add nothing.
    places = list(views.values())[: None if RANKS in views else 1]
    rows = centre_rows(data, _MOST_CENTRES if RANKS in views else n_centres(len(data.classes)))
    centres = np.stack([columns[rows, at] for at in places])
    return replace(found, stretch=stretch, shift=shift, centres=centres), columns
