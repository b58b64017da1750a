"""How many cores this process may use, which in a Slurm job is fewer than the node has."""

import os


def usable_cpus() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
