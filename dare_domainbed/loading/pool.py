"""Forked workers that draw images into shared memory.

A batch is cut into tasks of a few images. Each task is sent to the least busy worker, with a slot
of shared memory to fill. The parent copies a filled slot into its batch and uses the slot again,
so a batch is never changed afterwards. There is no thread: tasks are sent and collected whenever
the parent asks for a batch.
"""

import gc
import multiprocessing
import signal
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple

import numpy as np

from dare_domainbed.errors import UserError
from dare_domainbed.loading.held import shared_array
from dare_domainbed.notices import warn, warnings_kept

# Fills the array with an image for each item, or raises a `UserError`.
Render = Callable[[Sequence[Any], np.ndarray], None]

# A slot holds 16 images of 224 pixels. Smaller tasks would cost more messages, and larger ones
# would leave workers idle.
_SLOT_BYTES = 16 * 224 * 224 * 3
_MOST_IMAGES_PER_TASK = 64
# The workers can get this far ahead while the parent is busy with a step.
_LEAST_SLOTS = 32
_SLOTS_PER_WORKER = 4
# A worker's own memory, which is mostly one large photo while it is decoded.
_WORKER_BYTES = 150 * 10**6


@dataclass
class PendingBatch:
    """A batch that has been asked for."""

    items: Sequence[Any]
    pixels: np.ndarray
    n_missing: int
    error: str | None = None


class _Task(NamedTuple):
    batch: PendingBatch
    rows: slice


@dataclass
class _Worker:
    process: BaseProcess
    tasks: deque[tuple[_Task, int]] = field(default_factory=deque)
    """What it has been sent, oldest first, each with its slot."""


def _n_slots(n_workers: int) -> int:
    return max(_LEAST_SLOTS, _SLOTS_PER_WORKER * n_workers) if n_workers else 0


def pool_memory(n_workers: int) -> int:
    """Estimate the bytes that a pool needs, beside the held images."""
    return n_workers * _WORKER_BYTES + _n_slots(n_workers) * _SLOT_BYTES


def _serve(render: Render, slots: np.ndarray, parent: Connection, others: list[Connection]) -> None:
    """Do tasks until the parent's end of the connection closes, as it does even after a kill."""
    gc.freeze()  # Collecting the parent's objects would copy their pages, or call into CUDA.
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent alone reports Ctrl-C.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    for connection in others:
        connection.close()
    with suppress(EOFError, ConnectionError):
        while True:
            items, slot = parent.recv()
            error = None
            with warnings_kept() as warnings:
                try:
                    render(items, slots[slot])
                except UserError as refusal:
                    error = str(refusal)
            parent.send((error, warnings))


class Pool:
    """Makes batches of images of one shape. With no workers, it makes each when it is needed."""

    def __init__(self, render: Render, shape: tuple[int, int, int], n_workers: int) -> None:
        self._render = render
        self._shape = shape
        fitting = _SLOT_BYTES // int(np.prod(shape))
        self._images_per_task = min(max(fitting, 1), _MOST_IMAGES_PER_TASK)
        self._slots = shared_array((_n_slots(n_workers), self._images_per_task, *shape), np.uint8)
        self._free_slots = list(range(len(self._slots)))
        self._unsent: deque[_Task] = deque()
        self._workers: dict[Connection, _Worker] = {}
        try:
            for _ in range(n_workers):
                self._start_worker()
        except OSError as error:
            self.close()
            raise UserError(
                f"The loader cannot start {n_workers} workers: {error}. Lower loader_workers."
            ) from error

    def _start_worker(self) -> None:
        context = multiprocessing.get_context("fork")
        ours, theirs = context.Pipe()
        arguments = self._render, self._slots, theirs, [ours, *self._workers]
        process = context.Process(target=_serve, args=arguments, daemon=True)
        process.start()
        theirs.close()
        self._workers[ours] = _Worker(process)

    @property
    def images_to_keep_busy(self) -> int:
        """The number of images that gives each worker a task, and another to go on with."""
        return 2 * len(self._workers) * self._images_per_task

    def submit(self, items: Sequence[Any]) -> PendingBatch:
        """Ask for a batch, with an image for each item."""
        batch = PendingBatch(items, np.empty((len(items), *self._shape), np.uint8), len(items))
        if self._workers:
            for start in range(0, len(items), self._images_per_task):
                self._unsent.append(_Task(batch, slice(start, start + self._images_per_task)))
            self._send()
        return batch

    def result(self, batch: PendingBatch) -> np.ndarray:
        """Wait for a batch, and give its bytes."""
        if not len(self._slots):
            self._render(batch.items, batch.pixels)
            return batch.pixels
        if not self._workers:
            raise RuntimeError("The loader has been closed.")
        while batch.n_missing:
            self._collect(timeout=None)
        # Later batches wait for slots, and would not be begun during the coming step.
        while self._unsent and self._collect(timeout=0):
            pass
        if batch.error:
            raise UserError(batch.error)
        return batch.pixels

    def _send(self) -> None:
        """Hand out as many tasks as there are free slots."""
        while self._unsent and self._free_slots:
            connection = min(self._workers, key=lambda key: len(self._workers[key].tasks))
            task = self._unsent.popleft()
            slot = self._free_slots.pop()
            self._workers[connection].tasks.append((task, slot))
            try:
                connection.send((task.batch.items[task.rows], slot))
            except ConnectionError:
                raise self._death_of(connection) from None

    def _collect(self, timeout: float | None) -> bool:
        """Take a finished task from each worker that has one, and say whether any had."""
        ready: list[Any] = wait(list(self._workers), timeout)
        for connection in ready:
            try:
                error, warnings = connection.recv()
            except (EOFError, ConnectionError):
                raise self._death_of(connection) from None
            (batch, rows), slot = self._workers[connection].tasks.popleft()
            pixels = batch.pixels[rows]
            pixels[...] = self._slots[slot, : len(pixels)]
            batch.n_missing -= len(pixels)
            batch.error = batch.error or error
            self._free_slots.append(slot)
            for text in warnings:
                warn(text)
        self._send()
        return bool(ready)

    def _death_of(self, connection: Connection) -> UserError:
        """Stop the other workers, which may be waiting for the dead one, and build the error."""
        process = self._workers[connection].process
        process.join()
        status = process.exitcode or 0
        self.close()
        if status >= 0:
            return UserError(f"A worker of the loader exited with status {status}. See above.")
        return UserError(
            f"A worker of the loader was killed by signal {-status} "
            f"({signal.strsignal(-status)}). If the job ran out of memory, give it more, or lower "
            "loader_workers or DARE_DOMAINBED_LOADER_GB."
        )

    def close(self) -> None:
        """End the workers at once. They have nothing to save."""
        for worker in self._workers.values():
            worker.process.kill()
        for connection, worker in self._workers.items():
            worker.process.join()
            connection.close()
        self._workers.clear()
