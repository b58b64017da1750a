"""The check of a new table against what a model keeps of its training columns.

An honest shift must pass, since the model is made for one. So a column is doubted only if it is far
from every training domain, after allowing for the chance of a small sample.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from dare_domainbed.data.doubts import Doubt
from dare_domainbed.data.tabular.encoding import Encoding
from dare_domainbed.data.tabular.leaks import WIDE, is_whole
from dare_domainbed.data.tabular.missing_codes import (
    NEAR_SHARE,
    lies_far_outside,
    looks_like_a_code,
)
from dare_domainbed.data.tabular.roles import are_dates
from dare_domainbed.model.column_summaries import (
    ColumnSummary,
    NumberSummary,
    Summaries,
    magnitudes,
)
from dare_domainbed.notices import abridged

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
    sizes = magnitudes(values)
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
    sizes = magnitudes(values[(values < summary.low - margin) | (values > summary.high + margin)])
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
