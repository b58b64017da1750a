"""Suggesting rows to label, and learning from their labels."""

import copy

import numpy as np
import pytest
import torch

from dare_domainbed import AdaptiveProbe, DAREClassifier, LinearProbe
from dare_domainbed.heads.t3a import T3AProbe
from dare_domainbed.model.exported_heads import head_of
from support import data

NAMES = np.array(["ant", "bee", "cat"])


def site(seed, centres):
    random = np.random.RandomState(seed)
    y = random.randint(3, size=150)
    return (centres[y] + random.randn(150, 8)).astype(np.float32), y


CENTRES = 3 * np.eye(8)[:3]
KNOWN_X, KNOWN_Y = site(0, CENTRES)
# At the new site, cats look more like bees than like cats, though they form their own cluster.
X, Y = site(1, np.r_[CENTRES[:2], [0.7 * CENTRES[1] + 4 * np.eye(8)[5]]] + 2 * np.eye(8)[7])


@pytest.fixture(scope="module")
def fitted():
    return AdaptiveProbe().fit(KNOWN_X, NAMES[KNOWN_Y])


@pytest.mark.parametrize("way", ["none", "rescale", "self-train"])
def test_suggested_labels_help_with_a_class_that_has_moved(fitted, way):
    head = copy.copy(fitted)
    head.way_ = way
    rows, (others, truth) = head.suggest(X, 15), (X[75:], NAMES[Y[75:]])
    right, wrong = (head.adapt(X, (X[rows], NAMES[y[rows]])) for y in (Y, Y.clip(max=1)))
    assert right.score(others, truth) > wrong.score(others, truth) + 0.03
    assert right.score(others, truth) > head.score(others, truth) + 0.05


def test_many_labels_overrule_a_head_that_learnt_nothing():
    head = AdaptiveProbe().fit(KNOWN_X, np.random.RandomState(0).permutation(KNOWN_Y))
    assert head.adapt(X, (X[:100], Y[:100])).score(X[100:], Y[100:]) > 0.85


def test_suggestions_are_distinct_and_a_longer_list_goes_on_from_a_shorter(fitted):
    every = fitted.suggest(X, 1000)
    assert sorted(every) == list(range(len(X)))
    np.testing.assert_array_equal(fitted.suggest(X, 7), every[:7])
    assert len(set(fitted.suggest(X[[0] * 9], 3))) == 3


def test_labelled_rows_count_the_same_whether_or_not_they_are_among_the_others(fitted):
    labelled = X[:10], NAMES[Y[:10]]
    np.testing.assert_array_equal(*(fitted.adapt(rows, labelled).coef_ for rows in (X, X[10:])))
    np.testing.assert_array_equal(fitted.adapt(X, (X[:0], [])).coef_, fitted.adapt(X).coef_)
    assert np.isfinite(fitted.adapt(X[:1], (X[:1], ["cat"])).coef_).all()


def test_bad_requests_are_named(fitted):
    for labelled, said in (
        ((X[:2], ["ant", "dog"]), "'dog' is not a class"),
        ((X[:2], ["ant"]), "2 labelled rows, but 1"),
        ((X[:1, :3], ["ant"]), "features"),
    ):
        with pytest.raises(ValueError, match=said):
            fitted.adapt(X, labelled)
    with pytest.raises(ValueError, match="n must be a positive integer"):
        fitted.suggest(X, 0)


def test_the_layer_and_the_exported_head_do_as_the_estimator_does(fitted):
    places, rows, tensor = np.array([0, 2, 3]), fitted.suggest(X, 9), torch.from_numpy(X)
    layer = fitted.to_layer().spread(places, 4)
    expected = fitted.adapt(X, (X[rows], NAMES[Y[rows]])).decision_function(X)
    assert layer.suggest(X, 9).tolist() == head_of(layer).suggest(tensor, 9).tolist() == list(rows)
    exported = head_of(layer).adapt(tensor, labelled=(tensor[rows], places[Y[rows]]))
    adapted = layer.adapt(X, labelled=(X[rows], places[Y[rows]]))
    for logits in (adapted.logits(X), exported(tensor).detach().numpy()):
        np.testing.assert_allclose(logits[:, places], expected, atol=0.02)
    with pytest.raises(ValueError, match="1 is not a class"):
        layer.adapt(X, labelled=(X[:1], np.array([1])))


@pytest.mark.parametrize("head", [LinearProbe(), DAREClassifier(), T3AProbe()], ids=repr)
def test_any_other_layer_learns_from_labels_too(head):
    layer = head.fit(KNOWN_X, KNOWN_Y).to_layer().spread(np.arange(3), 3)
    rows, plain = layer.suggest(X, 30), layer.adapt(X) if layer.config.adapter else layer
    before, after = (
        one.logits(X).argmax(1) == Y for one in (plain, layer.adapt(X, (X[rows], Y[rows])))
    )
    assert after.mean() > before.mean()


@pytest.mark.pacs
def test_five_labels_a_class_gain_on_digits():
    file = np.load(data.REAL / "digits_resnet18.npz")
    rows, y, domain = file["X"].astype(np.float32), file["y"], file["domain"]
    known, new = (domain != 3) & (np.arange(len(y)) % 3 == 0), np.flatnonzero(domain == 3)
    head = AdaptiveProbe().fit(rows[known], y[known], domain[known])
    asked = new[head.suggest(rows[new], 50)]
    others, labelled = np.setdiff1d(new, asked), (rows[asked], y[asked])
    before, after = (
        head.adapt(rows[new], one).score(rows[others], y[others]) for one in (None, labelled)
    )
    assert after > before + 0.1
