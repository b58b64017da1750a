"""Fitting the feature map: which views of the columns suit the training rows, and their scales."""

from dataclasses import replace

import numpy as np

from dare_domainbed.heads.feature_map import NORMALIZED, RANKS, FeatureMap
from dare_domainbed.heads.training_set import TrainingSet
from dare_domainbed.heads.tuning.cross_validation import (
    NARROW,
    distinct_class_sizes,
    distinct_row_classes,
    distinct_rows,
)
from dare_domainbed.heads.tuning.grouping import (
    GROUP_SIZE,
    averaged_column,
    class_groups,
    groups_within_classes,
)
from dare_domainbed.heads.tuning.rescaling import class_averages

_MOST_CENTRES = 1_000
_CENTRES_PER_CLASS = 125
_N_KNOTS = 33
# Sizes of a column, as multiples of the size that three quarters of the columns stay under.
_OUTLYING = 6
_IN_ANOTHER_UNIT = 30
# The columns of an embedding have one unit, and perhaps one sign, but for this share of them.
_EXCEPTIONS = 0.02
_TINY = 1e-30


def _moments(X: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Give each column's mean, and its deviation, which is exactly zero for a constant one."""
    low = X.min(0)
    span = np.ptp(X, axis=0)
    if not np.isfinite(span).all():
        raise ValueError("X is so large that its range overflows. Scale the features down.")
    # Between 0 and 1, the squares can neither overflow nor underflow.
    scaled = (X - low) / np.maximum(span, _TINY)
    weights = weights.astype(X.dtype)
    mean = weights @ scaled
    scaled -= mean
    variance = weights @ np.square(scaled, out=scaled)
    return low + span * mean, span * np.sqrt(variance)


def _inverse(deviation: np.ndarray) -> np.ndarray:
    """Give one over each deviation, or zero for a constant column."""
    return (deviation > _TINY) / np.maximum(deviation, _TINY)


def _averaged_columns(
    data: TrainingSet, chosen: np.ndarray, means: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Give the `chosen` columns with each cell averaged in its group, and each row's weight.

    Copies of a row are merged. Where too few rows are left for a group, the columns' `means` stand.
    """
    rows, weights = distinct_rows(data)
    if len(rows) < GROUP_SIZE:
        return means[None, chosen], np.ones(1)
    cells = data.domains.X[np.ix_(rows, chosen)]
    for place in range(len(chosen)):
        cells[:, place] = averaged_column(cells[:, place])
    return cells, weights


def _quantiles(column: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Give evenly spaced quantiles, and the rise in mean rank from each to the next."""
    values, places = np.unique(column, return_inverse=True)
    shares = np.bincount(places, weights)
    reached = np.cumsum(shares)
    # The margin keeps the rounding of the weights from choosing between two values.
    chosen = np.searchsorted(reached, np.linspace(0, 1, _N_KNOTS) - 1e-9)
    mean_ranks = reached - shares / 2
    return values[chosen], np.diff(mean_ranks[chosen])


def _with_ranks(feature_map: FeatureMap, data: TrainingSet) -> FeatureMap:
    """Add the view of each column's ranks."""
    every_column = np.arange(data.domains.n_features)
    cells, weights = _averaged_columns(data, every_column, feature_map.mean)
    knots = np.empty((_N_KNOTS, len(every_column)))
    rises = np.empty((_N_KNOTS - 1, len(every_column)))
    for place in every_column:
        knots[:, place], rises[:, place] = _quantiles(cells[:, place], weights)
    return replace(feature_map, knots=knots, rises=rises)


def _with_normalized_rows(
    feature_map: FeatureMap, data: TrainingSet, deviation: np.ndarray, outlying: np.ndarray
) -> FeatureMap:
    """Add the view of normalized rows, in which `outlying` columns get the size of the others."""
    origin = np.zeros_like(deviation)
    if outlying.any():
        cells, _ = _averaged_columns(data, np.flatnonzero(outlying), feature_map.mean)
        origin[outlying] = cells.min(0)
    usual_deviation = np.median(deviation[deviation > _TINY])
    unit = np.where(outlying, usual_deviation * feature_map.precision, 1)
    has_negatives = (data.domains.X.min(0) < 0) & ~outlying
    rooted = np.array([has_negatives.mean() <= _EXCEPTIONS])
    return replace(feature_map, origin=origin, unit=unit, rooted=rooted)


def _choose_views(data: TrainingSet) -> FeatureMap:
    """Give a map with the views that suit the rows, as yet unscaled and with no centres."""
    X = data.domains.X
    mean, deviation = _moments(X, data.row_weights())
    feature_map = FeatureMap(mean, _inverse(deviation), np.ones(1), np.zeros(1), np.empty(0))
    varies = deviation > _TINY
    is_table = X.shape[1] < NARROW or not varies.any()
    if not is_table:
        size = np.hypot(mean, deviation)
        size /= np.quantile(size[varies], 0.75)
        feature_map = _with_normalized_rows(feature_map, data, deviation, size > _OUTLYING)
        is_table = np.mean(varies & (size > _IN_ANOTHER_UNIT)) > _EXCEPTIONS
    if is_table:
        feature_map = _with_ranks(feature_map, data)
    return feature_map.astype(X.dtype)


def _unit_variance(
    views: dict[str, slice], columns: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Give the stretch and the shift that bring each view to a mean variance of 1."""
    stretch = np.ones_like(columns[0])
    shift = np.zeros_like(columns[0])
    if NORMALIZED in views:
        place = views[NORMALIZED]
        _, deviation = _moments(columns[:, place], weights)
        variance = np.mean(deviation**2)
        # Below this, the rows all point one way and differ by their rounding.
        if variance > 1e-12 / len(deviation):
            stretch[place] = variance**-0.5
    if RANKS in views:
        place = views[RANKS]
        mean, deviation = _moments(columns[:, place], weights)
        stretch[place] = _inverse(deviation)
        shift[place] = -mean * _inverse(deviation)
    return stretch, shift


def most_centres(feature_map: FeatureMap, n_classes: int) -> int:
    """Give the number of centres that this map gets if there are rows enough.

    An embedding gets fewer with few classes, so that its kernel is no dearer than its probes.
    """
    if RANKS in feature_map.views:
        return _MOST_CENTRES
    return min(_CENTRES_PER_CLASS * n_classes, _MOST_CENTRES)


def _centres(data: TrainingSet, columns: np.ndarray, most: int) -> np.ndarray:
    """Give up to `most` centres, each the mean of rows of a class that are near in the first view.

    A table of a few categories has many copies of few rows, and so too few groups for a kernel.
    It gets random points too, up to a centre for each distinct row.
    """
    rows, _ = distinct_rows(data)
    first_view = columns[:, : data.domains.n_features]
    class_means = class_averages(first_view, data, data.row_weights())
    pooled_class = class_groups(class_means, distinct_class_sizes(data))
    groups = groups_within_classes(first_view[rows], pooled_class[distinct_row_classes(data)], most)
    centres = np.empty((len(groups), columns.shape[1]), columns.dtype)
    for place, group in enumerate(groups):
        centres[place] = columns[rows[group]].mean(0)
    has_many_copies = len(columns) >= GROUP_SIZE * len(rows)
    if len(centres) and not has_many_copies:
        return centres
    mean, deviation = _moments(columns, data.row_weights())
    n_random = min(len(rows), most) - len(centres)
    noise = np.random.default_rng(0).standard_normal((n_random, len(mean)))
    return np.vstack([centres, mean + deviation * noise]).astype(columns.dtype)


def fit_feature_map(data: TrainingSet) -> tuple[FeatureMap, np.ndarray]:
    """Give a map whose views have a mean variance of 1, and the columns that it gives the rows."""
    feature_map = _choose_views(data)
    views = feature_map.views
    columns = feature_map.array(data.domains.X, with_radial=False)
    stretch, shift = _unit_variance(views, columns, data.row_weights())
    columns *= stretch
    columns += shift

    places = list(views.values())
    if RANKS not in views:
        # On an embedding, a second set of radial basis features would cost much and add nothing.
        places = places[:1]
    most = most_centres(feature_map, len(data.classes))
    centres = _centres(data, columns[:, : places[-1].stop], most)
    feature_map = replace(
        feature_map,
        stretch=stretch,
        shift=shift,
        centres=np.stack([centres[:, place] for place in places]),
        rows_per_centre=np.array([GROUP_SIZE], columns.dtype),
    )
    return feature_map, columns
