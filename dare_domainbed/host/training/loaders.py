"""What DomainBed's loaders read. An algorithm is told nothing of that."""

import functools
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import torch

_MOST_LOADERS = 1_000
# The training loaders' latest batches, as each one's loader and labels.
_given: deque[tuple[weakref.ref, torch.Tensor]] = deque(maxlen=_MOST_LOADERS)


def remember_rows(loader: type) -> None:
    """Make loaders of this class keep their dataset as `dare_rows`."""
    original = vars(loader)["__init__"]

    @functools.wraps(original)
    def init(self: Any, dataset: Any, *args: Any, **kwargs: Any) -> None:
        original(self, dataset, *args, **kwargs)
        self.dare_rows = dataset

    loader.__init__ = init  # type: ignore[misc]


def watch_batches(loader: type) -> None:
    original = vars(loader)["__iter__"]

    def iterate(self: Any) -> Iterator[Any]:
        for batch in original(self):
            _given.append((weakref.ref(self), batch[1]))
            yield batch

    loader.__iter__ = iterate  # type: ignore[attr-defined]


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
