"""Files that release 3 wrote must open, and give the numbers that it gave. Never edit them."""

import csv
import json
import os
import pickle
import shutil
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch
from filelock import FileLock
from sklearn.base import clone

from dare_domainbed import leaderboard, load_model
from dare_domainbed.host import checkout
from support.commands import cli, python, refusal, snapshot

GOLDEN = Path(__file__).parent / "release3"
ROOT = Path("/tmp/release3")
BOARDS = json.loads((GOLDEN / "expected" / "leaderboards.json").read_text())
PREDICTS = json.loads((GOLDEN / "expected" / "predict.json").read_text())
LOGITS = np.load(GOLDEN / "expected" / "logits.npz")
NUMBERS = ("mean", "stderr", "n_trials", "n_draws", "difference")
INTERRUPTED = ("ERM", "DARE", "LP-FT", "Smoothed", "Child")
FINISHED = ("launched", "selected", "tables", "odd")
# The plugin runs in processes of its own, so that its names stay out of other tests.
COMMANDS = """import json, sys
from dare_domainbed.cli.main import main
sys.exit(max(main(words) for words in json.loads(sys.argv[1])))
"""
TRAININGS = """import json, sys
from dare_domainbed.host.training import wrapper
for words in json.loads(sys.argv[1]):
    wrapper.train(["resume"], words)
"""


@contextmanager
def where_they_were_written():
    """The names of results hash the path of their weights, so tests take turns at that folder."""
    with FileLock(ROOT.with_suffix(".lock")), pytest.MonkeyPatch.context() as patch:
        if (ROOT / "made_by_a_test").exists():  # That test was killed.
            shutil.rmtree(ROOT)
        ROOT.mkdir()
        try:
            (ROOT / "made_by_a_test").touch()
            shutil.copytree(GOLDEN, ROOT, dirs_exist_ok=True)
            (ROOT / "golden_plugin.txt").rename(ROOT / "golden_plugin.py")
            patch.chdir(ROOT)
            yield
        finally:
            shutil.rmtree(ROOT)


@pytest.fixture
def stored():
    with where_they_were_written():
        yield


def with_the_plugin():
    return os.environ | {
        "DARE_DOMAINBED_DATASETS": f"Bugs={ROOT / 'images'}",
        "DARE_DOMAINBED_PLUGINS": "golden_plugin",
        "PYTHONPATH": str(ROOT),
    }


def records_in(folder):
    return list(map(json.loads, Path(folder, "results.jsonl").read_text().splitlines()))


def job_of(sweep, algorithm):
    folders = (file.parent for file in Path(sweep).glob("*/results.jsonl"))
    return next(job for job in folders if records_in(job)[0]["args"]["algorithm"] == algorithm)


def results(sweep):
    return {path: held for path, held in snapshot(Path(sweep)).items() if "_dare" not in path.parts}


def logits_of(file):
    model, images = load_model(file), sorted((GOLDEN / "images" / "a").glob("*/*"))
    features = model.features(torch.stack(list(map(model.preprocess, images)))).detach()
    head = model.head.adapt(features) if hasattr(model.head, "adapt") else model.head
    return head(features).detach().numpy()


def cells(rows, left_out=()):
    """Give each cell's numbers. A label may be reworded, so only its algorithm counts."""
    found = []
    for row in rows:
        algorithm = row["algorithm"].split(" (")[0]
        if row["mean"] is None or row["algorithm"].endswith(" step)") or algorithm in left_out:
            continue
        for key in NUMBERS:
            if row.get(key) is not None:
                found.append((row["dataset"], row["test_env"], algorithm, key, round(row[key], 4)))
    return sorted(found)


@pytest.mark.domainbed
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("board", BOARDS, ids=lambda board: " ".join(board["query"]))
def test_each_leaderboard_has_the_same_numbers(stored, board):
    # Release 3 gave an algorithm of one's own no metric but accuracy.
    gained = ("Smoothed", "Child") if "metric" in board["query"] else ()
    assert cells(leaderboard(**board["query"]), gained) == cells(board["rows"]) != []


@pytest.mark.domainbed
def test_the_reason_for_a_missing_head_is_still_given(stored):
    assert "TooFar on Bugs failed" in cli("collect", "--input_dir", "frozen").err


@pytest.mark.domainbed
@pytest.mark.parametrize("name", ["reports/board.csv", "reports/board.json"])
def test_a_report_that_is_known_by_its_fields_is_still_ours_to_replace(stored, name):
    cli("collect", "--input_dir", "odd", "--output", name)
    assert "ERM-probe" in Path(name).read_text()


@pytest.mark.domainbed
@pytest.mark.parametrize("name", ["reports/board.md", "reports/board.tex", "reports/board.txt"])
def test_a_report_that_a_user_could_have_written_is_kept(stored, name):
    assert "no report of ours" in refusal("collect", "--input_dir", "odd", "--output", name)
    assert Path(name).read_bytes() == (GOLDEN / name).read_bytes()


@pytest.mark.parametrize("name", LOGITS)
def test_an_exported_model_gives_the_same_logits(name):
    logits = logits_of(GOLDEN / "exported" / f"{name}.safetensors")
    np.testing.assert_allclose(logits, LOGITS[name], atol=2e-3)


@pytest.mark.domainbed
@pytest.mark.parametrize("name", ["DARE", "Adaptive-probe", "T3A-probe", "Ensemble-probe"])
def test_a_stored_head_exports_as_it_did(stored, name):
    folder = job_of("stock" if name == "Ensemble-probe" else "launched", name)
    last = ("--checkpoint", folder / "model.pkl") if name == "Ensemble-probe" else ()
    words = ["export", folder, *last, "--output", "again.safetensors"]
    if load_model(GOLDEN / "exported" / f"{name}.safetensors").layer().feature_map:
        assert cli(*words, status=2).err.endswith("\n--allow training-rows\n")
        assert not Path("again.safetensors").exists()
        words += ["--allow", "training-rows"]
    cli(*words)
    np.testing.assert_allclose(logits_of("again.safetensors"), LOGITS[name], atol=2e-3)


@pytest.mark.parametrize("name", [*PREDICTS, "odd"])
def test_a_fitted_model_gives_the_same_labels(tmp_path, monkeypatch, name):
    monkeypatch.chdir(GOLDEN)
    words = PREDICTS.get(name, "odd.safetensors odd_new_patients.csv").split()
    cli("predict", *words, "--output", tmp_path / "labels.csv")
    ours = list(csv.DictReader((tmp_path / "labels.csv").read_text().splitlines()))
    theirs = list(csv.DictReader(Path(f"expected/{name}.csv").read_text().splitlines()))
    assert len(ours) == len(theirs) > 0
    for new, old in zip(ours, theirs, strict=True):
        assert float(new["probability"]) == pytest.approx(float(old.pop("probability")), abs=2e-3)
        assert new.items() >= old.items()


def test_pickled_estimators_predict_adapt_and_fit_again():
    *heads, regressor = pickle.loads((GOLDEN / "estimators.pkl").read_bytes())
    known = np.load(GOLDEN / "expected" / "estimators.npz")
    X, y = known["X"], known["y"]
    adapted = [head.adapt(X[:40]) for head in heads[:2]]
    scores = [head.decision_function(X) for head in (*heads, *adapted)]
    np.testing.assert_allclose(scores, known["scores"], atol=1e-4)
    np.testing.assert_allclose(regressor.predict(X), known["values"], atol=1e-6)
    for head in heads:
        assert clone(head).fit(X, y, known["domain"]).score(X, y) > head.score(X, y) - 0.05


@pytest.mark.slow
@pytest.mark.domainbed
def test_finished_sweeps_train_and_fit_nothing_again(stored):
    sweeps = (*FINISHED, "frozen")
    before = list(map(results, sweeps))
    commands = [["launch", f"{sweep}.toml"] for sweep in FINISHED]
    by_hand = (
        "fit-heads --pretrained ./weights --datasets Bugs --output_dir frozen --n_hparams 1 "
        "--algorithms DARE DARE-JIT Logistic --n_trials 1 --single_test_envs --test_envs 0 "
        '--hparams {"timm_input_size":32}'
    )
    done = python("-c", COMMANDS, json.dumps([*commands, by_hand.split()]), env=with_the_plugin())
    said = done.out + done.err
    assert said.count("0 run(s) launched") == len(FINISHED)
    assert "Fitted 0 new" in said
    assert list(map(results, sweeps)) == before


def test_the_state_of_launched_sweeps_is_read(stored):
    assert "4 runs: 4 done" in cli("status", "launched").out


@pytest.fixture(scope="module")
def resumed():
    """Run each interrupted job's own command again. Give what was said, and the records."""
    keys = ("algorithm", "dataset", "hparams", "steps", "checkpoint_freq", "output_dir", "data_dir")
    with where_they_were_written():
        commands = []
        for algorithm in INTERRUPTED:
            args = records_in(f"interrupted/{algorithm}")[0]["args"]
            commands.append([word for key in keys for word in (f"--{key}", str(args[key]))])
        done = python("-c", TRAININGS, json.dumps(commands), env=with_the_plugin())
        said = dict(zip(INTERRUPTED, done.out.split("Environment:")[1:], strict=False))
        return done.err, said, {name: records_in(f"interrupted/{name}") for name in INTERRUPTED}


@pytest.mark.slow
@pytest.mark.domainbed
@pytest.mark.parametrize("algorithm", INTERRUPTED)
def test_a_job_goes_on_from_its_save_as_if_unbroken(resumed, algorithm):
    warnings, said, records = resumed
    assert "Going on from the save at step 10" in said[algorithm], warnings
    unbroken = records_in(GOLDEN / "unbroken" / algorithm)
    for ours, theirs in zip(records[algorithm], unbroken, strict=True):
        assert (ours["step"], ours["hparams"]) == (theirs["step"], theirs["hparams"])
        # Two steps on another processor may round differently.
        for key in ("loss", *(key for key in theirs if key.endswith("_acc"))):
            assert ours[key] == pytest.approx(theirs[key], rel=1e-4)


def run_queued_task(sweep):
    """Do what the batch script of the sweep's one task would do."""
    [tasks] = Path(sweep).glob("_dare/cluster/submissions/*/tasks.json")
    text = tasks.read_text().replace("@PYTHON@", sys.executable)
    tasks.write_text(text.replace("@DOMAINBED@", str(checkout.root())))
    [pickled] = tasks.parent.glob("*_submitted.pkl")
    slurm = {"SUBMITIT_EXECUTOR": "slurm", "SLURM_JOB_ID": pickled.name.split("_")[0]}
    try:
        python("-m", "submitit.core._submit", tasks.parent.absolute(), env=os.environ | slurm)
    finally:
        print(*(log.read_text() for log in Path(sweep).glob("_dare/cluster/runs/*.log")))
    assert "1 runs: 1 done" in cli("status", sweep).out


@pytest.mark.slow
@pytest.mark.domainbed
def test_a_queued_task_fits_its_heads_as_release_3_did(stored):
    run_queued_task("queued")
    folders = [file.parent for file in Path("queued").glob("*/results.jsonl")]
    assert len(folders) == 2
    for folder in folders:
        [ours], [theirs] = records_in(folder), records_in(Path("tables", folder.name))
        assert ours["env2_in_acc"] == pytest.approx(theirs["env2_in_acc"], abs=0.02)


@pytest.mark.slow
@pytest.mark.domainbed
def test_a_queued_task_trains_a_plugins_algorithm_and_fits_its_head(stored):
    run_queued_task("queued_training")
    ours, theirs = (
        records_in(job_of(name, "Smoothed")) for name in ("queued_training", "launched")
    )
    assert [record["step"] for record in ours] == [0, 10, 20, 30]
    assert ours[0]["loss"] == pytest.approx(theirs[0]["loss"], rel=1e-3)
    assert job_of("queued_training", "Smoothed+DARE")
