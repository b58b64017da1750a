"""Files that release 1 wrote must open, and give what it gave. Never edit them to pass."""

import csv
import json
import os
import pickle
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.special import softmax
from sklearn.base import clone

from dare_domainbed import leaderboard, load_model
from dare_domainbed.cluster.task import run_task
from dare_domainbed.data.splits import split_domains
from dare_domainbed.diagnosis.arrays import study_features
from dare_domainbed.host import checkout
from dare_domainbed.report.leaderboard import RULES
from support.commands import cli, python, records, snapshot, table
from support.judged_metrics import judged

GOLDEN = Path(__file__).parent / "release1"
COMMANDS = json.loads((GOLDEN / "expected" / "commands.json").read_text())
UNCHANGED = COMMANDS.keys() - {"collect"}
REPORTS = sorted(path.name for path in (GOLDEN / "expected").iterdir() if path.stem in UNCHANGED)
STUDIES = {}
NUMBER = re.compile(r"(-?\d+\.\d+(?:e-?\d+)?)")
OF_THE_NEW_ARMS = (
    "T3A-probe and Adaptive-probe saw the inputs of its in split. The cheating arms saw their "
    "labels too",
    "The cheating arms saw labels of that domain",
)


@pytest.fixture
def stored(tmp_path, monkeypatch):
    root = shutil.copytree(GOLDEN, tmp_path / "release1")
    for file in [*root.rglob("*.json"), *root.rglob("*.jsonl")]:
        file.write_text(file.read_text().replace("/tmp/release1", str(root)))
    os.environ["DARE_DOMAINBED_DATASETS"] = f"Bugs={GOLDEN / 'images'}"
    monkeypatch.chdir(root)
    return root


@pytest.fixture(autouse=True)
def _diagnose_each_file_once(monkeypatch):
    def remembered(source, *settings):
        if (key := (source.digest, *settings)) not in STUDIES:
            STUDIES[key] = study_features(source, *settings)
        return STUDIES[key]

    monkeypatch.setattr("dare_domainbed.cli.diagnose.study_features", remembered)


def results(folder):
    return {
        path: content for path, content in snapshot(folder).items() if "_dare" not in path.parts
    }


def logits_of(file):
    model = load_model(file)
    images = sorted((GOLDEN / "images" / "a").glob("*/*"))
    return model(torch.stack([model.preprocess(image) for image in images])).detach().numpy()


def holds(new, old):
    """Say whether `new` has all that `old` has. A later release may add keys."""
    if isinstance(old, dict):
        return all(key in new and holds(new[key], value) for key, value in old.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(holds, new, old))
    return new == old


def cells_of(report):
    """Give each line's words, less the padding, the note of full names, and the warnings."""
    kept = (line for line in report.splitlines() if not re.search("In full: |[Ww]arning", line))
    return list(filter(None, (re.sub(r"-{2,}", "", line).split() for line in kept)))


@pytest.mark.slow
@pytest.mark.domainbed
def test_each_leaderboard_is_the_same_but_for_short_labels_and_the_backbones_column(stored):
    command = [*COMMANDS["collect"].split(), "--selection", *RULES]
    labels = {row["full_name"]: row["algorithm"] for row in table(*command)}
    renamed = (f"rows.rename.'{old}' = '{old}'\n" for old, new in labels.items() if old != new)
    Path("layout.toml").write_text("".join(["columns.hide = 'Backbone'\n", *renamed]))
    for file in stored.glob("expected/collect.*"):
        style, theirs = file.suffix[1:], file.read_text()
        ours = cli(*command, "--layout", "layout.toml", "--format", style).out.partition("<img")[0]
        if style == "json":
            for old, new in labels.items():  # Warnings know no layout.
                theirs = theirs.replace(f"{old}: ", f"{new}: ") if old != new else theirs
            ours, theirs = json.loads(ours), json.loads(theirs)
            assert holds(ours["rows"], theirs["rows"])
            assert ours["warnings"] == theirs["warnings"]
        elif style == "csv":
            assert holds(*(list(csv.DictReader(one.splitlines())) for one in (ours, theirs)))
            assert ours.startswith(theirs.splitlines()[0])
        else:
            assert cells_of(ours) == cells_of(theirs)


def is_among(new, old):
    """As `holds`, but lists may gain items, and fitted numbers round by the processor."""
    if isinstance(old, dict):
        return all(key in new and is_among(new[key], value) for key, value in old.items())
    if isinstance(old, list):
        rest = iter(new)
        return all(any(is_among(one, item) for one in rest) for item in old)
    new, old = NUMBER.split(str(new)), NUMBER.split(str(old))
    numbers = [list(map(float, parts[1::2])) for parts in (new, old)]
    return new[::2] == old[::2] and numbers[0] == pytest.approx(numbers[1], abs=3e-3)


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=() if "diagnose" in n else pytest.mark.domainbed) for n in REPORTS],
)
@pytest.mark.slow
def test_each_report_says_all_that_it_did(stored, name):
    command, style = name.split(".")
    ours = cli(*COMMANDS[command].split(), "--format", style).out.partition("<img")[0]
    theirs = (stored / "expected" / name).read_text()
    if command == "selected":
        assert ours == theirs
        return
    ours = ours.replace(*OF_THE_NEW_ARMS)
    if style == "json":
        assert is_among(json.loads(ours), json.loads(theirs))
    else:
        assert is_among(*([" ".join(line) for line in cells_of(one)] for one in (ours, theirs)))


def test_pickled_estimators_predict_adapt_and_fit_again():
    heads = pickle.loads((GOLDEN / "estimators.pkl").read_bytes())
    arrays, expected = np.load(GOLDEN / "features.npz"), np.load(GOLDEN / "expected/estimators.npz")
    X = arrays["X"]
    for number, head in enumerate(heads):
        again = clone(head).fit(X, arrays["y"], arrays["domain"])
        for one, tolerance in ((head, 1e-12), (again, 0.1)):
            scores = getattr(one, "decision_function", one.predict)(X)
            np.testing.assert_allclose(scores, expected[f"arr_{number}"], atol=tolerance)
    np.testing.assert_allclose(heads[0].adapt(X[:40]).decision_function(X), expected["adapted"])


def test_an_exported_model_gives_the_same_logits():
    expected = np.load(GOLDEN / "expected" / "logits.npy")
    np.testing.assert_allclose(logits_of(GOLDEN / "model.safetensors"), expected, atol=1e-3)


@pytest.mark.domainbed
def test_a_stock_route_checkpoint_exports_as_it_did(stored):
    cli("export", "stock/dare", "--output", "again.safetensors")
    np.testing.assert_array_equal(logits_of("again.safetensors"), logits_of("model.safetensors"))


@pytest.mark.domainbed
def test_a_stored_head_exports_with_its_recorded_accuracy(stored):
    for file in stored.glob("heads/*/results.jsonl"):
        record = json.loads(file.read_text())
        cli("export", file.parent, "--output", file.parent / "model.safetensors")
        right = logits_of(file.parent / "model.safetensors").argmax(1) == np.repeat(range(3), 5)
        assert right.sum() == pytest.approx(12 * record["env0_in_acc"] + 3 * record["env0_out_acc"])


@pytest.mark.domainbed
def test_stored_heads_get_other_metrics_from_their_stored_features(stored):
    rows = leaderboard("frozen", selection="oracle", metric="nll", show_hparams=True)
    run = rows[0]["selected"][0]
    cli("export", run["folder"], "--output", "head.safetensors")
    tested = split_domains(np.repeat(range(3), 15), trial=0)[0].in_rows
    probabilities = softmax(logits_of("head.safetensors")[tested], 1)
    expected = judged("nll", np.repeat(range(3), 5)[tested], probabilities)
    assert run["nll"] == pytest.approx(expected, abs=1e-3)
    assert "fitted before such heads kept their predictions" in rows[4]["note"]


@pytest.mark.domainbed
@pytest.mark.parametrize(
    ("sweep", "flags"),
    [
        ("heads", "--input_dir erm"),
        (
            "frozen",
            "--pretrained weights --datasets Bugs --algorithms DARE-JIT ERM-probe --n_trials 2 "
            '--single_test_envs --hparams {"timm_input_size":32}',
        ),
    ],
)
def test_stored_heads_count_and_stored_features_are_used(stored, sweep, flags):
    command = ["fit-heads", "--output_dir", sweep, "--n_hparams", 1, *flags.split()]
    before, features = records(stored / sweep), snapshot(stored / sweep / "_dare" / "features")
    assert "Fitted 0 new" in cli(*command).out
    shutil.rmtree(min(stored.glob(f"{sweep}/*/done")).parent)
    report = cli(*command)
    assert "Fitted 1 new" in report.out
    assert "warning" not in report.err
    assert holds(records(stored / sweep), before)
    assert snapshot(stored / sweep / "_dare" / "features").items() >= features.items()


@pytest.mark.domainbed
@pytest.mark.parametrize("keys", ["", 'resume = true\nevaluate = "needed"\n'])
def test_a_finished_sweep_reruns_nothing(stored, keys):
    Path("spec.toml").write_text(keys + Path("spec.toml").read_text())
    for job in (stored / "after_the_queue").iterdir():
        job.rename(stored / "launched" / job.name)
    before = results(stored / "launched")
    assert "0 run(s) launched; 5 were done" in cli("launch", "spec.toml").out
    assert results(stored / "launched") == before
    assert "5 runs: 5 done" in cli("status", "launched").out


@pytest.mark.domainbed
def test_a_stored_job_that_was_cut_short_counts_for_no_command(stored):
    file = min(
        path for path in stored.glob("launched/*/results.jsonl") if path.read_text().count("\n") > 1
    )
    file.write_text(file.read_text().splitlines(keepends=True)[0])
    assert "(3 of 5 runs are done)" in cli("launch", "spec.toml", "--dry_run").out
    assert "1 unfinished run(s) left out" in cli("collect", "--input_dir", "launched").err


@pytest.mark.slow
@pytest.mark.domainbed
def test_a_task_that_release_1_queued_runs_to_its_end(stored):
    [waiting] = stored.rglob("*_submitted.pkl")
    call = pickle.loads(waiting.read_bytes())
    assert call.function is run_task
    tasks = waiting.with_name("tasks.json")
    text = tasks.read_text().replace("@PYTHON@", sys.executable)
    tasks.write_text(text.replace("@DOMAINBED@", str(checkout.root())))
    arguments = (str(stored / "launched"), *call.args[1:])
    python("-c", f"from {run_task.__module__} import run_task; run_task{arguments!r}")
    assert "5 runs: 5 done" in cli("status", "launched").out
    assert records(stored / "launched").keys() >= records(stored / "after_the_queue").keys()
