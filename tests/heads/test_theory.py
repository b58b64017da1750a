"""What the method promises. Each test has a control that breaks the promise."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from dare_domainbed import DAREClassifier, DARERegressor
from support import data


@given(seed=st.integers(0, 999))
def test_predictions_are_uniform_at_every_domains_mean(seed):
    X, y, domain = data.domains(width=8, seed=seed)

    def farthest(penalty):
        head = DAREClassifier(penalty=penalty, prior="uniform").fit(X, y, sample_domain=domain)
        parts = [X[domain == e] for e in range(3)]
        at_means = [head.adapt(rows).predict_proba(rows.mean(0, keepdims=True)) for rows in parts]
        return np.abs(np.array(at_means) - 1 / 3).max()

    assert farthest(np.inf) < 1e-9
    assert farthest(1e4) < 1e-3
    assert farthest(0) > 1e-2


@given(seed=st.integers(0, 999), factor=st.sampled_from([1e-3, 0.1, 8, 1e3]))
def test_without_shrinkage_one_domains_scale_does_not_matter(seed, factor):
    X, y, domain = data.domains(seed=seed)
    scaled = X * np.where(domain == 1, factor, 1)[:, None]

    def change(shrinkage):
        head = DAREClassifier(shrinkage, tol=1e-10)
        before, after = (head.fit(rows, y, domain).whitened_coef_ for rows in (X, scaled))
        return np.abs(before - after).max()

    assert change(0) < 1e-4
    assert change(0.5) > 1e-2


def test_the_regressor_ignores_directions_in_which_domain_means_vary():
    noise = np.random.RandomState(0).randn(200, 3)
    noise -= noise.mean(0)
    X, domain = (
        np.concatenate([noise + np.eye(3)[2] * 3, noise - np.eye(3)[2]]),
        np.repeat([0, 1], 200),
    )
    y = X[:, 0] + X[:, 2]
    exact, free = (DARERegressor(penalty=p).fit(X, y, domain).coef_ for p in (np.inf, 0))
    assert abs(exact[2]) < 1e-9
    assert exact[0] > 0.8
    assert free[2] > 0.5


def test_adapting_undoes_a_new_domains_scaling():
    random = np.random.RandomState(0)
    X = random.randn(2000, 2)
    y, unseen = X.sum(1) > 0, X * [30, 1]
    head = DAREClassifier(shrinkage=0, penalty=0).fit(X, y)
    assert head.adapt(unseen).score(unseen, y) > 0.97
    assert head.score(unseen, y) < 0.8
