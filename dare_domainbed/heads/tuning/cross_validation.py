"""Folds of the training rows, each of which plays the unseen domain once."""

import zlib
from dataclasses import dataclass

import numpy as np

from dare_domainbed.heads.training_set import TrainingSet

MAX_FOLDS = 4
# Fewer columns than this are taken for a table, whatever their sizes.
NARROW = 64
_FOLDS_OF_ONE_DOMAIN = 3
_ONE_IN_DOMAIN_ROW_IN = 5
# Past this many rows cross-validation takes a sample, so that its cost stops growing.
_MOST_ROWS, _ROWS_OF_A_MISSED_CLASS = 50_000, 10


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
        X, used = data.domains.X, data.domains.weights > 0
        if X.shape[1] < NARROW:  # By ranks, so that a column's unit does not matter either.
            X = np.stack([np.searchsorted(np.unique(column[used]), column) for column in X.T], 1)
        with np.errstate(over="ignore"):
            rows = (np.ascontiguousarray(row, np.float32) for row in X)
            data.shared["hashes"] = np.array([zlib.crc32(row.data) for row in rows])
    return data.shared["hashes"]


def tuning_sample(data: TrainingSet) -> TrainingSet:
    """Give the rows that have weight, or a sample of them that has every class."""
    used, hashes = data.domains.weights > 0, row_hashes(data)
    kept = used & (hashes / 2**32 < _MOST_ROWS / used.sum())
    for code in np.setdiff1d(data.codes[used], data.codes[kept]):
        kept[np.flatnonzero(used & (data.codes == code))[:_ROWS_OF_A_MISSED_CLASS]] = True
    sample = data.subset(kept)
    sample.shared["hashes"] = hashes[kept]
    return sample


def folds_of(data: TrainingSet) -> list[Fold]:
    """Hold out whole domains, or parts of the only one. Each fold learns two classes or more."""
    domains, hashes = data.domains, row_hashes(data)
    if len(domains) > 1:
        ordered = sorted(domains.rows, key=lambda rows: hashes[rows].min())
        groups = [ordered[first::MAX_FOLDS] for first in range(MAX_FOLDS)]
        spared = hashes % _ONE_IN_DOMAIN_ROW_IN == 0
    else:
        parts = range(_FOLDS_OF_ONE_DOMAIN)
        groups = [[np.flatnonzero(hashes % _FOLDS_OF_ONE_DOMAIN == part)] for part in parts]
        spared = np.zeros(len(hashes), bool)
    folds = []
    for group in groups:
        held_out, left = [rows for rows in group if len(rows)], np.ones(len(hashes), bool)
        for rows in held_out:
            left[rows] = False
        if held_out and len(np.unique(data.codes[left & ~spared])) > 1:
            folds.append(Fold(left & ~spared, held_out, np.flatnonzero(left & spared)))
    return folds
