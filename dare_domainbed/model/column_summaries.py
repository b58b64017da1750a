"""What a model keeps of its training columns, for the check of a new site."""

from collections.abc import Mapping

import msgspec
import numpy as np

from dare_domainbed.data.features import Features
from dare_domainbed.data.tabular.encoding import GROUP_SIZE, Encoding, numbers_and_texts
from dare_domainbed.data.tabular.leaks import is_whole

# A sample's mean may stray by this many standard errors.
_CHANCE = 2.5


class DomainMeans(msgspec.Struct, frozen=True):
    """The lowest and the highest of the training domains' means, and the deviation of all rows."""

    lowest: float
    highest: float
    deviation: float

    def distance(self, values: np.ndarray) -> float:
        """Give the distance of a new mean from the domains' means, less what chance explains."""
        mean = values.mean()
        chance = _CHANCE * self.deviation / np.sqrt(len(values))
        return max(self.lowest - mean - chance, mean - self.highest - chance, 0.0)


class NumberSummary(msgspec.Struct, frozen=True):
    """A column of numbers. Each figure averages at least five rows."""

    low: float
    high: float
    """The means of the five lowest and of the five highest values."""
    means: DomainMeans
    sizes: DomainMeans | None
    """The same for the logarithms to base 10 of the values but zero, if there are enough."""
    is_whole: bool

    def shift(self, values: np.ndarray) -> float:
        """Give the distance of new values from the training domains, in deviations."""
        return self.means.distance(values) / self.means.deviation

    def share_outside(self, values: np.ndarray) -> float:
        return float(((values < self.low) | (values > self.high)).mean())


class ColumnSummary(msgspec.Struct, frozen=True, omit_defaults=True):
    """What the training domains showed of one column. It holds no row's own cell."""

    most_empty: float
    """The largest share of empty cells in a domain."""
    most_unknown: float = 0.0
    """The largest share of a domain's categories that no other domain had."""
    numbers: NumberSummary | None = None
    """Categories have none, nor has a column with too few different numbers."""
    missing_codes: list[float] = []


Summaries = Mapping[str, ColumnSummary]  # By the names of the columns.


def _means_by_domain(values: np.ndarray, domain: np.ndarray) -> np.ndarray:
    """Give the mean of each domain that has enough rows, and that of all rows."""
    counts = np.bincount(domain)
    is_large = counts >= GROUP_SIZE
    return np.append(np.bincount(domain, values)[is_large] / counts[is_large], values.mean())


def magnitudes(values: np.ndarray) -> np.ndarray:
    """Give the order of magnitude of each value but zero."""
    return np.log10(abs(values[values != 0]))


def _means_to_store(
    values: np.ndarray, domain: np.ndarray, is_unusual: np.ndarray, chance: float = 0
) -> DomainMeans:
    """Give the range of the domains' means, each drawn inwards by `chance` standard errors.

    A domain with only a few unusual values is left out, since its mean would give them away.
    """
    counts = np.bincount(domain)
    n_unusual = np.bincount(domain, is_unusual)
    is_safe = (counts >= GROUP_SIZE) & ((n_unusual == 0) | (n_unusual >= GROUP_SIZE))
    offsets = np.bincount(domain, values)[is_safe] / counts[is_safe] - values.mean()
    margins = chance * values.std() / np.sqrt(counts[is_safe])
    means = values.mean() + np.append(offsets - np.clip(offsets, -margins, margins), 0)
    return DomainMeans(float(means.min()), float(means.max()), float(values.std()))


def _summarize_numbers(values: np.ndarray, domain: np.ndarray) -> NumberSummary | None:
    """Summarize a column's filled cells, unless too few of them differ from the commonest."""
    if len(values) < 2 * GROUP_SIZE:
        return None
    distinct, counts = np.unique(values, return_counts=True)
    # A value that many rows share is easy to guess, so it hides no other in a mean.
    usual = [distinct[counts.argmax()]] if counts.max() >= GROUP_SIZE else []
    is_unusual = ~np.isin(values, usual)
    ranked = np.sort(values[is_unusual])
    if len(ranked) < GROUP_SIZE:
        return None
    sizes = None
    is_sized = values != 0
    if (is_unusual & is_sized).sum() >= GROUP_SIZE or not (is_unusual & is_sized).any():
        # Among many small domains, the outermost would lie far out by chance alone.
        sizes = _means_to_store(magnitudes(values), domain[is_sized], is_unusual[is_sized], _CHANCE)
    return NumberSummary(
        low=float(min([ranked[:GROUP_SIZE].mean(), *usual])),
        high=float(max([ranked[-GROUP_SIZE:].mean(), *usual])),
        means=_means_to_store(values, domain, is_unusual),
        sizes=sizes,
        is_whole=is_whole(values),
    )


def _most_unknown(cells: np.ndarray, domain: np.ndarray) -> float:
    """Give the largest share of a domain's cells whose category no other domain has."""
    if not len(cells) or domain.min() == domain.max():
        return 0.0
    codes = np.unique(cells.astype(str), return_inverse=True)[1]
    n_envs = domain.max() + 1
    n_domains = np.bincount(np.unique(codes * n_envs + domain) // n_envs)
    return float(_means_by_domain(n_domains[codes] == 1, domain).max())


def summarize(
    features: Features, encoding: Encoding, missing_codes: Mapping[str, list[float]]
) -> dict[str, ColumnSummary]:
    """Summarize each column of a model's training rows."""
    X, texts = numbers_and_texts(features)
    domain = features.domain
    summaries = {}
    for name, column in zip(encoding.numbers, X.T, strict=True):
        is_empty = np.isnan(column)
        summaries[name] = ColumnSummary(
            most_empty=float(_means_by_domain(is_empty, domain).max()),
            numbers=_summarize_numbers(column[~is_empty].astype(np.float64), domain[~is_empty]),
            missing_codes=missing_codes.get(name, []),
        )
    for name, cells in zip(encoding.texts, texts, strict=True):
        is_empty = cells == ""
        summaries[name] = ColumnSummary(
            most_empty=float(_means_by_domain(is_empty, domain).max()),
            most_unknown=_most_unknown(cells[~is_empty], domain[~is_empty]),
        )
    return summaries
