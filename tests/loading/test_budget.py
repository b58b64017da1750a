"""A job's cores and memory, on made-up machines."""

import os

import pytest

from dare_domainbed.errors import UserError
from dare_domainbed.loading import budget

GB = 10**9


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Give a function that writes the kernel's files, on an idle machine of 100 GB and 32 cores."""

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    monkeypatch.setattr(budget, "_PROC", tmp_path / "proc")
    monkeypatch.setattr(budget, "_CGROUPS", tmp_path / "cgroup")
    monkeypatch.setattr(budget, "_own_peak", lambda: 2 * GB)
    monkeypatch.setattr(budget, "usable_cpus", lambda: 32)
    monkeypatch.setattr(os, "sysconf", {"SC_PHYS_PAGES": 100, "SC_PAGE_SIZE": GB}.get)
    for name in list(os.environ):
        if name.startswith("SLURM_"):
            monkeypatch.delenv(name)
    return write


VERSION_2 = {
    "proc/self/cgroup": "0::/slurm/job/step",
    "cgroup/slurm/job/step/memory.max": "max",
    "cgroup/slurm/job/step/cpu.max": "max 100000",
    "cgroup/slurm/job/memory.max": 10 * GB,
    "cgroup/slurm/job/memory.current": 9 * GB,
    "cgroup/slurm/job/memory.stat": f"anon {2 * GB}\nactive_file {GB}\ninactive_file {6 * GB}",
    "cgroup/slurm/job/cpu.max": "550000 100000",
}
VERSION_1 = {
    "proc/self/cgroup": "4:memory:/job\n2:cpu,cpuacct:/job\n1:name=systemd:/",
    "cgroup/memory/memory.limit_in_bytes": 2**63 - 4096,
    "cgroup/memory/job/memory.limit_in_bytes": 10 * GB,
    "cgroup/memory/job/memory.usage_in_bytes": 9 * GB,
    "cgroup/memory/job/memory.stat": f"total_active_file {GB}\ntotal_inactive_file {6 * GB}",
    "cgroup/cpu,cpuacct/cpu.cfs_quota_us": -1,
    "cgroup/cpu,cpuacct/cpu.cfs_period_us": 100000,
    "cgroup/cpu,cpuacct/job/cpu.cfs_quota_us": 550000,
    "cgroup/cpu,cpuacct/job/cpu.cfs_period_us": 100000,
}


@pytest.mark.parametrize("files", [VERSION_1, VERSION_2], ids=["version 1", "version 2"])
def test_a_cgroups_limits_bind_and_its_cached_files_do_not(machine, files):
    machine(files)
    assert budget.image_budget(reserved=0) == 6 * GB
    assert budget.image_budget(reserved=4 * GB) == 2.5 * GB
    assert budget.image_budget(reserved=20 * GB) == 0
    assert budget.default_pool_size() == 5


@pytest.mark.parametrize(
    "variables",
    [
        {"SLURM_MEM_PER_NODE": "8192", "SLURM_CPUS_PER_TASK": "4"},
        {"SLURM_MEM_PER_CPU": "2048", "SLURM_CPUS_ON_NODE": "4"},
        {"SLURM_MEM_PER_GPU": "8192", "SLURM_GPUS_ON_NODE": "1", "SLURM_CPUS_ON_NODE": "4"},
    ],
)
def test_slurms_limits_bind_without_a_cgroup(machine, monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert budget.image_budget(0) == 0.75 * (8 * 2**30 - 2 * GB)
    assert budget.image_budget(0, n_workers=3) == 0.25 * (8 * 2**30 - 2 * GB)
    assert budget.default_pool_size() == 3
    machine(VERSION_2)  # A cgroup counts shared memory once.
    assert budget.image_budget(0, n_workers=3) == 0.75 * (8 * 2**30 - 2 * GB)


def test_local_jobs_share_the_machine(machine, monkeypatch):
    assert (budget.image_budget(0), budget.default_pool_size()) == (73.5 * GB, 16)
    monkeypatch.setenv(budget.LOCAL_JOBS_VARIABLE, "10")
    assert (budget.image_budget(0), budget.default_pool_size()) == (6 * GB, 2)


def test_what_others_have_taken_is_not_counted_on(machine):
    machine({"proc/meminfo": f"MemTotal: {100 * GB // 1024} kB\nMemAvailable: {10**7} kB"})
    assert budget.image_budget(0) == 2.24 * GB
    assert budget.image_budget(0, held=GB) == 3.24 * GB


def test_the_users_limit_can_only_lower_the_budget(machine, monkeypatch):
    for gigabytes, expected in [("1.5", 1.5 * GB), ("0", 0), ("500", 73.5 * GB)]:
        monkeypatch.setenv(budget.LIMIT_VARIABLE, gigabytes)
        assert budget.image_budget(0) == expected
    for wrong in ("8G", "-1", "nan"):
        monkeypatch.setenv(budget.LIMIT_VARIABLE, wrong)
        with pytest.raises(UserError, match="number of gigabytes"):
            budget.image_budget(0)
