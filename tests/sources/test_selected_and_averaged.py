"""Heads on a job's selected checkpoint, and on the mean of its checkpoints."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import safetensors.numpy
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from dare_domainbed import export, load_model, load_predictions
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
            if env == "15" and not row.endswith(" step)")  # The stock collector has no such rows.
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
        return {file.parent.name: numbers_in(file) for file in sweep.glob("*/head.safetensors")}

    def numbers_in(file):
        arrays = safetensors.numpy.load_file(file)
        return arrays["weight"].tobytes(), arrays["bias"].tobytes()

    blind = layers(1)
    assert len(blind) == 4
    assert blind == {name: numbers_in(launched / name / "head.safetensors") for name in blind}
    assert not set(layers(2).values()) & set(blind.values())


@pytest.mark.parametrize("row", ["DARE", "CORAL+DARE", "ERM-avg+DARE"])
def test_the_export_of_a_cell_gives_that_cells_number(launched, tmp_path, row):
    head = of(launched, row)[0]
    cli("export", head.folder, "--output", tmp_path / "model")
    accuracy = accuracy_of(load_model(tmp_path / "model"), head.job)
    assert accuracy == pytest.approx(head.last.accuracy(1, "in"))


def accuracy_of(model, job):
    x, y = digits.rotated_digits()[1]
    rows = job.holdout(np.repeat([0, 1], [450, len(y)])).splits[1].in_rows - 450
    return (model(torch.from_numpy(x[rows])).argmax(1).numpy() == y[rows]).mean()


def test_a_jobs_folder_is_exported_at_its_selected_step_or_refused(launched, tmp_path):
    job = shutil.copytree(of(launched, "ERM")[0].folder, tmp_path / "job")
    result = read_finished(job)
    best, last = checkpoint_files.selected(result.records), result.last
    assert best.accuracy(1, "in") > last.accuracy(1, "in") + 0.1
    exported = export(job, output=tmp_path / "selected")
    assert exported.checkpoint == job / f"model_step{best.step}.pkl"
    assert accuracy_of(load_model(exported.output), result.job) == best.accuracy(1, "in")

    moved = exported.checkpoint.rename(tmp_path / "model.pkl")
    assert f"--checkpoint {job / 'model.pkl'}" in refusal("export", job, "--output", tmp_path / "x")
    for name, checkpoint, record in [("a", job / "model.pkl", last), ("b", moved, best)]:
        model = export(job, output=tmp_path / name, checkpoint=checkpoint).model
        assert accuracy_of(model, result.job) == record.accuracy(1, "in")

    shutil.copy(job / "model.pkl", exported.checkpoint)
    assert "but its job recorded" in refusal("export", job, "--output", tmp_path / "x")


@pytest.mark.parametrize(
    ("row", "rule"), [("ERM", "train_domain"), ("ERM", "oracle"), ("DARE", "leave_one_out")]
)
def test_each_rules_cell_is_exported_with_its_number(launched, tmp_path, row, rule):
    cell = {"algorithm": row, "test_env": "15", "selection": rule}
    model = export(launched, output=tmp_path / "model", **cell).model
    accuracy = accuracy_of(model, of(launched, "ERM")[0].job)
    assert 100 * accuracy == pytest.approx(leaderboard(launched, rule=rule)[row, "15"])


def test_a_jobs_exported_mean_is_the_network_under_its_heads(launched, tmp_path):
    job = of(launched, "ERM")[0].folder
    own = export(job, output=tmp_path / "own", checkpoint=job / "model_averaged.pkl")
    head = export(of(launched, "ERM-avg+DARE")[0].folder, output=tmp_path / "head")
    torch.testing.assert_close(
        own.model.featurizer.state_dict(), head.model.featurizer.state_dict()
    )


def test_a_job_has_predictions_at_its_selected_step_and_at_its_last(launched):
    [result] = of(launched, "CORAL")
    best = checkpoint_files.selected(result.records)
    for step, record in [(None, best), ("selected", best), ("last", result.last)]:
        found = load_predictions(result.folder, step=step)
        assert found.step == record.step
        for env, split in [(0, "out"), (1, "in"), (1, "out")]:
            right = (found.predicted == found.y)[(found.domain == env) & (found.split == split)]
            assert right.mean() == record.accuracy(env, split)
    assert load_predictions(of(launched, "CORAL+DARE")[0].folder).step == best.step


@pytest.mark.parametrize(
    ("rule", "flag"),
    [("train_domain", "--metric"), ("oracle", "--metric"), ("leave_one_out", "--select_by")],
)
def test_every_row_has_other_metrics_under_each_rule(launched, rule, flag):
    cells = leaderboard(launched, rule=rule, flags=[flag, "macro_f1"])
    assert None not in [cells[row, "15"] for row in ("ERM", "CORAL", "DARE", "CORAL+DARE")]


def test_each_backbone_is_diagnosed_apart(launched):
    rows = table("diagnose", "--input_dir", launched, "--n_hparams", 1)
    assert {row["dataset"] for row in rows} == {
        "DebugDigits",
        "DebugDigits (weights=averaged)",
        "DebugDigits (algorithm=CORAL, weights=selected)",
        "DebugDigits (algorithm=CORAL, weights=averaged)",
    }


def test_checkpoints_of_another_start_or_absent_ones_are_named(kept_whole, tmp_path):
    job = shutil.copytree(kept_whole.folder, tmp_path / "erm" / "job")
    train_keeping_everything(tmp_path / "other", replace(kept_whole.job, seed=7))
    shutil.copy(tmp_path / "other" / "model_step12.pkl", job)
    command = ["fit-heads", "--input_dir", job.parent, "--output_dir", tmp_path / "heads", *FIT]
    assert "Only networks that shared a start can be averaged" in refusal(*command)
    (job / "model_step12.pkl").unlink()
    assert "lacks model_step12.pkl, for its averaged weights" in refusal(*command)
