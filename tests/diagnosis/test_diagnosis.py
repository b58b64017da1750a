import json
import os

import numpy as np
import pytest

from dare_domainbed.diagnosis import geometry
from dare_domainbed.diagnosis.arms import Case, Measures, run_arms
from dare_domainbed.diagnosis.study import Study
from dare_domainbed.diagnosis.verdict import verdict
from dare_domainbed.features import Features
from dare_domainbed.heads.layers import LayerFitter
from dare_domainbed.splits import split_domains
from support import data
from support.commands import cli, python, refusal, snapshot, table


def signal_in_own_block(blocks, size=150, strength=4):
    """Each domain shows its label in the block of features that `blocks` gives it, or in none."""
    random = np.random.RandomState(0)
    domain, y = np.repeat(range(len(blocks)), size), random.randint(3, size=size * len(blocks))
    X = random.randn(len(y), 3 * len(blocks))
    for row, block in enumerate(np.repeat(blocks, size)):
        if block >= 0:
            X[row, 3 * block + y[row]] += strength
    return {"X": X, "y": y, "domain": domain}


def diagnose(tmp_path, arrays):
    np.savez(tmp_path / "mine.npz", **arrays)
    return ["diagnose", "--features", tmp_path / "mine.npz", "--n_hparams", 3]


@pytest.mark.parametrize(
    ("arrays", "blamed"),
    [
        (signal_in_own_block([0, 1, 2]), "head"),
        (signal_in_own_block([0, 0, 0], strength=20), "neither"),
    ],
)
def test_the_head_is_blamed_when_the_features_suffice(tmp_path, arrays, blamed):
    found = json.loads(cli(*diagnose(tmp_path, arrays), "--format", "json").out)["verdicts"]["mine"]
    assert found["bottleneck"] == blamed
    assert found["separated"] == (blamed == "head")


@pytest.mark.parametrize(("blocks", "blamed"), [([0, 0, -1], "features"), ([0, 0, 1], "head")])
def test_features_that_lose_the_label_in_the_unseen_domain_are_blamed(blocks, blamed):
    rows, study = Features(**signal_in_own_block(blocks)), Study("synthetic", ["unseen"])
    for trial in range(3):
        study.measures[0, trial] = run_arms(
            Case(rows, split_domains(rows.domain, trial), 2, trial, 3), 3
        )
    found = verdict(study)
    assert (found.bottleneck, found.separated) == (blamed, True)
    assert getattr(found, blamed).mean > 30


def test_the_shares_and_the_labels_needed_are_the_right_differences():
    arms = {"ERM": 60, "ERM-probe": 60, "DARE": 65, "cheating-probe": 80, "cheating-full": 84}
    study = Study("made up", ["a"], {(0, 0): Measures(arms, {0: 60, 10: 69, 30: 71, 100: 77})})
    text = " ".join(verdict(study).sentences)
    for said in ("cheating-probe: +20.0", "cheating-full: +4.0", "recovers 25%", "no interval"):
        assert said in text
    assert "half with 30, and nine tenths with over 100" in text
    study.envs = ["a", "b"]
    assert verdict(study).bottleneck == "unknown"


def test_scored_rows_are_never_fitted_or_tuned_on(monkeypatch):
    X, y, domain = data.domains((60, 60, 60))
    splits = split_domains(domain, 0)
    scored, fitted, layers = splits[1].out_rows, set(), []
    real_init, real_score = LayerFitter.__init__, Case.score

    def init(self, rows, *rest):
        fitted.update(rows[:, 0])
        real_init(self, rows, *rest)

    monkeypatch.setattr(LayerFitter, "__init__", init)
    monkeypatch.setattr(
        Case, "score", lambda c, layer: layers.append(layer.weight) or real_score(c, layer)
    )

    def chosen(spoiled_rows):
        layers.clear()
        labels = y.copy()
        labels[spoiled_rows] = (labels[spoiled_rows] + 1) % 3
        run_arms(Case(Features(X, labels, domain), splits, 1, 0, 3), 5)
        return np.stack(layers)

    clean = chosen([])
    assert not fitted & set(X[scored, 0])
    assert fitted >= set(X[splits[1].in_rows, 0])
    np.testing.assert_array_equal(chosen(scored), clean)
    spoiled = chosen(splits[1].in_rows)
    assert [np.array_equal(a, b) for a, b in zip(spoiled, clean, strict=True)][:3] == [
        True,
        True,
        False,
    ]


def test_whitening_aligns_domains_that_differ_by_a_stretch():
    random = np.random.RandomState(0)
    latent, domain = random.randn(3000, 2), np.repeat(range(3), 1000)
    X = latent * np.array([[3, 30], [30, 3], [30, 3]])[domain]
    case = Case(Features(X, (latent.sum(1) > 0) * 1, domain), split_domains(domain, 0), 0, 0, 2)
    found = geometry.measure_geometry(case)
    assert found[geometry.ALIGNED_WHITENED] > 0.99 > 0.8 > found[geometry.ALIGNED_RAW]
    true, guess = np.array([1 / 3, 1 / 30]), np.array([1 / 30, 1 / 3])
    for name, other in ((geometry.GUESS_ERROR, guess), (geometry.IDENTITY_ERROR, true.mean())):
        assert found[name] == pytest.approx(
            np.linalg.norm(other - true) / np.linalg.norm(true), abs=0.06
        )


def test_names_of_any_kind_give_the_same_numbers_and_a_figure(tmp_path):
    arrays = signal_in_own_block([0, 1], size=50)
    numbered = table(*diagnose(tmp_path, {**arrays, "domain_names": ["day", "night"]}))
    assert ",".join(numbered[0]).startswith("dataset,test_env,arm,mean,stderr,n_trials")
    named = {
        "y": np.array([*"abc"])[arrays["y"]],
        "domain": np.array([b"day", b"night"])[arrays["domain"]],
    }
    assert (
        table(*diagnose(tmp_path, {**arrays, **named}), "--plot", tmp_path / "plot.svg") == numbered
    )
    assert "Labelled rows" in (tmp_path / "plot.svg").read_text()


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda a: {"X": a["X"], "labels": a["y"]}, "lacks y, domain. It has: X, labels"),
        (lambda a: {**a, "y": a["y"][1:]}, "y has the shape (99,)"),
        (lambda a: {**a, "y": a["y"] / 2}, "fractions"),
        (lambda a: {**a, "y": a["y"].astype(object)}, "could run code"),
        (lambda a: {**a, "X": a["X"] * np.nan}, "row 0 of X has NaN"),
        (lambda a: {**a, "X": a["X"][:, 0]}, "of shape (100,)"),
        (lambda a: {**a, "domain": 0 * a["domain"]}, "domain has 1 value(s)"),
        (lambda a: {**a, "domain": np.arange(100) < 3}, "the domain True has 3 row(s)"),
    ],
)
def test_a_bad_file_is_named(tmp_path, change, said):
    assert said in refusal(*diagnose(tmp_path, change(signal_in_own_block([0, 1], size=50))))


@pytest.mark.domainbed
def test_a_stock_sweep_is_only_read_and_erms_arm_is_its_own_record(digits_sweep):
    before = snapshot(digits_sweep)
    rows = table("diagnose", "--input_dir", digits_sweep, "--n_hparams", 2)
    assert snapshot(digits_sweep) == before
    lasts = [
        json.loads(p.read_text().splitlines()[-1]) for p in digits_sweep.glob("*/results.jsonl")
    ]
    recorded = [
        100 * r[f"env{e}_out_acc"] for e in range(4) for r in lasts if r["args"]["test_envs"] == [e]
    ]
    assert [float(row["mean"]) for row in rows if row["arm"] == "ERM"][:4] == pytest.approx(
        recorded
    )


def test_the_demo_needs_no_domainbed(tmp_path):
    os.environ["DOMAINBED_DIR"] = str(tmp_path)
    report = python("-m", "dare_domainbed", "demo", cwd=tmp_path)
    averages = {
        words[0]: float(words[-4]) for words in map(str.split, report.out.splitlines()[3:8])
    }
    assert averages["cheating-probe"] > 90 > max(averages[a] for a in ("ERM", "ERM-probe", "DARE"))
    assert min(averages.values()) > 75
    assert "domainbed.scripts.sweep launch" in report.out
    assert "100%" in report.err
