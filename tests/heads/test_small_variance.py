"""Features in a very small unit score as they do in a larger one."""

import pickle

import numpy as np
import pytest

from dare_domainbed import DAREClassifier, DARERegressor, LinearProbe
from dare_domainbed.heads import registry

HEADS = "DARE", "ERM-probe", "IRM-probe", "GroupDRO-probe", "DARE-JIT", "T3A-probe"


def problem(width):
    random = np.random.default_rng(0)
    y = random.choice(3, 600, p=[0.4, 0.3, 0.3])
    X = 3 * random.normal(size=(3, width))[y] / width**0.5 + random.normal(size=(600, width))
    return (X + 1).astype(np.float32), y, np.arange(600) % 3


def fitted(name, X, y, domain):
    """Give the head, and the same head once it has adapted to the held-out rows, if it adapts."""
    spec = registry.head_spec(name)
    head = pickle.loads(pickle.dumps(spec.build({}).fit(X[:400], y[:400], domain[:400])))
    return head, head.adapt(X[400:]) if spec.adapts else head


@pytest.mark.parametrize("width", [6, 80])
@pytest.mark.parametrize("name", [*HEADS, "Adaptive-probe"])
def test_every_head_scores_alike_in_a_small_unit(name, width):
    X, y, domain = problem(width)
    accuracies = []
    for unit in (1, 0.03, 1e-9):
        _, head = fitted(name, unit * X, y, domain)
        accuracies.append(head.score(unit * X[400:], y[400:]))
    assert min(accuracies) > max(accuracies[0] - 0.03, 0.5)


@pytest.mark.parametrize("name", ["DARE-JIT", "T3A-probe"])
def test_a_stored_layer_adapts_in_the_unit_of_its_fit(name):
    X, y, domain = problem(80)
    logits = []
    for unit in (1e-2, 1e-6):
        head, adapted = fitted(name, unit * X, y, domain)
        layer = head.to_layer().spread(np.arange(3), 3).adapt(unit * X[400:])
        logits.append(layer.logits(unit * X))
        np.testing.assert_allclose(logits[-1], adapted.decision_function(unit * X), atol=1e-3)
    np.testing.assert_allclose(*logits, atol=0.05)


def test_the_regressor_scores_alike_in_a_small_unit():
    X, _, _ = problem(6)
    X -= X.mean(0)
    y = X @ np.arange(6)
    scores = [DARERegressor(penalty=0).fit(unit * X, y).score(unit * X, y) for unit in (1, 1e-5)]
    assert min(scores) > 0.99


def test_half_precision_is_scaled_without_overflow():
    X, y, domain = problem(80)
    small = (1e-6 * X).astype(np.float16)
    assert LinearProbe().fit(small, y, domain).score(small, y) > 0.9


@pytest.mark.parametrize("kind", [LinearProbe, DAREClassifier])
@pytest.mark.parametrize(("width", "variance"), [(2, 0.05), (300, 0.005), (5, 0)])
def test_ordinary_and_constant_features_are_left_as_they_are(kind, width, variance):
    X, y, domain = problem(width)
    X = 0.1 + X / X.std(0) * variance**0.5
    assert kind().fit(X, y, domain).feature_scale_ == 1
