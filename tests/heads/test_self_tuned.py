"""EnsembleProbe and AdaptiveProbe."""

import pickle

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.utils.estimator_checks import check_estimator

from dare_domainbed import AdaptiveProbe, DAREClassifier, EnsembleProbe, LinearProbe, fit_many
from dare_domainbed.heads.tuning import blending, self_training
from support import data

X, Y, DOMAIN = data.domains()


def real(name, held_out, every=1):
    arrays = np.load(data.REAL / f"{name}.npz")
    rows, y, domain = (arrays[key][::every] for key in ("X", "y", "domain"))
    rows, tested = rows.astype(np.float32), domain == held_out
    return (rows[~tested], y[~tested], domain[~tested]), (rows[tested], y[tested])


@pytest.fixture(scope="module")
def cartoons():
    training, target = real("pacs_resnet18", held_out=1, every=3)
    return *fit_many([AdaptiveProbe(), LinearProbe()], *training), *target


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.parametrize("head", [EnsembleProbe(), AdaptiveProbe()], ids=repr)
def test_scikit_learns_own_checks(head, monkeypatch):
    monkeypatch.setattr(blending, "MEMBERS", blending.MEMBERS[1::3])  # A probe and a DARE.
    results = check_estimator(head, on_fail=None)
    assert len(results) > 40
    assert [(r["check_name"], r["exception"]) for r in results if r["status"] == "failed"] == []


def test_whole_weights_are_repeated_rows_and_their_order_is_nothing():
    counts = np.random.RandomState(0).randint(4, size=len(Y))
    repeated = (a.repeat(counts, 0)[::-1] for a in (X, Y, DOMAIN))
    weighted, expected = AdaptiveProbe().fit(X, Y, DOMAIN, counts), AdaptiveProbe().fit(*repeated)
    assert weighted.choice_ == expected.choice_
    np.testing.assert_allclose(weighted.adapt(X).coef_, expected.adapt(X).coef_, atol=1e-6)


def test_the_ensemble_does_not_follow_dare_where_dare_fails():
    random = np.random.RandomState(0)
    y, domain = (random.rand(900) < 0.15) * 1, np.arange(900) % 3
    rows = random.randn(900, 8) + 2 * np.eye(8)[y] + 0.2 * np.eye(8)[domain + 2]
    with pytest.warns(UserWarning, match="balanced"):
        heads = fit_many(
            [EnsembleProbe(), LinearProbe(), DAREClassifier(prior="uniform")],
            rows[:600],
            y[:600],
            domain[:600],
        )
    ensemble, probe, dare = (head.score(rows[600:], y[600:]) for head in heads)
    assert ensemble >= probe - 0.01 > dare + 0.1


def test_lopsided_labels_are_warned_of_and_forbid_adapting():
    random = np.random.RandomState(0)
    y, domain = (random.rand(600) < 0.1) * 1, np.arange(600) % 3
    rows = random.randn(600, 8) + 6 * np.eye(8)[y]
    with pytest.warns(UserWarning, match="One class has 89% of the rows"):
        head = AdaptiveProbe().fit(rows, y, domain)
    assert min(head.rehearsal_["centre"].values()) > -0.5
    assert head.way_ == "none"
    assert AdaptiveProbe(class_weight="balanced").fit(rows, y, domain).way_ != "none"


def test_adapting_gives_a_copy_that_scores_row_by_row_and_starts_afresh():
    head = AdaptiveProbe().fit(X, Y, DOMAIN)
    np.testing.assert_array_equal(head.coef_, EnsembleProbe().fit(X, Y, DOMAIN).coef_)
    head.way_, before = "self-train", head.decision_function(X)
    adapted = pickle.loads(pickle.dumps(head)).adapt(X[:60] + 1)
    scores = adapted.decision_function(X)
    assert not np.allclose(scores, before)
    np.testing.assert_array_equal(head.decision_function(X), before)
    np.testing.assert_allclose(adapted.decision_function(X[7:8]), scores[7:8])
    np.testing.assert_array_equal(adapted.adapt(X[60:]).coef_, head.adapt(X[60:]).coef_)


@pytest.mark.parametrize("way", self_training.STRATEGIES)
def test_no_target_is_too_odd_to_adapt_to(way):
    head = AdaptiveProbe().fit(X, Y)
    head.way_ = way
    for target in (X[:1], X[:2], X[[0] * 50], 0 * X, X * 1e15, X.astype(np.float16)):
        assert np.isfinite(head.adapt(target).predict_proba(X)).all()
    for target, said in ((X[:0], "0 sample"), (X * np.nan, "NaN"), (X[:, 1:], "features")):
        with pytest.raises(ValueError, match=said):
            head.adapt(target)


@pytest.mark.pacs
def test_adapting_wins_on_cartoons(cartoons):
    head, probe, rows, y = cartoons
    assert head.choice_ == "normalized rows; adaptation: self-train"
    assert head.score(rows, y) > probe.score(rows, y)
    assert head.adapt(rows[::2]).score(rows[1::2], y[1::2]) > probe.score(rows[1::2], y[1::2]) + 0.1


@pytest.mark.pacs
@pytest.mark.parametrize("kind", ["skewed", "tiny", "one class"])
def test_a_hard_target_does_no_harm(cartoons, kind):
    head, probe, rows, y = cartoons
    random, gains = np.random.RandomState(0), []
    for label in range(7):
        shares = np.roll(np.geomspace(1, 1 / 20, 7), label)
        kept = {
            "skewed": random.rand(len(y)) < shares[y],
            "tiny": random.permutation(len(y)) < 10,
            "one class": y == label,
        }[kind]
        target = rows[kept], y[kept]
        gains.append(head.adapt(target[0]).score(*target) - probe.score(*target))
    assert np.mean(gains) > -0.02


@pytest.mark.pacs
def test_the_rehearsal_forbids_self_training_where_classes_do_not_cluster():
    training, (rows, y) = real("reviews_minilm", held_out=0, every=3)
    head = clone(AdaptiveProbe()).fit(*training)
    assert head.way_ != "self-train"
    assert head.adapt(rows).score(rows, y) > head.score(rows, y) - 0.01
    head.way_ = "self-train"
    assert head.adapt(rows[y == 0]).score(rows[y == 0], y[y == 0]) < head.score(rows, y) - 0.05


def test_the_graph_is_built_in_blocks_of_any_size(monkeypatch):
    head = AdaptiveProbe().fit(X, Y, DOMAIN)
    head.way_ = "self-train"
    whole = head.adapt(X).coef_
    monkeypatch.setattr(self_training, "_SIMILARITIES_AT_ONCE", 7 * len(X))
    np.testing.assert_allclose(head.adapt(X).coef_, whole, atol=1e-9)
