"""Stopping some runs of a sweep while the others go on."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from dare_domainbed.cluster.control import LocalOptions
from dare_domainbed.cluster.ledger import Ledger, Stage
from dare_domainbed.cluster.options import SlurmOptions
from dare_domainbed.cluster.withdrawing import withdraw
from support import cheap_runs
from support.cheap_runs import UNTIL_GO, is_running, launch, starts, states
from support.commands import wait_for


def test_a_pool_stops_one_run_skips_another_and_lets_a_third_finish_its_training(tmp_path):
    runs = cheap_runs.runs(4, UNTIL_GO)
    runs[1].stages.append(Stage(["touch", "head"], ["head"]))
    with ThreadPoolExecutor() as thread:
        pool = thread.submit(launch, tmp_path, runs, LocalOptions(2, on_cpu=True))
        try:
            wait_for(lambda: starts(tmp_path, "run0") and starts(tmp_path, "run1"))
            withdraw(Ledger(tmp_path), ["run0", "run3"], after_training=["run1"])
            assert not is_running(*starts(tmp_path, "run0"))
            assert is_running(*starts(tmp_path, "run1"))
        finally:
            (tmp_path / "go").touch()
        pool.result()
    assert {path.parent.name for path in tmp_path.glob("*/done")} == {"run1", "run2"}
    assert not (tmp_path / "head").exists()
    assert not starts(tmp_path, "run3")
    assert states(tmp_path) == {"done": 1, "stopped": 3}


@pytest.mark.slurm
def test_a_task_is_cancelled_only_if_none_of_its_runs_is_left(slurm, tmp_path):
    runs = cheap_runs.runs(4)
    slurm.hold()
    launch(tmp_path, runs, SlurmOptions(runs_per_task=2))
    first, _ = slurm.tasks()
    withdraw(Ledger(tmp_path), ["run0", "run2", "run3"], after_training=[])
    assert slurm.tasks() == [first]
    assert states(tmp_path) == {"queued": 1, "stopped": 3}
    assert launch(tmp_path, runs, SlurmOptions(runs_per_task=3)).n_started == 3
    slurm.hold(False)
    slurm.drain()
    cheap_runs.assert_whole(tmp_path, runs)
    assert [len(starts(tmp_path, run.name)) for run in runs] == [1, 1, 1, 1]
