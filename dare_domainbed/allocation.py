"""What this process has been allotted, which in a Slurm job is less than the node has."""

import os

# This variable is 1 for the commands of a task that asked for a GPU.
NEEDS_GPU = "DARE_DOMAINBED_NEEDS_GPU"


def usable_cpus() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
