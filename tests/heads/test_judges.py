"""The heads against independent solvers, and against the figures that the method is known by."""

import cvxpy as cp
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.linalg import fractional_matrix_power
from scipy.special import log_softmax
from sklearn.linear_model import LogisticRegression, Ridge

from dare_domainbed import DAREClassifier, DARERegressor, LinearProbe, fit_many
from dare_domainbed.heads.classifiers import GroupDROProbe, IRMProbe
from dare_domainbed.heads.solver import losses
from support import data

TIGHT = {"tol": 1e-12}


def whitener(X, shrinkage, target="identity", covariance=None):
    covariance = np.cov(X.T, bias=True) if covariance is None else covariance
    scale = 1 if target == "identity" else np.trace(covariance) / len(covariance)
    shrunk = (1 - shrinkage) * covariance + shrinkage * scale * np.eye(len(covariance))
    return fractional_matrix_power(shrunk, -0.5).real


def whitened(X, domain, shrinkage, target="identity"):
    return [X[domain == e] @ whitener(X[domain == e], shrinkage, target) for e in np.unique(domain)]


def cross_entropy(logits, y):
    own = cp.sum(cp.multiply(logits, np.eye(logits.shape[1])[y]))
    return (cp.sum(cp.log_sum_exp(logits, axis=1)) - own) / len(y)


@pytest.mark.parametrize("penalty", [0, 3.0, np.inf])
@pytest.mark.parametrize(("sizes", "width"), [((30, 45, 20), 6), ((9, 12), 25)])
def test_dare_matches_a_convex_solver(penalty, sizes, width):
    X, y, domain = data.domains(sizes, width)
    B, terms, constraints = cp.Variable((width, 3)), [], []
    for e, rows in enumerate(whitened(X, domain, 0.2)):
        at_mean = rows.mean(0) @ B
        terms.append(cross_entropy(rows @ B, y[domain == e]))
        if np.isinf(penalty):
            constraints.append(at_mean[1:] == at_mean[:-1])
        else:
            terms.append(penalty * (cp.log_sum_exp(at_mean) - cp.sum(at_mean) / 3 - np.log(3)))
    objective = sum(terms) / len(sizes) + 0.05 / 2 * cp.sum_squares(B)
    least = cp.Problem(cp.Minimize(objective), constraints).solve("CLARABEL")
    head = DAREClassifier(0.2, penalty, 0.05, **TIGHT).fit(X, y, sample_domain=domain)
    assert head.objective_ == pytest.approx(least, abs=1e-6)
    np.testing.assert_allclose(head.whitened_coef_, B.value.T, atol=1e-3)


@pytest.mark.parametrize("penalty", [0, 3.0, np.inf])
@pytest.mark.parametrize("n_classes", [2, 3])
def test_dare_with_the_training_prior_matches_a_convex_solver(penalty, n_classes):
    X, y, domain = data.domains((60, 90, 75), n_classes=n_classes)
    X, y, domain = (part[(y == 0) | (np.arange(len(y)) % 5 == 0)] for part in (X, y, domain))
    shares = np.mean([np.bincount(y[domain == e]) / np.sum(domain == e) for e in range(3)], 0)
    B, terms, constraints = cp.Variable((6, n_classes)), [], []
    for e, rows in enumerate(whitened(X, domain, 0.2)):
        at_mean = rows.mean(0) @ B
        offsets = np.tile(np.log(shares), (len(rows), 1))
        terms.append(cross_entropy(rows @ B + offsets, y[domain == e]))
        if np.isinf(penalty):
            constraints.append(at_mean[1:] == at_mean[:-1])
        else:
            uniform = cp.sum(at_mean) / n_classes + np.log(n_classes)
            terms.append(penalty * (cp.log_sum_exp(at_mean) - uniform))
    objective = sum(terms) / 3 + 0.05 / 2 * cp.sum_squares(B)
    least = cp.Problem(cp.Minimize(objective), constraints).solve("CLARABEL")
    head = DAREClassifier(0.2, penalty, 0.05, prior="training", **TIGHT).fit(X, y, domain)
    assert (head.prior_, head.objective_) == ("training", pytest.approx(least, abs=1e-6))
    np.testing.assert_allclose(head.predict_proba(np.zeros((1, 6)))[0], shares)


@pytest.mark.parametrize("penalty", [0, 2.0, np.inf])
def test_the_regressor_matches_a_convex_solver(penalty):
    X, y, domain = data.domains()
    y = y + X[:, 0]
    intercept = np.mean([y[domain == e].mean() for e in range(3)])
    b, terms, constraints = cp.Variable(6), [], []
    for e, rows in enumerate(whitened(X, domain, 0.1)):
        terms.append(cp.sum_squares(rows @ b + intercept - y[domain == e]) / len(rows))
        if np.isinf(penalty):
            constraints.append(rows.mean(0) @ b == 0)
        else:
            terms.append(penalty * cp.square(rows.mean(0) @ b))
    cp.Problem(cp.Minimize(sum(terms) / 3 + 0.01 * cp.sum_squares(b)), constraints).solve()
    head = DARERegressor(penalty=penalty).fit(X, y, sample_domain=domain)
    np.testing.assert_allclose(head.whitened_coef_, b.value, atol=1e-5)
    assert head.intercept_ == pytest.approx(intercept)


def test_the_regressor_without_whitening_or_constraint_is_ridge():
    X, y, _ = data.domains((20,), width=30)
    judge = Ridge(0.5 * len(y), fit_intercept=False).fit(X, y - y.mean())
    np.testing.assert_allclose(DARERegressor(1, 0, 0.5).fit(X, y).coef_, judge.coef_, atol=1e-9)


@pytest.mark.parametrize("penalty", [0, np.inf])
def test_without_l2_the_regressor_is_the_shortest_best_fit(penalty):
    X, y, _ = data.domains((20,), width=30)
    shortest = np.linalg.pinv(X) @ (y - y.mean())  # It fits exactly, so it meets the constraint.
    np.testing.assert_allclose(DARERegressor(1, penalty, 0).fit(X, y).coef_, shortest, atol=1e-9)


@given(
    seed=st.integers(0, 999),
    n_classes=st.integers(2, 5),
    width=st.integers(2, 40),
    l2=st.floats(1e-3, 1),
    kind=st.sampled_from(["dare", "equal", "pooled"]),
)
def test_without_whitening_or_constraint_heads_are_scikit_learns(seed, n_classes, width, l2, kind):
    X, y, domain = data.domains((12, 50), width, n_classes, seed)
    weights = np.ones(len(y)) if kind == "pooled" else 1 / np.bincount(domain)[domain]
    # For two classes scikit-learn penalises the difference of the two rows of B.
    strength = (2 if n_classes == 2 else 1) / l2
    judge = LogisticRegression(
        C=strength, fit_intercept=kind != "dare", solver="newton-cg", tol=1e-9
    )
    judge.fit(X, y, weights / weights.sum())
    if kind == "dare":
        head = DAREClassifier(1, 0, l2, **TIGHT)
    else:
        head = LinearProbe(l2, domain_weighting=kind, **TIGHT)
    head.fit(X, y, sample_domain=domain)
    np.testing.assert_allclose(head.predict_proba(X), judge.predict_proba(X), atol=1e-4)
    np.testing.assert_allclose(head.coef_, judge.coef_, atol=1e-3)


@pytest.mark.parametrize("target", ["identity", "mean_variance"])
@pytest.mark.parametrize("sizes", [(40, 60), (5, 7)])
def test_each_whitener_is_what_the_formula_says(target, sizes):
    X, y, domain = data.domains(sizes, width=20)
    parts, unseen = [X[domain == e] for e in range(2)], data.domains((9,), 20, seed=1)[0]
    covariance = np.mean([np.cov(part.T, bias=True) for part in parts], axis=0)
    pooled = np.cov(X.T, bias=True, aweights=1 / np.bincount(domain)[domain])
    for options, expected in [
        ({}, np.mean([whitener(part, 0.3, target) for part in parts], axis=0)),
        ({"test_whitener": "mean_covariance"}, whitener(None, 0.3, target, covariance)),
        ({"whitening": "pooled"}, whitener(None, 0.3, target, pooled)),
    ]:
        head = DAREClassifier(0.3, shrinkage_target=target, **options).fit(X, y, domain)
        adapted = head.adapt(unseen)
        np.testing.assert_allclose(head.coef_, head.whitened_coef_ @ expected, atol=1e-8)
        true = whitener(unseen, 0.3, target)
        np.testing.assert_allclose(adapted.coef_, head.whitened_coef_ @ true, atol=1e-8)


def test_group_dro_reaches_the_least_worst_loss():
    X, y, domain = data.domains()
    B, b = cp.Variable((6, 3)), cp.Variable((1, 3))
    parts = [(X[domain == e], y[domain == e]) for e in range(3)]
    worst = cp.maximum(*(cross_entropy(x @ B + np.ones((len(x), 1)) @ b, t) for x, t in parts))
    least = cp.Problem(cp.Minimize(worst + 0.01 / 2 * cp.sum_squares(B))).solve("CLARABEL")
    head = GroupDROProbe(1000, 0.01, tol=1e-8).fit(X, y, domain)
    assert least - np.log(3) / 1000 - 1e-6 <= head.objective_ <= least + 1e-6
    assert LinearProbe(0.01).fit(X, y, domain).objective_ < least - 0.01


def test_irm_lowers_its_penalty_and_still_classifies():
    X, y, domain = data.domains()

    def penalty(head):
        def risk(scale, rows):
            logs = log_softmax(scale * head.decision_function(X[rows]), axis=1)
            return -logs[np.arange(len(logs)), y[rows]].mean()

        slopes = [(risk(1.001, domain == e) - risk(0.999, domain == e)) / 0.002 for e in range(3)]
        return np.mean(np.square(slopes))

    plain, irm = fit_many([LinearProbe(0.01), IRMProbe(1000, 0.01)], X, y, domain)
    assert penalty(irm) < penalty(plain) / 50
    assert irm.objective_ < 0.8 * np.log(3)


@pytest.mark.parametrize("make", [losses.DARELoss, losses.WorstDomainLoss, losses.IRMLoss])
def test_gradients_are_those_of_finite_differences(make):
    torch.manual_seed(0)
    labels = [torch.randint(3, (size,)) for size in (5, 8)]
    logits, moves = ([torch.randn(2, 3, len(y)).double() for y in labels] for _ in range(2))
    targets = [losses.DomainLabels(y, torch.randn(len(y)).double().softmax(0)) for y in labels]
    loss, heads = make(targets, torch.tensor([0.5, 7.0]).double()), torch.arange(2)

    def value(step):
        return loss([z + step * move for z, move in zip(logits, moves, strict=True)], heads)[0]

    slope = sum((g * m).sum((1, 2)) for g, m in zip(loss(logits, heads)[1], moves, strict=True))
    torch.testing.assert_close(slope, (value(1e-6) - value(-1e-6)) / 2e-6, atol=1e-7, rtol=1e-6)


@pytest.mark.pacs
@pytest.mark.parametrize(
    ("held_out", "objective", "dare", "probe"),
    [
        (0, 0.69273, 76.2, 75.2),
        (1, 0.64524, 66.8, 60.3),
        (2, 0.75107, 94.3, 93.7),
        (3, 0.52854, 36.3, 38.2),
    ],
)
def test_the_reference_figures_on_pacs(held_out, objective, dare, probe):
    arrays = np.load(data.REAL / "pacs_resnet18.npz")
    X, y, domain = arrays["X"], arrays["y"], arrays["domain"]
    seen = domain != held_out
    heads = fit_many([DAREClassifier(), LinearProbe()], X[seen], y[seen], domain[seen])
    assert heads[0].objective_ == pytest.approx(objective, abs=1e-4)
    scores = [100 * head.score(X[~seen], y[~seen]) for head in heads]
    assert scores == pytest.approx([dare, probe], abs=0.3)
