"""The curves of real jobs, judged by TensorBoard's own readers."""

import importlib.util
import io
import json
import os
from contextlib import redirect_stderr, redirect_stdout

import pytest
from tensorboard.backend.event_processing import plugin_event_accumulator
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboard.backend.event_processing.event_multiplexer import EventMultiplexer

from dare_domainbed import launch
from dare_domainbed.host import modules
from dare_domainbed.host.training import train_script, wrapper
from dare_domainbed.host.training.resume.saving import Saving
from dare_domainbed.patching import swapped
from dare_domainbed.store.checkpoint_files import validation_accuracy
from dare_domainbed.store.results import jobs_in
from dare_domainbed.sweep import stock_launcher
from support.algorithms import few_digits
from support.commands import cli, records, refusal
from support.planned import launch_in_this_process

pytestmark = [pytest.mark.domainbed, pytest.mark.usefixtures("few_digits")]
__all__ = ["few_digits"]
SPEC = (
    'datasets = ["DebugDigits"]\nalgorithms = ["ERM"]\nn_trials = 1\nn_hparams = 1\n'
    'test_envs = [0]\nsteps = 4\ncheckpoint_freq = 2\ncluster = "local"\noutput_dir = "runs"\n'
)


class Stopped(BaseException):
    pass


def train(sweep, options):
    modules.load("datasets")
    words = ["--output_dir", str(sweep / "job"), "--dataset", "DebugDigits"]
    with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()):
        wrapper.train(options.split(","), [*words, "--steps", "6", "--checkpoint_freq", "2"])
    return out.getvalue()


def train_until(step, sweep, options):
    """Stop once the step has its record, but not yet its save."""
    real = Saving.save

    def save(self, at):
        if at == step:
            raise Stopped
        real(self, at)

    with swapped(Saving, "save", save), pytest.raises(Stopped):
        train(sweep, options)


def steps_on_disk(sweep):
    steps = []
    for file in sorted(sweep.rglob("events.out.tfevents.*")):
        for event in LegacyEventFileLoader(str(file)).Load():
            steps += [event.step for value in event.summary.value if value.tag == "train/loss"]
    return steps


def test_a_spec_gets_readable_curves_with_the_records_numbers_and_no_test_accuracy(tmp_path):
    spec, sweep = tmp_path / "spec.toml", tmp_path / "runs"
    spec.write_text(SPEC + "cheating = true\ntensorboard = true\n")
    launch_in_this_process(spec)
    [job] = jobs_in(sweep)
    curves = EventMultiplexer().AddRunsFromDirectory(str(sweep / "_dare/tensorboard")).Reload()
    name, cheating = sorted(curves.Runs())
    assert name == f"DebugDigits/ERM/env0-trial0-draw0-{job.folder.name[:8]}"
    assert cheating.startswith("DebugDigits/cheating-full/")
    others = {"train/loss", "machine/step_time", "machine/data_wait_share", "machine/mem_gb"}
    assert set(curves.Runs()[name]["scalars"]) == {"validation/accuracy", *others}
    assert set(curves.Runs()[cheating]["scalars"]) == others
    drawn = {point.step: point.value for point in curves.Scalars(name, "validation/accuracy")}
    assert drawn == pytest.approx({r.step: 100 * validation_accuracy(r) for r in job.records})
    lines = (job.folder / "results.jsonl").read_text().splitlines()
    losses = [point.value for point in curves.Scalars(name, "train/loss")]
    assert losses == pytest.approx([json.loads(line)["loss"] for line in lines])

    assert "skipped" not in cli("collect", "--input_dir", sweep).err
    spec.write_text(SPEC + "cheating = true\n")
    assert launch(spec, dry_run=True).n_done == 2


def test_a_resumed_or_restarted_job_has_each_step_once_and_the_same_results(tmp_path):
    sweep = tmp_path / "curves"
    train(tmp_path / "plain", "resume")
    train_until(2, sweep, "resume")  # Its save must fit a job with curves.
    train_until(4, sweep, "resume,tensorboard")
    assert "Going on from the save at step 0" in (sweep / "job/out.txt").read_text()
    assert steps_on_disk(sweep) == [0, 2, 4]  # The next attempt takes the last back.
    live = plugin_event_accumulator.EventAccumulator(str(sweep / "_dare/tensorboard/job")).Reload()
    assert "Going on from the save at step 2" in train(sweep, "resume,tensorboard")
    assert steps_on_disk(sweep) == [0, 2, 4, 5]
    assert [point.step for point in live.Reload().Tensors("train/loss")] == [0, 2, 4, 5]
    assert records(sweep) == records(tmp_path / "plain")

    (sweep / "job/results.jsonl").unlink()  # As a worker does before a restart.
    with swapped(train_script, "fault", lambda: "its loop is another"):
        train(sweep, "tensorboard")
    assert steps_on_disk(sweep) == [0, 2, 4, 5]
    assert [point.step for point in live.Reload().Tensors("train/loss")] == [0, 2, 4, 5]


def test_curves_that_cannot_be_written_do_not_stop_the_job(tmp_path):
    (tmp_path / "_dare").mkdir()
    (tmp_path / "_dare/tensorboard").touch()
    with pytest.warns(UserWarning, match="curves cannot be written"):
        train(tmp_path, "tensorboard")
    assert (tmp_path / "job/done").exists()


def test_without_the_extra_nothing_is_launched(tmp_path):
    spec = tmp_path / "spec.toml"
    spec.write_text(SPEC + "tensorboard = true\n")
    real = importlib.util.find_spec

    def find_spec(name, *args):
        return None if name == "tensorboard" else real(name, *args)

    with swapped(importlib.util, "find_spec", find_spec):
        assert "dare-domainbed[tensorboard]" in refusal("launch", spec)
    assert not list(tmp_path.glob("runs/_dare/cluster/submissions/*"))


def test_the_stock_routes_file_takes_the_key(tmp_path):
    (tmp_path / "slurm.toml").write_text('tensorboard = true\n[slurm]\npartition = "main"')
    os.environ["DARE_SLURM_CONFIG"] = str(tmp_path / "slurm.toml")
    assert stock_launcher.configuration().training.wrapper_options() == ["tensorboard"]
