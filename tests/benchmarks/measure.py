"""Clocks, memory and tables."""

import subprocess
import sys
import time

from tabulate import tabulate

# A child inherits its parent's peak memory, so a small process stands between.
_WATCHER = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss, end="")
"""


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
    command = [sys.executable, "-S", "-c", _WATCHER, sys.executable, *map(str, words)]
    child = subprocess.run(command, capture_output=True, text=True)
    assert child.returncode == 0, child.stdout + child.stderr
    printed, _, kilobytes = child.stdout.rpartition("\n")
    return time.perf_counter() - start, int(kilobytes) * 1024 / 1e9, printed


def show(headers, rows):
    print(tabulate(rows, headers, "github", floatfmt=".3g", intfmt=","), end="\n\n", flush=True)
