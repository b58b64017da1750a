import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from dare_domainbed.cluster.control import LocalOptions
from dare_domainbed.cluster.ledger import Ledger, Run, Stage
from support import cheap_runs as cheap
from support.cheap_runs import UNTIL_GO, assert_whole, starts, states
from support.commands import cli, refusal, start, wait_for


def test_the_pool_is_bounded_and_gives_each_worker_its_own_gpu(tmp_path):
    os.environ["CUDA_VISIBLE_DEVICES"] = "3,5,"
    occupy = 'mkdir "gpu$CUDA_VISIBLE_DEVICES" && sleep 0.3 && rmdir "gpu$CUDA_VISIBLE_DEVICES"'
    runs = cheap.runs(6, f"echo $CUDA_VISIBLE_DEVICES >> used; {occupy}")
    cheap.launch(tmp_path, runs, LocalOptions(workers=8))
    assert_whole(tmp_path, runs)
    assert set((tmp_path / "used").read_text().split()) == {"3", "5"}


def test_failures_are_told_apart_and_stop_nothing_else(tmp_path):
    runs = [
        *cheap.runs(1, "kill -9 $$", "killed"),
        Run("idle", "idle", [Stage(["true"], ["idle/done"])]),
        Run("absent", "absent", [Stage(["no-such-program"], ["absent/done"])]),
        *cheap.runs(1),
    ]
    cheap.launch(tmp_path, runs, LocalOptions())
    report = cli("status", tmp_path).out
    assert "killed 0: it was killed by signal 9" in report
    assert "idle: it exited with status 0 but left no result" in report
    assert "no-such-program: not found" in report
    assert "1 done, 0 running, 0 queued, 3 failed" in report


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL, "cancel"])
def test_stopping_the_launcher_stops_its_children_and_the_sweep_resumes(tmp_path, how):
    program = (
        "import signal; signal.signal(signal.SIGINT, signal.default_int_handler); "
        "from pathlib import Path; from support.cheap_runs import *; "
        f"launch(Path({str(tmp_path)!r}), runs(3, UNTIL_GO), control.LocalOptions(2))"
    )
    runs = cheap.runs(3, UNTIL_GO)
    with start("-c", program, cwd=Path(cheap.__file__).parents[1]) as launcher:
        try:
            wait_for(lambda: starts(tmp_path, "run0") and starts(tmp_path, "run1"))
            assert states(tmp_path) == {"running": 2, "queued": 1}
            assert cheap.launch(tmp_path, runs, LocalOptions()).n_alive == 3
            cli("cancel", tmp_path) if how == "cancel" else launcher.send_signal(how)
            launcher.wait(30)
        finally:
            launcher.kill()
    for child in starts(tmp_path, "run0") + starts(tmp_path, "run1"):
        wait_for(lambda child=child: not cheap.is_running(child), 10)
    assert not starts(tmp_path, "run2")
    (tmp_path / "go").touch()
    cheap.launch(tmp_path, runs, LocalOptions(2))
    assert_whole(tmp_path, runs)


def test_an_edited_spec_forgets_its_own_failures_but_not_another_specs(tmp_path):
    cheap.launch(tmp_path, cheap.runs(1, "false", "old"), LocalOptions(), owner="a.toml")
    cheap.launch(tmp_path, cheap.runs(1, "false", "other"), LocalOptions(), owner="b.toml")
    cheap.launch(tmp_path, cheap.runs(1), LocalOptions(), owner="a.toml")
    assert Ledger(tmp_path).plan().keys() == {"other0", "run0"}


def test_a_marker_over_short_records_is_no_finished_run(tmp_path):
    script = (
        "mkdir -p job; echo '{\"step\": 0}' >> job/r; echo '{\"step\": 9}' >> job/r; touch job/done"
    )
    stage = Stage(["sh", "-c", script], ["job/done"], "job/r", 9, overwrites=["job/done"])
    runs = [Run("job", "job", [stage])]
    cheap.launch(tmp_path, runs, LocalOptions())
    assert cheap.launch(tmp_path, runs, LocalOptions()).n_started == 0
    (tmp_path / "job/r").write_text(cut := '{"step": 0}\n{"step": 9')
    assert "its records stop short" in cli("status", tmp_path).out
    assert cheap.launch(tmp_path, runs, LocalOptions()).n_started == 1
    assert (states(tmp_path), (tmp_path / "job/r.1").read_text()) == ({"done": 1}, cut)


def test_a_pool_can_be_started_from_any_thread(tmp_path):
    with ThreadPoolExecutor() as threads:
        threads.submit(cheap.launch, tmp_path, cheap.runs(1), LocalOptions()).result()
    assert states(tmp_path) == {"done": 1}


def test_a_moved_sweep_is_still_done(tmp_path):
    cheap.launch(tmp_path / "before", cheap.runs(2), LocalOptions())
    (tmp_path / "before").rename(tmp_path / "after")
    assert states(tmp_path / "after") == {"done": 2}


@pytest.mark.parametrize("command", ["status", "cancel"])
def test_a_spec_is_not_taken_for_a_sweep_that_was_never_launched(tmp_path, command):
    (tmp_path / "spec.toml").touch()
    assert "spec.toml is a file. Give the sweep's folder" in refusal(
        command, tmp_path / "spec.toml"
    )


@pytest.mark.parametrize(("text", "said"), [('{"format": 99}', "newer"), ('{"runs"', "damaged")])
def test_unreadable_state_is_named(tmp_path, text, said):
    assert "No sweep has been launched" in refusal("status", tmp_path)
    cheap.launch(tmp_path, cheap.runs(1), LocalOptions())
    (Ledger(tmp_path).folder / "plan.json").write_text(text)
    assert said in refusal("status", tmp_path)


@pytest.mark.parametrize("resumes", [True, False])
def test_saves_and_records_stay_only_for_a_stage_that_resumes(tmp_path, resumes):
    runs = cheap.saving_run("[ $n = 2 ] || { save 5; false; }")
    cheap.launch(tmp_path, runs, LocalOptions())
    runs[0].stages[0].resumes = resumes
    cheap.launch(tmp_path, runs, LocalOptions())
    assert (tmp_path / "run/saves").exists() == resumes
    assert (tmp_path / "run/results.1").exists() != resumes
