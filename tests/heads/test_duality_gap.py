"""`converged_` is a proof, whatever the features' units and the arithmetic."""

import warnings

import numpy as np
import pytest
import torch
from float64_judge import Judge, whitened
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from torch.overrides import TorchFunctionMode

from dare_domainbed import DAREClassifier, DARERegressor, LinearProbe, fit_many
from dare_domainbed.heads.classifiers import GroupDROProbe, IRMProbe
from dare_domainbed.heads.solver import duality_gap, fit
from support import data

X, Y, DOMAIN = data.domains()


def awkward_features(random, seed):
    width = random.integers(4, 7)
    rows, y, domain = data.domains((25, 40, 30), width, random.integers(2, 5), seed)
    rows += random.choice([0, 0, 1e2, 1e4])
    rows *= np.where(
        random.random(width) < random.choice([0.3, 1]), 10 ** random.uniform(-6, 8, width), 1
    )
    if random.random() < 0.4:
        rows = np.c_[rows, np.full(len(y), 10 ** random.uniform(-6, 8))]
    if random.random() < 0.4:
        rows = np.c_[rows, rows[:, 0]]
    return rows.astype(random.choice(["f4", "f4", "f8"])), y, domain


def searched_heads(random):
    def between(low, high):
        return float(np.exp(random.uniform(np.log(low), np.log(high))))

    penalty = random.choice([0, between(1, 100), between(1, 100), np.inf])
    return [
        DAREClassifier(random.uniform(0.03, 0.95), penalty, between(1e-4, 1), prior="uniform"),
        LinearProbe(between(1e-4, 1)),
        GroupDROProbe(between(0.1, 100), between(1e-4, 1)),
        IRMProbe(between(0.1, 1000), between(1e-4, 1)),
    ]


def assert_at_the_least(head, *problem):
    judge = Judge(head, *problem)
    assert head.converged_
    assert head.objective_ == pytest.approx(judge.reached(), abs=1e-5)
    if not isinstance(head, IRMProbe):
        assert -1e-5 < head.objective_ - judge.least() <= head.tol


@pytest.mark.parametrize("seed", range(12))
def test_drawn_heads_on_drawn_features_reach_the_judges_objective(seed):
    random = np.random.default_rng(seed)
    problem = awkward_features(random, seed)
    dare, *probes = searched_heads(random)
    for head in fit_many([dare, probes[seed % 3]], *problem):
        assert_at_the_least(head, *problem)


@pytest.mark.parametrize(
    ("head", "rows"),
    [
        (DAREClassifier(), X + 1e4),
        (DAREClassifier(1), X * [1e8, 1, 1, 1, 1, 1]),
        (DAREClassifier(1, np.inf), X * [1e8, 1, 1, 1, 1, 1]),
        (DAREClassifier(0), X * [1, 1e-6, 1, 1e8, 1, 1]),
        (DAREClassifier(penalty=1e9), X),
        (DAREClassifier(l2=1e-12), X),
        (DAREClassifier(l2=0, penalty=np.inf), X),
        (LinearProbe(), X + 1e6),
        (LinearProbe(0), X * [1, 1e-6, 1, 1e8, 1, 1]),
    ],
    ids=lambda value: repr(value) if hasattr(value, "fit") else "",
)
def test_extreme_problems_converge_and_predict_as_the_judge_would(head, rows):
    rows = rows.astype(np.float32)
    head = clone(head).fit(rows, Y, DOMAIN)
    assert_at_the_least(head, rows, Y, DOMAIN)
    coef = head.coef_.astype(float)
    if isinstance(head, DAREClassifier):
        coef = head.whitened_coef_ @ np.mean(Judge(head, rows, Y, DOMAIN).whiteners, axis=0)
        true = whitened(rows[:30], head.shrinkage)[0] @ head.whitened_coef_.T
        assert head.adapt(rows[:30]).decision_function(rows[:30]) == pytest.approx(true, abs=1e-3)
    assert head.decision_function(rows) == pytest.approx(rows @ coef.T + head.intercept_, abs=1e-3)


@pytest.mark.parametrize("head", [LinearProbe(), GroupDROProbe()], ids=repr)
def test_nearly_separable_classes_in_large_units_take_few_iterations(head):
    random = np.random.default_rng(0)
    rows = random.normal(size=(300, 16))
    y = (rows @ random.normal(size=(16, 4)) + 0.1 * random.normal(size=(300, 4))).argmax(1)
    rows = ((rows + 3 * rows[:, :1]) * np.geomspace(1, 1e5, 16)).astype(np.float32)
    head = clone(head).fit(rows, y, domain := np.arange(300) % 2)
    assert_at_the_least(head, rows, y, domain)
    assert head.n_iter_ < 160


@pytest.mark.pacs
def test_a_probe_converges_on_gas_readings_in_their_raw_units():
    file = np.load(data.REAL / "gas_drift.npz")
    rows = np.flatnonzero(file["domain"] > 0)[::2]
    head = LinearProbe().fit(file["X"][rows].astype("f4"), file["y"][rows], file["domain"][rows])
    assert head.converged_
    assert head.n_iter_ < 250


@pytest.mark.parametrize(
    "head", [DAREClassifier(), LinearProbe(0.1), GroupDROProbe(l2=10)], ids=repr
)
def test_neither_bound_ever_understates_the_gap(head, monkeypatch):
    y, audits = np.where(np.arange(len(Y)) % 4, 0, Y), []  # Rare classes strain the intercept.

    class Recorded(duality_gap.DualityGap):
        def __init__(self, operator, *rest):
            super().__init__(operator.held(), *rest)
            audits.append(self)

    monkeypatch.setattr(fit, "DualityGap", Recorded)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        for max_iter in (1, 2, 3, 4, 6, 9):
            clone(head).set_params(max_iter=max_iter, tol=1e-12).fit(X, y, DOMAIN)
    least = Judge(head, X, y, DOMAIN).least()
    gaps = np.array([float(bound.objective) - least for bound in audits])
    bounds = np.array([(float(a.gap_by_ridge()), a.gap_by_curvature()) for a in audits])
    assert (bounds >= gaps[:, None] - 1e-9).all()
    assert (bounds[-1] < 0.05).all()


def test_a_search_that_makes_no_progress_is_not_converged(monkeypatch):
    monkeypatch.setattr(fit, "minimise", lambda *given: (given[5], torch.ones_like(given[4])))
    with pytest.warns(ConvergenceWarning, match="may lie 1.1 above the least"):
        assert not LinearProbe().fit(X, Y, DOMAIN).converged_


@pytest.mark.parametrize("scale", [1e-6, 1e8])
@pytest.mark.parametrize("shrinkage", [0, 0.1, 1])
@pytest.mark.parametrize("penalty", [0, np.inf])
def test_a_column_in_other_units_leaves_the_regressor_right(scale, shrinkage, penalty):
    rows, y = X * [1, 1, scale, 1, 1, 1], X.sum(1)
    head = DARERegressor(shrinkage, penalty).fit(rows, y, DOMAIN)
    members = [np.equal(DOMAIN, e) for e in range(3)]
    parts = [whitened(rows[own], shrinkage)[0] for own in members]
    units = np.concatenate(parts).std(0).clip(1)
    free = np.linalg.svd([x.mean(0) / units for x in parts])[2][3:] if penalty else np.eye(6)
    free = (free / units).T
    system = [
        np.c_[x @ free, y[own] - head.intercept_] / (3 * len(x)) ** 0.5
        for own, x in zip(members, parts, strict=True)
    ]
    system = np.concatenate([*system, np.c_[head.l2**0.5 * free, np.zeros(6)]])
    best = free @ np.linalg.lstsq(system[:, :-1], system[:, -1], rcond=None)[0]
    assert parts[0] @ head.whitened_coef_ == pytest.approx(parts[0] @ best, abs=1e-5)


@pytest.mark.parametrize("kind", [DAREClassifier, DARERegressor])
@pytest.mark.parametrize("extra", [np.full(len(Y), 0.1), 1e8 * X[:, 0], X[:, 0] - X[:, 1]])
def test_a_singular_covariance_is_refused_only_without_shrinkage(kind, extra):
    assert kind().fit(np.c_[X, extra], Y, DOMAIN).coef_.any()
    with pytest.raises(ValueError, match="singular at shrinkage=0"):
        kind(0).fit(np.c_[X, extra], Y, DOMAIN)


class TF32(TorchFunctionMode):
    """Cuts the float32 factors of every matrix product to 10 bits."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if any(word in getattr(func, "__name__", "") for word in ("matmul", "_linear_pointwise")):
            args = [
                (a.view(torch.int32) & -(2**13)).view(a.dtype)
                if getattr(a, "dtype", 0) == torch.float32
                else a
                for a in args
            ]
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("mode", [TF32, lambda: torch.autocast("cpu")], ids=["TF32", "autocast"])
def test_coarse_products_change_no_answer_and_stay_as_the_caller_set_them(mode):
    rows, near_one = X.astype(np.float32), torch.full((1, 1), 1 + 2**-20)
    with mode():
        heads = fit_many([DAREClassifier(), LinearProbe()], rows, Y, DOMAIN)
        assert float(near_one @ near_one) == 1
    for head in heads:
        assert_at_the_least(head, rows, Y, DOMAIN)
    assert heads[0].coef_ == pytest.approx(DAREClassifier().fit(rows, Y, DOMAIN).coef_, abs=1e-4)


def test_ordinary_features_stay_in_float32():
    heads = fit_many([DAREClassifier(), LinearProbe()], X.astype(np.float32), Y, DOMAIN)
    assert [head.coef_.dtype for head in heads] == [np.float32] * 2
