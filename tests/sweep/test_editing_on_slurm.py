"""A plugin that is edited while its jobs are queued on a real Slurm."""

import json
from pathlib import Path

import pytest

from dare_domainbed import launch, status
from dare_domainbed.checks import machine
from dare_domainbed.errors import UserError
from dare_domainbed.store.results import jobs_in
from support.commands import leaderboard, snapshot, wait_for

pytestmark = [pytest.mark.domainbed, pytest.mark.slurm]
PLUGIN = """
import os, time
from domainbed.algorithms import ERM
from dare_domainbed import register_algorithm

class Mine(ERM):
    steps = 0

    def update(self, minibatches, unlabeled=None):
        self.steps += 1
        while self.steps == 2 and "SLURM_JOB_ID" in os.environ and os.path.exists({gate!r}):
            time.sleep(0.1)
        return {{**super().update(minibatches), "edition": {edition}}}

register_algorithm("Mine", Mine, {{}})
"""
SPEC = """
plugins = ["mine"]
datasets = ["DebugDigits"]
algorithms = ["ERM", "Mine"]
n_trials = 1
n_hparams = 1
test_envs = [1]
steps = 2
resume = true
evaluate = "needed"
output_dir = "runs"
hparams.loader_workers = 0
"""


def editions(folder):
    lines = (folder / "results.jsonl").read_text().splitlines()
    return [json.loads(line)["edition"] for line in lines]


def test_queued_jobs_run_the_launched_code_and_a_killed_redo_goes_on(slurm, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sweep, gate = tmp_path / "runs", tmp_path / "gate"

    def edit(edition):
        Path("mine.py").write_text(PLUGIN.format(gate=str(gate), edition=edition))

    edit(1)
    Path("spec.toml").write_text(SPEC)
    slurm.hold()
    assert launch("spec.toml").n_started == 2
    monkeypatch.setattr(machine, "registration", lambda *_, **__: [])  # Once shows that it passes.
    edit(2)
    with pytest.raises(UserError, match=r"stale: Mine \(1 job"):
        launch("spec.toml")
    slurm.hold(False)
    slurm.drain()
    folders = {result.job.algorithm: result.folder for result in jobs_in(sweep)}
    mine = folders["Mine"]
    assert editions(mine) == [1, 1]
    erm_before = snapshot(folders["ERM"])
    checkpoint = (mine / "model.pkl").read_bytes()

    slurm.hold()
    assert launch("spec.toml", redo="Mine").n_started == 1
    [cancelled] = slurm.tasks()
    edit(3)
    assert launch("spec.toml", redo="Mine").n_started == 1
    [task] = slurm.tasks()
    assert task != cancelled
    gate.touch()
    slurm.hold(False)
    wait_for((mine / "saves" / "step0.pt").exists)
    slurm.run("scancel", "--full", "--signal=KILL", task)
    slurm.drain()
    gate.unlink()

    # Edition 4 only logs another value, so the job goes on from the save of edition 3.
    edit(4)
    assert launch("spec.toml", keep="Mine", wait=True).n_started == 1
    assert status(sweep).is_done
    assert editions(mine) == [3, 4]
    assert snapshot(folders["ERM"]) == erm_before
    [old] = sweep.glob(f"_dare/replaced/*/{mine.name}")
    assert editions(old) == [1, 1]
    assert (old / "model.pkl").read_bytes() == checkpoint
    assert {row for row, _ in leaderboard(sweep)} == {"ERM", "Mine"}
