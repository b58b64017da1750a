"""Real training jobs on a real Slurm, through both ways in."""

import json
import os
import re
import shutil

import pytest

from dare_domainbed.host import checkout
from dare_domainbed.patching import swapped
from dare_domainbed.store.checkpoint_files import selected
from dare_domainbed.store.results import jobs_in, read_finished
from support import data, stock
from support.commands import cli, leaderboard, python, records, refusal, table, wait_for

pytestmark = [pytest.mark.domainbed, pytest.mark.slurm]


def test_the_stock_sweep_survives_a_refusal_and_a_cancel(slurm, tmp_path):
    sweep, config = tmp_path / "Zoë's sweep", tmp_path / "slurm.toml"
    os.environ["DARE_SLURM_CONFIG"] = str(config)
    os.environ["DARE_DOMAINBED_DATASETS"] = f"Mine={data.image_folder(tmp_path / 'mine', 'ab')}"
    tiny = json.dumps(data.tiny_backbone(tmp_path))
    command = [
        *("-m", "domainbed.scripts.sweep", "launch", "--command_launcher", "submitit"),
        *("--algorithms", "DARE", "--datasets", "Mine", "--data_dir", ".", "--hparams", tiny),
        *("--output_dir", sweep.name, "--n_trials", 1, "--n_hparams", 1, "--steps", 5),
        *("--single_test_envs", "--skip_confirmation"),
    ]
    config.write_text('partition = "nowhere"')
    refused = python(*command, cwd=tmp_path, status=2).err
    assert "invalid partition" in refused
    assert "Traceback" not in refused

    config.write_text('resume = true\nevaluate = "needed"\n[slurm]\npartition = "main"')
    slurm.hold()
    assert "2 run(s) launched" in python(*command, cwd=tmp_path).err
    slurm.run("scancel", slurm.tasks()[0])
    assert "1 run(s) launched" in python(*command, cwd=tmp_path).err
    slurm.hold(False)
    slurm.drain()
    assert "2 done" in cli("status", sweep).out
    assert leaderboard(sweep).keys() == {("DARE", env) for env in ("a", "b", "Avg")}
    assert leaderboard(sweep)["DARE", "Avg"] > 60
    assert {lines[0]["args"]["evaluate"] for lines in records(sweep).values()} == {"needed"}


def test_a_job_in_three_slices_and_killed_while_saving_ends_as_an_undisturbed_one(slurm, tmp_path):
    spec, sweep, calm = tmp_path / "spec.toml", tmp_path / "slurm", tmp_path / "calm"
    stock.sweep(calm, steps=202)
    fit = ["--input_dir", calm, "--output_dir", calm, "--algorithms", "DARE", "--n_hparams", 2]
    cli("fit-heads", *fit)
    for result in map(read_finished, calm.glob("[!_]*")):
        if result.job.test_envs != (0,):  # Only one job and its heads are left to do.
            shutil.copytree(result.folder, sweep / result.folder.name)

    spec.write_text(
        'datasets = ["DebugDigits"]\nalgorithms = ["DARE"]\nn_trials = 1\nn_hparams = 2\n'
        "backbone_draws = 1\nsteps = 202\ncheating = true\nresume = true\n"
        "[slurm]\nruns_per_task = 3\nmax_requeues = 1\n"
    )
    foreseen = cli("launch", spec, "--output_dir", sweep, "--dry_run").out
    assert "to train: 2 (1 ERM, 1 cheating-full)" in foreseen
    assert "to reuse: 3 (3 ERM)" in foreseen
    environment = {**checkout.worker_environment(), "DARE_DOMAINBED_PLUGINS": "interruptions"}
    environment["PYTHONPATH"] += os.pathsep + os.path.dirname(data.__file__)
    with swapped(checkout, "worker_environment", environment.copy):
        assert "2 run(s) launched" in cli("launch", spec, "--output_dir", sweep).out
    job = wait_for(lambda: list(sweep.glob("*/training")))[0].parent
    slurm.run("scancel", "--signal=USR2", *slurm.tasks("RUNNING"))
    wait_for((job / "saving").exists)
    [foreseen_mb] = re.findall(r"Saves: about (\d+) MB", foreseen)
    assert 2e-6 * (job / "saves/step100.pt").stat().st_size == pytest.approx(int(foreseen_mb), 0.2)
    slurm.run("scontrol", "requeue", *slurm.tasks("RUNNING"))
    assert "5 done" in cli("launch", spec, "--output_dir", sweep, "--wait").out
    taken = list(map(int, (job / "steps").read_text().split()))
    assert taken == [*range(21), *range(1, 201), *range(101, 202)]
    assert not list(sweep.rglob("saves"))
    assert records(sweep) == records(calm)
    assert leaderboard(sweep)["DARE", "Avg"] > 70

    # The stock sweep's folders count as finished, wherever the data now is.
    shutil.copytree(sweep / "_dare" / "cheating", calm / "_dare" / "cheating")
    again = cli("launch", spec, "--output_dir", calm, "--data_dir", tmp_path / "moved")
    assert "0 run(s) launched; 5 were done" in again.out

    rows = table("diagnose", "--input_dir", sweep, "--n_hparams", 2)
    arms = {row["arm"]: float(row["mean"]) for row in rows if row["test_env"] == "Avg"}
    assert min(arms["cheating-full"], arms["cheating-probe"]) > arms["ERM"] + 3
    assert stock.collect(sweep) == stock.collect(calm)
    # The stock jobs kept only their last step, so the heads stand on that.
    expected = {"ERM", "DARE"}
    if any(selected(job.records) is not job.last for job in jobs_in(sweep)):
        expected.add("ERM (last step)")
    assert {algorithm for algorithm, _ in leaderboard(sweep)} == expected
    assert (
        "hold out no domain"
        in cli("collect", "--input_dir", sweep / "_dare" / "cheating", status=2).err
    )


def test_a_request_that_fits_no_node_is_refused_with_its_options(slurm, tmp_path):
    spec = tmp_path / "spec.toml"
    spec.write_text(
        'datasets = ["DebugDigits"]\nalgorithms = ["ERM"]\noutput_dir = "runs"\n'
        '[slurm]\ncpus_per_task = 64\nmem = "1G"'
    )
    assert "options, which are: cpus_per_task=64, mem=1G." in refusal("launch", spec)
    assert not slurm.tasks()
