"""The training rows decide whether DARE takes the classes' shares as its prior."""

import numpy as np
import pytest
from sklearn.preprocessing import scale

from dare_domainbed import DAREClassifier, LinearProbe, fit_many
from dare_domainbed.data.features import Features
from dare_domainbed.data.splits import Holdout, split_domains
from dare_domainbed.evaluation.evaluate import Draws, evaluate
from dare_domainbed.evaluation.source import GivenFeatures
from support import data


def weak_classes(share, n_rows=6000):
    random = np.random.default_rng(1)
    y = (random.random(n_rows) < share).astype(int)
    return random.normal(size=(n_rows, 10)) + 0.25 * y[:, None], y, np.arange(n_rows) % 3


def three_forms(X, y, domain):
    heads = [DAREClassifier(prior=prior) for prior in ("auto", "uniform", "training")]
    return fit_many(heads, X, y, domain)


@pytest.mark.parametrize("share", [0.28, 0.35, 0.42])
def test_mildly_unequal_classes_get_the_prior_and_about_the_probes_accuracy(share):
    X, y, domain = weak_classes(share)
    training, tested = (X[:4000], y[:4000], domain[:4000]), (X[4000:], y[4000:])
    auto, uniform, with_prior = three_forms(*training)
    assert auto.prior_ == "training"
    assert auto.objective_ == pytest.approx(with_prior.objective_, abs=auto.tol)
    assert auto.score(*tested) > LinearProbe().fit(*training).score(*tested) - 0.03
    assert auto.score(*tested) > uniform.score(*tested) + 0.02


def test_each_head_of_a_batch_decides_for_itself():
    X, y, domain = weak_classes(0.3, n_rows=900)
    # With no constraint, a constant column serves as an intercept, so the prior gains nothing.
    X = np.c_[X + 2 * y[:, None], np.ones(len(y))]
    heads = fit_many([DAREClassifier(penalty=0), DAREClassifier()], X, y, domain)
    assert [head.prior_ for head in heads] == ["uniform", "training"]
    assert [bool(head.intercept_.any()) for head in heads] == [False, True]


@pytest.mark.pacs
def test_hospitals_whose_shares_differ_keep_the_papers_form():
    file = np.load(data.REAL / "heart.npz")
    rows = file["domain"] != 1
    training = scale(file["X"].astype(float))[rows], file["y"][rows], file["domain"][rows]
    auto, uniform, with_prior = three_forms(*training)
    assert auto.prior_ == "uniform"
    assert uniform.score(*training[:2]) > with_prior.score(*training[:2]) + 0.05


@pytest.mark.pacs
@pytest.mark.parametrize("envs", [(0, 3), (1, 2), (1, 2, 3)])
def test_pacs_keeps_the_papers_form(envs):
    file = np.load(data.REAL / "pacs_resnet18.npz")
    rows = np.isin(file["domain"], envs)
    head = DAREClassifier().fit(file["X"][rows], file["y"][rows], file["domain"][rows])
    assert head.prior_ == "uniform"


def test_the_choice_and_the_recipe_are_recorded():
    X, y, domain = weak_classes(0.35, n_rows=1500)
    holdout = Holdout(split_domains(domain, trial=0), test_envs=[2])
    draws = Draws("DARE", [{}, {"dare_prior": "uniform"}])
    [evaluation] = evaluate(GivenFeatures(Features(X, y, domain), ()), holdout, [draws])
    auto, uniform = evaluation.fit_summary(0), evaluation.fit_summary(1)
    assert ("shares as its prior" in auto.choice, auto.recipe) == (True, 1)
    assert (uniform.choice, uniform.recipe) == ("", 0)
