"""Heads on any algorithm's backbone, judged by the accuracies that its own job recorded."""

import re
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

from dare_domainbed import load_model
from dare_domainbed.data import digits
from dare_domainbed.errors import UserError
from dare_domainbed.evaluation.predictions import Predictions
from dare_domainbed.host import declarations, modules
from dare_domainbed.patching import swapped
from dare_domainbed.sources.checkpoint import CheckpointSource
from dare_domainbed.store.features import FeatureCache
from dare_domainbed.store.results import read_finished
from support import stock
from support.commands import REPOSITORY, cli, leaderboard, refusal

pytestmark = pytest.mark.domainbed
REFUSED = {"ARM": "depends on the rest of the batch", "MTL": "changes from call to call"}
SMALL = {"batch_size": 8, "d_steps_per_g": 1, "linear_steps": 0}


def stock_algorithms():
    try:
        return declarations.builtin_algorithms()
    except UserError:
        return ["ERM"]  # The test then skips.


def own_head_repeats_the_record(folder):
    result = read_finished(folder)
    source = CheckpointSource(result, None, FeatureCache())
    for env, split in enumerate(result.job.holdout(source.features.domain).splits):
        predictions = Predictions.of(source.own_head, source.features.take(split.in_rows))
        assert predictions.accuracy() == pytest.approx(result.last.accuracy(env, "in"), abs=1e-9)
    assert len(np.unique(predictions.logits.round(4))) > 10  # No constant would pass as well.
    return source


@pytest.fixture
def few_digits(monkeypatch):
    monkeypatch.setattr(
        digits,
        "rotated_digits",
        partial(list, [(x[:60], y[:60]) for x, y in digits.rotated_digits()]),
    )


@pytest.mark.parametrize("name", stock_algorithms())
def test_each_algorithm_repeats_its_record_or_is_refused_by_name(
    tmp_path, name, few_digits, monkeypatch
):
    if name == "Fishr":  # Its penalty needs a version of backpack that predates this torch.
        monkeypatch.setattr(algorithms := modules.load("algorithms"), "backpack", True)
        monkeypatch.setattr(algorithms, "extend", lambda module: module, raising=False)
        monkeypatch.setattr(algorithms.Fishr, "compute_fishr_penalty", lambda *_: torch.zeros(()))
    with swapped(torch.Tensor, "cuda", lambda tensor, *_: tensor):  # TRM and RDM assume a GPU.
        stock.train(tmp_path, name, hparams=SMALL)
    if name in REFUSED:
        with pytest.raises(UserError, match=f"on {name}: .*{REFUSED[name]}"):
            own_head_repeats_the_record(tmp_path)
    else:
        own_head_repeats_the_record(tmp_path)
    listed = rf"^\| {'Refused' if name in REFUSED else 'Served'} \|.*\b{name}\b"
    assert re.search(listed, (REPOSITORY / "docs/reference/sources.md").read_text(), re.MULTILINE)


def test_erm_plus_plus_gives_its_moving_average_and_exports_it(tmp_path, monkeypatch):
    averaging = modules.load("lib.misc").ErmPlusPlusMovingAvg
    real = averaging.__init__

    def average_from_the_start(self, network):
        real(self, network)
        self.sma_start_iter = 1

    monkeypatch.setattr(averaging, "__init__", average_from_the_start)
    job = stock.train(tmp_path / "job", "ERMPlusPlus", hparams=SMALL, steps=10)
    source, algorithm = own_head_repeats_the_record(tmp_path / "job"), job["algorithm"]
    assert not np.allclose(source.own_head.weight, algorithm.classifier.weight.detach())
    cli("export", tmp_path / "job", "--output", tmp_path / "model")
    images = job["dataset"][0].tensors[0]
    torch.testing.assert_close(load_model(tmp_path / "model")(images), algorithm.predict(images))


def test_a_users_own_algorithm_with_a_step_between_network_and_head(
    tmp_path, monkeypatch, few_digits
):
    algorithms = modules.load("algorithms")

    class Mine(algorithms.ERM):
        def predict(self, x):
            return self.classifier(5 * nn.functional.normalize(self.featurizer(x)))

    monkeypatch.setattr(algorithms, "Mine", Mine, raising=False)
    stock.train(tmp_path, "Mine")
    features = own_head_repeats_the_record(tmp_path).features
    np.testing.assert_allclose(np.linalg.norm(features.X, axis=1), 5, rtol=1e-5)


def test_jobs_that_are_passed_over_or_refused_are_named(tmp_path, few_digits):
    for name in ("ERM", "CORAL", "MTL"):
        stock.train(tmp_path / "jobs" / name, name)
    command = [
        "fit-heads",
        "--input_dir",
        tmp_path / "jobs",
        "--output_dir",
        tmp_path / "heads",
        "--n_hparams",
        1,
    ]
    assert "passed over: 1 of CORAL, 1 of MTL" in cli(*command).err
    assert "no finished IRM job" in refusal(*command, "--backbones", "IRM")
    assert "cannot be fitted on MTL" in refusal(*command, "--backbones", "CORAL", "MTL")
    assert {row for row, _ in leaderboard(tmp_path / "heads")} == {
        "DARE",
        "ERM-probe",
        "CORAL+DARE",
        "CORAL+ERM-probe",
    }
    (tmp_path / "spec.toml").write_text(
        'datasets = ["DebugDigits"]\nalgorithms = ["DARE"]\nbackbones = ["ARM"]'
    )
    assert "cannot be fitted on ARM" in refusal(
        "launch", tmp_path / "spec.toml", "--cluster", "local", "--output_dir", tmp_path
    )


def test_a_backbone_that_was_given_the_test_domains_inputs_is_refused(tmp_path, few_digits):
    stock.train(tmp_path / "job", "CORAL", task="domain_adaptation", uda_holdout_fraction=0.3)
    assert "has seen env 0" in refusal(
        "fit-heads", "--input_dir", tmp_path, "--output_dir", tmp_path, "--backbones", "CORAL"
    )
