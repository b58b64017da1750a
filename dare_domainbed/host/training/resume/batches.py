"""The order of a loader's rows, in a form that can be saved."""

from collections import deque
from collections.abc import Iterable

Batch = list[int]


class Batches:
    """Takes the place of DomainBed's endless sampler, and gives the very same batches.

    Torch's samplers take all that they need from the global random state as a pass begins, so a
    pass can be drawn whole at that moment.
    """

    def __init__(self, sampler: Iterable[Batch], waiting: Iterable[Batch] = ()) -> None:
        self._sampler, self._waiting = sampler, deque(waiting)
        self._with_workers: deque[Batch] = deque()

    def __iter__(self) -> "Batches":
        return self

    def __next__(self) -> Batch:
        self._waiting = self._waiting or deque(self._sampler)
        if not self._waiting:
            raise ValueError("A split has too few rows for one batch.")
        self._with_workers.append(batch := self._waiting.popleft())
        return batch

    def begin(self) -> None:
        """Workers have by now taken as many batches as they will always be ahead by."""
        self._with_workers = deque(self._with_workers, len(self._with_workers))

    def unused(self) -> list[Batch]:
        return [*self._with_workers, *self._waiting]
