"""Folds of the training rows, each of which plays the unseen domain once."""

import zlib
from dataclasses import dataclass

import numpy as np

from dare_domainbed.heads.training_set import TrainingSet

MAX_FOLDS = 4
# Fewer columns than this are taken for a table, whatever their sizes.
NARROW = 64
_FOLDS_OF_ONE_DOMAIN = 3
# One row in so many of the domains that a fold learns from is kept back for validation.
_IN_DOMAIN_STRIDE = 5
# Past this many rows cross-validation takes a sample, so that its cost stops growing.
_MOST_ROWS = 50_000
_ROWS_OF_A_MISSED_CLASS = 10
_N_HASHES = 2**32


@dataclass(frozen=True)
class Fold:
    """What is learnt from, and what is scored."""

    kept: np.ndarray
    """For each row, whether it is learnt from."""
    held_out: list[np.ndarray]
    """The rows of each held-out domain."""
    in_domain: np.ndarray
    """Rows of the kept domains that are not learnt from either."""


def row_hashes(data: TrainingSet) -> np.ndarray:
    """Number the rows by their content: copies stay together, and their order does not matter."""
    if "hashes" not in data.shared:
        X = data.domains.X
        if X.shape[1] < NARROW:  # By ranks, so that a column's unit does not matter either.
            used = data.domains.weights > 0
            X = np.stack([np.searchsorted(np.unique(column[used]), column) for column in X.T], 1)
        with np.errstate(over="ignore"):
            hashes = [zlib.crc32(np.ascontiguousarray(row, np.float32).data) for row in X]
        data.shared["hashes"] = np.array(hashes)
    return data.shared["hashes"]


def distinct_rows(data: TrainingSet) -> tuple[np.ndarray, np.ndarray]:
    """Give the number of one copy of each row, and the weight of all of its copies.

    Their order is random, but the same in whatever order the rows came.
    """
    _, firsts, copies = np.unique(row_hashes(data), return_index=True, return_inverse=True)
    return firsts, np.bincount(copies, data.row_weights())


def distinct_row_classes(data: TrainingSet) -> np.ndarray:
    """Give the class of each of the `distinct_rows`: the first, if its copies' labels differ."""
    rows, _ = distinct_rows(data)
    least_codes = np.full(len(rows), len(data.classes))
    places = np.searchsorted(row_hashes(data)[rows], row_hashes(data))
    np.minimum.at(least_codes, places, data.codes)
    return least_codes


def distinct_class_sizes(data: TrainingSet) -> np.ndarray:
    """Count each class's rows. Copies count once, even if their labels differ."""
    return np.bincount(distinct_row_classes(data), minlength=len(data.classes))


def tuning_sample(data: TrainingSet) -> TrainingSet:
    """Give the rows that have weight, or a sample of them that has every class."""
    used = data.domains.weights > 0
    hashes = row_hashes(data)
    kept = used & (hashes / _N_HASHES < _MOST_ROWS / used.sum())
    for code in np.setdiff1d(data.codes[used], data.codes[kept]):
        rows_of_class = np.flatnonzero(used & (data.codes == code))
        kept[rows_of_class[:_ROWS_OF_A_MISSED_CLASS]] = True
    sample = data.subset(kept)
    sample.shared["hashes"] = hashes[kept]
    return sample


def folds_of(data: TrainingSet) -> list[Fold]:
    """Hold out whole domains, or parts of the only one. Each fold learns two classes or more."""
    hashes = row_hashes(data)
    if len(data.domains) > 1:
        ordered = sorted(data.domains.rows, key=lambda rows: hashes[rows].min())
        held_out_by_fold = [ordered[first::MAX_FOLDS] for first in range(MAX_FOLDS)]
        for_validation = hashes % _IN_DOMAIN_STRIDE == 0
    else:
        held_out_by_fold = []
        for part in range(_FOLDS_OF_ONE_DOMAIN):
            rows = np.flatnonzero(hashes % _FOLDS_OF_ONE_DOMAIN == part)
            if len(rows):
                held_out_by_fold.append([rows])
        for_validation = np.zeros(len(hashes), bool)

    folds = []
    for held_out in held_out_by_fold:
        remaining = np.ones(len(hashes), bool)
        for rows in held_out:
            remaining[rows] = False
        kept = remaining & ~for_validation
        if held_out and len(np.unique(data.codes[kept])) > 1:
            folds.append(Fold(kept, held_out, np.flatnonzero(remaining & for_validation)))
    return folds
