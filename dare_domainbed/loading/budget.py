"""The cores and the memory that a job may give to its images."""

import math
import os
import resource
import sys
from collections.abc import Iterator
from pathlib import Path

from dare_domainbed.allocation import usable_cpus
from dare_domainbed.errors import UserError

# The user's own limit on held images, in gigabytes.
LIMIT_VARIABLE = "DARE_DOMAINBED_LOADER_GB"
# The number of jobs that a local launch runs at once, which it tells each of them.
LOCAL_JOBS_VARIABLE = "DARE_DOMAINBED_LOCAL_JOBS"

_PROC = Path("/proc")
_CGROUPS = Path("/sys/fs/cgroup")
_GB = 10**9
_SLURM_MB = 2**20
_SLURM_CGROUP_SLACK = 1.25  # A site may let a job's cgroup exceed its allotment a little.
# Of the memory that the job has not needed so far, this much stays free for its later needs.
_SPARE_SHARE = 0.25
# Jobs that know nothing of each other stop holding when the machine, or their cgroup, has only
# this share left. On a large machine, a fixed amount is margin enough.
_MARGIN_SHARE = 0.15
_MOST_MARGIN = 8 * _GB
# Each makes over a thousand inputs a second, which is more than a GPU takes from all of them.
_MOST_WORKERS = 16


def _read(path: Path) -> str:
    """Give a file of the kernel's, or nothing where this system has no such file."""
    try:
        return path.read_text()
    except OSError:
        return ""


def _number(text: str) -> int:
    """Give a count or a limit, or 0 where there is none."""
    return int(text) if text.strip().isdecimal() else 0


def _variable(name: str) -> int:
    return _number(os.environ.get(name, ""))


def _table(path: Path) -> dict[str, int]:
    """Read a file that has a name and a number on each line."""
    table = {}
    for line in _read(path).splitlines():
        name, value, *_ = line.split()
        table[name.removesuffix(":")] = _number(value)
    return table


def _cgroups(controller: str) -> Iterator[Path]:
    """Give this process's cgroup and those above it, since a limit on any of them binds."""
    for line in _read(_PROC / "self" / "cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):  # Version 2 names none.
            group = Path(name.lstrip("/"))
            for folder in (group, *group.parents):
                yield _CGROUPS / controllers / folder


def _local_jobs() -> int:
    return _variable(LOCAL_JOBS_VARIABLE) or 1


def job_cores() -> int:
    """Give the cores of this job: its share of the least that Slurm and the system allow."""
    limits = [usable_cpus(), _variable("SLURM_CPUS_PER_TASK") or _variable("SLURM_CPUS_ON_NODE")]
    for group in _cgroups("cpu"):
        words = _read(group / "cpu.max").split()
        if not words:
            words = [_read(group / "cpu.cfs_quota_us"), _read(group / "cpu.cfs_period_us")]
        quota, period = map(_number, words)
        if quota and period:
            limits.append(math.ceil(quota / period))
    return max(min(filter(None, limits)) // _local_jobs(), 1)


def default_pool_size() -> int:
    """Give a worker for each core but the one that drives the training."""
    return min(max(job_cores() - 1, 1), _MOST_WORKERS)


def _slurm_memory() -> int:
    """Give the bytes that Slurm has allotted, or 0. It may enforce them without a cgroup."""
    megabytes = (
        _variable("SLURM_MEM_PER_NODE")
        or _variable("SLURM_MEM_PER_CPU") * _variable("SLURM_CPUS_ON_NODE")
        or _variable("SLURM_MEM_PER_GPU") * _variable("SLURM_GPUS_ON_NODE")
    )
    return megabytes * _SLURM_MB


def _limits_and_uses() -> Iterator[tuple[int, int]]:
    """Give the limit and the use of the machine and of each cgroup. Cached files are no use."""
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    machine = _table(_PROC / "meminfo")
    yield total, 1024 * (machine.get("MemTotal", 0) - machine.get("MemAvailable", 0))
    for group in _cgroups("memory"):
        statistics = _table(group / "memory.stat")
        prefix = "total_" if "total_active_file" in statistics else ""  # That is version 1.
        cached = sum(statistics.get(prefix + name, 0) for name in ("active_file", "inactive_file"))
        used = _number(_read(group / "memory.current") or _read(group / "memory.usage_in_bytes"))
        for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            limit = _number(_read(group / name))
            if limit:
                yield limit, used - cached


def _own_peak() -> int:
    """Give the most bytes that this process has had."""
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def stated_limit() -> float:
    """Give the bytes that the user allows for held images, or infinity."""
    text = os.environ.get(LIMIT_VARIABLE) or "inf"
    try:
        gigabytes = float(text)
    except ValueError:
        gigabytes = math.nan
    if not gigabytes >= 0:
        raise UserError(f"{LIMIT_VARIABLE} must be a number of gigabytes, 0 or more, not {text!r}.")
    return gigabytes * _GB


def image_budget(reserved: int, held: int = 0, n_workers: int = 1) -> int:
    """Give the bytes that held images may take in all, as things stand now.

    `reserved` is what the job will need beyond its peak so far, and `held` is what its images
    have taken already. The answer falls as this job, or another beside it, grows.
    """
    limits = []
    budgets = [stated_limit()]
    for limit, used in _limits_and_uses():
        limits.append(limit)
        margin = min(_MARGIN_SHARE * limit, _MOST_MARGIN)
        budgets.append(held + limit - used - margin - reserved)
    limit = min(limits)
    times_counted = 1
    of_slurm = _slurm_memory()
    if of_slurm:
        if limit > _SLURM_CGROUP_SLACK * of_slurm:
            # Without a cgroup, Slurm adds up the processes' sizes. Each includes the shared images.
            times_counted = max(n_workers, 1)
        limit = min(limit, of_slurm)
    unused = limit / _local_jobs() - _own_peak() - reserved
    budgets.append((1 - _SPARE_SHARE) * unused / times_counted)
    return max(int(min(budgets)), 0)
