"""A Slurm that is set up otherwise: with submit limits, two clusters, and no grace time."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from dare_domainbed.cluster import control
from dare_domainbed.cluster.ledger import Ledger
from dare_domainbed.cluster.options import slurm_options
from support import cheap_runs as cheap
from support.cheap_runs import assert_whole, starts, states
from support.commands import cli, wait_for
from support.slurm_cluster import PrivateSlurm

pytestmark = pytest.mark.slurm


def submit(sweep, runs, topping_up=False, **options):
    return cheap.launch(sweep, runs, slurm_options(options, "a test"), topping_up=topping_up)


@pytest.fixture(scope="module")
def clusters():
    with PrivateSlurm(accounting=True, grace=False) as cluster:
        cluster.limit_submissions(3)
        with cluster.second_cluster() as other:
            yield cluster, other


@pytest.fixture
def site(clusters):
    with clusters[0].in_use():
        yield clusters[0]


@pytest.mark.parametrize(("cap", "width"), [({}, 3), ({"max_concurrent": 2}, 2)])
def test_under_a_submit_limit_each_task_that_ends_makes_room_for_one(site, tmp_path, cap, width):
    runs = cheap.runs(5, 'until [ -e "$0/go" ] || [ -e go ]; do sleep 0.1; done')
    launched = submit(tmp_path, runs, **cap)
    assert (launched.n_started, len(launched.left), len(site.tasks())) == (3, 2, 3)
    assert "Run the same command again" in launched.advice()
    assert submit(tmp_path, runs, **cap).n_started == 0

    def started():
        return [run.name for run in runs if starts(tmp_path, run.name)]

    def top_up(more):
        return submit(tmp_path, more, topping_up=True, **cap)

    with ThreadPoolExecutor() as pool:
        following = pool.submit(control.follow, Ledger(tmp_path), runs, launched.left, top_up)
        try:
            wait_for(lambda: len(started()) == width)
            # Under the cap, the first array must end as a whole before the second starts.
            for ended in (2, 3):
                for name in started()[:ended]:
                    (tmp_path / name / "go").touch()
                wait_for(lambda n=ended: len(started()) >= min(n + width, 5), 40)
                assert states(tmp_path).get("running", 0) <= width
        finally:
            (tmp_path / "go").touch()
        following.result()
    assert_whole(tmp_path, runs)
    assert all(len(starts(tmp_path, run.name)) == 1 for run in runs)


def test_a_preemption_with_the_time_limits_signal_is_no_slice_without_progress(site, tmp_path):
    submit(tmp_path, cheap.saving_run(f"[ $n = 2 ] || {cheap.UNTIL_GO}"))
    wait_for(lambda: starts(tmp_path, "run"))
    site.preempt()
    site.drain(100)
    assert (states(tmp_path), len(starts(tmp_path, "run"))) == ({"done": 1}, 2)


@pytest.mark.parametrize("how", ["option", "variable", "wrapper", "bare id", "login node"])
def test_jobs_on_another_cluster_are_seen_and_cancelled(site, clusters, tmp_path, how):
    sweep, runs, environment = tmp_path / "sweep", cheap.runs(2), dict(os.environ)
    if how in ("wrapper", "bare id"):
        flags = "--clusters=other" + " --parsable" * (how == "bare id")
        (tmp_path / "sbatch").write_text(f'#!/bin/sh\nexec {shutil.which("sbatch")} {flags} "$@"\n')
        (tmp_path / "sbatch").chmod(0o755)
        os.environ["PATH"] = f"{tmp_path}{os.pathsep}{os.environ['PATH']}"
    os.environ.update({"SLURM_CLUSTERS": "other"} if how == "variable" else {})
    os.environ.update({"SLURM_CONF": clusters[1]} if how == "login node" else {})
    assert submit(sweep, runs, **{"clusters": "other"} if how == "option" else {}).n_started == 2
    os.environ.clear()
    os.environ.update(environment)

    def queued_there():
        return site.run("squeue", "-M", "other", "-h", "-r", "-o", "task %i").count("task")

    assert (submit(sweep, runs).n_alive, queued_there(), site.tasks()) == (2, 2, [])
    assert "Stopped 2 run(s)" in cli("cancel", sweep).out
    assert queued_there() == 0
