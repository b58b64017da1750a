"""EnsembleProbe and AdaptiveProbe."""

import copy
import pickle

import numpy as np
import pytest
import torch
from sklearn.base import clone
from sklearn.metrics import balanced_accuracy_score
from sklearn.utils.estimator_checks import check_estimator

from dare_domainbed import AdaptiveProbe, DAREClassifier, EnsembleProbe, LinearProbe, fit_many
from dare_domainbed.heads.tuning import cross_validation, members, self_training
from dare_domainbed.model.exported_heads import head_of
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
    monkeypatch.setattr(members, "SETTINGS", {k: v[:1] for k, v in members.SETTINGS.items()})
    monkeypatch.setattr(members, "_LEAST_L2_OF_A_TABLE", 0.2)
    monkeypatch.setattr(cross_validation, "_FOLDS_OF_ONE_DOMAIN", 2)
    results = check_estimator(head, on_fail=None)
    assert len(results) > 40
    assert [(r["check_name"], r["exception"]) for r in results if r["status"] == "failed"] == []


def test_whole_weights_are_repeated_rows_and_their_order_is_nothing():
    counts = np.random.RandomState(0).randint(4, size=len(Y))
    repeated = (a.repeat(counts, 0)[::-1] for a in (X, Y, DOMAIN))
    weighted, expected = AdaptiveProbe().fit(X, Y, DOMAIN, counts), AdaptiveProbe().fit(*repeated)
    assert weighted.choice_ == expected.choice_
    for way in ("rescale", "self-train"):
        weighted.way_ = expected.way_ = way
        scores = (head.adapt(2 * X + 3).decision_function(X) for head in (weighted, expected))
        np.testing.assert_allclose(*scores, atol=1e-5)


def test_the_ensemble_does_not_follow_dare_where_dare_fails():
    random = np.random.RandomState(0)
    y, domain = (random.rand(900) < 0.15) * 1, np.arange(900) % 3
    rows = random.randn(900, 8) + 2 * np.eye(8)[y] + 0.2 * np.eye(8)[domain + 2]
    heads = [EnsembleProbe(), LinearProbe(), DAREClassifier(prior="uniform")]
    fit_many(heads, rows[:600], y[:600], domain[:600])
    ensemble, probe, dare = (head.score(rows[600:], y[600:]) for head in heads)
    assert ensemble >= probe - 0.01 > dare + 0.1


def problem(seed, width, n_rows=450):
    """Give the training rows of two domains, and a third domain. A few columns tell the class."""
    random = np.random.RandomState(seed)
    y, domain = random.randint(3, size=n_rows), np.arange(n_rows) % 3
    rows = random.randn(n_rows, width) + 0.2 * random.randn(3, width)[domain]
    rows[:, :6] += 1.5 * np.eye(3).repeat(2, 1)[y]
    return np.exp(rows / 2), y, domain, random


def held_out_guesses(rows, y, domain):
    known = domain < 2
    return EnsembleProbe().fit(rows[known], y[known], domain[known]).predict(rows[~known])


@pytest.mark.parametrize("seed", range(3))
def test_the_unit_and_offset_of_a_tables_column_change_no_prediction(seed):
    rows, y, domain, random = problem(seed, width=8)
    expected, columns = held_out_guesses(rows, y, domain), random.permutation(8)[:3]
    rows[:, columns] += random.uniform(-1e4, 1e4, 3)
    rows[:, columns] *= 10 ** random.uniform(-8, 8, 3)
    np.testing.assert_array_equal(held_out_guesses(rows, y, domain), expected)


@pytest.mark.parametrize(("seed", "width"), [(0, 8), (1, 20), (2, 70), (3, 150)])
def test_an_odd_column_costs_no_more_than_noise(seed, width):
    rows, y, domain, random = problem(seed, width, n_rows=1200)
    one = np.arange(width) == random.randint(6)
    changes = [
        np.where(one, rows * 1e5, rows),
        np.where(one, rows * 1e-5 - 300, rows),
        np.c_[rows, np.full(len(y), 7e8), 1e4 * random.randn(len(y))],
    ]
    plain, *changed = (np.mean(held_out_guesses(r, y, domain) == y[2::3]) for r in (rows, *changes))
    assert min(changed) > plain - 0.03 > 0.7


def test_the_scale_of_all_rows_changes_nothing():
    rows, y, domain, _ = problem(0, width=70)
    guesses = (held_out_guesses(rows * scale, y, domain) for scale in (1, 2**-12))
    assert np.mean(np.equal(*guesses)) > 0.95


def test_a_rare_class_that_no_line_separates_is_found_with_no_warning(recwarn):
    rows, domain = np.random.RandomState(0).randn(900, 3), np.arange(900) % 3
    y = np.hypot(*rows.T[:2]) < 0.45
    head = AdaptiveProbe().fit(rows[:600], y[:600], domain[:600])
    assert y.mean() < 0.12
    assert head.choice_.startswith("mostly kernel members")
    assert balanced_accuracy_score(y[600:], head.adapt(rows[600:]).predict(rows[600:])) > 0.85
    assert not recwarn


@pytest.fixture(scope="module")
def drifting():
    """Give a head for sensors whose gain and offset differ by site, and a new site."""
    random = np.random.RandomState(0)
    y, site = random.randint(4, size=900), np.arange(900) % 9
    rows = 1.5 * random.randn(4, 10)[y] + random.randn(900, 10)
    rows = rows * np.exp(0.4 * random.randn(9, 10))[site] + 1.5 * random.randn(9, 10)[site]
    return AdaptiveProbe().fit(rows[site > 0], y[site > 0], site[site > 0]), rows[::9], y[::9]


def test_rescaling_mends_a_drift_and_leaves_a_target_of_one_class_alone(drifting):
    head, rows, y = drifting
    head = copy.copy(head)
    assert head.rehearsal_["rescale"]["as it is"] > 3
    head.way_ = "rescale"
    assert head.adapt(rows).score(rows, y) > max(head.score(rows, y), 0.9)
    lone = rows[head.predict(rows) == y[0]]
    np.testing.assert_array_equal(head.adapt(lone).predict_proba(rows), head.predict_proba(rows))


@pytest.mark.parametrize("way", ["rescale", "self-train"])
def test_the_map_the_layer_and_the_exported_head_agree(drifting, way):
    head, rows, _ = drifting
    head, places = copy.copy(head), np.array([0, 1, 3, 4])
    head.way_, tensor = way, torch.tensor(rows).float()
    layer, adapted = head.to_layer().spread(places, 5), head.adapt(rows)
    expected = adapted.normalizer_(rows) @ adapted.coef_.T + adapted.intercept_
    assert not np.allclose(expected, head.decision_function(rows), atol=0.1)
    exported = head_of(layer).adapt(tensor)(tensor).detach().numpy()
    for logits in (layer.adapt(tensor.numpy()).logits(rows), exported):
        np.testing.assert_allclose(logits[:, places], expected, atol=0.02)
        assert 2 not in logits.argmax(1)


def test_a_large_training_set_is_tuned_on_a_sample_that_has_every_class(monkeypatch):
    monkeypatch.setattr(cross_validation, "_MOST_ROWS", 150)
    rows, y, domain, _ = problem(0, width=8, n_rows=900)
    y[:2] = 3
    head = AdaptiveProbe().fit(rows[:600], y[:600], domain[:600])
    assert head.classes_.tolist() == [0, 1, 2, 3]
    assert head.normalizer_.centres.shape[1] < 200
    assert head.adapt(rows[600:]).score(rows[600:], y[600:]) > 0.8


def test_adapting_gives_a_copy_that_scores_row_by_row_and_starts_afresh():
    head = AdaptiveProbe().fit(X, Y, DOMAIN)
    np.testing.assert_array_equal(head.coef_, EnsembleProbe().fit(X, Y, DOMAIN).coef_)
    head.way_, before = "self-train", head.decision_function(X)
    adapted = pickle.loads(pickle.dumps(head)).adapt(X[:60] + 3)
    scores = adapted.decision_function(X)
    assert not np.allclose(scores, before)
    np.testing.assert_array_equal(head.decision_function(X), before)
    np.testing.assert_allclose(adapted.decision_function(X[7:8]), scores[7:8])
    np.testing.assert_array_equal(adapted.adapt(X - 3).coef_, head.adapt(X - 3).coef_)


@pytest.mark.parametrize("way", ["none", "centre", "rescale", "self-train"])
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
    assert head.choice_.endswith("; adaptation: self-train")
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
def test_a_mixture_of_domains_does_no_harm(cartoons):
    head, file = cartoons[0], np.load(data.REAL / "pacs_resnet18.npz")
    rows, y = file["X"][1::6].astype(np.float32), file["y"][1::6]
    assert head.adapt(rows).score(rows, y) > head.score(rows, y) - 0.01


@pytest.mark.pacs
def test_one_training_domain_is_enough_to_adapt():
    (rows, y, domain), target = real("pacs_resnet18", held_out=0, every=2)
    head = AdaptiveProbe().fit(rows[domain == 1], y[domain == 1])
    assert head.adapt(target[0]).score(*target) > head.score(*target) + 0.1


@pytest.mark.pacs
def test_cross_validation_forbids_self_training_where_classes_do_not_cluster():
    training, (rows, y) = real("reviews_minilm", held_out=0, every=3)
    head = clone(AdaptiveProbe()).fit(*training)
    assert head.way_ != "self-train"
    assert head.adapt(rows).score(rows, y) > head.score(rows, y) - 0.01
    head.way_ = "self-train"
    assert head.adapt(rows[y == 0]).score(rows[y == 0], y[y == 0]) < head.score(rows, y) - 0.05


def test_the_graph_is_built_in_blocks_of_any_size(monkeypatch):
    head = AdaptiveProbe().fit(X, Y, DOMAIN)
    head.way_ = "self-train"
    whole = head.adapt(X + 3).coef_
    monkeypatch.setattr(self_training, "_SIMILARITIES_AT_ONCE", 7 * len(X))
    np.testing.assert_allclose(head.adapt(X + 3).coef_, whole, atol=1e-9)


def test_two_sides_of_one_cluster_lose_nothing_to_a_shift_in_useless_columns():
    random = np.random.default_rng(2)
    X = random.normal(size=(900, 80))
    y = X[:, 0] + X[:, 1] > 0
    X[300:, 40:] += random.normal(size=40)
    head, target = AdaptiveProbe().fit(X[:300], y[:300]), (X[300:], y[300:])
    assert head.adapt(X[300:]).score(*target) >= head.score(*target) - 0.01
