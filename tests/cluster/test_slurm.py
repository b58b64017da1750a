import os
import re
import shlex
import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from dare_domainbed.allocation import NEEDS_GPU
from dare_domainbed.checks.context import Preflight
from dare_domainbed.checks.machine import slurm_request
from dare_domainbed.cluster import control
from dare_domainbed.cluster.ledger import Run
from dare_domainbed.cluster.options import slurm_options
from dare_domainbed.errors import UserError
from support import cheap_runs as cheap
from support.cheap_runs import UNTIL_GO, assert_whole, starts, states
from support.commands import REPOSITORY, cli, wait_for

pytestmark = pytest.mark.slurm


def submit(sweep, runs, **options):
    return cheap.launch(sweep, runs, slurm_options(options, "a test"))


def test_daemons_listen_on_loopback_only(slurm):
    rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()[1:]]
    listening = {row[1] for row in rows if row[3] == "0A"}
    for port in (slurm.ports["ctld"], slurm.ports["node"]):
        assert {a for a in listening if a.endswith(f":{port:04X}")} == {f"0100007F:{port:04X}"}


def test_a_path_with_spaces_and_quotes_and_options_that_pass_through(slurm, tmp_path):
    sweep = tmp_path / 'Zoë\'s "sweep" $HOME; #1'
    runs = cheap.runs(
        2, f'echo "$GREETING $CUDA_VISIBLE_DEVICES $SLURM_CPUS_PER_TASK ${NEEDS_GPU}" > "$0/env"'
    )
    submit(sweep, runs, gres="gpu:1", cpus_per_task=2, setup=["export GREETING=hello"])
    slurm.drain()
    assert_whole(sweep, runs)
    assert re.fullmatch(r"hello [01] 2 1\n", (sweep / "run0" / "env").read_text())
    assert cli("status", sweep).out == "2 runs: 2 done, 0 running, 0 queued, 0 failed\n"


def test_arrays_are_split_at_the_limit_under_one_cap(slurm, tmp_path):
    runs = cheap.runs(9, "echo 1 >> busy; sleep 1; echo -1 >> busy")
    assert len(submit(tmp_path, runs[:6], max_concurrent=2).jobs) == 2
    submit(tmp_path, runs, max_concurrent=2)
    slurm.drain()
    assert_whole(tmp_path, runs)
    changes = list(map(int, (tmp_path / "busy").read_text().split()))
    assert max(sum(changes[:end]) for end in range(len(changes))) == 2


def test_launching_twice_at_once_submits_each_run_once(slurm, tmp_path):
    slurm.hold()
    runs = cheap.runs(3)
    with ThreadPoolExecutor() as pool:
        both = list(pool.map(lambda _: submit(tmp_path, runs), range(2)))
    assert sorted((one.n_started, one.n_alive) for one in both) == [(0, 3), (3, 0)]
    assert len(slurm.tasks()) == 3
    assert "0 running, 3 queued" in cli("status", tmp_path).out


def test_stages_added_to_a_queued_run_come_with_the_next_launch(slurm, tmp_path):
    slurm.hold()
    submit(tmp_path, cheap.runs(1))
    grown = [Run("run0", "run 0", [cheap.stage("run0"), cheap.stage("more")])]
    with pytest.warns(UserWarning, match="before the spec grew"):
        submit(tmp_path, grown)
    with pytest.raises(UserError, match="own sweep script are alive"):
        cheap.launch(tmp_path, cheap.runs(1, prefix="x"), control.LocalOptions(), owner="a.toml")
    slurm.hold(False)
    slurm.drain()
    assert states(tmp_path) == {"stopped": 1}
    submit(tmp_path, grown)
    slurm.drain()
    assert_whole(tmp_path, grown)


def test_a_failing_run_does_not_stop_its_pack_and_its_log_is_shown(slurm, tmp_path):
    runs = [*cheap.runs(1, "echo out of luck; test -e go", "bad"), *cheap.runs(2)]
    submit(tmp_path, runs, runs_per_task=3)
    assert len(slurm.tasks()) == 1
    slurm.drain()
    report = cli("status", tmp_path).out
    assert "Failed: bad 0: it exited with status 1" in report
    assert "| out of luck" in report
    assert "2 done, 0 running, 0 queued, 1 failed" in report
    (tmp_path / "go").touch()
    assert submit(tmp_path, runs).n_started == 1
    slurm.drain()
    assert_whole(tmp_path, runs)


def test_a_task_that_dies_in_its_setup_shows_slurms_log(slurm, tmp_path):
    submit(tmp_path, cheap.runs(1), setup=["echo no such module", "exit 3"])
    slurm.drain()
    assert "| no such module" in cli("status", tmp_path).out


@pytest.mark.parametrize("use_srun", [True, False])
def test_a_requeued_task_resumes_at_its_unfinished_stage(slurm, tmp_path, use_srun):
    runs = [Run("run", "run", [cheap.stage("backbone"), cheap.stage("heads", UNTIL_GO)])]
    [job] = submit(tmp_path, runs, use_srun=use_srun).jobs
    [child] = wait_for(lambda: starts(tmp_path, "heads"))
    slurm.run("scancel", "--signal=USR2", *([] if use_srun else ["--batch"]), job)
    wait_for(lambda: not cheap.is_running(child))
    (tmp_path / "go").touch()
    slurm.drain()
    assert_whole(tmp_path, runs)
    assert (len(starts(tmp_path, "backbone")), len(starts(tmp_path, "heads"))) == (1, 2)
    assert (tmp_path / "heads" / "results.1").read_text() == "first\n"


def test_requeues_are_bounded_with_a_signal_and_without(slurm, tmp_path):
    sweeps = [tmp_path / "signalled", tmp_path / "silent"]
    jobs = [submit(s, cheap.runs(1, UNTIL_GO), max_requeues=1).jobs[0] for s in sweeps]
    for attempt in (1, 2):
        wait_for(lambda n=attempt: all(len(starts(sweep, "run0")) == n for sweep in sweeps))
        slurm.run("scancel", "--signal=USR2", jobs[0])
        slurm.run("scontrol", "requeue", jobs[1])
    slurm.drain()
    for sweep in sweeps:
        assert len(starts(sweep, "run0")) == 2
        assert "more than max_requeues=1" in cli("status", sweep).out


def test_kill_9_leaves_no_child_and_a_relaunch_mends_it(slurm, tmp_path):
    runs = cheap.runs(1, f"echo $PPID > task; (sleep 300 & echo $! > grandchild); {UNTIL_GO}")
    submit(tmp_path, runs)
    wait_for(lambda: (tmp_path / "grandchild").exists() and (tmp_path / "grandchild").read_text())
    assert states(tmp_path) == {"running": 1}
    os.kill(int((tmp_path / "task").read_text()), signal.SIGKILL)
    for pid in (*starts(tmp_path, "run0"), int((tmp_path / "grandchild").read_text())):
        wait_for(lambda pid=pid: not cheap.is_running(pid), 10)
    slurm.drain()
    assert "its task was killed" in cli("status", tmp_path).out
    (tmp_path / "go").touch()
    submit(tmp_path, runs)
    slurm.drain()
    assert_whole(tmp_path, runs)


def test_one_cancelled_pending_element_is_the_only_one_relaunched(slurm, tmp_path):
    slurm.hold()
    runs = cheap.runs(3)
    [job] = submit(tmp_path, runs).jobs
    slurm.run("scancel", f"{job}_1")
    os.environ["SQUEUE_PARTITION"] = "elsewhere"  # A user's own default must hide nothing.
    assert states(tmp_path) == {"queued": 2, "stopped": 1}
    assert submit(tmp_path, runs).n_started == 1
    slurm.hold(False)
    slurm.drain()
    assert_whole(tmp_path, runs)
    assert all(len(starts(tmp_path, run.name)) == 1 for run in runs)


def test_cancel_stops_this_sweep_and_no_other(slurm, tmp_path):
    ours, other, copy = (tmp_path / name for name in ("ours", "other", "copy"))
    submit(other, cheap.runs(1, UNTIL_GO))
    submit(ours, cheap.runs(2, UNTIL_GO), max_concurrent=1)
    [child] = wait_for(lambda: starts(other, "run0") and starts(ours, "run0"))
    shutil.copytree(other, copy, symlinks=True)
    assert "Stopped 0 run(s)" in cli("cancel", copy).out
    assert "Stopped 2 run(s)" in cli("cancel", ours).out
    assert not cheap.is_running(child)
    assert (states(ours), states(other)) == ({"stopped": 2}, {"running": 1})


def test_a_refused_request_is_named_and_the_next_launch_works(slurm, tmp_path):
    runs = cheap.runs(2)
    with pytest.raises(UserError, match="invalid partition specified: nowhere"):
        submit(tmp_path, runs, partition="nowhere")
    assert not list(tmp_path.rglob("*.pkl"))
    assert submit(tmp_path, runs).n_started == 2


@pytest.mark.parametrize(
    ("options", "level"),
    [({"cpus_per_task": 2}, "ok"), ({"cpus_per_task": 64}, "error"), ({"partition": "x"}, "error")],
)
def test_a_request_that_could_never_run_is_found_beforehand(slurm, tmp_path, options, level):
    [finding] = slurm_request(Preflight(sweep=tmp_path, slurm=slurm_options(options, "a test")))
    assert finding.level == level
    assert not slurm.tasks()


def test_a_controller_that_is_down_is_no_empty_queue(slurm, tmp_path):
    runs = cheap.runs(2, UNTIL_GO)
    submit(tmp_path, runs, max_concurrent=1)
    wait_for(lambda: starts(tmp_path, "run0"))
    slurm.stop("slurmctld")
    try:
        report = cli("status", tmp_path, status=2)
        assert "0 failed, 2 unknown" in report.out
        assert "Slurm does not answer" in report.err
        with pytest.raises(UserError, match="nothing was launched"):
            submit(tmp_path, runs)
    finally:
        slurm.start_controller()
    assert submit(tmp_path, runs).n_started == 0
    (tmp_path / "go").touch()
    slurm.drain()
    assert_whole(tmp_path, runs)


def test_submitting_from_inside_an_array_task(slurm, tmp_path):
    inner = tmp_path / "inner"
    program = (
        f"import sys; sys.path.insert(0, {str(Path(cheap.__file__).parents[1])!r}); "
        "from pathlib import Path; from support.cheap_runs import *; "
        "from dare_domainbed.cluster.options import SlurmOptions; "
        f"launch(Path({str(inner)!r}), runs(1), SlurmOptions())"
    )
    outer = cheap.runs(2, shlex.join([sys.executable, "-c", program]))
    submit(tmp_path, outer, mem="100M", gres="gpu:1")
    slurm.drain()
    assert_whole(tmp_path, outer)
    assert_whole(inner, cheap.runs(1))
    assert len(starts(inner, "run0")) == 1


def test_progress_earns_requeues_and_a_slice_with_none_ends_the_task(slurm, tmp_path):
    scripts = {
        "advancing": f"save $n; touch saved$n; [ $n = 3 ] || {UNTIL_GO}",
        "stuck": f"save 7; touch saved$n; {UNTIL_GO}",
        "slow": f"touch saved$n; {UNTIL_GO}",
        "unable": f"save 0; rm run/saves/*; touch run/saves/unable.txt saved$n; {UNTIL_GO}",
    }
    jobs = {
        name: submit(tmp_path / name, cheap.saving_run(script), max_requeues=1).jobs[0]
        for name, script in scripts.items()
    }
    for attempt, names in ((1, scripts), (2, ("advancing", "stuck", "unable"))):
        for name in names:
            wait_for((tmp_path / name / f"saved{attempt}").exists)
            slurm.run("scancel", "--signal=USR2", jobs[name])
    slurm.drain()
    assert [len(starts(tmp_path / name, "run")) for name in scripts] == [3, 2, 1, 2]
    assert states(tmp_path / "advancing") == {"done": 1}
    for name, said in [
        ("stuck", "made no progress: it used a whole time limit with no save after step 7"),
        ("slow", "before its first save"),
        ("unable", "more than max_requeues=1"),
    ]:
        assert said in cli("status", tmp_path / name).out


def test_a_task_that_stops_within_a_preemptions_grace_time_comes_back(slurm, tmp_path):
    submit(tmp_path, cheap.saving_run(f"[ $n = 2 ] || {UNTIL_GO}"))
    wait_for(lambda: starts(tmp_path, "run"))
    slurm.preempt()
    slurm.drain(100)
    assert (states(tmp_path), len(starts(tmp_path, "run"))) == ({"done": 1}, 2)


def test_one_task_with_its_environment_whatever_is_requested(slurm, tmp_path):
    runs = cheap.runs(1, 'echo "$SLURM_STEP_NUM_TASKS $GREETING" > seen')
    setup = ["export GREETING=hello", f"export PYTHONPATH={shlex.quote(str(REPOSITORY))}"]
    submit(tmp_path, runs, mincpus=4, cpus_per_task=1, export="NONE", setup=setup)
    slurm.drain()
    assert (tmp_path / "seen").read_text() == "1 hello\n"


def test_a_live_sweep_that_has_moved_is_refused_at_both_places(slurm, tmp_path):
    before, after, runs = tmp_path / "before", tmp_path / "after", cheap.runs(2)
    slurm.hold()
    [job] = submit(before, runs).jobs
    before.rename(after)
    with pytest.raises(UserError, match=f"job.s. {job} are alive for a sweep that was in {before}"):
        submit(before, runs)
    with pytest.raises(UserError, match=f"has moved from {before}"):
        submit(after, runs)
    assert f"has moved from {before}" in cli("status", after, status=2).err
    assert "Stopped 2 run(s)" in cli("cancel", after).out
    assert submit(after, runs).n_started == len(slurm.tasks()) == 2
