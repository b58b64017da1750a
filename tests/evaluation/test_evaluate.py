import numpy as np
import pytest

from dare_domainbed import LinearProbe
from dare_domainbed.data.features import Features
from dare_domainbed.data.splits import Holdout, split_domains
from dare_domainbed.errors import UserError
from dare_domainbed.evaluation import evaluate as module
from dare_domainbed.evaluation.evaluate import Draws, evaluate
from dare_domainbed.evaluation.predictions import Predictions
from dare_domainbed.evaluation.source import GivenFeatures
from dare_domainbed.heads import registry
from dare_domainbed.heads.tuning.strategies import StrategyGains
from support import data, stock
from support.commands import refusal

X, Y, DOMAIN = data.domains(width=12)
HOLDOUT = Holdout(split_domains(DOMAIN, trial=0), test_envs=[2])


def evaluation(head, features, seen_domains=(0, 1)):
    return evaluate(GivenFeatures(features, seen_domains), HOLDOUT, [Draws(head, [{}])])[0]


@pytest.mark.parametrize("seen", [[2], [0, 1, 2]])
def test_a_source_that_has_seen_the_held_out_domain_is_refused(seen):
    with pytest.raises(UserError, match="has seen env 2, which is held out"):
        evaluation("DARE", Features(X, Y, DOMAIN), seen)


def test_a_head_is_the_estimator_on_the_training_rows_and_predicts_no_unseen_class():
    y, rows = np.where(Y == 0, 1, 3), HOLDOUT.training_rows()
    fitted = evaluation("ERM-probe", Features(X, y, DOMAIN, class_names="abcde"))
    [[predictions]] = fitted.predict(2, np.flatnonzero(DOMAIN == 2))
    judge = LinearProbe().fit(X[rows], y[rows], DOMAIN[rows])
    assert predictions.logits.shape == (50, 5)
    np.testing.assert_array_equal(predictions.logits.argmax(1), judge.predict(X[DOMAIN == 2]))
    assert predictions.accuracy() == judge.score(X[DOMAIN == 2], y[DOMAIN == 2])


@pytest.mark.parametrize("head", list(registry.head_specs()))
def test_no_head_reads_the_targets_labels_and_only_some_its_inputs(head, monkeypatch):
    # On so few rows, Adaptive-probe would choose not to adapt.
    monkeypatch.setattr(StrategyGains, "strategy", lambda _: "self-train")
    tested = DOMAIN == 2

    def logits(rows, y):
        fitted = evaluation(head, Features(rows, y, DOMAIN))
        return [one[0].logits(X) for one in (fitted.predictors, fitted.predictors_for(2))]

    before, after = logits(X, Y)
    shuffled = np.where(tested, np.random.RandomState(0).permutation(Y), Y)
    np.testing.assert_array_equal(logits(X, shuffled), [before, after])
    other_before, other_after = logits(np.where(tested[:, None], 5 - X[::-1], X), Y)
    np.testing.assert_array_equal(other_before, before)
    assert np.array_equal(other_after, after) != registry.head_spec(head).adapts


def test_a_diverged_backbone_scores_badly_and_stops_nothing():
    with pytest.warns(UserWarning, match="diverged"):
        fitted = evaluation("DARE", Features(X * np.where(X > 3, np.nan, 1), Y, DOMAIN))
    commonest = np.bincount(Y[HOLDOUT.training_rows()]).argmax()
    assert Predictions.of(fitted.predictors[0], Features(X, Y, DOMAIN)).accuracy() == np.mean(
        commonest == Y
    )


@pytest.mark.domainbed
@pytest.mark.parametrize("route", ["stock", "shared", "diagnosis"])
def test_no_route_fits_a_head_but_through_evaluate(tmp_path, monkeypatch, route):
    def refuse(*arguments):
        raise InterruptedError("in evaluate")

    monkeypatch.setattr(module, "_training_data", refuse)
    if route == "stock":
        with pytest.raises(InterruptedError):
            stock.train(tmp_path, "DARE", steps=1)
        return
    stock.train(tmp_path / "job", steps=1)
    command = ["fit-heads", "--output_dir", tmp_path] if route == "shared" else ["diagnose"]
    assert "in evaluate" in refusal(*command, "--input_dir", tmp_path)
