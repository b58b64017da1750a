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
# In a worker: the function and the items, which it has inherited through the fork.
_work: Callable[[Any], Any]
_items: Sequence[Any]


def _start_worker(work: Callable[[Any], Any], items: Sequence[Any]) -> None:
    global _work, _items
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # The parent alone reports Ctrl-C.
    _work = work
    _items = items


def _work_on(index: int) -> Any:
    return _work(_items[index])


def forked_map(work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Give `work(item)` for each item, from several processes where there are cores for them.

    Only the results are pickled. Whatever else `work` changes or warns of is lost.
    """
    n_workers = min(usable_cpus(), len(items), _MOST_WORKERS)
    if n_workers < 2 or multiprocessing.current_process().daemon:  # A daemon may have no children.
        return [work(item) for item in items]
    context = multiprocessing.get_context("fork")
    with ProcessPoolExecutor(n_workers, context, _start_worker, initargs=(work, items)) as pool:
        return list(pool.map(_work_on, range(len(items))))
