"""Spreading pure Python work over a few cores. Forked workers need no copy of what it reads."""

import multiprocessing
import signal
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any, TypeVar

from dare_domainbed.allocation import usable_cpus

Item = TypeVar("Item")
Result = TypeVar("Result")

_MOST_WORKERS = 4  # A login node is shared.
_inherited: list[Any] = []


def _start(*work_and_items: Any) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # The parent alone reports Ctrl-C.
    _inherited[:] = work_and_items


def _do(at: int) -> Any:
    work, items = _inherited
    return work(items[at])


def forked_map(work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Only the results are pickled. Whatever else `work` changes or warns of is lost."""
    count = min(usable_cpus(), len(items), _MOST_WORKERS)
    if count < 2 or multiprocessing.current_process().daemon:  # A daemon may have no children.
        return list(map(work, items))
    context = multiprocessing.get_context("fork")
    with ProcessPoolExecutor(count, context, _start, (work, items)) as pool:
        return list(pool.map(_do, range(len(items))))
