"""Files that release 2 wrote must open, and give the numbers that it gave. Never edit them."""

import json
import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.base import clone
from sklearn.dummy import DummyClassifier

from dare_domainbed import leaderboard, load_model, register_head
from dare_domainbed.heads import registry
from dare_domainbed.networks.weights import timm_source
from support import data
from support.commands import cli, python, snapshot

GOLDEN = Path(__file__).parent / "release2"
BOARDS = json.loads((GOLDEN / "expected" / "leaderboards.json").read_text())
LOGITS = np.load(GOLDEN / "expected" / "logits.npz")
NUMBERS = ("mean", "stderr", "n_trials", "n_draws", "difference")


@pytest.fixture
def stored(tmp_path, monkeypatch):
    root = shutil.copytree(GOLDEN, tmp_path / "release2")
    for file in [*root.rglob("*.json"), *root.rglob("*.jsonl")]:
        file.write_text(file.read_text().replace("/tmp/release2", str(root)))
    monkeypatch.chdir(root)
    # A checkpoint names its starting weights too, and its bytes cannot be edited.
    monkeypatch.setattr(
        "dare_domainbed.host.patches.networks.timm_source",
        lambda name: timm_source(name.replace("/tmp/release2", str(root))),
    )
    return root


def logits_of(file):
    model, images = load_model(file), sorted((GOLDEN / "images" / "a").glob("*/*"))
    features = model.features(torch.stack(list(map(model.preprocess, images)))).detach()
    head = model.head.adapt(features) if hasattr(model.head, "adapt") else model.head
    return head(features).detach().numpy()


def cells(rows):
    """Give each cell's numbers. A label may be reworded, so only its algorithm counts."""
    rows = (row for row in rows if not row["algorithm"].endswith(" step)"))  # A row gained since.
    filled = (row for row in rows if row["mean"] is not None)
    return sorted(
        (row["dataset"], row["test_env"], row["algorithm"].split(" (")[0], key, round(row[key], 4))
        for row in filled
        for key in NUMBERS
        if row.get(key) is not None and (key != "difference" or row["test_env"] != "Avg")
    )


def job_of(sweep, algorithm):
    for file in sweep.glob("*/results.jsonl"):
        if json.loads(file.read_text().splitlines()[0])["args"]["algorithm"] == algorithm:
            return file.parent


@pytest.mark.domainbed
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("board", BOARDS, ids=lambda board: " ".join(board["query"]))
def test_each_leaderboard_has_the_same_numbers(stored, board):
    assert cells(leaderboard(**board["query"])) == cells(board["rows"]) != []


@pytest.mark.domainbed
def test_the_reason_for_a_missing_head_is_still_given(stored):
    assert "TooFar on table failed" in cli("collect", "--input_dir", "tables").err


@pytest.mark.parametrize("name", LOGITS)
def test_an_exported_model_gives_the_same_logits(name):
    np.testing.assert_allclose(logits_of(GOLDEN / f"{name}.safetensors"), LOGITS[name], atol=2e-3)


@pytest.mark.domainbed
@pytest.mark.parametrize("name", LOGITS)
def test_a_stored_job_exports_as_it_did(stored, name):
    os.environ["DARE_DOMAINBED_DATASETS"] = f"Bugs={stored / 'images'}"
    folder = job_of(stored / ("stock" if name == "Ensemble-probe" else "launched"), name)
    cli("export", folder, "--output", "again.safetensors")
    np.testing.assert_allclose(logits_of("again.safetensors"), LOGITS[name], atol=2e-3)


def test_pickled_estimators_predict_adapt_and_fit_again():
    heads = pickle.loads((GOLDEN / "estimators.pkl").read_bytes())
    known = np.load(GOLDEN / "expected" / "estimators.npz")
    adapted = [heads[at].adapt(known["X"][:40]) for at in (0, 3)]
    scores = [head.decision_function(known["X"]) for head in (*heads, *adapted)]
    np.testing.assert_allclose(scores, known["scores"], atol=1e-6)
    for head in heads:
        again = clone(head).fit(known["X"], known["y"], known["domain"])
        assert again.score(known["X"], known["y"]) > head.score(known["X"], known["y"]) - 0.05


@pytest.mark.domainbed
@pytest.mark.parametrize(
    ("sweep", "flags"),
    [
        ("tables", "--features table.csv --n_trials 2 --test_envs 2"),
        (
            "frozen",
            '--pretrained ./weights --datasets Bugs --n_trials 1 --hparams {"timm_input_size":32}',
        ),
    ],
)
def test_stored_heads_are_not_fitted_again(stored, sweep, flags):
    os.environ["DARE_DOMAINBED_DATASETS"] = f"Bugs={stored / 'images'}"
    before = snapshot(stored / sweep)
    command = f"fit-heads --output_dir {sweep} --n_hparams 1 --single_test_envs {flags}"
    assert "Fitted 0 new" in cli(*command.split()).out
    assert snapshot(stored / sweep).items() >= before.items()


def fit_tables(output, *words):
    flags = ("--n_hparams", 1, "--n_trials", 2, "--single_test_envs", "--test_envs", 2)
    return cli("fit-heads", "--output_dir", output, *flags, "--features", *words).out


def means(*folders):
    rows = leaderboard(folders, selection="train_domain")
    return {(row["dataset"], row["algorithm"]): row["mean"] for row in rows if row["mean"]}


@pytest.mark.domainbed
@pytest.mark.filterwarnings("ignore")
def test_a_row_of_dare_is_fitted_again_if_it_now_takes_a_prior(stored):
    old, key = means("tables"), ("skewed", "DARE")
    fit_tables("new", "skewed.npz")
    both, right = means("tables", "new"), means("new")[key]
    assert both[key] == right != old[key] == both["skewed", "DARE (dare_prior=uniform)"]
    assert "DARE (dare_prior=auto)" in {row["full_name"] for row in leaderboard(["tables", "new"])}
    for count in (4, 0):  # The row keeps to one recipe, on both files.
        assert f"Fitted {count} new" in fit_tables("tables", "skewed.npz", "table.csv")
    assert means("tables") == {**old, key: right}
    assert len(list(stored.glob("tables/_dare/replaced/*"))) == 4


@pytest.mark.domainbed
@pytest.mark.filterwarnings("ignore")
def test_a_stored_dare_that_needs_no_prior_shares_its_row_with_those_that_do(stored):
    X, y, domain = data.domains((200, 200, 200), n_classes=2)
    kept = (y == 0) | (domain > 0) | (np.arange(len(y)) % 12 == 1)
    kept &= (y == 0) | (domain != 1) | (np.arange(len(y)) % 4 < 2)
    np.savez("f.npz", X=X[kept], y=y[kept], domain=domain[kept])
    words = ("f.npz", "--algorithms", "DARE", "--test_envs", 0, 1, 2)
    fit_tables("mixed", *words)
    right, with_a_prior = means("mixed"), 0
    for file in stored.glob("mixed/*/results.jsonl"):
        record = json.loads(file.read_text())
        with_a_prior += "choice" in record.pop("dare_fit")
        file.write_text(json.dumps(record))
    assert 0 < with_a_prior < 6
    assert "Fitted 6 new" in fit_tables("mixed", *words)  # A row keeps to one recipe.
    assert means("mixed") == right


@pytest.mark.domainbed
@pytest.mark.filterwarnings("ignore")
def test_a_users_stored_head_yields_its_name_to_a_new_fit(stored, monkeypatch):
    monkeypatch.setattr(registry, "_SPECS", dict(registry.head_specs()))
    register_head("Near", DummyClassifier, {}, version=1)
    old, key = means("tables"), ("table", "Near")
    for folders in (["tables", "new"], ["tables"]):
        assert "Fitted 2 new" in fit_tables(folders[-1], "table.csv", "--algorithms", "Near")
        now = means(*folders)
        assert now[key] == means("new")[key] != old[key]
        assert old[key] in [mean for (_, name), mean in now.items() if "Near (revision=" in name]


def test_the_state_of_launched_sweeps_is_read(stored):
    assert "1 runs: 1 done" in cli("status", "launched").out


def resume(algorithm):
    """Run the interrupted job's own command again."""
    file = Path("interrupted", algorithm, "results.jsonl")
    args = json.loads(file.read_text().splitlines()[0])["args"]
    keys = ("algorithm", "dataset", "hparams", "steps", "checkpoint_freq", "output_dir", "data_dir")
    words = [word for key in keys for word in (f"--{key}", args[key])]
    os.environ["DARE_DOMAINBED_DATASETS"] = f"Bugs={Path('images').absolute()}"
    done = python("-m", "dare_domainbed.host.training.wrapper", "resume", *words)
    return done.out + done.err, list(map(json.loads, file.read_text().splitlines()))


@pytest.mark.slow
@pytest.mark.domainbed
def test_a_job_goes_on_from_its_save(stored):
    said, records = resume("ERM")
    unbroken = json.loads(Path("unbroken/ERM/results.jsonl").read_text().splitlines()[-1])
    assert "Going on from the save at step 10" in said
    assert [record["step"] for record in records] == [0, 10, 12]
    assert records[-1]["loss"] == pytest.approx(unbroken["loss"], rel=0.02)
