"""Files that release 1 wrote must open, and give what it gave. Never edit them to pass."""

import json
import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.special import softmax
from sklearn.base import clone

from dare_domainbed import leaderboard, load_model
from dare_domainbed.data.splits import split_domains
from support.commands import cli, records, snapshot
from support.judged_metrics import judged

GOLDEN = Path(__file__).parent / "release1"
COMMANDS = json.loads((GOLDEN / "expected" / "commands.json").read_text())


@pytest.fixture
def stored(tmp_path, monkeypatch):
    root = shutil.copytree(GOLDEN, tmp_path / "release1")
    for file in [*root.rglob("*.json"), *root.rglob("*.jsonl")]:
        file.write_text(file.read_text().replace("/tmp/release1", str(root)))
    os.environ["DARE_DOMAINBED_DATASETS"] = f"Bugs={GOLDEN / 'images'}"
    monkeypatch.chdir(root)
    return root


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


def numbers(rows, *keys):
    """Give each filled cell by its `keys`, and by its algorithm, since a label may be reworded."""
    return sorted(
        (
            *(row[key].split(" (")[0] for key in keys),
            row["n_trials"],
            row["mean"],
            row["stderr"] or 0,
        )
        for row in rows
        if row["mean"] is not None and not row.get("algorithm", "").endswith(" step)")
    )


def assert_among(ours, theirs, tolerance):
    assert theirs
    for *names, mean, stderr in theirs:
        alike = [row[-2:] for row in ours if list(row[:-2]) == names]
        assert pytest.approx((mean, stderr), abs=tolerance) in alike, names


def rows_of(name, *more):
    ours = json.loads(cli(*COMMANDS[name].split(), *more, "--format", "json").out)
    return ours["rows"], json.loads((GOLDEN / "expected" / f"{name}.json").read_text())["rows"]


@pytest.mark.domainbed
@pytest.mark.parametrize("name", ["collect", "selected"])
def test_each_leaderboard_has_the_same_numbers(stored, name):
    keys = "selection", "dataset", "algorithm", "test_env"
    ours, theirs = (numbers(rows, *keys) for rows in rows_of(name))
    assert ours == theirs != []


@pytest.mark.slow
@pytest.mark.parametrize("name", ["diagnose", pytest.param("sweep", marks=pytest.mark.domainbed)])
def test_each_diagnosis_has_the_numbers_that_it_had(stored, name):
    # Fitted numbers round by the processor.
    assert_among(*(numbers(rows, "measure", "arm", "test_env") for rows in rows_of(name)), 3e-3)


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
    assert {row["mean"] for row in rows if row["algorithm"] == "DARE-JIT"} == {None}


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
    # DARE's method has changed since, so its row would be fitted whole.
    files = sorted(stored.glob(f"{sweep}/*/results.jsonl"))
    shutil.rmtree(next(file for file in files if '"ERM-probe"' in file.read_text()).parent)
    for [record] in before.values():
        assert record["source"].pop("matches_its_job")  # No other kind of head is fitted now.
    report = cli(*command)
    after = records(stored / sweep)
    assert "Fitted 1 new" in report.out
    assert "warning" not in report.err
    if sweep == "frozen":  # Its features have a tiny variance, so a probe now scales them up.
        for job, [record] in before.items():
            if record["args"]["algorithm"] == "ERM-probe":
                old = [record.pop(key) for key in list(record) if key.endswith("_acc")]
                new = [value for key, value in after[job][0].items() if key.endswith("_acc")]
                assert sum(new) >= sum(old) - 1e-9
    assert holds(after, before)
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
def test_a_run_that_release_1_left_in_the_queue_is_launched_again(stored, monkeypatch):
    monkeypatch.setattr("dare_domainbed.cluster.scheduler.queue", lambda *_: {})  # It has ended.
    assert "5 runs: 4 done" in cli("status", "launched").out
    assert "1 run(s) launched" in cli("launch", "spec.toml").out
    assert records(stored / "launched").keys() >= records(stored / "after_the_queue").keys()
