import numpy as np
import pytest
import torch
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning

from dare_domainbed import DAREClassifier, DARERegressor, LinearProbe, fit_many
from dare_domainbed.heads.classifiers import GroupDROProbe, IRMProbe
from dare_domainbed.heads.solver import fit, lbfgs
from support import data
from support.second_device import DEVICE, SecondDevice

X, Y, DOMAIN = data.domains()
X = X.astype(np.float32)
HEADS = [
    DAREClassifier(),
    DAREClassifier(penalty=np.inf, test_whitener="mean_covariance"),
    DAREClassifier(whitening="pooled"),
    DARERegressor(),
    LinearProbe(0.1),
    GroupDROProbe(l2=0.1),
    IRMProbe(l2=0.1),
]


def coefficients(heads, rows, y, domain):
    fit_many(heads, rows, y, domain, np.arange(len(y)) % 3 + 1)
    adapted = [head.adapt(rows[:20]) for head in heads if hasattr(head, "adapt")]
    return np.concatenate([head.coef_.ravel() for head in heads + adapted])


@pytest.mark.parametrize(
    ("heads", "problem"),
    [
        (HEADS, (X, Y, DOMAIN)),
        ([LinearProbe(l2) for l2 in np.geomspace(0.1, 1, 8)], (X, Y, DOMAIN)),
        (HEADS[:4], data.domains((6, 7), width=30)),
        ([DAREClassifier(0, np.inf, 0), LinearProbe(0)], (X[:, :4] * [1e8, 1e-6, 1, 1], Y, DOMAIN)),
    ],
    ids=["every head", "warm starts", "wide", "careful stage"],
)
def test_a_second_device_gives_the_heads_of_the_cpu(heads, problem, monkeypatch):
    monkeypatch.setattr(fit, "_FEWEST_FAST", 15)
    expected = coefficients(clone(heads), *problem)
    with SecondDevice() as device:
        found = coefficients(clone(heads), torch.from_numpy(problem[0]).to(DEVICE), *problem[1:])
    assert device.products
    np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("float64", [True, False])
@pytest.mark.parametrize("head", [HEADS[0], HEADS[3], HEADS[4]], ids=repr)
def test_the_named_device_is_used_if_it_has_float64(head, float64):
    with SecondDevice(float64=float64) as device:
        found = clone(head).set_params(device=DEVICE).fit(X + 1e4, Y, DOMAIN)
    assert bool(device.products) == float64
    np.testing.assert_allclose(found.coef_, clone(head).fit(X + 1e4, Y, DOMAIN).coef_, atol=1e-6)


def test_the_second_device_catches_what_a_real_one_would(monkeypatch):
    with SecondDevice(float64=False), pytest.raises(TypeError, match="no float64"):
        torch.ones(2, device=DEVICE).double()
    monkeypatch.setattr(lbfgs, "contrasts_of", lambda weights: torch.eye(2, 3))
    with SecondDevice(), pytest.raises(RuntimeError, match="two devices"):
        LinearProbe(device=DEVICE).fit(X, Y, DOMAIN)


@pytest.mark.parametrize(
    "head",
    [DAREClassifier(l2=1e-4), DAREClassifier(0.5, np.inf, 1e-4), LinearProbe(1e-5)],
    ids=repr,
)
def test_an_iteration_waits_for_the_device_at_most_twice(head):
    rows, y, domain = data.domains((150, 150), width=100, n_classes=6)

    def waits(max_iter):
        heads = [clone(head).set_params(max_iter=max_iter, tol=1e-12, device=DEVICE) for _ in "abc"]
        heads[0].l2 *= 10
        with SecondDevice() as device, pytest.warns(ConvergenceWarning):
            fit_many(heads, rows, y, domain)
        assert max(head.n_iter_ for head in heads) == max_iter
        return device.waits

    assert 10 <= waits(12) - waits(2) <= 2 * 10
