"""The streams of batches that DomainBed's two loaders give, as plans for a feed.

A loader's `name` holds the job's seed, and says which of the job's loaders it is. Each input is
seeded by that name and by its place in the stream. So `position` is all of a loader's state.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate, count
from random import Random
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from dare_domainbed.loading.inputs import DomainRows, Wanted

if TYPE_CHECKING:
    from dare_domainbed.loading.feed import Feed


class Loader:
    """What the two loaders share. `position` counts the batches, or the passes, given so far."""

    def __init__(
        self, feed: "Feed", rows: DomainRows, batch_size: int, name: str, device: torch.device
    ) -> None:
        self.feed = feed
        self.rows = rows
        self.batch_size = batch_size
        self.name = name
        self.device = device
        self.position = 0

    def _wanted(self, row: int, place: int) -> Wanted:
        return Wanted(self.rows.domain, row, f"{self.name} input {place}")


class TrainingLoader(Loader):
    """Draws rows with replacement for ever, as `InfiniteDataLoader` does."""

    def __init__(
        self,
        feed: "Feed",
        rows: DomainRows,
        batch_size: int,
        name: str,
        device: torch.device,
        weights: Sequence[float] | None = None,
    ) -> None:
        super().__init__(feed, rows, batch_size, name, device)
        self._summed_weights = None if weights is None else list(accumulate(weights))
        self._batches: Iterator[tuple[Tensor, Tensor]] | None = None

    def plan(self) -> Iterator[list[Wanted]]:
        """Give the inputs of each batch, from the present position on."""
        for start in count(self.position * self.batch_size, self.batch_size):
            inputs = []
            for place in range(start, start + self.batch_size):
                generator = Random(f"{self.name} row {place}")
                [row] = generator.choices(self.rows.numbers, cum_weights=self._summed_weights)
                inputs.append(self._wanted(row, place))
            yield inputs

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Go on with the stream. A second iterator does not begin it again."""
        if self._batches is None:
            self._batches = self.feed.batches(self.plan(), self.device)
        while True:
            batch = next(self._batches)
            self.position += 1
            yield batch


class ScoringLoader(Loader):
    """Gives each row once a pass, shuffled and augmented afresh, as `FastDataLoader` does."""

    def __len__(self) -> int:
        return -(-len(self.rows.numbers) // self.batch_size)

    def plan(self, pass_number: int) -> Iterator[list[Wanted]]:
        """Give the inputs of each batch of one pass."""
        order = list(self.rows.numbers)
        Random(f"{self.name} pass {pass_number}").shuffle(order)
        for start in range(0, len(order), self.batch_size):
            rows = order[start : start + self.batch_size]
            first_place = pass_number * len(order) + start
            yield [self._wanted(row, place) for place, row in enumerate(rows, first_place)]

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        plan = self.plan(self.position)
        self.position += 1
        return self.feed.batches(plan, self.device)


def plan_in_order(
    parts: Sequence[DomainRows], batch_size: int, name: str
) -> Iterator[list[Wanted]]:
    """Give the inputs of one pass in the rows' order, as features are extracted.

    Each is seeded by its domain and row, so it does not depend on which other rows there are.
    """
    inputs = []
    for rows in parts:
        for row in rows.numbers:
            inputs.append(Wanted(rows.domain, row, f"{name} domain {rows.domain} row {row}"))
            if len(inputs) == batch_size:
                yield inputs
                inputs = []
    if inputs:
        yield inputs
