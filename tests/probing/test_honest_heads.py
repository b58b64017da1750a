"""Heads on finished jobs: each number is what its record claims, or a warning says why not."""

import os
from contextlib import nullcontext
from functools import partial
from itertools import product

import numpy as np
import pytest
import safetensors.numpy
import torch
from PIL import Image
from sklearn.neighbors import KNeighborsClassifier
from sklearn.svm import SVC

from dare_domainbed import load_model, register_head
from dare_domainbed.data.features import Features
from dare_domainbed.data.splits import Holdout, split_domains
from dare_domainbed.errors import UserError
from dare_domainbed.evaluation.evaluate import Draws, evaluate
from dare_domainbed.evaluation.source import GivenFeatures
from dare_domainbed.heads import registry
from dare_domainbed.host import modules
from dare_domainbed.host.training.stock_route import RefittedHead
from dare_domainbed.networks.weights import load_checkpoint
from dare_domainbed.sources import checkpoint
from dare_domainbed.store.features import FeatureCache
from dare_domainbed.store.results import jobs_in
from support import data, stock
from support.commands import cli, leaderboard, refusal, table

pytestmark = pytest.mark.domainbed


@pytest.fixture(autouse=True)
def _own_catalog(monkeypatch):
    monkeypatch.setattr(registry, "_SPECS", dict(registry.head_specs()))


def fit(job, *flags, n_hparams=1, status=0):
    sweep = job.parents[1] / "heads"
    cli(
        "fit-heads",
        "--input_dir",
        job.parent,
        "--output_dir",
        sweep,
        "--n_hparams",
        n_hparams,
        *flags,
        status=status,
    )
    return sweep


def spoil(job, change):
    saved = load_checkpoint(job / "model.pkl")
    change(saved["model_dict"]["featurizer.network.0.weight"])
    torch.save(saved, job / "model.pkl")


@pytest.mark.parametrize(
    "change", [lambda w: w.fill_(torch.nan), lambda w: w.mul_(1e20), lambda w: w.zero_()]
)
@pytest.mark.slow
def test_a_backbone_that_diverged_is_named(one_job, change):
    spoil(one_job, change)
    assert (
        "diverged behind DARE on DebugDigits 0" in cli("collect", "--input_dir", fit(one_job)).err
    )


def test_heads_older_than_their_backbone_are_named_but_a_copy_is_not(one_job):
    heads = fit(one_job)
    os.utime(one_job / "model.pkl")
    assert "older" not in cli("collect", "--input_dir", heads).err
    spoil(one_job, lambda weight: weight.mul_(2))
    assert (
        "2 selected head(s) are older than their backbone"
        in cli("collect", "--input_dir", heads).err
    )


@pytest.mark.parametrize("error", [MemoryError("no room"), torch.linalg.LinAlgError("no room")])
def test_a_head_that_fails_costs_no_other_row_and_the_leaderboard_says_why(one_job, error):
    class Fragile(KNeighborsClassifier):
        def fit(self, X, y):
            if broken:
                raise error
            return super().fit(X, y)

    broken = True
    register_head("Fragile", Fragile, {})
    heads = fit(one_job, "--algorithms", "Fragile", "DARE", status=2)
    assert leaderboard(heads)["DARE", "0"] > 40
    assert "Fragile on DebugDigits failed (" in (warned := cli("collect", "--input_dir", heads).err)
    assert "no room" in warned
    broken = False
    assert not cli("collect", "--input_dir", fit(one_job, "--algorithms", "Fragile")).err


@pytest.mark.parametrize("kind", [partial(SVC, kernel="linear"), KNeighborsClassifier])
def test_a_registered_head_is_scored_by_its_own_predictions(kind):
    X, y, domain = data.domains()
    register_head("Mine", kind, {})
    holdout = Holdout(split_domains(domain, 0), [2])
    [fitted] = evaluate(GivenFeatures(Features(X, y, domain), ()), holdout, [Draws("Mine", [{}])])
    rows = holdout.training_rows()
    np.testing.assert_array_equal(
        fitted.predictors[0].logits(X).argmax(1), kind().fit(X[rows], y[rows]).predict(X)
    )
    assert fitted.predictors[0].layer is None


@pytest.mark.slow
def test_such_a_head_answers_on_the_stock_route_and_is_not_exported(tmp_path):
    register_head("Near", KNeighborsClassifier, {})
    algorithms = modules.load("algorithms")
    near = type("Near", (RefittedHead, algorithms.ERM), {"head_name": "Near"})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(algorithms, "Near", near, raising=False)
        assert stock.train(tmp_path, "Near", steps=10)["results"]["env1_in_acc"] > 0.7
    assert "is no linear layer" in refusal("export", tmp_path, "--output", tmp_path / "model")


def test_class_balanced_weighs_each_domains_classes_equally(tmp_path, tiny_backbone):
    root = data.image_folder(tmp_path / "PACS", data.PACS_DOMAINS, each=16)
    for file in root.glob("*/dog/?.png"):
        file.unlink()
    for balanced, odds in ((False, 16 / 6), (True, 1)):
        job = tmp_path / str(balanced) / "erm" / "job"
        stock.train(
            job, "ERM", "PACS", {**tiny_backbone, "class_balanced": balanced}, data_dir=tmp_path
        )
        [file] = fit(job, "--algorithms", "ERM-probe", "--hparams", '{"head_l2": 1e6}').glob(
            "*/head.*"
        )
        bias = safetensors.numpy.load_file(file)["bias"]
        assert np.exp(bias[0] - bias[1]) == pytest.approx(odds, rel=0.02 if balanced else 0.3)


def test_export_takes_the_checkpoint_that_it_is_given(tmp_path, one_job):
    job = stock.train(tmp_path / "job", save_model_every_checkpoint=[])
    cli(
        "export",
        tmp_path / "job",
        "--output",
        tmp_path / "first",
        "--checkpoint",
        tmp_path / "job/model_step0.pkl",
    )
    first = load_checkpoint(tmp_path / "job/model_step0.pkl")["model_dict"]["classifier.weight"]
    assert torch.equal(load_model(tmp_path / "first").head.weight, first)
    assert not torch.equal(job["algorithm"].classifier.weight, first)
    other = ["--output", tmp_path / "other", "--checkpoint", one_job / "model.pkl"]
    assert "is another job's" in refusal("export", tmp_path / "job", *other)


def test_of_jobs_in_one_folder_only_the_last_has_its_checkpoint(tmp_path):
    for draw in (0, 1):
        stock.train(tmp_path / "erm" / "shared", hparams_seed=draw)
    report = cli(
        "fit-heads",
        "--input_dir",
        tmp_path / "erm",
        "--output_dir",
        tmp_path / "heads",
        "--n_hparams",
        2,
    )
    assert "a later job in their folder overwrote" in report.err
    assert {result.job.hparams_seed for result in jobs_in(tmp_path / "heads")} == {1}


@pytest.mark.slow
def test_more_draws_add_only_the_new_ones_to_the_same_row(tmp_path):
    spec, sweep = tmp_path / "spec.toml", tmp_path / "sweep"
    text = 'datasets = ["DebugDigits"]\nalgorithms = ["DARE"]\nsteps = 3\nn_trials = 1\n'
    text += 'output_dir = "sweep"\n'
    for count in (1, 2):
        stock.sweep(sweep, draws=[count - 1])
        spec.write_text(f"{text}n_hparams = {count}")
        command = ["fit-heads", "--input_dir", sweep, "--output_dir", sweep, "--algorithms", "DARE"]
        assert "Fitted 4 new" in cli(*command, "--n_hparams", count).out
        assert f"({4 * count} of {4 * count} runs are done)" in cli("launch", spec, "--dry_run").out
    rows = table("collect", "--input_dir", sweep, "--selection", "oracle")
    assert {(row["algorithm"], row["n_draws"]) for row in rows} == {("ERM", "2"), ("DARE", "2")}


@pytest.mark.parametrize("recorded", [True, False])
@pytest.mark.slow
def test_spawrious_files_in_another_order_are_refused(
    tmp_path, tiny_backbone, monkeypatch, recorded
):
    random = np.random.RandomState(0)
    places = ["desert", "jungle", "dirt", "snow", "beach"]
    for group, place, dog in product("01", places, ["bulldog", "corgi", "dachshund", "labrador"]):
        (folder := tmp_path / "spawrious224" / group / place / dog).mkdir(parents=True)
        for number in range(10):
            Image.new("RGB", (4, 4), tuple(random.randint(256, size=3))).save(
                folder / f"{number}.png"
            )
    job, listdir = tmp_path / "erm" / "job", os.listdir
    monkeypatch.setattr(os, "listdir", lambda path: sorted(listdir(path)))
    if not recorded:
        monkeypatch.setattr("dare_domainbed.host.patches.datasets.note_in_records", lambda *_: None)
    stock.train(
        job,
        "ERM",
        "SpawriousO2O_easy",
        {**tiny_backbone, "lr": 0.03},
        data_dir=tmp_path / "spawrious224",
        steps=8,
    )
    heads = fit(job)
    monkeypatch.setattr(os, "listdir", lambda path: sorted(listdir(path), reverse=True))
    assert "listed in another order" in refusal(
        "fit-heads", "--input_dir", job.parent, "--output_dir", heads
    )


@pytest.mark.parametrize(
    ("moved", "refused"), [([1, -1], False), ([2, -2], False), ([6, -6], True)]
)
def test_rows_that_rounding_flips_are_not_taken_for_reordered_files(
    digits_sweep, monkeypatch, moved, refused
):
    monkeypatch.setattr(checkpoint, "listing_order", lambda dataset: "some order")
    monkeypatch.setattr(checkpoint.CheckpointSource, "_surplus", lambda *_: [(0, moved, 3000)])
    source = checkpoint.CheckpointSource(next(jobs_in(digits_sweep)), None, FeatureCache())
    with pytest.raises(UserError, match="another order") if refused else nullcontext():
        assert len(source.load().y) == 1797
