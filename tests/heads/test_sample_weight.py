import numpy as np
import pytest
import sklearn
from sklearn.base import clone
from sklearn.linear_model import Ridge
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from dare_domainbed import DAREClassifier, DARERegressor, LinearProbe, fit_many
from dare_domainbed.heads.classifiers import GroupDROProbe, IRMProbe
from support import data

X, Y, DOMAIN = data.domains()
COUNTS = np.random.RandomState(0).randint(4, size=len(Y))


def test_whole_weights_are_repeated_rows():
    heads = [
        DAREClassifier(),
        DAREClassifier(penalty=np.inf, test_whitener="mean_covariance"),
        DAREClassifier(whitening="pooled"),
        DARERegressor(),
        DARERegressor(penalty=2.0),
        LinearProbe(0.1),
        LinearProbe(0.1, domain_weighting="pooled"),
        GroupDROProbe(l2=0.1),
        IRMProbe(l2=0.1),
        Ridge(),
    ]
    repeated = fit_many(clone(heads), *(a.repeat(COUNTS, 0) for a in (X, Y, DOMAIN)))
    for head, expected in zip(fit_many(heads, X, Y, DOMAIN, COUNTS), repeated, strict=True):
        np.testing.assert_allclose(head.coef_, expected.coef_, atol=1e-7)
        np.testing.assert_allclose(head.intercept_, expected.intercept_, atol=1e-7)


@pytest.mark.parametrize("weighting", ["equal", "pooled"])
def test_a_domains_total_weight_matters_only_when_rows_are_pooled(weighting):
    head = LinearProbe(0.1, domain_weighting=weighting, tol=1e-9)
    plain, heavy = (clone(head).fit(X, Y, DOMAIN, w).coef_ for w in (None, 10.0**DOMAIN))
    assert np.allclose(plain, heavy, atol=1e-3) == (weighting == "equal")


@pytest.mark.parametrize(
    ("weights", "said"),
    [(COUNTS - 1, "negative"), (COUNTS * np.nan, "NaN"), (COUNTS[1:], "shape"), (0 * Y, "zero")],
)
def test_bad_weights_are_named(weights, said):
    with pytest.raises(ValueError, match=f"sample_weight.*{said}"):
        DAREClassifier().fit(X, Y, DOMAIN, weights)


def test_an_estimator_that_takes_no_weights_is_named_before_any_fit():
    heads = [Ridge(), KNeighborsClassifier()]
    with pytest.raises(ValueError, match=r"KNeighborsClassifier\.fit does not take sample_weight"):
        fit_many(heads, X, Y, DOMAIN, COUNTS)
    assert not hasattr(heads[0], "coef_")


@pytest.mark.parametrize("asks", [False, True])
@pytest.mark.parametrize("kind", [DAREClassifier, DARERegressor])
def test_routing_gives_a_head_weights_only_if_it_asks(kind, asks):
    with sklearn.config_context(enable_metadata_routing=True):
        scaler = StandardScaler().set_fit_request(sample_weight=True)
        head = kind().set_fit_request(sample_weight=True) if asks else kind()
        make_pipeline(scaler, head).fit(X, Y, sample_domain=DOMAIN, sample_weight=COUNTS)
    expected = kind().fit(scaler.transform(X), Y, DOMAIN, COUNTS if asks else None)
    np.testing.assert_allclose(head.coef_, expected.coef_, atol=1e-9)
