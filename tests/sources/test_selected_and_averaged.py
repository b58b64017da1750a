"""Heads on a job's selected checkpoint, and on the mean of its checkpoints."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from dare_domainbed import load_model
from dare_domainbed.data import digits
from dare_domainbed.networks.weights import load_checkpoint
from dare_domainbed.report import rules as selection
from dare_domainbed.sources.averaged import AveragedSource
from dare_domainbed.store import checkpoint_files
from dare_domainbed.store.features import FeatureCache
from dare_domainbed.store.results import jobs_in, read_finished
from support import stock
from support.commands import cli, leaderboard, records, refusal, table
from support.planned import carry_out_in_this_process

pytestmark = [pytest.mark.domainbed, pytest.mark.slow]
SPEC = """datasets = ["DebugDigits"]
algorithms = ["ERM", "DARE"]
backbones = ["ERM", "CORAL"]
backbone_step = "selected"
average_weights = true
test_envs = ["15"]
selection = ["train_domain", "leave_one_out"]
output_dir = "launched"
n_trials = 1
n_hparams = 2
backbone_draws = 1
steps = 25
checkpoint_freq = 3
hparams = { lr = 0.003, batch_size = 8 }
"""
FIT = ["--algorithms", "DARE", "--n_hparams", 2, "--backbone_step", "selected", "--average_weights"]


def train_keeping_everything(folder, job):
    flags = {
        k: v
        for k, v in job.as_args().items()
        if v is not None and k not in ("hparams", "uda_holdout_fraction", *job.flags)
    }
    return stock.train(folder, hparams=job.overrides, save_model_every_checkpoint=[], **flags)


@pytest.fixture(scope="module", autouse=True)
def _spoil_the_last_step():
    """Negate the classifier as training ends, so that an earlier step is selected."""

    def spoil(optimizer, *_):
        weight = optimizer.param_groups[0]["params"][-2]
        if optimizer.state[weight]["step"] == 25:
            weight.data.neg_()

    with register_optimizer_step_post_hook(spoil):
        yield


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    spec = tmp_path_factory.mktemp("spec") / "spec.toml"
    spec.write_text(SPEC)
    carry_out_in_this_process(spec)
    return spec.with_name("launched")


def of(sweep, algorithm):
    return [
        one for one in jobs_in(sweep) if (one.job.algorithm, one.job.test_envs) == (algorithm, (1,))
    ]


@pytest.fixture(scope="module")
def kept_whole(launched, tmp_path_factory):
    """ERM's job of that sweep, trained by the stock script with every checkpoint saved."""
    folder = tmp_path_factory.mktemp("whole") / "job"
    train_keeping_everything(folder, of(launched, "ERM")[0].job)
    return read_finished(folder)


def test_one_sweep_holds_each_row_for_both_collectors(launched):
    names = {"ERM", "CORAL", "DARE", "CORAL+DARE", "ERM-avg+DARE", "CORAL-avg+DARE"}
    theirs = stock.collect(launched)
    for rule in selection.rules(["train_domain", "leave_one_out"]):
        ours = {
            row: mean
            for (row, env), mean in leaderboard(launched, rule=rule.key).items()
            if env == "15"
        }
        assert ours.keys() == names
        for name, mean in ours.items():
            assert mean == pytest.approx(
                float(theirs[rule.title, "DebugDigits", name][1].split()[0]), abs=0.051
            )
    assert (
        "(8 of 8 runs are done)" in cli("launch", launched.with_name("spec.toml"), "--dry_run").out
    )


def test_heads_stand_on_the_step_that_domainbed_selects(launched):
    rows = json.loads(
        cli(
            "collect",
            "--input_dir",
            launched,
            "--selection",
            "train_domain",
            "--show_hparams",
            "--format",
            "json",
        ).out
    )["rows"]
    steps = {row["algorithm"]: row["selected"][0]["step"] for row in rows if row["selected"]}
    assert (steps["DARE"], steps["CORAL+DARE"]) == (steps["ERM"], steps["CORAL"])
    assert max(steps["ERM"], steps["CORAL"]) < 24


def test_launch_keeps_only_the_best_and_the_mean_and_gives_the_same_heads(
    launched, kept_whole, tmp_path
):
    assert max(len(list(one.folder.glob("*.pkl"))) for one in jobs_in(launched)) == 3
    cli("fit-heads", "--input_dir", kept_whole.folder.parent, "--output_dir", tmp_path, *FIT)
    ours = records(tmp_path)
    assert len(ours) == 4
    assert ours.items() <= records(launched).items()


def test_the_mean_is_of_the_later_checkpoints_with_the_training_rows_statistics(kept_whole):
    source = AveragedSource(kept_whole, None, FeatureCache())
    files = [kept_whole.folder / f"model_step{step}.pkl" for step in range(6, 25, 3)]
    kernels = [load_checkpoint(file)["model_dict"]["featurizer.network.0.weight"] for file in files]
    convolution, norm = source.featurizer.network[:2]
    torch.testing.assert_close(convolution.weight, torch.stack(kernels).mean(0))
    with torch.no_grad():
        outputs = convolution(torch.cat([source.dataset[env].tensors[0] for env in (0, 2, 3)]))
    torch.testing.assert_close(norm.running_var, outputs.var((0, 2, 3)), rtol=0.05, atol=0)


@pytest.mark.parametrize("algorithm", ["ERM", "CORAL"])
def test_no_source_sees_the_held_out_domain(launched, tmp_path, monkeypatch, algorithm):
    real = digits.rotated_digits()

    def layers(spoiled_env):
        domains = [
            (1 - x, (y + 1) % 10) if e == spoiled_env else (x, y) for e, (x, y) in enumerate(real)
        ]
        monkeypatch.setattr(digits, "rotated_digits", lambda: domains)
        train_keeping_everything(
            (sweep := tmp_path / str(spoiled_env)) / "job", of(launched, algorithm)[0].job
        )
        cli(
            "fit-heads", "--input_dir", sweep, "--output_dir", sweep, "--backbones", algorithm, *FIT
        )
        return {file.parent.name: file.read_bytes() for file in sweep.glob("*/head.safetensors")}

    blind = layers(1)
    assert len(blind) == 4
    assert blind == {name: (launched / name / "head.safetensors").read_bytes() for name in blind}
    assert not set(layers(2).values()) & set(blind.values())


@pytest.mark.parametrize("row", ["DARE", "CORAL+DARE", "ERM-avg+DARE"])
def test_the_export_of_a_cell_gives_that_cells_number(launched, tmp_path, row):
    head = of(launched, row)[0]
    cli("export", head.folder, "--output", tmp_path / "model")
    x, y = digits.rotated_digits()[1]
    rows = head.job.holdout(np.repeat([0, 1], [450, len(y)])).splits[1].in_rows - 450
    right = load_model(tmp_path / "model")(torch.from_numpy(x[rows])).argmax(1).numpy() == y[rows]
    assert right.mean() == pytest.approx(head.last.accuracy(1, "in"))


def test_the_export_of_a_jobs_last_step_says_if_its_cell_is_another(launched, tmp_path):
    earlier = next(
        one for one in jobs_in(launched) if checkpoint_files.selected(one.records) is not one.last
    )
    assert (
        "selection reports step"
        in cli("export", earlier.folder, "--output", tmp_path / "model").err
    )


def test_each_backbone_is_diagnosed_apart(launched):
    rows = table("diagnose", "--input_dir", launched, "--n_hparams", 1)
    assert {row["dataset"] for row in rows} == {
        "DebugDigits",
        *(
            f"DebugDigits ({algorithm}weights={weights})"
            for algorithm in ("", "algorithm=CORAL, ")
            for weights in ("selected", "averaged")
        ),
    }


def test_checkpoints_of_another_start_or_absent_ones_are_named(kept_whole, tmp_path):
    job = shutil.copytree(kept_whole.folder, tmp_path / "erm" / "job")
    train_keeping_everything(tmp_path / "other", replace(kept_whole.job, seed=7))
    shutil.copy(tmp_path / "other" / "model_step12.pkl", job)
    command = ["fit-heads", "--input_dir", job.parent, "--output_dir", tmp_path / "heads", *FIT]
    assert "Only networks that shared a start can be averaged" in refusal(*command)
    (job / "model_step12.pkl").unlink()
    assert "lacks model_step12.pkl, for its averaged weights" in refusal(*command)
