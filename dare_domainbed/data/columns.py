"""Which columns of a table are features, judged by what they hold."""

from collections.abc import Iterator, Sequence

import msgspec
import numpy as np

_SAMPLE = 2_000
# With more columns it is a network's output, where only whole or sorted ones are looked into.
_WIDE = 256
_MANY_VALUES = 30
_LEAST_EVIDENCE = 10
REMEDY = "Leave out such columns with --ignore_columns, or name real features in --feature_columns"


class Columns(msgspec.Struct, frozen=True):
    """The columns that the user leaves out, and those that the user states to be features."""

    ignore: tuple[str, ...] = ()
    features: tuple[str, ...] = ()


def among(names: Sequence[str], chosen: Sequence[str]) -> np.ndarray:
    wanted = {name.strip().casefold() for name in chosen}
    return np.array([name.strip().casefold() in wanted for name in names], bool)


def _neighbours(*keys: np.ndarray) -> np.ndarray:
    """Give random pairs of rows that agree in every key."""
    order = np.lexsort((np.random.default_rng(0).permutation(len(keys[0])), *keys))
    alike = np.all([key[order[1:]] == key[order[:-1]] for key in keys], axis=0)
    return np.c_[order[:-1], order[1:]][alike]


def _repeat_the_label(X: np.ndarray, y: np.ndarray, domain: np.ndarray) -> np.ndarray:
    """Give the columns that vary within a domain, but hardly ever within a class of it."""
    both, places = (_neighbours(y, domain), _neighbours(domain)), np.arange(X.shape[1])
    if len(both[0]) < _LEAST_EVIDENCE:
        return places[:0]
    for every in (len(X) // _SAMPLE + 1, 1):  # A sample first, since X may be large.
        in_class, in_domain = (
            X[pairs[::every, :1], places] != X[pairs[::every, 1:], places] for pairs in both
        )
        places = places[(in_class.mean(0) <= 0.02 * in_domain.mean(0)) & (in_domain.sum(0) > 3)]
    return places


def _runs_one_way(steps: np.ndarray) -> np.ndarray:
    ups, downs = (steps > 0).sum(0), (steps < 0).sum(0)
    return np.maximum(ups, downs) >= _LEAST_EVIDENCE * np.maximum(np.minimum(ups, downs), 1)


def _never_ties(gaps: np.ndarray) -> bool:
    """Measurements that lay this close together on their scale would often be equal."""
    return bool(len(gaps) and len(gaps) * gaps.min() >= _MANY_VALUES * np.median(gaps) > 0)


def _numbers_the_rows(values: np.ndarray, y: np.ndarray, domain: np.ndarray) -> bool:
    """The rows come domain by domain, since a count may start again in each."""
    inside = domain[1:] == domain[:-1]
    steps, whole = np.diff(values)[inside], (values == values.round()).all()
    is_sorted = _runs_one_way(steps)
    if whole and is_sorted and (steps != 0).mean() > 0.98:
        return True
    order = np.lexsort((np.random.default_rng(0).permutation(len(y)), values, domain))
    ranked = np.sort(values)
    if whole and (_never_ties(np.diff(ranked)) or _never_ties(np.diff(values[order])[inside])):
        return True
    evenly = np.linspace(ranked[0], ranked[-1], len(ranked))
    is_even = abs(ranked - evenly).max() < 0.06 * np.ptp(ranked)
    many_whole = whole and len(np.unique(values)) > max(_MANY_VALUES, len(y) / 10)
    if not (is_sorted or is_even or many_whole):
        return False
    # Sorted by an id that was given class by class, the label changes far less than by chance.
    changes = (y[order[1:]] != y[order[:-1]])[inside].sum()
    fewest = len(y) - len(_neighbours(y, domain)) - len(np.unique(domain))
    by_chance = np.not_equal(*y[_neighbours(domain)].T).sum()
    is_unique = whole and is_even and np.diff(values[order])[inside].all()
    share = 0.6 if is_unique and by_chance > _MANY_VALUES else 0.05 if is_sorted or is_even else 0
    return by_chance > 2 * fewest and changes <= max(fewest, share * by_chance)


def giveaways(X: np.ndarray, y: np.ndarray, domain: np.ndarray) -> Iterator[tuple[int, str]]:
    """Give each column from which a head could read the label with no real signal, and why."""
    repeating = _repeat_the_label(X, y, domain)
    yield from ((int(at), "repeats the label") for at in repeating)
    order = np.argsort(domain, kind="stable")
    sample = X[order[:: len(X) // _SAMPLE + 1]].astype(np.float64)
    varied = (np.diff(np.sort(sample, axis=0), axis=0) != 0).sum(0) >= _LEAST_EVIDENCE
    suspect = (sample == sample.round()).all(0) | _runs_one_way(np.diff(sample, axis=0))
    for at in np.setdiff1d(np.flatnonzero(varied & (suspect | (X.shape[1] <= _WIDE))), repeating):
        if _numbers_the_rows(X[order, at].astype(np.float64), y[order], domain[order]):
            yield int(at), "seems to number the rows"
