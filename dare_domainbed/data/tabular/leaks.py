"""Columns from which a head could read the label with no real signal: copies of it, and ids."""

from collections.abc import Iterator

import numpy as np

_SAMPLE_ROWS = 2_000
_ROWS_FOR_ORDER = 1_000
# With more columns it is a network's output, where only whole or sorted ones are looked into.
WIDE = 256
_LEAST_EVIDENCE = 10
_MANY_VALUES = 30
# A copy of the label may have a few errors.
_SHARE_OF_ERRORS = 0.02
# With this many different values for each row, a column gives each row its own.
_NEARLY_UNIQUE = 0.7
# The gaps between random values vary as much as their mean. Those of a count vary far less.
_REGULAR_GAPS = 0.75
# Counts of random values have a variance as large as their mean. Planned visits have none.
_REGULAR_COUNTS = 0.3
# Ids that lie this many units apart cannot be equal by chance.
_SPARSE_GAP = 5
# Among random values, one gap in a thousand is this many times the usual one.
_GAP_BETWEEN_BLOCKS = 10
# Kolmogorov's bound at the level of 1%, for values that are spread evenly.
_KOLMOGOROV = 1.63


def is_whole(values: np.ndarray) -> bool:
    """Say whether every number is whole. The first few settle it for most columns."""
    first = values[:_MANY_VALUES]
    return not (np.floor(first) < first).any() and not (np.floor(values) < values).any()


def _shuffled_order(*keys: np.ndarray) -> np.ndarray:
    """Sort the rows by the keys, the last key first, and those that tie at random."""
    return np.lexsort((np.random.default_rng(0).permutation(len(keys[0])), *keys))


def _pairs_alike_in(*keys: np.ndarray) -> np.ndarray:
    """Give random pairs of rows that agree in every key."""
    order = _shuffled_order(*keys)
    alike = np.ones(len(order) - 1, bool)
    for key in keys:
        alike &= key[order[1:]] == key[order[:-1]]
    return np.column_stack([order[:-1], order[1:]])[alike]


def _copies_of_the_label(X: np.ndarray, y: np.ndarray, domain: np.ndarray) -> np.ndarray:
    """Give the columns that vary within a domain, but hardly ever within a class of it."""
    class_pairs, domain_pairs = _pairs_alike_in(y, domain), _pairs_alike_in(domain)
    places = np.arange(X.shape[1])
    if len(class_pairs) < _LEAST_EVIDENCE:
        return places[:0]
    # Samples first, since X may be large. A few pairs already rule out what nearly always varies.
    few = class_pairs[:: len(class_pairs) // _MANY_VALUES + 1]
    places = places[(X[few[:, 0]] != X[few[:, 1]]).mean(0) <= 0.5]
    for step in (len(X) // _SAMPLE_ROWS + 1, 1):
        in_class = X[class_pairs[::step, :1], places] != X[class_pairs[::step, 1:], places]
        in_domain = X[domain_pairs[::step, :1], places] != X[domain_pairs[::step, 1:], places]
        hardly_varies = in_class.mean(0) <= _SHARE_OF_ERRORS * in_domain.mean(0)
        places = places[hardly_varies & (in_domain.sum(0) > 3)]
    return places


def _runs_one_way(steps: np.ndarray) -> np.ndarray:
    """Say for each column of steps whether it is sorted, perhaps with a few new starts."""
    ups, downs = (steps > 0).sum(0), (steps < 0).sum(0)
    return np.maximum(ups, downs) >= _LEAST_EVIDENCE * np.maximum(np.minimum(ups, downs), 1)


def _steps_within_domains(values: np.ndarray, domain: np.ndarray, order: np.ndarray) -> np.ndarray:
    return np.diff(values[order])[np.diff(domain[order]) == 0]


def _never_ties(gaps: np.ndarray) -> bool:
    """Say whether whole numbers all differ, though measurements this dense would often be equal."""
    if not len(gaps) or gaps.min() == 0:
        return False
    unit = np.gcd.reduce(gaps.astype(np.int64))
    return bool(len(gaps) * unit >= _MANY_VALUES * np.median(gaps))


def counts_the_rows(values: np.ndarray, domain: np.ndarray) -> bool:
    """Say whether whole numbers surely number the rows, perhaps anew in each domain."""
    first = values[:_SAMPLE_ROWS][domain[:_SAMPLE_ROWS] == domain[0]]
    if len(np.unique(first)) < len(first):
        return False
    steps = _steps_within_domains(values, domain, np.argsort(domain, kind="stable"))
    if len(steps) >= _LEAST_EVIDENCE and abs(steps[0]) == 1 and (steps == steps[0]).all():
        return True
    gaps = _steps_within_domains(values, domain, np.lexsort((values, domain)))
    return _never_ties(np.diff(np.sort(values))) or _never_ties(gaps)


def _lie_in_blocks(y: np.ndarray, domain: np.ndarray, share: float) -> bool:
    """Say whether, in this order, the label changes at most `share` as often as by chance."""
    changes = ((np.diff(y) != 0) & (np.diff(domain) == 0)).sum()
    fewest = len(y) - len(_pairs_alike_in(y, domain)) - len(np.unique(domain))
    by_chance = np.not_equal(*y[_pairs_alike_in(domain)].T).sum()
    return by_chance > 2 * fewest + 4 and changes <= max(fewest, share * by_chance)


def _are_even_within_blocks(values: np.ndarray, y: np.ndarray, domain: np.ndarray) -> bool:
    """Say whether sorted values fill each class's stretch evenly. Measurements have tails."""
    starts = np.flatnonzero((np.diff(y) != 0) | (np.diff(domain) != 0)) + 1
    positions = []
    for block in np.split(values, starts):
        if len(block) > 2 and block[-1] > block[0]:
            positions.append((block[1:-1] - block[0]) / (block[-1] - block[0]))
    if not positions:
        return False
    ranked = np.sort(np.concatenate(positions))
    distance = abs(ranked - np.linspace(0, 1, len(ranked))).max()
    return distance < _KOLMOGOROV / np.sqrt(len(ranked)) + 0.02


def _is_an_id_of_rows(
    values: np.ndarray, distinct: np.ndarray, y: np.ndarray, domain: np.ndarray, is_sorted: bool
) -> bool:
    """Say whether nearly unique values were given out class by class."""
    gaps = np.diff(distinct)
    is_regular = len(gaps) >= _MANY_VALUES and gaps.std() < _REGULAR_GAPS * gaps.mean()
    is_regular = is_regular and len(distinct) == len(values)
    if not (is_regular or is_sorted or is_whole(values)):
        return False
    order = _shuffled_order(values, domain)
    if not _lie_in_blocks(y[order], domain[order], share=0.05):
        return False
    if is_regular:
        return True
    if is_whole(values):
        # Ids start anew for each class, as at 1001 and 2001. A threshold leaves no gap.
        at_a_change = (np.diff(y[order]) != 0) & (np.diff(domain[order]) == 0)
        steps = np.diff(values[order])
        if np.median(steps[at_a_change]) < _GAP_BETWEEN_BLOCKS * np.median(abs(steps)):
            return False
    return _are_even_within_blocks(values[order], y[order], domain[order])


def _are_shared_by_design(values: np.ndarray, domain: np.ndarray) -> bool:
    """Say whether rows share whole numbers in a way that equal measurements would not."""
    distinct, counts = np.unique(values, return_counts=True)
    gaps = np.diff(distinct).astype(np.int64)
    if np.median(gaps) >= _SPARSE_GAP * np.gcd.reduce(gaps):
        return True
    if len(distinct) <= _MANY_VALUES:  # A few values that lie close together are a scale.
        return False
    if counts.var() < _REGULAR_COUNTS * counts.mean():
        return True
    in_one_domain = np.equal(*domain[_pairs_alike_in(values)].T).all()
    return bool(in_one_domain and np.bincount(domain).max() < 0.9 * len(domain))


def _is_a_shared_id(values: np.ndarray, y: np.ndarray, group: np.ndarray) -> bool:
    """Say whether each value of a group has one label, and the values lie in blocks by class."""
    for end in (_SAMPLE_ROWS, None):  # A sample first, since there may be many rows.
        sharing = _pairs_alike_in(values[:end], group[:end])
        if np.not_equal(*y[sharing].T).any():
            return False
    # One row for each value, since a patient's age is shared by the patient's rows too.
    rows = np.setdiff1d(np.arange(len(y)), sharing[:, 1])
    rows = rows[np.lexsort((values[rows], group[rows]))]
    return _lie_in_blocks(y[rows], group[rows], share=0.1)


def _looks_like_an_id(
    values: np.ndarray, y: np.ndarray, domain: np.ndarray, is_sorted: bool
) -> bool:
    """Say whether a column counts the rows, or holds ids that were given out by class."""
    distinct = np.unique(values)
    if len(distinct) <= _LEAST_EVIDENCE:
        return False
    whole = is_whole(values)
    if whole and counts_the_rows(values, domain):
        return True
    if len(distinct) >= _NEARLY_UNIQUE * len(values):
        return _is_an_id_of_rows(values, distinct, y, domain, is_sorted)
    if not whole:
        return False
    # The blocks may hold in each domain, or overall.
    in_blocks = _is_a_shared_id(values, y, domain) or _is_a_shared_id(values, y, domain * 0)
    return in_blocks and _are_shared_by_design(values, domain)


def leaking_columns(X: np.ndarray, y: np.ndarray, domain: np.ndarray) -> Iterator[tuple[int, str]]:
    """Give each column that could give the label away, and why. `X` has no NaN."""
    copies = _copies_of_the_label(X, y, domain)
    for place in copies:
        yield int(place), "repeats the label"
    by_domain = np.argsort(domain, kind="stable")
    sample = X[by_domain[:: len(X) // _ROWS_FOR_ORDER + 1]].astype(np.float64)
    is_sorted = _runs_one_way(np.diff(sample, axis=0))
    suspects = is_sorted | (sample == sample.round()).all(0) | (X.shape[1] <= WIDE)
    for place in np.setdiff1d(np.flatnonzero(suspects), copies):
        if _looks_like_an_id(X[:, place].astype(np.float64), y, domain, is_sorted[place]):
            yield int(place), "seems to number the rows"
