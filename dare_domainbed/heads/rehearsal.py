"""Folds of the training rows, each of which plays the unseen domain once."""

import zlib
from dataclasses import dataclass

import numpy as np

from dare_domainbed.heads.training_set import TrainingSet

MAX_FOLDS = 4
_FOLDS_OF_ONE_DOMAIN = 3
# Past this many rows a rehearsal takes a sample, so that its cost stops growing.
_MOST_ROWS = 50_000


@dataclass(frozen=True)
class Fold:
    """What is learnt from, and the rows that are held out, by domain."""

    kept: np.ndarray
    """For each row, whether it is learnt from."""
    held_out: list[np.ndarray]


def folds_of(data: TrainingSet) -> list[Fold]:
    """Hold out whole domains, or parts of the only one. Each fold learns two classes or more."""
    domains = data.domains
    # Dealt by content, copies of a row stay together and the order of the rows does not matter.
    lots = np.array([zlib.crc32(row.tobytes()) for row in domains.X]) / 2**32
    used = (domains.weights > 0) & (lots < _MOST_ROWS / sum(domains.sizes))
    if len(domains) > 1:
        ordered = sorted(domains.rows, key=lambda rows: lots[rows].min())
        groups = [ordered[first::MAX_FOLDS] for first in range(MAX_FOLDS)]
    else:
        part = (lots * 2**32).astype(np.int64) % _FOLDS_OF_ONE_DOMAIN
        groups = [[np.flatnonzero(part == at)] for at in range(_FOLDS_OF_ONE_DOMAIN)]
    folds = []
    for group in groups:
        held_out, kept = [rows[used[rows]] for rows in group if used[rows].any()], used.copy()
        for rows in held_out:
            kept[rows] = False
        if held_out and len(np.unique(data.codes[kept])) > 1:
            folds.append(Fold(kept, held_out))
    return folds
