"""What a model keeps of its training columns, and the check of a new table against that.

An honest shift must pass, since the model is made for one. So a column is doubted only if it is far
from every training domain, after allowing for the chance of a small sample.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations

import msgspec
import numpy as np

from dare_domainbed.data.doubts import Doubt
from dare_domainbed.data.features import Features
from dare_domainbed.data.tabular.encoding import GROUP_SIZE, Encoding, numbers_and_texts
from dare_domainbed.data.tabular.leaks import WIDE, is_whole
from dare_domainbed.data.tabular.missing_codes import (
    NEAR_SHARE,
    lies_far_outside,
    looks_like_a_code,
)
from dare_domainbed.data.tabular.roles import are_dates
from dare_domainbed.notices import abridged

# A sample's mean may stray by this many standard errors.
_CHANCE = 2.5
# A tenfold unit moves the size of the numbers by 1, and an honest shift seldom by this.
_OTHER_UNIT = 0.5
# In deviations. The species of one genus lie up to three apart.
_FAR_SHIFT = 3.5
# Two columns that each moved this far, and onto each other, were swapped.
_SWAP_SHIFT = 0.75
_MOST_SWAP_CANDIDATES = 12
# One value is a mistake if it is this many ranges outside, and no long tail would reach it.
_RANGES_OUTSIDE = 10
_LONG_TAIL = 6
_MOSTLY_EMPTY = 0.9
# Fewer rows show nothing about a column as a whole.
_FEWEST_ROWS = 3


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


def _sizes(values: np.ndarray) -> np.ndarray:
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
        sizes = _means_to_store(_sizes(values), domain[is_sized], is_unusual[is_sized], _CHANCE)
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


def new_missing_codes(column: np.ndarray, summary: NumberSummary) -> list[float]:
    """Give the codes for a missing value that lie far from both tables' other values."""
    values = np.unique(column[(column < summary.low) | (column > summary.high)])
    is_candidate = np.array(list(map(looks_like_a_code, values)), bool)
    low = values[~is_candidate].min(initial=summary.low)
    high = values[~is_candidate].max(initial=summary.high)
    codes = [code for code in values[is_candidate].tolist() if lies_far_outside(code, low, high)]
    return codes or _new_lone_values(column[~np.isnan(column)], summary)


def _new_lone_values(values: np.ndarray, summary: NumberSummary) -> list[float]:
    """Give the lowest or the highest value if some rows repeat it, far from all the others."""
    distinct, counts = np.unique(values, return_counts=True)
    if len(distinct) < 2:
        return []
    lone = []
    for end in (0, -1):
        value, others = float(distinct[end]), np.delete(distinct, end)
        low, high = min(others[0], summary.low), max(others[-1], summary.high)
        gap = max(low - value, value - high)
        if not _FEWEST_ROWS <= counts[end] <= len(values) / 2 or (summary.is_whole and gap <= 1):
            continue
        is_below_all_positive = value in (0, -1) and low > 0
        if gap >= (high - low) * (NEAR_SHARE if is_below_all_positive else 1):
            lone.append(value)
    return lone


def _has_another_unit(values: np.ndarray, summary: NumberSummary) -> bool:
    """Say whether the numbers are several times as large or as small as in any training domain."""
    sizes = _sizes(values)
    if summary.sizes is None or not len(sizes):
        return False
    if summary.is_whole and is_whole(values) and not summary.share_outside(values):
        return False  # They are steps of the same scale.
    # Where the training domains differ much among themselves, so may a new one.
    between_domains = (summary.sizes.highest - summary.sizes.lowest) / 4
    return summary.sizes.distance(sizes) > _OTHER_UNIT + between_domains


def _lies_elsewhere(values: np.ndarray, summary: NumberSummary) -> bool:
    """Say whether most numbers are outside the training rows' range, and far from their mean."""
    is_far = summary.share_outside(values) > 0.5 and summary.shift(values) > _FAR_SHIFT
    return is_far and len(values) >= _FEWEST_ROWS


def _has_a_wild_value(values: np.ndarray, summary: NumberSummary) -> bool:
    """Say whether one value lies where not even a long tail would reach."""
    margin = _RANGES_OUTSIDE * (summary.high - summary.low)
    if summary.low > 0 and values.min() < summary.low - margin:  # No long tail leads down there.
        return True
    sizes = _sizes(values[(values < summary.low - margin) | (values > summary.high + margin)])
    if summary.sizes is None or not len(sizes):
        return False
    return sizes.max() > summary.sizes.highest + _LONG_TAIL * summary.sizes.deviation


def _both_sides(values: np.ndarray, summary: NumberSummary) -> str:
    """Describe a new column beside the training rows."""
    means = f"{summary.means.lowest:.4g}"
    if summary.means.highest != summary.means.lowest:
        means += f" to {summary.means.highest:.4g}"
    return (
        f"runs from {values.min():.4g} to {values.max():.4g} with the mean {values.mean():.4g}, "
        f"but in training from about {summary.low:.4g} to {summary.high:.4g} with domain means of "
        f"{means}"
    )


@dataclass(frozen=True)
class _NumberColumn:
    """The filled cells of a new column, beside the summary of the training rows."""

    name: str
    values: np.ndarray
    summary: NumberSummary


def _swapped_pairs(columns: Sequence[_NumberColumn]) -> Iterator[tuple[_NumberColumn, ...]]:
    """Give the pairs of columns of which each is far from its own summary, and near the other's."""
    shifts = {column.name: column.summary.shift(column.values) for column in columns}
    moved = [column for column in columns if shifts[column.name] > _SWAP_SHIFT]
    if len(moved) > _MOST_SWAP_CANDIDATES:  # Among so many, some pair would fit by chance.
        return
    for first, second in combinations(moved, 2):
        swapped = first.summary.shift(second.values) + second.summary.shift(first.values)
        if swapped < min(shifts[first.name], shifts[second.name], _FAR_SHIFT) / 3:
            yield first, second


def _doubts_of_numbers(columns: Sequence[_NumberColumn]) -> list[Doubt]:
    """Name the columns that seem swapped, in another unit, or far away."""
    doubts = []
    named = set()
    for first, second in _swapped_pairs(columns):
        text = (
            f"the columns {first.name} and {second.name} seem to be swapped: {first.name} "
            f"{_both_sides(first.values, first.summary)}, and {second.name} "
            f"{_both_sides(second.values, second.summary)}."
        )
        doubts.append(Doubt(text, "shifted-column"))
        named.update([first.name, second.name])
    for column in columns:
        values, summary = column.values, column.summary
        if column.name in named:
            continue
        if _has_another_unit(values, summary) or _lies_elsewhere(values, summary):
            remedy = "Check its unit, and that it is the right column"
        elif _has_a_wild_value(values, summary):
            remedy = "Correct its outlying values, or leave them empty"
        else:
            continue
        text = f"the column {column.name} {_both_sides(values, summary)}. {remedy}."
        doubts.append(Doubt(text, "shifted-column"))
    return doubts


def _doubts_of_emptiness(name: str, is_empty: np.ndarray, summary: ColumnSummary) -> list[Doubt]:
    """Give a doubt if a column is nearly empty, as it was in no training domain."""
    share = is_empty.mean()
    by_chance = summary.most_empty ** is_empty.sum() > 0.05
    if len(is_empty) < _FEWEST_ROWS or share < _MOSTLY_EMPTY:
        return []
    if by_chance or share < summary.most_empty + (1 - _MOSTLY_EMPTY):
        return []
    text = (
        f"the column {name} is empty in {share:.0%} of the rows, but in at most "
        f"{summary.most_empty:.0%} of a training domain's. Fill it in, or fit a model without it."
    )
    return [Doubt(text, "empty-column")]


def _doubts_of_categories(
    name: str, cells: np.ndarray, known: Sequence[str], summary: ColumnSummary
) -> list[Doubt]:
    """Give a doubt if far more of a column is unknown than of any training domain."""
    filled = cells[cells != ""]
    names = set(known) - {""}
    unknown = [cell for cell in filled if cell not in names]
    if names and are_dates(sorted(names)) and are_dates(unknown):  # Later dates are no mistake.
        return []
    if len(unknown) < min(_FEWEST_ROWS, len(cells)) or not unknown:
        return []
    # Halfway from what a training domain showed to all cells.
    share = len(unknown) / len(filled)
    if share <= (1 + summary.most_unknown) / 2 or summary.most_unknown > _MOSTLY_EMPTY:
        return []
    text = (
        f"{share:.0%} of the column {name} is {abridged(map(repr, sorted(set(unknown))))}, but in "
        f"training it was {abridged(map(repr, sorted(names)))}. Write the categories as they were."
    )
    return [Doubt(text, "new-categories")]


def doubts_of_new_rows(
    X: np.ndarray, texts: Sequence[np.ndarray], encoding: Encoding, summaries: Summaries
) -> list[Doubt]:
    """Name each column of new rows that is far outside anything the training domains showed.

    A column that has no summary goes unchecked.
    """
    doubts = []
    number_columns = []
    for name, column in zip(encoding.numbers, X.T, strict=True):
        if name in summaries:
            summary, is_empty = summaries[name], np.isnan(column)
            doubts += _doubts_of_emptiness(name, is_empty, summary)
            if summary.numbers and not is_empty.all():
                values = column[~is_empty].astype(np.float32).astype(np.float64)
                number_columns.append(_NumberColumn(name, values, summary.numbers))
    shifted = _doubts_of_numbers(number_columns)
    if len(number_columns) <= WIDE:
        doubts += shifted
    elif len(shifted) > len(number_columns) / 2:  # Of a network's many features, some always move.
        text = f"{len(shifted):,} columns are far from the training rows. Thus {shifted[0].text}"
        doubts.append(Doubt(text, "shifted-column"))
    for name, cells, known in zip(encoding.texts, texts, encoding.categories, strict=True):
        if name in summaries:
            doubts += _doubts_of_emptiness(name, cells == "", summaries[name])
            doubts += _doubts_of_categories(name, cells, known, summaries[name])
    return doubts
