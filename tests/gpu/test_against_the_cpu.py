"""A card's results, judged by the CPU's. With no card, the stand-in takes its place.

The tests at the end break the package, to show that each comparison can fail.
"""

import json
import re
from contextlib import redirect_stdout
from functools import cache, partial
from io import StringIO

import numpy as np
import pytest
import torch
from torch import Tensor
from torch.utils.data import TensorDataset

from dare_domainbed import DAREClassifier, DARERegressor, LinearProbe
from dare_domainbed.devices import resolve_device
from dare_domainbed.heads import adapter, registry
from dare_domainbed.host import modules
from dare_domainbed.host.training import wrapper
from dare_domainbed.host.training.resume import state
from dare_domainbed.host.training.resume.saving import Saving
from dare_domainbed.networks import extraction
from dare_domainbed.networks.timm_network import TimmFeaturizer
from dare_domainbed.networks.weights import TimmSource, load_checkpoint
from dare_domainbed.patching import swapped
from support import card, data, tables
from support.algorithms import few_digits
from support.card import on_card, on_cpu
from support.commands import cli

__all__ = ["few_digits"]
REGRESSOR = "DARERegressor"
# Errors of TF32's size move features by up to a quarter of this.
NEAR = 0.05
# The solver may stop anywhere within `tol`. With these, that moves an output by about a tenth of
# NEAR, and the fit still works in float32.
HPARAMS = {"head_l2": 0.1, "head_tol": 2e-5}


def on_a_card(test):
    device = "card" if card.is_real() else "stand_in"
    both = pytest.mark.parametrize("tf32", [False, True], ids=[device, f"{device}-tf32"])
    return pytest.mark.gpu(both(test))


def assert_near(found, expected, share):
    """Errors count against the spread of the rows, so a large common part cannot hide them."""
    found, expected = (np.asarray(one, float) for one in (found, expected))
    assert found.shape == expected.shape
    error = np.linalg.norm(found - expected) / np.linalg.norm(expected - expected.mean(0))
    assert error <= share, f"The results differ by {error:.2g} of their spread, not {share:g}."


def head_outputs(name, device):
    """The first domain has far fewer rows than features, and the last is the target."""
    X, y, domain = data.domains((45, 100, 100, 150), width=72, n_classes=4)
    random = np.random.default_rng(0)
    X = (X + random.normal(0, 1.5, X.shape) + random.normal(0, 3, (4, 72))[domain]).astype("f4")
    new, spec = domain == 3, registry.head_specs().get(name)
    head = spec.build(HPARAMS, device) if spec else DARERegressor(device=device)
    head.fit(X[~new], y[~new], domain[~new])
    heads = [head, head.adapt(X[new])] if hasattr(head, "adapt") else [head]
    return [one.predict_proba(X[new]) if spec else one.predict(X[new]) for one in heads]


@cache
def cpu_head_outputs(name):
    return head_outputs(name, "cpu")


@on_a_card
@pytest.mark.parametrize("name", [*registry.head_specs(), REGRESSOR])
def test_a_head(name, tf32):
    """The regressor has a closed form, in float64."""
    with on_card(tf32) as device:
        outputs = head_outputs(name, device)
    for found, expected in zip(outputs, cpu_head_outputs(name), strict=True):
        assert_near(found, expected, 1e-4 if name == REGRESSOR else NEAR)


@on_a_card
def test_dare_chooses_its_prior_and_its_unit_as_on_the_cpu(tf32):
    random = np.random.default_rng(0)
    y = (random.random(600) < 0.3).astype(int)
    X = 1e-4 * (random.normal(size=(600, 8)) + 0.3 * y[:, None]).astype(np.float32)
    expected = DAREClassifier().fit(X, y)
    with on_card(tf32) as device:
        head = DAREClassifier(device=device).fit(X, y)
    assert head.prior_ == expected.prior_ == "training"
    np.testing.assert_allclose(head.predict_proba(X), expected.predict_proba(X), atol=0.01)


def test_adapting_changes_more_than_the_comparison_allows():
    for name in (name for name, spec in registry.head_specs().items() if spec.adapts):
        with pytest.raises(AssertionError, match="differ"):
            assert_near(*cpu_head_outputs(name), NEAR)


def features(architecture):
    """The domains end in the middle of a card's batch."""
    random = torch.Generator().manual_seed(0)
    images = torch.randn(70, 3, 4, 4, generator=random).repeat_interleave(10, 2).repeat(1, 1, 1, 10)
    rows = images.split(40), torch.arange(70).split(40)
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        source = TimmSource(architecture)
        network = TimmFeaturizer(source, (3, 40, 40), input_size=32, dropout=0.5, pretrained=False)
    return extraction.extract(
        network, dict(enumerate(map(TensorDataset, *rows))), device=resolve_device("auto")
    )


@on_a_card
@pytest.mark.parametrize("architecture", ["test_resnet", "test_vit"])
def test_extraction(architecture, tf32):
    with on_cpu():
        expected = features(architecture)
    with on_card(tf32):
        found = features(architecture)
    assert_near(found.X, expected.X, NEAR if tf32 else 1e-3)
    assert (found.y == expected.y).all()
    assert (found.domain == expected.domain).all()


def fitted(folder, device, inputs, *flags):
    """Give the model, and any mean accuracy that `fit` says to expect."""
    model = folder / f"{device}.safetensors"
    printed = cli("fit", inputs, "--output", model, "--device", device, *flags).out
    return model, list(map(float, re.findall(r"Avg +\d+ +([\d.]+)", printed)))


def predicted(model, device, inputs, label):
    """Of two classes, give each row's probability of `label`."""
    output = model.with_suffix(f".{device}.csv")
    cli("predict", model, inputs, "--output", output, "--device", device)
    columns = tables.read(output)
    sure = np.array(columns["probability"], float)
    return np.where(np.array(columns["label"]) == label, sure, 1 - sure)


@on_a_card
def test_fit_and_predict_on_a_table(tmp_path, tf32):
    columns = tables.mixed((80, 60))
    columns["label"] = np.where(columns["label"] == "ant", "ant", "other")
    known = tables.write(tmp_path / "known.csv", columns, slice(80))
    new, results = tables.write(tmp_path / "new.csv", columns, slice(80, None)), []
    for place in (on_card(tf32), on_cpu()):
        with place as device:
            results.append(predicted(fitted(tmp_path, device, known)[0], device, new, "ant"))
    assert_near(*results, NEAR)


@on_a_card
def test_fit_and_predict_on_images(tmp_path, tiny_backbone, tf32):
    """The head is not the default, whose folds follow the last bits of the features."""
    known = data.image_folder(tmp_path / "known", "ab", each=10)
    new = data.image_folder(tmp_path / "new", "c", each=10, seed=1)
    hparams = json.dumps({"timm_input_size": 32, "head_l2": 3, "head_normalize": True})
    flags = "--pretrained", tiny_backbone["timm_backbone"], "--head", "ERM-probe"
    with on_cpu() as device:
        of_cpu, accuracies = fitted(tmp_path, device, known, *flags, "--hparams", hparams)
        expected = predicted(of_cpu, device, new, "cat")
    with on_card(tf32) as device:
        of_card, found = fitted(tmp_path, device, known, *flags, "--hparams", hparams)
    assert len(found) == 1
    np.testing.assert_allclose(found, accuracies, atol=3)
    with on_card(tf32) as device:
        assert_near(predicted(of_card, device, new, "cat"), expected, NEAR)
    with on_cpu() as device:
        assert_near(predicted(of_card, device, new, "cat"), expected, NEAR)


class Stopped(BaseException):
    pass


def trained(folder, algorithm, stop=False):
    """Give each checkpoint's loss, and the last weights. With `stop`, go on from step 2."""
    hparams = {"batch_size": 8, **({"probe_l2": 0.01} if algorithm == "LP-FT" else {})}
    words = ["--output_dir", str(folder), "--algorithm", algorithm, "--dataset", "DebugDigits"]
    words += ["--steps", "7", "--checkpoint_freq", "2", "--hparams", json.dumps(hparams)]
    modules.load("datasets")
    save = Saving.save

    def save_and_stop(saving, step):
        save(saving, step)
        if step == 2:
            raise Stopped

    with redirect_stdout(StringIO()) as out:
        if stop:
            with swapped(Saving, "save", save_and_stop), pytest.raises(Stopped):
                wrapper.train(["resume"], words)
        wrapper.train(["resume"], words)
    assert ("Going on from the save at step 2." in out.getvalue()) == stop
    records = list(map(json.loads, (folder / "results.jsonl").read_text().splitlines()))
    assert [record["step"] for record in records] == [0, 2, 4, 6]
    return [record["loss"] for record in records], load_checkpoint(folder / "model.pkl")[
        "model_dict"
    ]


@on_a_card
@pytest.mark.domainbed
@pytest.mark.usefixtures("few_digits")
@pytest.mark.filterwarnings("error:This job")
@pytest.mark.parametrize("algorithm", ["DARE", "LP-FT", "Noisy"])
def test_a_resumed_job(tmp_path, monkeypatch, algorithm, tf32):
    """DARE trains as ERM does, and also fits a head at each checkpoint."""
    algorithms = modules.load("algorithms")
    noisy = type("Noisy", (card.Noisy, algorithms.ERM), {})
    monkeypatch.setattr(algorithms, "Noisy", noisy, raising=False)
    with on_card(tf32):
        losses, weights = trained(tmp_path / "resumed", algorithm, stop=True)
        judges = [(*trained(tmp_path / "unbroken", algorithm), 0.005)]
    if algorithm != "Noisy":  # The CPU draws other random numbers.
        with on_cpu():
            judges.append((*trained(tmp_path / "cpu", algorithm), NEAR))
    for their_losses, their_weights, share in judges:
        np.testing.assert_allclose(losses, their_losses, rtol=share, atol=share / 10)
        assert_near(weights["classifier.weight"], their_weights["classifier.weight"], share)
        if algorithm == "DARE":  # Adam magnifies rounding, and a head on so few rows does again.
            assert_near(weights["head_weight"], their_weights["head_weight"], 10 * share)


@pytest.fixture
def _stand_in(monkeypatch):
    monkeypatch.setattr(card, "is_real", lambda: False)


broken = pytest.mark.usefixtures("_stand_in")


@broken
def test_a_heads_tensor_on_the_wrong_device_is_caught(monkeypatch):
    monkeypatch.setattr(Tensor, "new_zeros", lambda x, *size: torch.zeros(*size, dtype=x.dtype))
    with pytest.raises(RuntimeError, match="two devices"):
        test_a_head("ERM-probe", tf32=False)


@broken
def test_a_head_that_stays_on_the_cpu_is_caught(monkeypatch):
    monkeypatch.setattr(adapter, "configure", lambda head, device, seed: None)
    with pytest.raises(AssertionError, match="computed nothing"):
        test_a_head("ERM-probe", tf32=False)


@broken
def test_a_head_of_wrong_rows_is_caught(monkeypatch):
    """One of the rows' 72 columns is lost on its way to the card."""
    cpu_head_outputs("ERM-probe")
    fit = LinearProbe.fit
    monkeypatch.setattr(
        LinearProbe, "fit", lambda head, X, *rest: fit(head, X * (np.arange(72) > 0), *rest)
    )
    with pytest.raises(AssertionError, match="differ"):
        test_a_head("ERM-probe", tf32=True)


@broken
def test_a_networks_tensor_on_the_wrong_device_is_caught(monkeypatch):
    """A tensor that is no buffer does not move with its module."""
    monkeypatch.setattr(TimmFeaturizer, "register_buffer", torch.nn.Module.__setattr__)
    with pytest.raises(RuntimeError, match="two devices"):
        test_extraction("test_resnet", tf32=False)


@broken
def test_features_that_stay_on_the_card_are_caught(monkeypatch):
    monkeypatch.setattr(extraction, "as_rows", Tensor.numpy)
    with pytest.raises(TypeError, match="NumPy"):
        test_extraction("test_resnet", tf32=False)


def _without_the_cards_generator(of_python, of_numpy, on_cpu, _, real=state._set_random_state):
    real(of_python, of_numpy, on_cpu, None)


@broken
@pytest.mark.domainbed
@pytest.mark.usefixtures("few_digits")
@pytest.mark.parametrize(
    ("fault", "error", "said"),
    [
        ((torch, "load", partial(torch.load, map_location="cpu")), RuntimeError, "two devices"),
        ((state, "_set_random_state", _without_the_cards_generator), AssertionError, "Not equal"),
    ],
    ids=["tensors on the CPU", "other random numbers"],
)
def test_a_wrong_resumption_is_caught(tmp_path, monkeypatch, fault, error, said):
    monkeypatch.setattr(*fault)
    with pytest.raises(error, match=said):
        test_a_resumed_job(tmp_path, monkeypatch, "Noisy", tf32=True)
