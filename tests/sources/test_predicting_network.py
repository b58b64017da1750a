"""Heads and exports take the network that a trained algorithm's `predict` used, or refuse."""

import copy

import numpy as np
import pytest
import torch
from torch.optim.swa_utils import AveragedModel

from dare_domainbed import export, load_model, load_predictions
from dare_domainbed.errors import UserError
from dare_domainbed.host import modules
from dare_domainbed.host.backbones.unsaved_state import unsaved_state
from dare_domainbed.sources.averaged import AveragedSource
from dare_domainbed.store.features import FeatureCache
from dare_domainbed.store.results import read_finished
from support import stock
from support.commands import cli, refusal

pytestmark = pytest.mark.domainbed


def lag_behind(mean, live):
    for old, new in zip(mean.state_dict().values(), live.state_dict().values(), strict=True):
        if old.is_floating_point():
            old.lerp_(new, 0.1)


class Base:
    """Mixed in ahead of ERM, it trains `network` whatever `predict` does."""

    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.set_up()

    def update(self, minibatches, unlabeled=None):
        x, y = map(torch.cat, zip(*minibatches, strict=True))
        self.optimizer.zero_grad()
        torch.nn.functional.cross_entropy(self.network(x), y).backward()
        self.optimizer.step()
        self.after_step()
        return {}


class LateCopy(Base):
    def set_up(self):
        self.mean = None

    def after_step(self):
        self.mean = self.mean or copy.deepcopy(self.network)
        lag_behind(self.mean, self.network)

    def predict(self, x):
        return (self.mean or self.network)(x)


class TorchAverage(Base):
    def set_up(self):
        pass

    def after_step(self):
        if not hasattr(self, "swa"):
            self.swa = AveragedModel(self.network, use_buffers=True)
        self.swa.update_parameters(self.network)

    def predict(self, x):
        return getattr(self, "swa", self.network)(x)


class Counter(Base):
    start = 5

    def set_up(self):
        self.mean = copy.deepcopy(self.network)
        self.steps = 0

    def after_step(self):
        self.steps += 1
        lag_behind(self.mean, self.network)

    @property
    def has_begun(self):
        return self.steps > self.start

    def predict(self, x):
        return self.mean(x) if self.has_begun else self.network(x)


class CounterNotReached(Counter):
    start = 1000


class CounterInABuffer(Counter):
    def set_up(self):
        self.mean = copy.deepcopy(self.network)
        self.register_buffer("steps", torch.tensor(0))


class Flag(Counter):
    def set_up(self):
        self.mean = copy.deepcopy(self.network)
        self.averaging = False

    def after_step(self):
        self.averaging = True
        lag_behind(self.mean, self.network)

    def predict(self, x):
        return self.mean(x) if self.averaging else self.network(x)


class HiddenCopy(Base):
    def set_up(self):
        self.means = []

    def after_step(self):
        if not self.means:
            self.means.append(copy.deepcopy(self.network).eval())
        lag_behind(self.means[0], self.network)

    def predict(self, x):
        return (self.means[0] if self.means else self.network)(x)


class Temperature(Base):
    def set_up(self):
        self.temperature = 1.0

    def after_step(self):
        self.temperature *= 0.99

    def predict(self, x):
        return self.classifier(self.featurizer(x) / self.temperature)


class AlikeInAccuracy(Counter):
    """Its two networks name the same classes, with other probabilities."""

    def after_step(self):
        self.steps += 1
        self.mean.load_state_dict(self.network.state_dict())
        for tensor in self.mean[1].state_dict().values():
            tensor.mul_(2)


def train(mixin, folder, monkeypatch, **flags):
    algorithms = modules.load("algorithms")
    monkeypatch.setattr(algorithms, "Mine", type("Mine", (mixin, algorithms.ERM), {}), False)
    hparams = {"batch_size": 8, "loader_workers": 0}
    return stock.train(folder, "Mine", hparams=hparams, **{"steps": 15, **flags})


def fit_heads(sweep):
    flags = ["--backbones", "Mine", "--algorithms", "ERM-probe", "--n_hparams", 1]
    return ["fit-heads", "--input_dir", sweep, "--output_dir", sweep, *flags]


@pytest.mark.parametrize(
    "mixin", [LateCopy, TorchAverage, Counter, CounterNotReached, CounterInABuffer, Flag]
)
def test_the_export_and_the_heads_have_the_network_that_predicted(tmp_path, monkeypatch, mixin):
    job = train(mixin, tmp_path / "job", monkeypatch)
    algorithm, images = job["algorithm"].eval(), job["dataset"][0].tensors[0]
    expected = algorithm.predict(images)
    assert torch.allclose(algorithm.network(images), expected) == (mixin is CounterNotReached)
    export(tmp_path / "job", output=tmp_path / "own", checkpoint=tmp_path / "job" / "model.pkl")
    torch.testing.assert_close(load_model(tmp_path / "own")(images), expected)

    cli(*fit_heads(tmp_path), "--backbone_step", "last")
    [head] = tmp_path.glob("*/head.safetensors")
    probe = export(head.parent, output=tmp_path / "probe").model
    features = load_model(tmp_path / "own").features(images)
    torch.testing.assert_close(probe.features(images), features)

    monkeypatch.undo()  # The algorithm is gone, as its plugin is from `collect`.
    found = load_predictions(tmp_path / "job")
    rows = [int(name.partition("/")[2]) for name in found.row_names[found.domain == 0]]
    np.testing.assert_allclose(found.logits[found.domain == 0], expected[rows].detach(), atol=1e-4)


@pytest.mark.parametrize(
    ("mixin", "cause"),
    [
        (HiddenCopy, "reads means, .* gives the recorded accuracies"),
        (Temperature, "reads temperature, .* depend on their values"),
        (AlikeInAccuracy, "reads steps, .* do not show which"),
    ],
)
def test_a_network_that_cannot_be_had_is_refused_by_its_cause(tmp_path, monkeypatch, mixin, cause):
    job = tmp_path / "job"
    train(mixin, job, monkeypatch)
    with pytest.raises(UserError, match=cause):
        export(job, output=tmp_path / "model", checkpoint=job / "model.pkl")
    assert not (tmp_path / "model").exists()
    assert "register_buffer" in refusal(*fit_heads(tmp_path), "--backbone_step", "last")


def test_the_mean_of_checkpoints_is_of_the_network_that_predicted(tmp_path, monkeypatch):
    train(Counter, tmp_path, monkeypatch, checkpoint_freq=7, save_model_every_checkpoint=[])
    saved = [torch.load(tmp_path / f"model_step{step}.pkl")["model_dict"] for step in (7, 14)]
    head = AveragedSource(read_finished(tmp_path), None, FeatureCache()).own_head
    expected = (saved[0]["mean.1.weight"] + saved[1]["mean.1.weight"]) / 2
    np.testing.assert_allclose(head.weight, expected, atol=1e-6)


def test_a_counter_that_predict_does_not_read_is_no_cause_for_doubt():
    class Counting(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.steps, self.scale, self.warm = 0, 2.0, False

        def update(self):
            self.steps += 1
            self.warm = self.steps * self.scale > 9

        def predict(self, x):
            return x * self.scale * self.warm

    assert list(map(str, unsaved_state(Counting()))) == ["warm"]
