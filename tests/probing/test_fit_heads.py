import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import safetensors
import safetensors.numpy
import torch
from sklearn.linear_model import LogisticRegression

from dare_domainbed import DAREClassifier, register_head
from dare_domainbed.data.features import Features
from dare_domainbed.heads import registry
from dare_domainbed.host.patches.networks import without_downloads
from dare_domainbed.networks.image_features import ImageNetwork
from dare_domainbed.networks.weights import load_checkpoint
from dare_domainbed.probing.search import Search
from dare_domainbed.report.boards.board import RULES
from dare_domainbed.sources import network
from dare_domainbed.sources.checkpoint import CheckpointSource
from dare_domainbed.store import checksums
from dare_domainbed.store.features import FeatureCache
from dare_domainbed.store.results import read_finished
from support import data, stock
from support.commands import cli, leaderboard, records, refusal, snapshot, start, table, wait_for

pytestmark = pytest.mark.domainbed


def fit(source, output, *flags):
    return ["fit-heads", "--input_dir", source, "--output_dir", output, "--n_hparams", 3, *flags]


def jobs(sweep):
    return [read_finished(path.parent) for path in sorted(sweep.glob("*/results.jsonl"))]


@pytest.fixture(scope="module")
def clean(digits_sweep, tmp_path_factory):
    output, before = tmp_path_factory.mktemp("heads"), snapshot(digits_sweep)
    cli(*fit(digits_sweep, output))
    assert snapshot(digits_sweep) == before
    return output


@pytest.fixture
def extractions(monkeypatch):
    calls, real = [], network.extract
    monkeypatch.setattr(network, "extract", lambda *args: calls.append(args) or real(*args))
    cached = ImageNetwork.features
    monkeypatch.setattr(ImageNetwork, "features", lambda *args: calls.append(args) or cached(*args))
    return calls


@pytest.mark.slow
def test_both_collectors_give_both_heads_a_number_under_every_rule(clean):
    theirs = stock.collect(clean)
    assert len(theirs) == 3 * 2
    assert all(float(cell.split()[0]) > 40 for cells in theirs.values() for cell in cells)
    for rule in RULES:
        ours = leaderboard(clean, rule=rule)
        assert len(ours) == 2 * 5
        assert min(ours.values()) > 40
    assert {row["n_draws"] for row in table("collect", "--input_dir", clean)} == {"3"}


def test_each_record_is_dare_on_a_backbone_that_saw_none_of_its_test_envs(clean):
    for run in jobs(clean):
        saved = load_checkpoint(Path(run.last.source.checkpoint))
        assert saved["args"]["test_envs"] == list(run.job.test_envs)
    last = next(
        r.last for r in jobs(clean) if (r.job.algorithm, *r.job.slot) == ("DARE", 0, 1, {1, 2})
    )
    backbone = read_finished(Path(last.source.checkpoint).parent)
    features = CheckpointSource(backbone, None, FeatureCache()).features
    splits = last.job.holdout(features.domain).splits
    seen = features.take(np.concatenate([splits[0].in_rows, splits[3].in_rows]))
    test = features.take(splits[1].in_rows)
    drawn = [last.hparams[key] for key in ("dare_shrinkage", "dare_penalty", "head_l2")]
    head = DAREClassifier(*drawn).fit(seen.X, seen.y, seen.domain)
    assert last.accuracy(1, "in") == pytest.approx(head.score(test.X, test.y), abs=0.006)


@pytest.mark.parametrize(
    ("seeds", "dealt"),
    [
        ([0], [[0, 1, 2, 3]]),
        ([7], [[0, 1, 2, 3]]),
        ([0, 1, 2, 3], [[0], [1], [2], [3]]),
        ([0, 1], [[0, 2], [1, 3]]),
    ],
)
def test_draws_are_dealt_out_over_the_backbones(seeds, dealt):
    assert [Search([], 4, seeds).draws_on(seed) for seed in seeds] == dealt


@pytest.mark.parametrize("dataset", ["PACS", "RotatedMNIST", "ColoredMNIST"])
@pytest.mark.slow
def test_erms_own_head_on_the_stored_features_repeats_its_last_record(
    tmp_path, tiny_backbone, dataset
):
    if dataset == "PACS":
        data.image_folder(tmp_path / "data" / "PACS", data.PACS_DOMAINS, "abc", each=14)
    else:
        data.mnist_files(tmp_path / "data")
    job = tmp_path / "erm" / "job"
    flags = {"test_envs": [0, 2], "trial_seed": 1, "seed": 5, "steps": 25}
    stock.train(
        job, "ERM", dataset, {**tiny_backbone, "batch_size": 8}, data_dir=tmp_path / "data", **flags
    )
    (tmp_path / "data").rename(tmp_path / "moved")
    assert str(tmp_path / "data") in refusal(*fit(job.parent, tmp_path / "heads"))
    cli(*fit(job.parent, tmp_path / "heads", "--data_dir", tmp_path / "moved"))

    [stored] = (tmp_path / "heads").rglob("*-0.safetensors")
    rows, last = Features(**safetensors.numpy.load_file(stored)), read_finished(job).last
    state = load_checkpoint(job / "model.pkl")["model_dict"]
    predicted = (
        torch.from_numpy(rows.X) @ state["classifier.weight"].T + state["classifier.bias"]
    ).argmax(1)
    assert len(predicted.unique()) > 1
    right, splits = predicted.numpy() == rows.y, last.job.holdout(rows.domain).splits
    for env in (0, 2):
        assert right[splits[env].in_rows].mean() == last.accuracy(env, "in")
        assert right[splits[env].out_rows].mean() == last.accuracy(env, "out")


def test_a_kill_midway_and_two_at_once_end_as_a_clean_run(digits_sweep, clean, tmp_path):
    command = ["-m", "dare_domainbed", *fit(digits_sweep, tmp_path)]
    with start(*command) as doomed:
        wait_for(lambda: len(list(tmp_path.glob("*/done"))) > 7)
        doomed.kill()
    finished = {path: path.stat().st_mtime_ns for path in tmp_path.glob("*/results.jsonl")}
    assert len(finished) < len(records(clean))
    with start(*command, stdout=subprocess.DEVNULL) as one, start(*command) as two:
        assert (one.wait(), two.wait()) == (0, 0)
    assert records(tmp_path) == records(clean)
    assert all(path.stat().st_mtime_ns == time for path, time in finished.items())
    assert not list(tmp_path.rglob("*.partial"))


@pytest.mark.parametrize(
    "damage", [lambda b: b[:-9], lambda b: b[:-9] + b"\x55" * 9, lambda b: b""]
)
@pytest.mark.slow
def test_a_damaged_feature_file_is_rebuilt(one_job, tmp_path, damage, extractions):
    output = tmp_path / "heads"
    cli(*fit(one_job.parent, output))
    expected = records(output)
    [file] = output.rglob("*-0.safetensors")
    shutil.rmtree(jobs(output)[0].folder)
    file.write_bytes(damage(file.read_bytes()))
    assert "is damaged" in cli(*fit(one_job.parent, output)).err
    assert (records(output), len(extractions)) == (expected, 2)


@pytest.mark.slow
def test_running_again_does_only_what_is_missing(one_job, tmp_path, extractions):
    command = fit(one_job.parent, tmp_path / "heads", "--algorithms")
    assert "Fitted 3 new" in cli(*command, "DARE").out
    assert "Fitted 0 new" in cli(*command, "DARE").out
    assert "Fitted 3 new" in cli(*command, "DARE", "ERMProbe").out
    assert len(extractions) == 1


@pytest.mark.slow
def test_a_replaced_checkpoint_is_refitted_and_the_old_heads_are_kept_aside(one_job, tmp_path):
    cli(*fit(one_job.parent, tmp_path / "heads"))
    old = records(tmp_path / "heads")
    saved = load_checkpoint(one_job / "model.pkl")
    saved["model_dict"]["featurizer.network.0.weight"] *= 1.001
    torch.save(saved, one_job / "model.pkl")
    cli(*fit(one_job.parent, tmp_path / "heads"))
    cli(*fit(one_job.parent, tmp_path / "fresh"))
    assert records(tmp_path / "heads") == records(tmp_path / "fresh")
    assert records(tmp_path / "heads" / "_dare" / "replaced") == old
    saved["model_dict"]["featurizer.network.0.weight"] *= -1
    torch.save(saved, one_job / "model.pkl")
    assert "has changed since" in refusal(*fit(one_job.parent, tmp_path / "heads"))


@pytest.mark.slow
def test_data_that_has_changed_since_training_is_refused(tmp_path, tiny_backbone):
    root = data.image_folder(tmp_path / "PACS", data.PACS_DOMAINS, "abc", each=14)
    hparams = {**tiny_backbone, "loader_workers": 1, "class_balanced": True}
    stock.train(tmp_path / "erm" / "job", "ERM", "PACS", hparams, data_dir=tmp_path, steps=1)
    (root / "sketch/a/0.png").write_bytes(b"<html>")
    assert "other images or labels" in refusal(*fit(tmp_path / "erm", tmp_path / "heads"))
    frozen = ["--pretrained", tiny_backbone["timm_backbone"], "--datasets", "PACS"]
    unreadable = refusal(
        "fit-heads", *frozen, "--data_dir", tmp_path, "--output_dir", tmp_path / "f"
    )
    assert "0.png" in unreadable
    assert "Traceback" not in unreadable
    (root / "sketch/a/0.png").unlink()
    for command in (
        fit(tmp_path / "erm", tmp_path / "heads"),
        ["diagnose", "--input_dir", tmp_path / "erm"],
    ):
        assert "42, 42, 42, 41 images in place of" in refusal(*command)


@pytest.mark.slow
def test_an_edited_head_is_fitted_anew_and_gets_its_own_row(one_job, tmp_path, monkeypatch):
    for default in (1.0, 0.01):
        monkeypatch.setattr(registry, "_SPECS", dict(registry._SPECS))
        register_head(
            "Mine", LogisticRegression, {"head_C": (default, None), "head_tol": (0.01, None)}
        )
        assert "Fitted 3 new" in cli(*fit(one_job.parent, tmp_path, "--algorithms", "Mine")).out
        monkeypatch.undo()
    rows = {row["full_name"] for row in table("collect", "--input_dir", tmp_path)}
    assert len(rows) == 2
    assert all(row.startswith("Mine (revision=") for row in rows)


class _RunsCode:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_unusable_checkpoints_are_reported_and_stop_no_other(digits_sweep, tmp_path):
    sweep = shutil.copytree(digits_sweep, tmp_path / "erm")
    files = [run.folder / "model.pkl" for run in jobs(sweep)]
    files[0].unlink()
    files[1].write_bytes(files[1].read_bytes()[:1000])
    torch.save(_RunsCode(tmp_path / "ran"), files[2])
    shutil.copy(files[4], files[3])
    report = cli(*fit(sweep, tmp_path / "heads"), status=2)
    for said in (
        "1 ERM job(s) with no model.pkl",
        "cannot be read",
        "could run code",
        "another job's",
    ):
        assert said in report.err
    assert "on 6 backbone(s)" in report.out
    assert not (tmp_path / "ran").exists()


@pytest.mark.slow
def test_domainbeds_default_resnet_loads_with_no_download(tmp_path, monkeypatch):
    small = {"resnet18": True, "resnet50_augmix": False, "timm_input_size": 32, "loader_workers": 0}
    with without_downloads():
        stock.train(
            tmp_path / "erm" / "job", "ERM", "Debug224", {**small, "batch_size": 2}, steps=1
        )
    saved = load_checkpoint(file := tmp_path / "erm" / "job" / "model.pkl")
    for newer in ("vit", "dinov2", "resnet50_augmix", "freeze_bn"):  # As before July 2024.
        del saved["model_hparams"][newer]
    torch.save(saved, file)
    monkeypatch.setattr(torch.hub, "download_url_to_file", None)
    assert not cli(*fit(tmp_path / "erm", tmp_path / "heads")).err.count("warning")
    cli("export", jobs(tmp_path / "heads")[0].folder, "--output", tmp_path / "model.safetensors")


@pytest.mark.slow
def test_one_pass_of_a_pretrained_backbone_serves_everything(tmp_path, tiny_backbone, extractions):
    data.image_folder(tmp_path / "PACS", data.PACS_DOMAINS, each=10)

    def fit_pretrained(name, *flags):
        cli(
            *("fit-heads", "--pretrained", tiny_backbone["timm_backbone"], "--datasets", "PACS"),
            *("--hparams", '{"timm_input_size": 32}', "--data_dir", tmp_path, "--n_hparams", 2),
            *("--n_trials", 2, "--output_dir", tmp_path / name, *flags),
        )
        return records(tmp_path / name)

    heads = ["DARE", "ERM-probe", "IRM-probe", "GroupDRO-probe", "DARE-JIT"]
    assert len(fit_pretrained("all", "--algorithms", *heads)) == 5 * 2 * 2 * 10
    assert len(extractions) == 1
    assert None not in leaderboard(tmp_path / "all", rule="leave_one_out").values()
    printed = cli("collect", "--input_dir", tmp_path / "all", "--selection", "oracle").out
    [apart] = [line for line in printed.splitlines() if line.startswith("DARE-JIT")]
    assert "(unranked)" in apart
    assert "*" not in apart

    flags = ["--single_test_envs", "--augmented_passes", 1, "--discard_features"]
    assert fit_pretrained("augmented", *flags) == fit_pretrained("again", *flags)
    assert not list((tmp_path / "augmented").rglob("*-[01].safetensors"))
    weights = [
        sorted(map(checksum_of, (tmp_path / n).glob("*/head.safetensors")))
        for n in ("all", "augmented")
    ]
    assert not set(weights[0]) & set(weights[1])

    image = tmp_path / "PACS" / "photo" / "cat" / "0.png"
    shutil.copy(image.with_name("1.png"), image)
    extractions.clear()
    assert "fitted on different" not in cli("collect", "--input_dir", tmp_path / "all").err
    assert len(fit_pretrained("all")) == 2 * 2 * 2 * 10
    assert len(extractions) == 1
    both = tmp_path / "all", tmp_path / "again"
    assert "different images or labels" in cli("collect", "--input_dir", *both).err


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--algorithms", "DAR"], "Did you mean 'DARE'"),
        (["--hparams", json.dumps({"dare_penalty": -1})], "dare_penalty must be"),
        (["--hparams", json.dumps({"lr": 1})], "Unknown hparam"),
        (["--hparams", json.dumps({"dare_shrinkage": 0})], "DARE cannot be fitted"),
        (["--n_trials", 2], "--pretrained only"),
    ],
)
def test_a_mistake_is_named(one_job, tmp_path, flags, said):
    assert said in refusal(*fit(one_job.parent, tmp_path / "heads", *flags))


def checksum_of(file):
    """Equal heads may differ in their bytes, since the order of a file's metadata varies."""
    with safetensors.safe_open(file, "np") as opened:
        return opened.metadata()[checksums.KEY]
