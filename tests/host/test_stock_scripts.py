"""The plugin inside DomainBed's own scripts."""

import json
import os
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from dare_domainbed import DAREClassifier, load_model
from dare_domainbed.data import digits
from dare_domainbed.data.splits import seed_hash, split_domains
from dare_domainbed.errors import UserError
from dare_domainbed.heads import registry
from dare_domainbed.host import checkout, modules
from dare_domainbed.networks.small import DigitsNetwork
from dare_domainbed.networks.weights import load_checkpoint
from support import data, stock
from support.commands import cli, python, records

pytestmark = pytest.mark.domainbed


def weights(folder):
    return load_checkpoint(folder / "model.pkl")["model_dict"]


def equal(a, b):
    return all(torch.equal(a[name], b[name]) for name in a)


@pytest.mark.slow
def test_the_stock_sweep_and_the_stock_collector_give_both_rows(tmp_path, tiny_backbone):
    images = data.image_folder(tmp_path / "images", "ab", ["ant", "bee", "cow"], each=10)
    os.environ["DARE_DOMAINBED_DATASETS"] = f"Bugs={images}"
    os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    code = stock.checkout_files()
    python(
        *("-m", "domainbed.scripts.sweep", "launch", "--algorithms", "DARE", "ERM-probe"),
        *("--datasets", "Bugs", "--data_dir", ".", "--output_dir", "out", "--steps", 10),
        *("--n_trials", 1, "--n_hparams", 1, "--single_test_envs", "--skip_confirmation"),
        *("--command_launcher", "local", "--hparams", json.dumps(tiny_backbone)),
        cwd=tmp_path,
    )
    printed = python("-m", "domainbed.scripts.collect_results", "--input_dir", "out", cwd=tmp_path)
    tables = stock.parse_tables(printed.out)
    for algorithm in ("DARE", "ERM-probe"):
        cells = tables["training-domain validation set", "Bugs", algorithm]
        assert len(cells) == 3
        assert all(float(cell.split()[0]) > 50 for cell in cells)
    assert stock.checkout_files() == code != {}


@pytest.mark.parametrize("backbone", ["digits", "timm"])
@pytest.mark.slow
def test_dare_and_erm_end_with_the_same_backbone(tmp_path, tiny_backbone, backbone):
    extra = {**tiny_backbone, "resnet_dropout": 0.5} if backbone == "timm" else None
    for name, algorithm, seed in [("erm", "ERM", 1), ("dare", "DARE", 1), ("other", "DARE", 2)]:
        stock.train(
            tmp_path / name, algorithm, hparams=extra, seed=seed, steps=7, checkpoint_freq=2
        )
    assert equal(weights(tmp_path / "erm"), weights(tmp_path / "dare"))
    assert not equal(weights(tmp_path / "erm"), weights(tmp_path / "other"))


@pytest.mark.parametrize("algorithm", ["DARE", "Ensemble-probe"])
def test_the_test_domain_changes_nothing_that_is_fitted(tmp_path, monkeypatch, algorithm):
    real = digits.rotated_digits()

    def fitted(spoiled_env):
        domains = [
            (1 - x, (y + 1) % 10) if e == spoiled_env else (x, y) for e, (x, y) in enumerate(real)
        ]
        monkeypatch.setattr(digits, "rotated_digits", lambda: domains)
        stock.train(tmp_path / str(spoiled_env), algorithm, test_envs=2, checkpoint_freq=1)
        return weights(tmp_path / str(spoiled_env))

    clean = fitted(None)
    assert equal(clean, fitted(2))
    assert not torch.equal(clean["head_weight"], fitted(1)["head_weight"])


def build(algorithm="DARE", **overrides):
    drawn = modules.load("hparams_registry").default_hparams(algorithm, "DebugDigits")
    cls = modules.load("algorithms").get_algorithm_class(algorithm)
    return cls(digits.INPUT_SHAPE, 10, 3, {**drawn, **overrides})


@pytest.mark.parametrize(
    "flags",
    [
        {"test_envs": 0},
        {"test_envs": [1, 3]},
        {"test_envs": 2, "task": "domain_adaptation", "uda_holdout_fraction": 0.3},
    ],
    ids=str,
)
def test_the_head_is_dare_on_every_row_of_the_training_in_splits(tmp_path, flags):
    job = stock.train(tmp_path, "DARE", hparams={"head_tol": 1e-7, "batch_size": 4}, **flags)
    algorithm, held_out = job["algorithm"].eval(), job["args"].test_envs
    splits = [rows for env, (rows, _) in enumerate(job["in_splits"]) if env not in held_out]
    x, y = (torch.stack([rows[n][i] for rows in splits for n in range(len(rows))]) for i in (0, 1))
    domain = np.repeat(range(len(splits)), list(map(len, splits)))
    unseen, labels = job["dataset"][held_out[0]][job["out_splits"][held_out[0]][0].keys]
    with torch.no_grad():
        head = DAREClassifier(tol=1e-7).fit(algorithm.featurizer(x), y, domain)
        expected = head.decision_function(algorithm.featurizer(unseen))
        np.testing.assert_allclose(algorithm.predict(unseen), expected, atol=2e-2)
    recorded = job["results"][f"env{held_out[0]}_out_acc"]
    assert recorded == pytest.approx(np.mean(expected.argmax(1) == labels.numpy()))
    assert job["results"]["args"]["dare_fit"]["rows"] == len(y)


def images_through_the_network(monkeypatch, *arguments, **flags):
    counts, forward = [], DigitsNetwork.forward
    with monkeypatch.context() as patch:
        patch.setattr(DigitsNetwork, "forward", lambda s, x: counts.append(len(x)) or forward(s, x))
        stock.train(*arguments, **flags)
    return sum(counts)


def test_a_head_costs_no_further_pass_over_the_images(tmp_path, monkeypatch):
    erm, dare = (
        images_through_the_network(monkeypatch, tmp_path / name, name, test_envs=1)
        for name in ("ERM", "DARE")
    )
    assert dare == erm > 2 * 1797


@pytest.mark.slow
@pytest.mark.parametrize("more", [{}, {"loader_workers": 1}, {"head_store_size": 6}], ids=str)
def test_augmentation_leaves_the_backbone_erms_too(tmp_path, tiny_backbone, more):
    data.image_folder(tmp_path / "PACS", data.PACS_DOMAINS, each=3)
    for name in ("ERM", "DARE"):
        flags = {"data_dir": tmp_path, "test_envs": 1, "steps": 4, "checkpoint_freq": 1}
        job = stock.train(tmp_path / name, name, "PACS", {**tiny_backbone, **more}, **flags)
        rows = job["results"]["args"].get("dare_fit", {}).get("rows")
        job["save_checkpoint"].__globals__.clear()  # This stops its loaders' workers at once.
    assert equal(weights(tmp_path / "ERM"), weights(tmp_path / "DARE"))
    assert rows == more.get("head_store_size", 15)


def test_batches_from_no_loader_of_domainbeds_are_refused():
    with pytest.raises(UserError, match="cannot find its training rows"):
        build().update([(torch.randn(5, 1, 28, 28), torch.arange(5))] * 3)


def test_a_checkpoint_with_random_hparams_round_trips(tmp_path):
    job = stock.train(tmp_path / "dare", "DARE", hparams_seed=1, steps=20)
    stock.train(tmp_path / "erm", "ERM", hparams_seed=1)
    saved = load_checkpoint(tmp_path / "dare" / "model.pkl")
    reloaded = build(**saved["model_hparams"])
    reloaded.load_state_dict(saved["model_dict"])
    x = job["dataset"][0].tensors[0]
    assert torch.equal(reloaded.eval().predict(x), job["algorithm"].eval().predict(x))
    sizes = [(tmp_path / name / "model.pkl").stat().st_size for name in ("dare", "erm")]
    assert sizes[0] < sizes[1] + 20_000


@pytest.mark.parametrize(
    ("algorithm", "hparams"), [("Ensemble-probe", None), ("DARE", {"head_normalize": True})]
)
def test_a_head_that_normalizes_is_saved_and_exported_whole(tmp_path, algorithm, hparams):
    job = stock.train(tmp_path / "job", algorithm, hparams=hparams, steps=20)
    saved, x = load_checkpoint(tmp_path / "job" / "model.pkl"), job["dataset"][0].tensors[0]
    assert saved["model_dict"]["head_normalizer" if hparams else "head_map_rooted"].all()
    reloaded = build(algorithm, **saved["model_hparams"])
    reloaded.load_state_dict(saved["model_dict"])
    expected = job["algorithm"].eval().predict(x)
    assert torch.equal(reloaded.eval().predict(x), expected)
    assert job["results"]["env1_out_acc"] > 0.7
    cli(
        "export",
        tmp_path / "job",
        "--checkpoint",
        tmp_path / "job" / "model.pkl",
        "--output",
        tmp_path / "model.safetensors",
    )
    exported = load_model(tmp_path / "model.safetensors")(x)
    torch.testing.assert_close(exported, expected, atol=1e-5 if hparams else 2e-3, rtol=1e-5)


@pytest.mark.slow
def test_other_algorithms_are_bit_for_bit_the_same_without_the_plugin(tmp_path):
    words = ["--dataset", "Debug28", "--algorithm", "CORAL", "--steps", 2, "--hparams_seed", 1]
    words += ["--hparams", '{"batch_size": 4}']
    for autoload in "01":
        os.environ["DARE_DOMAINBED_AUTOLOAD"] = autoload
        output = tmp_path / autoload / "job"
        python("-m", "domainbed.scripts.train", *words, "--output_dir", output, cwd=checkout.root())
    assert records(tmp_path / "0") == records(tmp_path / "1")
    assert equal(weights(tmp_path / "0" / "job"), weights(tmp_path / "1" / "job"))


def test_the_opt_in_hparams_serve_another_algorithm(tmp_path, tiny_backbone):
    data.image_folder(tmp_path / "PACS", data.PACS_DOMAINS)
    job = stock.train(tmp_path / "job", "CORAL", "PACS", tiny_backbone, data_dir=tmp_path)
    assert job["dataset"].N_WORKERS == 0
    assert job["dataset"][0][0][0].shape == job["dataset"][1][0][0].shape == (3, 32, 32)
    assert job["algorithm"].featurizer.network.pretrained_cfg["architecture"] == "test_resnet"


def test_a_domain_smaller_than_a_batch_trains_rather_than_hangs(tmp_path):
    job = stock.train(tmp_path, hparams={"batch_size": 400}, steps=1)
    assert [len(y) for _, y in job["minibatches_device"]] == [400] * 3


def test_shifted_labels_in_a_stock_job_are_refused(tmp_path, tiny_backbone):
    data.image_folder(tmp_path / "PACS", data.PACS_DOMAINS[1:])
    data.image_folder(tmp_path / "PACS", data.PACS_DOMAINS[:1], ["dog"])
    with pytest.raises(UserError, match="labels do not match"):
        stock.train(tmp_path / "job", "ERM", "PACS", tiny_backbone, data_dir=tmp_path, steps=1)


@pytest.mark.parametrize(
    ("algorithm", "overrides", "said"),
    [
        ("DARE", {"dare_shrinkge": 0.2}, "Did you mean 'dare_shrinkage'.*Valid: .*head_l2"),
        ("ERM", {"timm_model": "resnet18"}, "Valid: .*timm_backbone"),
        ("ERM-probe", {"head_lr": 1}, "Did you mean 'head_l2'"),
        ("ERMProbe", {"nonlinear_classifier": True}, "linear head"),
        ("DARE", {"dare_shrinkage": 2}, "dare_shrinkage must be"),
        ("ERM", {"loader_workers": -1}, "loader_workers must be"),
        ("ERM", {"timm_backbone": "resnet18.typo"}, "resnet18.a1_in1k"),
        ("ERM", {"timm_backbone": "gone.safetensors"}, "does not exist"),
        ("DARE-JIT", {}, "fit-heads"),
    ],
)
def test_a_mistake_is_refused_before_training(tmp_path, algorithm, overrides, said):
    with pytest.raises(UserError, match=said):
        stock.train(tmp_path, algorithm, hparams=overrides)
    assert not (tmp_path / "results.jsonl").exists()


def test_another_heads_hparam_gets_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="IRM-probe ignores head_domain_weighting"):
        stock.train(tmp_path, "IRM-probe", hparams={"head_domain_weighting": "pooled"}, steps=1)


@pytest.mark.parametrize("backbone", ["digits", "timm"])
@pytest.mark.slow
def test_urm_bounds_the_features_of_our_networks(tmp_path, tiny_backbone, backbone):
    job = stock.train(tmp_path, "URM", hparams=tiny_backbone if backbone == "timm" else None)
    assert job["algorithm"].featurizer(1e3 * torch.randn(4, 1, 28, 28)).abs().max() <= 1


@pytest.mark.parametrize("algorithm", ["DARE", "ERM-probe", "IRM-probe", "GroupDRO-probe"])
@pytest.mark.parametrize("draw", [0, 3])
@pytest.mark.slow
def test_both_routes_draw_the_same_head_on_erms_backbone_hparams(tmp_path, algorithm, draw):
    job = stock.train(tmp_path, algorithm, hparams_seed=draw, trial_seed=2, steps=30)
    theirs = modules.load("hparams_registry")
    erm = theirs.random_hparams("ERM", "DebugDigits", seed_hash(draw, 2))
    erm = erm if draw else theirs.default_hparams("ERM", "DebugDigits")
    assert (
        job["hparams"].items() >= {**erm, **registry.head_spec(algorithm).of_draw(draw, 2)}.items()
    )
    assert job["results"]["env1_in_acc"] > 0.5


def test_our_splits_are_the_training_scripts(tmp_path):
    flags = {"trial_seed": 3, "holdout_fraction": 0.3, "uda_holdout_fraction": 0.25}
    job = stock.train(tmp_path, test_envs=[1, 2], steps=1, **flags)
    envs = list(job["dataset"])
    images = torch.cat([env.tensors[0] for env in envs])
    domain = np.repeat(range(4), list(map(len, envs)))
    for env, split in enumerate(split_domains(domain, 3, 0.3, [1, 2], 0.25)):
        for rows, variable in ((split.in_rows, "in_splits"), (split.out_rows, "out_splits")):
            theirs = job[variable][env][0]
            assert torch.equal(
                images[rows], torch.stack([theirs[i][0] for i in range(len(theirs))])
            )
    assert seed_hash("PACS", [0, 1], 5) == job["misc"].seed_hash("PACS", [0, 1], 5)


def test_no_digit_is_in_two_domains(monkeypatch):
    monkeypatch.setattr(digits, "ANGLES", (0, 0, 0, 0))
    images = np.concatenate([x for x, _ in digits.rotated_digits()])
    assert len(np.unique(images, axis=0)) == len(images) == 1797


@pytest.mark.pacs
@pytest.mark.slow
def test_dare_is_well_above_chance_on_real_images(tmp_path):
    small = {"timm_backbone": "resnet18.a1_in1k", "timm_input_size": 128, "loader_workers": 0}
    stock.train(tmp_path, "DARE", "PACS", small, data_dir=data.REAL, test_envs=2, steps=2)
    last = json.loads((tmp_path / "results.jsonl").read_text().splitlines()[-1])
    assert last["env2_in_acc"] > 0.45


def test_batches_from_a_worker_leave_no_files_open():
    """With 1,024 allowed, as is usual, a job would stop after a few hundred steps."""
    modules.load("datasets")
    rows = [(torch.zeros(1), 0)] * 4
    batches = iter(modules.load("lib.fast_data_loader").InfiniteDataLoader(rows, None, 2, 1))
    next(batches)
    before = len(os.listdir("/dev/fd"))
    for _ in range(50):
        next(batches)
    assert len(os.listdir("/dev/fd")) < before + 10
