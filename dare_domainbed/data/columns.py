"""Which columns of a table are features, judged by what they hold."""

from collections.abc import Iterable, Iterator, Sequence
from numbers import Integral

import msgspec
import numpy as np

from dare_domainbed.data.doubts import check_codes
from dare_domainbed.errors import UserError

_SAMPLE = 2_000
# With more columns it is a network's output, where only whole or sorted ones are looked into.
_WIDE = 256
_MANY_VALUES = 30
_LEAST_EVIDENCE = 10
REMEDY = "Leave out such columns with --ignore_columns, or name real features in --feature_columns"


Names = str | Sequence[str]  # One name, or several.


def as_names(option: str, given: Names) -> tuple[str, ...]:
    """Give the value of an option that takes one name or several, without repeats."""
    names = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    texts = []
    for name in names:
        if not isinstance(name, str | Integral):  # A DataFrame's columns may be numbered.
            raise UserError(f"--{option} takes names, and {name!r} is none.")
        texts.append(str(name))
    return tuple(dict.fromkeys(texts))


def _one_name(option: str, given: str | None) -> str | None:
    if given is None:
        return None
    names = as_names(option, given)
    if len(names) != 1 or not names[0].strip():
        raise UserError(f"--{option} takes the name of one column, not {given!r}.")
    return names[0]


class Columns(msgspec.Struct, frozen=True, omit_defaults=True):
    """What the user states about a features file. A head's record keeps it."""

    ignore: tuple[str, ...] = ()
    features: tuple[str, ...] = ()
    """Columns that are features, whatever they look like."""
    label: str | None = None
    """The column of labels, if it is not called `label`."""
    domain: str | None = None
    """The column of domains, if it is not called `domain`."""
    allow: tuple[str, ...] = ()
    """The codes of the findings that the user accepts."""

    @classmethod
    def from_options(
        cls,
        *,
        label_column: str | None = None,
        domain_column: str | None = None,
        ignore_columns: Names = (),
        feature_columns: Names = (),
        allow: Names = (),
    ) -> "Columns":
        """Check the options that a command, a function or a spec was given, and gather them."""
        codes = as_names("allow", allow)
        check_codes(codes)
        return cls(
            ignore=as_names("ignore_columns", ignore_columns),
            features=as_names("feature_columns", feature_columns),
            label=_one_name("label_column", label_column),
            domain=_one_name("domain_column", domain_column),
            allow=codes,
        )

    def given_options(self) -> list[str]:
        """Give the names of the options that are not at their defaults."""
        values = {
            "label_column": self.label,
            "domain_column": self.domain,
            "ignore_columns": self.ignore,
            "feature_columns": self.features,
            "allow": self.allow,
        }
        return [option for option, value in values.items() if value]

    def require_features(self, has_features: bool) -> None:
        """Refuse these options in a command that was given no features file."""
        options = self.given_options()
        if options and not has_features:
            flags = " and ".join(f"--{option}" for option in options)
            raise UserError(f"{flags} can go with --features only.")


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


def _label_changes(y: np.ndarray, domain: np.ndarray) -> tuple[int, int, int]:
    """Count how often the label changes within domains: in this order, at least, and by chance."""
    changes = ((y[1:] != y[:-1]) & (domain[1:] == domain[:-1])).sum()
    fewest = len(y) - len(_neighbours(y, domain)) - len(np.unique(domain))
    return changes, fewest, np.not_equal(*y[_neighbours(domain)].T).sum()


def _shared_ids(values: np.ndarray, y: np.ndarray, domain: np.ndarray) -> bool:
    """Say whether rows share values that have one label each, and lie in blocks by class."""
    for end in (_SAMPLE, None):  # A sample first, since there may be many rows.
        sharing = _neighbours(values[:end], domain[:end])
        if np.not_equal(*y[sharing].T).any():
            return False
    # One row for each value, since a patient's age is shared by the patient's rows too.
    rows = np.setdiff1d(np.arange(len(y)), sharing[:, 1])
    rows = rows[np.lexsort((values[rows], domain[rows]))]
    changes, fewest, by_chance = _label_changes(y[rows], domain[rows])
    in_blocks = by_chance > 2 * fewest + 4 and changes <= max(fewest, 0.1 * by_chance)
    return in_blocks and len(rows) <= 0.6 * len(y)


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
    n_values = len(np.unique(values))
    # A few values that lie close together are a scale. Blocks may hold in each domain, or overall.
    may_be_ids = whole and (n_values > _MANY_VALUES or np.ptp(values) > 3 * n_values)
    if may_be_ids and any(_shared_ids(values, y, by) for by in (domain, np.zeros(len(y)))):
        return True
    evenly = np.linspace(ranked[0], ranked[-1], len(ranked))
    is_even = abs(ranked - evenly).max() < 0.06 * np.ptp(ranked)
    many_whole = whole and n_values > max(_MANY_VALUES, len(y) / 10)
    if not (is_sorted or is_even or many_whole):
        return False
    # Sorted by an id that was given class by class, the label changes far less than by chance.
    changes, fewest, by_chance = _label_changes(y[order], domain)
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
