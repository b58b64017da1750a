"""Clocks, memory and tables."""

import os
import subprocess
import sys
import time

from tabulate import tabulate


def timed(work, repeats=1):
    """Give the least time of `repeats` calls, and the last result."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = work()
        times.append(time.perf_counter() - start)
    return min(times), result


def in_turns(*works, rounds=3):
    """Give the least time of each. Taking turns spreads a machine's slow spells over all."""
    times = [[timed(work)[0] for work in works] for _ in range(rounds)]
    return [min(each) for each in zip(*times, strict=True)]


def fresh_process(*words):
    """Give the seconds and the peak gigabytes of a Python command, and what it printed."""
    start = time.perf_counter()
    command = [sys.executable, *map(str, words)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as child:
        printed = child.stdout.read()
        _, status, usage = os.wait4(child.pid, 0)
    assert status == 0, printed
    return time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e9, printed


def show(headers, rows):
    print(tabulate(rows, headers, "github", floatfmt=".3g", intfmt=","), end="\n\n", flush=True)
