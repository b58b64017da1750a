"""Programs that we call, on mocks: what they inherit, and what happens if they never answer."""

import os

import pytest

from dare_domainbed.cluster import control, local, scheduler, slurm
from dare_domainbed.cluster.ledger import Ledger
from dare_domainbed.cluster.options import slurm_options
from dare_domainbed.errors import UserError
from support import cheap_runs as cheap

OPTIONS = slurm_options({"partition": "gpu"}, "a test")


@pytest.fixture
def program(tmp_path, monkeypatch):
    """Put a shell script first on the path. Slurm is at first idle, with no limits."""

    def write(name, script):
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)

    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    for name in ("scontrol", "squeue"):
        write(name, ":")
    return write


@pytest.mark.parametrize("n_runs", [1, 2])
def test_sbatch_inherits_no_allocation_and_our_environment_never_changes(
    program, tmp_path, monkeypatch, n_runs
):
    hidden = dict.fromkeys(["SLURM_JOB_ID", "SBATCH_PARTITION", "CUDA_VISIBLE_DEVICES"], "1")
    kept = dict.fromkeys(["SLURM_CONF", "SBATCH_ACCOUNT"], "2")
    os.environ.update(hidden | kept)
    program("sbatch", f"env > '{tmp_path}/inherited'; echo Submitted batch job 7")
    with monkeypatch.context() as patch:
        for change in ("putenv", "unsetenv"):
            patch.setattr(os, change, lambda name, *_: pytest.fail(f"{name} was changed."))
        assert cheap.launch(tmp_path / "sweep", cheap.runs(n_runs), OPTIONS).jobs == ["7"]
    names = {line.partition("=")[0] for line in (tmp_path / "inherited").read_text().splitlines()}
    assert names & {*hidden, *kept} == kept.keys()


def test_an_sbatch_that_hangs_is_given_up(program, tmp_path, monkeypatch):
    program("sbatch", "exec sleep 30")
    monkeypatch.setattr(slurm, "_site", lambda options: None)
    monkeypatch.setattr(scheduler, "TIMEOUT_SECONDS", 0.1)
    with pytest.raises(UserError, match="sbatch did not answer"):
        slurm.objection(tmp_path, OPTIONS)


def test_an_nvidia_smi_that_hangs_is_not_taken_for_a_machine_without_gpus(program, monkeypatch):
    program("nvidia-smi", "exec sleep 30")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(local, "_NVIDIA_SMI_SECONDS", 0.1)
    with pytest.raises(UserError, match="nvidia-smi does not answer"):
        local.gpus()


def test_a_wait_for_a_silent_controller_is_explained_once(program, tmp_path, monkeypatch, capsys):
    sweep, runs = tmp_path / "sweep", cheap.runs(1)
    program("sbatch", "echo 7")
    cheap.launch(sweep, runs, OPTIONS)
    count = tmp_path / "count"
    program("squeue", f"echo >> '{count}'; [ $(wc -l < '{count}') -gt 3 ]")
    monkeypatch.setattr(control, "_LONGEST_PAUSE_SECONDS", 0)
    assert control.follow(Ledger(sweep), runs, [], None).counts() == {"stopped": 1}
    assert capsys.readouterr().err.count("Slurm does not answer") == 1
