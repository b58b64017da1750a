"""A result is of the inputs that made it, whatever becomes of the folders afterwards."""

import csv
import json
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
from PIL import Image

from dare_domainbed.data import digests
from dare_domainbed.host import modules
from dare_domainbed.host.patches.datasets import add_own_datasets
from dare_domainbed.networks.custom import load_custom
from dare_domainbed.sweep.plan import plan
from dare_domainbed.sweep.spec import read_spec
from dare_domainbed.sweep.stored_heads import retire_those_lacking_a_prior
from support import data, stock
from support.commands import cli, leaderboard, refusal, table
from support.planned import carry_out_in_this_process

pytestmark = pytest.mark.domainbed
ONCE = ("--n_hparams", 1, "--algorithms", "ERM-probe")
DOMAINS, CLASSES = ("day", "dusk", "night"), ("ant", "bee", "cat")


@pytest.fixture
def here(tmp_path, monkeypatch, tiny_backbone):
    """A working folder with images and weights. Gives the dataset's name, which is its own."""
    monkeypatch.chdir(tmp_path)
    data.image_folder(tmp_path / "images", DOMAINS, CLASSES, each=10)
    shutil.copy(tiny_backbone["timm_backbone"].partition("=")[2], "w.safetensors")
    name = f"D{tmp_path.name.replace('_', '')}"
    os.environ["DARE_DOMAINBED_DATASETS"] = f"{name}={tmp_path / 'images'}"
    add_own_datasets(modules.load("datasets"))
    return name


def train(dataset, tiny_backbone, algorithm="ERM", steps=40):
    hparams = {**tiny_backbone, "timm_backbone": "test_resnet=w.safetensors", "lr": 0.01}
    stock.train("runs/job", algorithm, dataset, hparams, test_envs=0, steps=steps)
    return Path("runs/job").absolute()


def fit_frozen(dataset, heads=("ERM-probe",), test_env="day"):
    flags = ("--single_test_envs", "--n_trials", 1, "--test_envs", test_env, "--n_hparams", 1)
    flags += ("--algorithms", *heads)
    words = ("--pretrained", "test_resnet=./w.safetensors", "--datasets", dataset, *flags)
    cli("fit-heads", *words, "--output_dir", "runs", "--hparams", '{"timm_input_size": 32}')
    return min(Path("runs").absolute().glob("*/done")).parent


def forget_inputs(job):
    """Make it a job that DomainBed wrote without the plugin."""
    lines = list(map(json.loads, (job / "results.jsonl").read_text().splitlines()))
    for line in lines:
        del line["args"]["dare_inputs"]
    (job / "results.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))


def rename_ants():
    for domain in DOMAINS:
        os.rename(f"images/{domain}/ant", f"images/{domain}/wasp")


def commonest_label(model, folder):
    cli("predict", model, folder, "--output", "labels.csv")
    with open("labels.csv") as file:
        labels = [row["label"] for row in csv.DictReader(file)]
    return max(labels, key=labels.count)


@pytest.mark.parametrize("route", ["frozen", "stock", "shared"])
def test_names_come_from_the_record_and_paths_hold_anywhere(here, tiny_backbone, route, tmp_path):
    if route == "frozen":
        job = fit_frozen(here)
    else:
        job = train(here, tiny_backbone, "ERM-probe" if route == "stock" else "ERM")
    if route == "shared":
        cli("fit-heads", "--input_dir", "runs", "--output_dir", "heads", *ONCE)
        job = min(Path("heads").absolute().glob("*/done")).parent
    rename_ants()
    os.rename("images/day", "images/noon")
    os.chdir("images")
    filled = {env for (_, env), mean in leaderboard(job.parent).items() if mean is not None}
    assert filled == {"day"}
    del os.environ["DARE_DOMAINBED_DATASETS"]
    cli("export", job, "--output", tmp_path / "model")
    assert commonest_label(tmp_path / "model", "dusk/wasp") == "ant"


@pytest.mark.parametrize("recorded", [True, False])
def test_no_head_is_fitted_on_data_that_its_backbone_did_not_have(here, tiny_backbone, recorded):
    job = train(here, tiny_backbone, steps=80)
    if not recorded:
        forget_inputs(job)
    rename_ants()
    said = refusal("fit-heads", "--input_dir", "runs", "--output_dir", "heads", *ONCE)
    assert ("new class(es) wasp" if recorded else "has changed since") in said
    if not recorded:
        assert "has changed since" in refusal("export", job, "--output", "model")


def test_a_renamed_domain_is_not_held_out_in_anothers_place(here, tiny_backbone):
    train(here, tiny_backbone, steps=2)
    os.rename("images/day", "images/noon")
    said = refusal("fit-heads", "--input_dir", "runs", "--output_dir", "heads", *ONCE)
    assert "dusk, night, noon in place of day, dusk, night" in said


def test_runs_whose_columns_differ_get_a_table_each(here, tiny_backbone):
    train(here, tiny_backbone, steps=2)
    os.rename("images/dusk", "images/ave")
    fit_frozen(here)
    rows = table("collect", "--input_dir", "runs", "--selection", "train_domain")
    filled = {(row["dataset"], row["test_env"], row["n_test_rows"]) for row in rows if row["mean"]}
    names = ("day, dusk, night", "ave, day, night")
    assert filled == {(f"{here} ({one})", "day", "24") for one in names}


def test_runs_on_the_same_data_share_a_table_under_the_latest_names(here):
    first = fit_frozen(here)
    os.utime(first / "results.jsonl", (0, 0))
    os.rename("images/day", "images/dawn")
    fit_frozen(here, ["DARE"], "dawn")
    assert "image counts" not in cli("collect", "--input_dir", "runs").err
    rows = table("collect", "--input_dir", "runs", "--selection", "train_domain")
    filled = {(row["dataset"], row["test_env"], row["algorithm"]) for row in rows if row["mean"]}
    assert filled == {(here, "dawn", "ERM-probe"), (here, "dawn", "DARE")}


def test_fit_heads_sets_aside_the_outdated_heads_that_it_does_not_fit(here):
    fit_frozen(here, ["DARE", "ERM-probe"])
    overwrite_the_weights()
    fit_frozen(here)
    assert {algorithm for algorithm, _ in leaderboard("runs")} == {"ERM-probe"}
    assert len(list(Path("runs/_dare/replaced").iterdir())) == 2


@pytest.mark.parametrize("skewed", [False, True])
@pytest.mark.parametrize("more", ["fine_tune = false", "steps = 2"])
def test_launch_replaces_a_stored_dare_only_if_it_lacks_its_prior(here, more, skewed):
    for file in Path("images").glob("*/[bc]*/[2-9].png") if skewed else ():
        file.unlink()
    spec(here, more, "DARE")
    for file in Path("runs").glob("*/results.jsonl"):
        if (record := json.loads(file.read_text().splitlines()[0])).pop("dare_fit", None):
            file.write_text(json.dumps(record))
    retire_those_lacking_a_prior(plan(read_spec(Path("spec.toml"))).heads)
    assert len(list(Path("runs").glob("_dare/replaced/*"))) == skewed
    assert len(list(Path("runs").glob("*/head.safetensors"))) == (not skewed)


def overwrite_an_image():
    Image.new("RGB", (20, 20), "red").save("images/dusk/bee/3.png")


def overwrite_the_weights():
    state = safetensors.torch.load_file("w.safetensors")
    safetensors.torch.save_file({name: 2 * one for name, one in state.items()}, "w.safetensors")


def spec(dataset, more, head="ERM-probe"):
    Path("spec.toml").write_text(
        f'datasets = ["{dataset}"]\nalgorithms = ["{head}"]\noutput_dir = "runs"\n{more}\n'
        'backbone = "test_resnet=w.safetensors"\nn_trials = 1\nn_hparams = 1\ntest_envs = "day"\n'
        'cluster = "local"\n[hparams]\ntimm_input_size = 32\nloader_workers = 0\n'
    )
    carry_out_in_this_process(Path("spec.toml"))
    assert "0 run(s) launched" in cli("launch", "spec.toml").out


@pytest.mark.parametrize(
    ("change", "said"),
    [(overwrite_an_image, "other images or labels"), (overwrite_the_weights, "The weights in")],
)
def test_launch_refuses_training_jobs_that_are_out_of_date(here, change, said):
    spec(here, "steps = 2")
    change()
    assert said in refusal("launch", "spec.toml")


@pytest.mark.slow
@pytest.mark.parametrize("change", [overwrite_an_image, overwrite_the_weights])
def test_launch_fits_heads_anew_that_are_out_of_date(here, change):
    spec(here, "fine_tune = false")
    change()
    assert "1 run(s) launched" in cli("launch", "spec.toml").out
    assert len(list(Path("runs/_dare/replaced").iterdir())) == 1


def test_unchanged_files_are_read_once(tmp_path, monkeypatch):
    files = [(str(path), 0) for path in data.image_folder(tmp_path).glob("*/*/*")]
    first, reads = digests.files_digest(files), []
    monkeypatch.setattr(digests, "file_digest", lambda path: reads.append(path) or "")
    assert (digests.files_digest(files), reads) == (first, [])
    before = os.stat(files[0][0])
    Path(files[0][0]).write_bytes(bytes(before.st_size))
    os.utime(files[0][0], ns=(before.st_atime_ns, before.st_mtime_ns))
    assert digests.files_digest(files) != first


@pytest.mark.parametrize("route", ["frozen", "stock"])
def test_a_warning_about_the_images_reaches_the_leaderboard(here, tiny_backbone, route):
    shutil.rmtree("images/dusk/cat")
    fit_frozen(here) if route == "frozen" else train(here, tiny_backbone, steps=1)
    assert "dusk has no images of cat" in cli("collect", "--input_dir", "runs").err


def test_the_leaderboard_tells_of_a_files_warnings_its_prior_and_its_rows(tmp_path):
    X, y, domain = data.domains((300, 300, 300))
    kept = ((y == 0) | (np.arange(900) % 8 == 0)) & ((y != 2) | (domain != 1))
    np.savez(tmp_path / "f.npz", X=X[kept], y=y[kept], domain=domain[kept])
    words = ("--features", tmp_path / "f.npz", "--single_test_envs", "--test_envs", 2)
    cli("fit-heads", *words, "--n_hparams", 1, "--output_dir", tmp_path / "out")
    report = cli("collect", "--input_dir", tmp_path / "out", "--baseline", "ERM-probe")
    size = int(np.sum(domain[kept] == 2))
    assert "has no rows of the class(es) 2" in report.err
    assert "not the paper's form" in report.out
    assert f"test examples is {size - size // 5} for domain 2." in report.out
    assert "p=" in report.out
    assert "over 2 alone" in report.out


def test_a_networks_code_includes_the_users_other_modules(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "outer.py").write_text("def f():\n    from inner import Net\n    return Net()\n")
    text = "import torch\nclass Net(torch.nn.Module):\n    def forward(self, x): return x * {}\n"
    codes = set()
    for factor in (1, 1, 0):
        (tmp_path / "inner.py").write_text(text.format(factor))
        codes.add(load_custom("outer:f").code)
    assert len(codes) == 2


@pytest.mark.parametrize("first", ["flags", "spec"])
@pytest.mark.parametrize("source", ["features", "pretrained", "trained"])
def test_flags_and_a_spec_share_their_folders(here, source, first):
    X, y, domain = data.domains()
    np.savez("f.npz", X=X, y=y, domain=domain)
    network = f'datasets = "{here}"\nbackbone = "test_resnet=w.safetensors"\n'
    split, size = "--single_test_envs --n_trials 1 --test_envs 0", "hparams.timm_input_size = 32\n"
    text, flags = {
        "features": ('features = "f.npz"\n', f"--features ./f.npz {split}"),
        "pretrained": (
            f"{network}{size}fine_tune = false\n",
            f"--pretrained test_resnet=./w.safetensors --datasets {here} {split}",
        ),
        "trained": (f"{network}{size}hparams.loader_workers = 0\nsteps = 2\n", "--input_dir runs"),
    }[source]
    text += 'output_dir = "runs"\nn_trials = 1\nn_hparams = 2\ntest_envs = 0\n'
    (file := Path("spec.toml")).write_text(f'{text}algorithms = "ERM"')
    if source == "trained":
        carry_out_in_this_process(file)
    file.write_text(f'{text}algorithms = ["DARE", "ERMProbe"]\nhparams.dare_penalty = 2.0')
    hparams = {"dare_penalty": 2, **({"timm_input_size": 32} if source == "pretrained" else {})}
    words = ["fit-heads", *flags.split(), "--output_dir", "runs", "--n_hparams", 2]
    if first == "spec":
        carry_out_in_this_process(file)
    fitted = cli(*words, "--hparams", json.dumps(hparams)).out
    assert f"Fitted {0 if first == 'spec' else 4} new" in fitted
    assert re.search(r"\((\d) of \1 runs are done\)", cli("launch", file, "--dry_run").out)
