import json
import os

import numpy as np
import pytest

from dare_domainbed.data.features import Features
from dare_domainbed.data.splits import split_domains
from dare_domainbed.diagnosis import geometry
from dare_domainbed.diagnosis.arms import HEADS, HeldOutCase, run_arms
from dare_domainbed.evaluation.source import GivenFeatures
from dare_domainbed.heads import adapter
from support import data
from support.commands import python, snapshot, table


def test_scored_rows_are_never_fitted_or_tuned_on(monkeypatch):
    X, y, domain = data.domains((60, 60, 60))
    splits = split_domains(domain, 0)
    scored, fitted, layers = splits[1].out_rows, set(), []
    real_fit, real_score = adapter.fit_all, HeldOutCase.score

    def fit_all(heads, data, *rest):
        fitted.update(data.X[:, 0])
        real_fit(heads, data, *rest)

    def score(case, predictor):
        layers.append(adapter.layer_of(predictor.head, 3).logits(X))
        return real_score(case, predictor)

    monkeypatch.setattr(adapter, "fit_all", fit_all)
    monkeypatch.setattr(HeldOutCase, "score", score)

    def chosen(spoiled_rows):
        layers.clear()
        labels = y.copy()
        labels[spoiled_rows] = (labels[spoiled_rows] + 1) % 3
        run_arms(HeldOutCase(GivenFeatures(Features(X, labels, domain), ()), splits, 1, 0), 5)
        return np.stack(layers)

    clean = chosen([])
    assert not fitted & set(X[scored, 0])
    assert fitted >= set(X[splits[1].in_rows, 0])
    np.testing.assert_array_equal(chosen(scored), clean)
    spoiled = chosen(splits[1].in_rows)
    same = [np.array_equal(a, b) for a, b in zip(spoiled, clean, strict=True)]
    assert same[: len(HEADS) + 1] == [True] * len(HEADS) + [False]


def test_whitening_aligns_domains_that_differ_by_a_stretch():
    random = np.random.RandomState(0)
    latent, domain = random.randn(3000, 2), np.repeat(range(3), 1000)
    X = latent * np.array([[3, 30], [30, 3], [30, 3]])[domain]
    source = GivenFeatures(Features(X, (latent.sum(1) > 0) * 1, domain), ())
    case = HeldOutCase(source, split_domains(domain, 0), 0, 0)
    found = geometry.measure_geometry(case)[case.test_env]
    assert found[geometry.ALIGNED_WHITENED] > 0.99 > 0.8 > found[geometry.ALIGNED_RAW]
    assert found[geometry.ALIGNED_POOLED] < 0.8
    true, guess = np.array([1 / 3, 1 / 30]), np.array([1 / 30, 1 / 3])
    for name, other in ((geometry.GUESS_ERROR, guess), (geometry.IDENTITY_ERROR, np.ones(2))):
        angle = np.arctan2(*other) - np.arctan2(*true)
        assert found[name] == pytest.approx(abs(np.sin(angle)), abs=0.02)


def test_domains_that_differ_by_scale_alone_gain_nothing_over_a_pooled_whitener():
    random = np.random.RandomState(0)
    latent, domain = random.randn(3000, 2), np.repeat(range(3), 1000)
    X = latent * [3, 30] * np.array([4, 1, 1])[domain, None]
    source = GivenFeatures(Features(X, (latent.sum(1) > 0) * 1, domain), ())
    case = HeldOutCase(source, split_domains(domain, 0), 0, 0)
    found = geometry.measure_geometry(case)[case.test_env]
    assert found[geometry.GUESS_ERROR] < 0.02 < 0.5 < found[geometry.IDENTITY_ERROR]
    assert found[geometry.ALIGNED_WHITENED] == pytest.approx(
        found[geometry.ALIGNED_POOLED], abs=0.01
    )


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


@pytest.mark.slow
def test_the_demo_needs_no_domainbed(tmp_path):
    os.environ["DOMAINBED_DIR"] = str(tmp_path)
    report = python("-m", "dare_domainbed", "demo", cwd=tmp_path)
    averages = {
        words[0]: float(words[-4]) for words in map(str.split, report.out.splitlines()[3:11])
    }
    assert averages["cheating-probe"] > 90 > max(averages[a] for a in ("ERM", "ERM-probe", "DARE"))
    assert min(averages.values()) > 75
    assert averages["Adaptive-probe"] > averages["ERM-probe"] + 3
    assert "Try Ensemble-probe" in report.out
    assert "domainbed.scripts.sweep launch" in report.out
    assert "100%" in report.err
