"""What DomainBed's loaders read. An algorithm is told nothing of that."""

import copy
import weakref
from collections import deque
from collections.abc import Sequence
from typing import Any

import torch

_MOST_LOADERS = 1_000
# The training loaders' latest batches, as each one's loader and labels.
_given: deque[tuple[weakref.ref, torch.Tensor]] = deque(maxlen=_MOST_LOADERS)


def note_labels(loader: Any, labels: torch.Tensor) -> None:
    """Keep a copy, since a tensor from a loader's worker holds a file open while it lives."""
    _given.append((weakref.ref(loader), copy.deepcopy(labels)))


def rows_behind(labels: Sequence[torch.Tensor], n_unlabelled: int) -> list[Any]:
    """Give the datasets that one step's labelled batches came from, or none if that is not known.

    These are the very rows that the backbone trains on, so no held-out one can be among them.
    """
    latest = list(_given)[-len(labels) - n_unlabelled :][: len(labels)]
    rows = [
        getattr(loader(), "dare_rows", None)
        for (loader, theirs), ours in zip(latest, labels, strict=False)
        if torch.equal(theirs, ours.cpu())
    ]
    return rows if len(rows) == len(labels) and None not in rows else []
