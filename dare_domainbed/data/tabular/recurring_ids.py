"""Ids that stand for the same patient or thing in several domains.

That an id recurs shows nothing, since each site may count from 1. It is the same patient if two
rows with one id are more alike than two with neighbouring ids, in their labels or their features.
Neighbours make the comparison fair for a file that is sorted by class, and for a measurement.
"""

from dataclasses import dataclass

import numpy as np

from dare_domainbed.data.features import Features

_MOST_PAIRS = 400
# Chance gives this many standard errors for about one column in 4,000.
_STANDARD_ERRORS = 3.5
_ROWS_FOR_SCALE = 2_000


@dataclass(frozen=True)
class RequiredLikeness:
    """How much more alike than neighbours the rows of one id must be."""

    share_of_agreement: float
    """Of the labels that differ between neighbours, this share must agree within an id."""
    share_of_distance: float
    """Or the features within an id may be at most this far apart, beside those of neighbours."""


# A column that is known to hold ids needs less than one that may be a feature, such as an engine's
# size, which the cars of one maker share.
OF_AN_ID = RequiredLikeness(share_of_agreement=0.5, share_of_distance=0.75)
OF_A_FEATURE = RequiredLikeness(share_of_agreement=0.95, share_of_distance=0.3)
# Any other column that is not used may just give the label away, so its labels show nothing.
OF_AN_UNUSED_COLUMN = RequiredLikeness(share_of_agreement=2, share_of_distance=0.3)


def _pairs_across_domains(ids: np.ndarray, domain: np.ndarray) -> np.ndarray:
    """Give two rows of different domains for each id that has them, in the order of the ids."""
    rows = np.flatnonzero(~np.isnan(ids))
    rows = rows[np.lexsort((domain[rows], ids[rows]))]
    crosses = (np.diff(ids[rows]) == 0) & (np.diff(domain[rows]) != 0)
    pairs = np.column_stack([rows[:-1], rows[1:]])[crosses]
    return pairs[np.unique(ids[pairs[:, 0]], return_index=True)[1]]


def _is_beyond_chance(wins: int, losses: int) -> bool:
    """Run the sign test."""
    return wins - losses > _STANDARD_ERRORS * np.sqrt(wins + losses)


def _distances(
    features: Features, first: np.ndarray, second: np.ndarray, skip: int | None
) -> np.ndarray:
    """Give the mean difference between pairs of rows, in each column's own unit."""
    X = features.X
    differences = abs(X[first] - X[second])
    for place in features.categories or ():
        differences[:, place] = differences[:, place] > 0
    sample = X[:: len(X) // _ROWS_FOR_SCALE + 1]
    scale = np.nan_to_num(abs(sample - sample[::-1])).mean(0)
    scale[list(features.categories or ())] = 1
    scale[scale == 0] = np.inf
    if skip is not None:
        scale[skip] = np.inf
    return np.nan_to_num(differences / scale).mean(1)


def count_recurring(
    ids: np.ndarray, features: Features, required: RequiredLikeness, column: int | None = None
) -> int:
    """Count the ids that occur in several domains, or give 0 if their rows are not alike.

    `ids` has a number or NaN for each row. `column` is their place in `features`, if they have one.
    """
    pairs = _pairs_across_domains(ids, features.domain)
    if len(pairs) < _STANDARD_ERRORS**2:
        return 0
    chosen = np.arange(len(pairs) - 1)[:: len(pairs) // _MOST_PAIRS + 1]
    rows, partners = pairs[chosen, 0], pairs[chosen, 1]
    # Of the next id's two rows, take one from another domain, as the partner is.
    first, second = pairs[chosen + 1, 0], pairs[chosen + 1, 1]
    neighbours: np.ndarray = np.where(
        features.domain[second] != features.domain[rows], second, first
    )

    partner_differs = features.y[rows] != features.y[partners]
    neighbour_differs = features.y[rows] != features.y[neighbours]
    wins = (neighbour_differs & ~partner_differs).sum()
    losses = (partner_differs & ~neighbour_differs).sum()
    agree_enough = wins - losses >= required.share_of_agreement * neighbour_differs.sum()
    if agree_enough and _is_beyond_chance(wins, losses):
        return len(pairs)

    to_partner = _distances(features, rows, partners, column)
    to_neighbour = _distances(features, rows, neighbours, column)
    close_enough = np.median(to_partner) <= required.share_of_distance * np.median(to_neighbour)
    wins, losses = (to_partner < to_neighbour).sum(), (to_partner > to_neighbour).sum()
    return len(pairs) if close_enough and _is_beyond_chance(wins, losses) else 0
