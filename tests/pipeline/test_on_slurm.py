"""Real training jobs on a real Slurm, through both ways in."""

import json
import os
import shutil

import pytest

from support import data, stock
from support.commands import cli, leaderboard, python, records, table, wait_for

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

    config.write_text('[slurm]\npartition = "main"')
    slurm.hold()
    assert "2 run(s) launched" in python(*command, cwd=tmp_path).err
    slurm.run("scancel", slurm.tasks()[0])
    assert "1 run(s) launched" in python(*command, cwd=tmp_path).err
    slurm.hold(False)
    slurm.drain()
    assert "2 done" in cli("status", sweep).out
    assert leaderboard(sweep).keys() == {("DARE", env) for env in ("a", "b", "Avg")}
    assert leaderboard(sweep)["DARE", "Avg"] > 60


def test_an_interrupted_spec_ends_as_an_undisturbed_one(slurm, tmp_path):
    spec, sweep = tmp_path / "spec.toml", tmp_path / "slurm"
    spec.write_text(
        'datasets = ["DebugDigits"]\nalgorithms = ["DARE"]\nn_trials = 1\nn_hparams = 2\n'
        "backbone_draws = 1\nsteps = 150\ncheating = true\n[slurm]\nruns_per_task = 3\n"
    )
    assert "5 run(s) launched" in cli("launch", spec, "--output_dir", sweep).out
    started = wait_for(lambda: [p for p in sweep.glob("*/results.jsonl") if p.stat().st_size])
    slurm.run("scancel", "--signal=USR2", *slurm.tasks("RUNNING"))
    assert "5 done" in cli("launch", spec, "--output_dir", sweep, "--wait").out
    assert started[0].with_suffix(".jsonl.1").exists()

    calm = tmp_path / "calm"
    stock.sweep(calm, steps=150)
    cli(
        "fit-heads",
        "--input_dir",
        calm,
        "--output_dir",
        calm,
        "--algorithms",
        "DARE",
        "--n_hparams",
        2,
    )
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
    assert {algorithm for algorithm, _ in leaderboard(sweep)} == {"ERM", "DARE"}
    assert (
        "hold out no domain"
        in cli("collect", "--input_dir", sweep / "_dare" / "cheating", status=2).err
    )
