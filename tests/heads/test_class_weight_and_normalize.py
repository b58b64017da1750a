import numpy as np
import pytest
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import normalize
from sklearn.utils.class_weight import compute_sample_weight

from dare_domainbed import DAREClassifier, DARERegressor, LinearProbe, fit_many
from dare_domainbed.errors import UserError
from dare_domainbed.heads import registry
from dare_domainbed.heads.classifiers import GroupDROProbe, IRMProbe
from support import data

X, Y, DOMAIN = data.domains((90, 120, 100))
_KEPT = (Y == 0) | (np.arange(len(Y)) % 6 == 0)
SKEWED = X[_KEPT], Y[_KEPT], DOMAIN[_KEPT]
WEIGHTS = np.random.RandomState(0).uniform(0.2, 3, _KEPT.sum())
HEADS = [DAREClassifier(), LinearProbe(0.1), GroupDROProbe(l2=0.1), IRMProbe(l2=0.1)]


@pytest.mark.parametrize("class_weight", [None, "balanced", {0: 0.5, 2: 4}])
@pytest.mark.parametrize("weights", [None, WEIGHTS], ids=["plain", "weighted"])
def test_a_weighted_probe_is_scikit_learns(class_weight, weights):
    rows, y, _ = SKEWED
    ours = LinearProbe(0.05, class_weight=class_weight, tol=1e-12).fit(rows, y, None, weights)
    # Our loss is a weighted mean, and theirs a weighted sum.
    given = np.ones(len(y)) if weights is None else weights
    if class_weight == "balanced":  # Before 1.7, theirs counted rows and not their weights.
        class_weight = dict(enumerate(given.sum() / 3 / np.bincount(y, given)))
    total = given @ compute_sample_weight(class_weight, y)
    theirs = LogisticRegression(C=1 / 0.05 / total, class_weight=class_weight, tol=1e-12)
    theirs.fit(rows, y, weights)
    np.testing.assert_allclose(ours.predict_proba(X), theirs.predict_proba(X), atol=1e-5)


@pytest.mark.filterwarnings("ignore:DARE pulls")
@pytest.mark.parametrize("class_weight", ["balanced", {0: 1, 1: 3, "2": 2}])
def test_a_class_weight_is_a_weight_on_each_row_of_the_class(class_weight):
    by_row = compute_sample_weight(
        {0: 1, 1: 3, 2: 2} if "2" in class_weight else "balanced", SKEWED[1]
    )
    expected = fit_many(clone(HEADS), *SKEWED, by_row)
    found = fit_many([clone(h).set_params(class_weight=class_weight) for h in HEADS], *SKEWED)
    for head, other in zip(found, expected, strict=True):
        np.testing.assert_allclose(head.coef_, other.coef_, atol=1e-7)


@pytest.mark.filterwarnings("error")
def test_dare_takes_the_training_prior_for_unequal_classes_alone():
    random = np.random.RandomState(0)
    y, domain = (random.rand(1500) < 0.1).astype(int), np.arange(1500) % 3
    X = random.randn(1500, 8) + 2.5 * np.eye(8)[0] * y[:, None]
    heads = [
        DAREClassifier(**one) for one in ({}, {"prior": "uniform"}, {"class_weight": "balanced"})
    ]
    auto, uniform, _ = (head.score(X, y) for head in fit_many(heads, X, y, domain))
    assert [head.prior_ for head in heads] == ["training", "uniform", "uniform"]
    assert uniform < 0.7 < 0.91 < auto


@pytest.mark.parametrize("rooted", [False, True])
@pytest.mark.parametrize("head", [*HEADS[:2], DARERegressor()], ids=repr)
def test_normalize_is_a_fit_on_rows_of_one_length_and_unit_variance(head, rooted):
    rows = np.abs(X) if rooted else X
    by_hand = normalize(np.sqrt(rows) if rooted else rows)
    found = clone(head).set_params(normalize=True).fit(rows, Y)
    expected = clone(head).fit(by_hand := by_hand / np.sqrt(by_hand.var(0).mean()), Y)
    method = "predict" if isinstance(head, DARERegressor) else "decision_function"
    lengths = np.geomspace(1e-9, 1e9, len(X))[:, None]
    np.testing.assert_allclose(
        getattr(found, method)(rows * lengths), getattr(expected, method)(by_hand), atol=1e-6
    )


@pytest.mark.parametrize(
    ("hparams", "said"),
    [
        ({"head_class_weight": "even"}, "head_class_weight must be 'balanced'"),
        ({"head_class_weight": {"0": -1}}, "head_class_weight"),
        ({"head_normalize": "no"}, "head_normalize"),
    ],
)
def test_a_bad_hparam_is_named(hparams, said):
    with pytest.raises(UserError, match=said):
        registry.head_spec("DARE").build(hparams)


def test_a_misspelt_class_is_named():
    with pytest.raises(ValueError, match="'3', which is not in y"):
        LinearProbe(class_weight={"3": 2}).fit(X, Y)
