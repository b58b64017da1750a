"""The fast loader in DomainBed's own training script, and in the extraction of features."""

import gc
import io
import json
import multiprocessing
import os
import signal
import sys
import time
from contextlib import redirect_stdout

import numpy as np
import pytest
import safetensors.numpy
import torch
from torch.utils.data import ConcatDataset

from dare_domainbed.errors import UserError
from dare_domainbed.host import modules
from dare_domainbed.host.image_files import image_files, rows_of
from dare_domainbed.host.job_data import DatasetSpec
from dare_domainbed.host.training import wrapper
from dare_domainbed.host.training.resume.saving import Saving
from dare_domainbed.loading import feed
from dare_domainbed.loading.budget import LIMIT_VARIABLE
from dare_domainbed.loading.recipes import UnknownData
from dare_domainbed.networks import extraction
from dare_domainbed.networks.weights import load_checkpoint
from support import data, photos, stock
from support.commands import cli

pytestmark = pytest.mark.domainbed


@pytest.fixture(scope="module")
def data_dir(tmp_path_factory):
    """Hold a PACS of colourful JPEG files, with 8 dogs and 3 cats in each domain."""
    folder = tmp_path_factory.mktemp("data")
    for size, domain in enumerate(data.PACS_DOMAINS, 40):
        photos.saved_blotches(folder / "PACS" / domain / "cat", 3, size, 150)
        photos.saved_blotches(folder / "PACS" / domain / "dog", 8, 150, size)
    return folder


@pytest.fixture
def fast(tiny_backbone):
    return {**tiny_backbone, "loader": "fast"}


def train(folder, data_dir, hparams, algorithm="ERM", **flags):
    return stock.train(folder, algorithm, "PACS", hparams, data_dir=data_dir, **flags)


def weights(folder):
    return load_checkpoint(folder / "model.pkl")["model_dict"]


def records(folder):
    return list(map(json.loads, (folder / "results.jsonl").read_text().splitlines()))


def accuracies(folder):
    return [{k: v for k, v in line.items() if k.endswith("_acc")} for line in records(folder)]


def assert_equal(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def forbid_stocks_reading(monkeypatch):
    folder_class = modules.load("datasets").ImageFolder
    monkeypatch.setattr(folder_class, "__getitem__", lambda *_: pytest.fail("Stock has read."))


def test_at_one_seed_dares_backbone_is_erms(tmp_path, data_dir, fast, monkeypatch):
    forbid_stocks_reading(monkeypatch)
    runs = {"erm": ("ERM", {}), "dare": ("DARE", {}), "capped": ("DARE", {"head_store_size": 18})}
    for name, (algorithm, more) in runs.items():
        hparams = {**fast, **more, "resnet_dropout": 0.5}
        train(tmp_path / name, data_dir, hparams, algorithm, checkpoint_freq=1)
    erm = weights(tmp_path / "erm")
    for name in ("dare", "capped"):
        dare = weights(tmp_path / name)
        assert dare["head_fitted"]
        assert_equal({key: dare[key] for key in erm}, erm)
        assert records(tmp_path / name)[-1]["args"]["loader"] == "fast"


def test_the_seed_decides_the_batches(tmp_path, data_dir, fast):
    scripts = [train(tmp_path / str(seed), data_dir, fast, steps=1, seed=seed) for seed in (0, 1)]
    first, second = (script["minibatches_device"][0][0] for script in scripts)
    assert first.shape == (4, 3, 32, 32)
    assert not torch.equal(first, second)


def test_splits_weights_and_the_test_domain_are_stocks(tmp_path, data_dir, fast, monkeypatch):
    hparams = {**fast, "class_balanced": True, "batch_size": 12}  # That is more than a domain has.
    flags = {"task": "domain_adaptation", "uda_holdout_fraction": 0.4, "steps": 1}
    theirs = train(tmp_path / "stock", data_dir, {**hparams, "loader": "stock"}, **flags)
    test_images = torch.cat([x for x, _ in theirs["eval_loaders"][0]])
    forbid_stocks_reading(monkeypatch)
    ours = train(tmp_path / "fast", data_dir, hparams, **flags)

    assert ours["eval_loader_names"] == theirs["eval_loader_names"]
    for name in ("in_splits", "out_splits", "uda_splits"):
        assert [split.keys for split, _ in ours[name]] == [split.keys for split, _ in theirs[name]]
        assert_equal([w for _, w in ours[name]], [w for _, w in theirs[name]])
    our_images = torch.cat([x for x, _ in ours["eval_loaders"][0]])
    assert_equal(our_images.unique(dim=0), test_images.unique(dim=0))
    unlabelled = torch.cat([x for x, _ in ours["eval_loaders"][-1]]).unique(dim=0)
    assert len(torch.cat([unlabelled, *ours["uda_device"]]).unique(dim=0)) == len(unlabelled)
    stream = iter(ours["train_loaders"][0])
    labels = torch.cat([next(stream)[1] for _ in range(40)])
    assert labels.float().mean() == pytest.approx(0.5, abs=0.08)  # Unweighted, it is about 0.73.


def test_lp_ft_starts_from_the_same_probe(tmp_path, data_dir, fast, monkeypatch):
    hparams = {**fast, "data_augmentation": False, "lr": 0}
    train(tmp_path / "stock", data_dir, {**hparams, "loader": "stock"}, "LP-FT", steps=1)
    forbid_stocks_reading(monkeypatch)
    train(tmp_path / "fast", data_dir, hparams, "LP-FT", steps=1)
    assert_equal(*(weights(tmp_path / name)["classifier.weight"] for name in ("stock", "fast")))


def test_one_pool_serves_every_loader_and_ends_with_the_job(tmp_path, data_dir, fast):
    before = set(multiprocessing.active_children())
    script = train(tmp_path, data_dir, {**fast, "loader_workers": 2}, "DARE", steps=1)
    assert len(set(multiprocessing.active_children()) - before) == 2
    assert script["train_loaders"][0].dare_fast.feed.reserved > 0  # That is for the head's fit.
    del script
    gc.collect()
    assert set(multiprocessing.active_children()) <= before


def wrapped(folder, data_dir, hparams, algorithm, options):
    words = ["--output_dir", folder, "--data_dir", data_dir, "--dataset", "PACS"]
    words += ["--algorithm", algorithm, "--hparams", json.dumps(hparams)]
    modules.load("datasets")
    with redirect_stdout(io.StringIO()) as printed:
        wrapper.train(options, [*map(str, words), "--steps", "7", "--checkpoint_freq", "2"])
    return printed.getvalue()


@pytest.mark.parametrize("algorithm", ["ERM", "DARE"])
def test_a_killed_job_resumes_exactly_with_other_workers_and_budget(
    tmp_path, data_dir, fast, algorithm
):
    def killed_at_step_4():
        save = Saving.save
        Saving.save = lambda self, step: (
            os.kill(os.getpid(), signal.SIGKILL) if step == 4 else save(self, step)
        )
        wrapped(tmp_path / "broken", data_dir, {**fast, "loader_workers": 2}, algorithm, ["resume"])

    train(tmp_path / "calm", data_dir, fast, algorithm, steps=7, checkpoint_freq=2)
    process = multiprocessing.get_context("fork").Process(target=killed_at_step_4)
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    os.environ[LIMIT_VARIABLE] = "0.0001"  # That is room for about ten images.
    hparams = {**fast, "loader_workers": 1}
    printed = wrapped(tmp_path / "broken", data_dir, hparams, algorithm, ["resume"])
    assert "Going on from the save at step 2." in printed
    assert_equal(weights(tmp_path / "broken"), weights(tmp_path / "calm"))
    assert accuracies(tmp_path / "broken") == accuracies(tmp_path / "calm")


def test_scoring_only_what_is_needed_changes_nothing_else(tmp_path, data_dir, fast):
    train(tmp_path / "all", data_dir, fast, steps=7, checkpoint_freq=2)
    wrapped(tmp_path / "needed", data_dir, fast, "ERM", ["needed"])
    assert_equal(weights(tmp_path / "needed"), weights(tmp_path / "all"))
    last = accuracies(tmp_path / "needed")[-1]
    assert last.items() < accuracies(tmp_path / "all")[-1].items()


def test_a_users_dataset_is_read_by_its_own_reader(tmp_path, fast):
    folder = data.image_folder(tmp_path / "mine", "ab", each=3)
    for seed, path in enumerate(folder.glob("a/*/*.png")):
        picture = photos.blotches(30, 30, seed)
        picture.putalpha(0)
        picture.save(path)
    os.environ["DARE_DOMAINBED_DATASETS"] = f"FastMine={folder}"
    DatasetSpec("FastMine", fast, None).build()
    script = stock.train(tmp_path / "job", "ERM", "FastMine", fast, steps=1)
    assert script["args"].loader == "fast"
    [(images, _)] = script["eval_loaders"][0]
    assert (images > 2).all()  # They are white, where ImageFolder would show the hidden colours.


def test_a_fast_jobs_features_are_stocks_and_its_augmented_passes_differ(
    tmp_path, data_dir, fast, monkeypatch
):
    hparams = {**fast, "loader_workers": 1}
    train(tmp_path / "job", data_dir, hparams, steps=1)
    flags = "--algorithms", "ERM-probe", "--n_hparams", 1, "--augmented_passes", 2
    with monkeypatch.context() as patches:
        forbid_stocks_reading(patches)
        cli("fit-heads", "--input_dir", tmp_path, "--output_dir", tmp_path, *flags)
    files = sorted((tmp_path / "_dare" / "features").glob("*.safetensors"))
    plain, first, second = (safetensors.numpy.load_file(file) for file in files)

    script = train(tmp_path / "again", data_dir, hparams, steps=1)
    dataset = DatasetSpec("PACS", hparams, data_dir).build()
    theirs = extraction.extract(script["algorithm"].featurizer, dict(enumerate(dataset)))
    assert np.array_equal(plain["X"], theirs.X)
    assert np.array_equal(first["y"], theirs.y[theirs.domain > 0])
    assert (first["X"] != second["X"]).any(axis=1).all()


def test_a_dataset_that_is_not_known_keeps_its_loader_and_the_record_says_so(tmp_path):
    stock.train(tmp_path / "stock")
    with pytest.warns(UserWarning, match="keeps the stock loader.*TensorDataset"):
        stock.train(tmp_path / "asked", hparams={"loader": "fast"})
    assert records(tmp_path / "asked")[-1]["args"]["loader"] == "stock"
    assert_equal(weights(tmp_path / "asked"), weights(tmp_path / "stock"))


def test_a_forks_split_that_changes_its_rows_is_not_known(data_dir, fast, monkeypatch):
    misc = modules.load("lib.misc")
    env = DatasetSpec("PACS", fast, data_dir).build()[0]
    _, split = misc.split_dataset(misc.split_dataset(env, 2)[1], 3)
    assert env[rows_of(split, [env]).numbers[4]][0].equal(split[4][0])
    read = misc._SplitDataset.__getitem__
    monkeypatch.setattr(misc._SplitDataset, "__getitem__", lambda *args: (*read(*args), "index"))
    with pytest.raises(UnknownData, match="splits"):
        rows_of(split, [env])


def test_spawrious_joined_folders_are_known(data_dir):
    folder_class = modules.load("datasets").CustomImageFolder
    transform = photos.plain_transform(8)
    folders = enumerate(sorted(data_dir.glob("PACS/photo/*")))
    env = ConcatDataset([folder_class(str(at), label, None, transform) for label, at in folders])
    theirs = extraction.extract(torch.nn.Flatten(), {0: env})
    with feed.Feed([image_files(env)], 0) as ours:
        plan = [[feed.Wanted(0, row, "") for row in range(len(env))]]
        [(images, labels)] = ours.batches(plan, torch.device("cpu"))
    assert np.array_equal(images.flatten(1), theirs.X)
    assert np.array_equal(labels, theirs.y)


def test_a_mistyped_loader_and_a_missing_library_are_refused(tmp_path, data_dir, fast, monkeypatch):
    with pytest.raises(UserError, match="Did you mean 'fast'"):
        train(tmp_path, data_dir, {**fast, "loader": "fats"})
    monkeypatch.setitem(sys.modules, "cv2", None)
    with pytest.raises(UserError, match=r"dare-domainbed\[fast\]"):
        train(tmp_path, data_dir, fast)


@pytest.mark.parametrize("loader", ["stock", "fast"])
def test_a_job_records_how_much_it_waited(tmp_path, data_dir, fast, monkeypatch, loader):
    """A made-up clock moves only while a file is opened, or while the optimizer steps."""
    now = {"reading": 0.0, "training": 0.0}

    def taking(kind, seconds, function):
        def timed(*args, **kwargs):
            now[kind] += seconds
            return function(*args, **kwargs)

        return timed

    monkeypatch.setattr(time, "perf_counter", lambda: sum(now.values()))
    monkeypatch.setattr(photos.Image, "open", taking("reading", 1, photos.Image.open))
    monkeypatch.setattr(torch.optim.Adam, "step", taking("training", 20, torch.optim.Adam.step))
    train(tmp_path, data_dir, {**fast, "loader": loader})
    images_read = {"stock": 3 * 3 * 4 + 2 * 44, "fast": 44}[loader]
    expected = images_read / (images_read + 3 * 20)
    assert records(tmp_path)[-1]["data_wait_share"] == pytest.approx(expected, abs=0.001)
