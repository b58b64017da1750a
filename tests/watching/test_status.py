"""What `status` tells of live sweeps, whose records and clocks are made up."""

import os
import pty
import random
import re
from types import SimpleNamespace

import pytest

from dare_domainbed import status
from dare_domainbed.cluster.control import LocalOptions
from dare_domainbed.store.checkpoint_files import validation_accuracy
from dare_domainbed.store.parsing import Parser
from dare_domainbed.sweep import status as status_module
from dare_domainbed.watching import text
from dare_domainbed.watching.readings import readings_of
from support import cheap_runs
from support.commands import cli, python
from support.live_sweeps import live_sweep, record, run, write

NAN = float("nan")
# 10 s for each checkpoint and 0.5 s for each step: these took 130.5 s, and 800 steps need 480 s.
TO_200 = [record(0), record(100), record(200)]


def progress(folder):
    return status(folder).running[0].progress


@pytest.fixture
def between_looks(monkeypatch):
    """A list of what happens in place of each pause."""
    events = []
    clock = SimpleNamespace(monotonic=lambda: 0, sleep=lambda seconds: events.pop(0)())
    monkeypatch.setattr(status_module, "time", clock)
    return events


def test_a_running_job_has_its_step_speed_loss_validation_and_time_left(tmp_path):
    with live_sweep(tmp_path, [run(0)]) as sweep:
        sweep.start(0, ago=150.5, records=[*TO_200, record(300)[:99]], written_ago=20)
        job, report = progress(tmp_path), cli("status", tmp_path).out
    assert (job.step, job.last_step, job.steps_per_second, job.loss) == (200, 1000, 2, 0.25)
    assert job.validation == pytest.approx(60)
    assert job.seconds_left == pytest.approx(460, abs=10)
    assert re.search(r"PACS ERM env 0 trial 0 draw 0 +200/1001 +2.00 +0.25 +60.0% +8 min\n", report)
    assert "Time left: about 8 min." in report


def test_watching_leaves_a_long_start_up_out_of_the_estimate(tmp_path, between_looks):
    with live_sweep(tmp_path, [run(0)]) as sweep:
        sweep.start(0, ago=5000, records=TO_200[:1], written_ago=120)
        between_looks.append(lambda: write(tmp_path / "0/results.jsonl", "".join(TO_200)))
        between_looks.append(lambda: sweep.finish(0, seconds=9))
        assert "Time left: about 8 min." in cli("status", tmp_path, "--watch").out


def test_a_resumed_job_is_timed_by_the_steps_of_this_attempt(tmp_path):
    resumed = "Going on from the save at step 100.\n"
    with live_sweep(tmp_path, [run(0, resumes=True)]) as sweep:
        sweep.start(0, ago=60, records=TO_200, log=resumed)
        assert progress(tmp_path).seconds_left == pytest.approx(480, abs=10)
        sweep.start(0, ago=5, records=TO_200[:2], written_ago=90_000, log=resumed)
        assert (progress(tmp_path).seconds_left, progress(tmp_path).stalled) == (None, False)


def test_the_sweeps_time_is_unknown_until_each_kind_of_run_has_been_timed(tmp_path):
    with_heads = [run(name, "CORAL", heads=True) for name in (2, 3, 4, 5)]
    with live_sweep(tmp_path, [run(0), run(1), *with_heads]) as sweep:
        assert "unknown, since no run has started" in cli("status", tmp_path).out
        sweep.start(0, ago=130.5, records=TO_200)
        sweep.finish(2, seconds=7, heads=1, log="Going on from the save at step 900.\n")
        sweep.finish(3, seconds=7, heads=5000)  # An earlier attempt trained it.
        assert status(tmp_path).seconds_left is None
        assert "algorithm=CORAL has been timed" in cli("status", tmp_path).out
        sweep.finish(4, seconds=2000, heads=300)
        assert status(tmp_path).seconds_left == pytest.approx(480 + 610.5 + 2000, abs=20)
        sweep.start(5, ago=100)  # Now two run at once.
        assert status(tmp_path).seconds_left == pytest.approx(1900, abs=20)


@pytest.mark.parametrize(
    ("records", "took", "quiet", "stalled"),
    [
        (TO_200, 130.5, 700, True),
        (TO_200, 130.5, 400, False),
        (TO_200, 30_000, 20_000, False),  # Its evaluations are long.
        ([record(step, step_time=90.0) for step in (0, 100)], 9100, 20_000, False),
        ([record(0)], 20, 700, True),
        ([record(0, args={"checkpoint_freq": 5000})], 20, 3000, False),
        ([], 0, 90_000, False),
    ],
)
def test_only_a_silence_far_beyond_the_jobs_own_interval_is_a_stall(
    tmp_path, records, took, quiet, stalled
):
    with live_sweep(tmp_path, [run(0)]) as sweep:
        sweep.start(0, ago=took + quiet, records=records, written_ago=quiet)
        assert bool(status(tmp_path).stalled) == stalled
        assert ("Stalled: " in cli("status", tmp_path).out) == stalled
        assert not stalled or status(tmp_path).seconds_left is None


def test_a_job_with_no_record_is_judged_by_its_like_and_fitting_heads_is_no_stall(tmp_path):
    with live_sweep(tmp_path, [run(name, heads=True) for name in range(3)]) as sweep:
        sweep.finish(0, seconds=600, heads=100)
        sweep.start(1, ago=3000)
        sweep.start(2, ago=9600, records=[record(900), record(1000)], written_ago=9000)
        write(tmp_path / "2/done", "done", ago=9000)
        found = status(tmp_path)
    assert [job.name for job in found.stalled] == ["1"]
    assert [job.progress.phase for job in found.running] == ["starting", "fitting heads"]


def test_diverged_jobs_are_pointed_out_but_not_one_that_goes_on_learning(tmp_path):
    with live_sweep(tmp_path, [run(name) for name in range(4)]) as sweep:
        sweep.start(0, 99, [record(0), record(100, loss=NAN)])
        sweep.start(1, 99, [record(0, aux_loss=NAN), record(100, aux_loss=NAN, env1_out_acc=0.9)])
        sweep.start(2, 99, TO_200)
        sweep.finish(3, seconds=9, last=record(1000, nll=1e20))
        assert [job.name for job in status(tmp_path).diverged] == ["0", "3"]
        assert cli("status", tmp_path).out.count("Diverged: ") == 2


def test_validation_and_divergence_are_those_of_the_leaderboards_reader():
    draw = random.Random(0)
    for _ in range(200):
        accuracies = {f"env{env}_out_acc": draw.random() for env in range(4)}
        loss = {draw.choice(["loss", "nll", "gen_loss", "penalty"]): 10 ** draw.uniform(10, 20)}
        line = record(5, draw.sample(range(4), draw.choice([1, 2])), **accuracies, **loss).encode()
        [ours], theirs = readings_of([line]), Parser().parse(line)
        assert ours.validation == pytest.approx(100 * validation_accuracy(theirs))
        assert ours.loss_diverged == theirs.loss_diverged


def test_no_test_accuracy_is_shown_and_a_failure_has_its_last_error(tmp_path):
    table = "env0_in_acc   env0_out_acc  loss\n" + "0.7319000000  0.7319000000  nan   3\n" * 9000
    log = (
        f"{table}{{'env0_in_acc': 0.7319}}\ntest accuracy 73.19%\n"
        'Traceback (most recent call last):\n  File "mine.py", line 3\nKeyError: 0.5\n'
        "Exception ignored in: <loader>\nTraceback (most recent call last):\n  x\nOSError: late\n"
    )
    with live_sweep(tmp_path, [run(name) for name in range(5)]) as sweep:
        sweep.start(0, 99, [record(100, (0, 3), test_acc=0.7319, loss=None)])
        sweep.start(1, 99, [record(100, (4,))])  # It holds nothing out, and is scored on them all.
        sweep.fail(2, log)
        sweep.fail(3, table)
        sweep.fail(4, f"ValueError: earlier\n--- Mon Jan 1 on node\n{table[:99]}\n{log[-180:-130]}")
        found, report = status(tmp_path), cli("status", tmp_path).out
    assert [job.progress.validation for job in found.running] == [pytest.approx(50), None]
    assert [job.error for job in found.failures] == ["KeyError: 0.5", "", ""]
    assert str(found.failures[0].logs[0]) in report
    assert not re.search(r"7319|73\.[12]", report.replace(str(tmp_path), ""))
    assert found.running[0].progress.loss is None


@pytest.mark.parametrize(
    ("share", "args", "advice"),
    [(0.42, {}, 'Set loader = "fast"'), (0.42, {"loader": "fast"}, "more memory"), (0.1, {}, None)],
)
def test_a_long_wait_for_data_gets_advice(tmp_path, share, args, advice):
    with live_sweep(tmp_path, [run(0), run(1)]) as sweep:
        sweep.start(0, 99, [record(100, data_wait_share=share, args=args)])
        sweep.start(1, 99, [record(0, data_wait_share=0.99)])
        assert status(tmp_path).data_wait.share == share
        report = cli("status", tmp_path).out
    assert f"waited for data {share:.0%} of their time (median of 1)" in report
    assert advice in report if advice else "cores" not in report


def test_in_a_pipe_only_news_is_printed_and_watching_ends_with_the_sweep(tmp_path, between_looks):
    with live_sweep(tmp_path, [run(0, "Mine\x1b[2J\r\x9b")]) as sweep:
        sweep.start(0, 99, TO_200[:2])
        between_looks += [lambda: None, lambda: sweep.start(0, 99, TO_200)]
        between_looks.append(lambda: sweep.fail(0, "error: \x1b[Hup\x08\n"))
        report = cli("status", tmp_path, "--watch").out
    assert re.findall(r"\d+/1001", report) == ["100/1001", "200/1001"]
    assert "0 running, 0 queued, 1 failed" in report
    assert report.replace("\n", "").isprintable()


def test_ctrl_c_ends_watching_and_leaves_a_terminal_as_it_was(tmp_path, between_looks):
    def interrupt():
        raise KeyboardInterrupt

    os.environ["TERM"] = "xterm"
    ours, theirs = pty.openpty()
    between_looks += [interrupt, interrupt]
    with live_sweep(tmp_path, [run(0)]), open(theirs, "w") as terminal:
        assert "Stopped watching" in cli("status", tmp_path, "--watch", status=130).err
        with pytest.raises(KeyboardInterrupt):
            status_module.watch_sweep(tmp_path, terminal, all_failures=False)
        drawn = ""
        while not drawn.endswith("\x1b[?1049l"):
            drawn += os.read(ours, 9999).decode()
    os.close(ours)
    assert drawn.startswith("\x1b[?1049h")
    assert "1 queued" in drawn


def test_a_frame_fits_any_height_and_keeps_the_summary_and_the_troubles(tmp_path):
    with live_sweep(tmp_path, [run(name) for name in range(40)]) as sweep:
        for name in range(40):
            sweep.start(name, 99, [record(100, loss=NAN if name > 25 else 1.0)])
        found = status(tmp_path)
    for height in range(1, 70):
        lines = text.frame(found, height)
        assert len(lines) <= height
        assert lines[0].startswith("40 runs")
        assert height < 8 or any(line.startswith("Diverged") for line in lines)
    assert len(text.frame(found, 70)) == 2 + 41 + 14


def test_a_real_pool_records_its_runs_durations_and_status_needs_no_large_library(tmp_path):
    cheap_runs.launch(tmp_path, cheap_runs.runs(1, "sleep 0.3"), LocalOptions())
    assert 0.3 < status_module.launched_sweep(tmp_path).attempt("run0").finish.seconds < 60
    program = "import sys, dare_domainbed; dare_domainbed.status(sys.argv[1], watch=True); "
    loaded = python("-c", program + "print(*sys.modules)", tmp_path).out.split()
    assert not {"torch", "pandas", "numpy"} & set(loaded)
