import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import softmax
from sklearn.metrics import roc_auc_score

from dare_domainbed.evaluation.metrics import METRICS
from dare_domainbed.evaluation.predictions import Predictions
from support.judged_metrics import judged


def predictions(logits, labels):
    return Predictions(np.array(logits, np.float32), np.array(labels))


@settings(max_examples=10)
@given(seed=st.integers(0, 999), n_classes=st.integers(2, 6), sharpness=st.floats(0.1, 4))
def test_each_metric_is_scikit_learns(seed, n_classes, sharpness):
    random = np.random.RandomState(seed)
    y = np.r_[range(n_classes), random.choice(n_classes, 80, p=random.dirichlet([1] * n_classes))]
    logits = np.float32(sharpness * (np.eye(n_classes)[y] + random.randn(len(y), n_classes)))
    splits = [(logits, y), (-logits[:30], y[:30])]
    for name, metric in METRICS.items():
        expected = [judged(name, y, softmax(logits.astype(float), 1)) for logits, y in splits]
        assert metric.of([predictions(*one) for one in splits]) == pytest.approx(expected), name


def test_an_absent_class_is_not_averaged_over_but_naming_it_is_an_error():
    logits = np.log([[0.7, 0.2, 0.1], [0.3, 0.1, 0.6], [0.2, 0.7, 0.1], [0.4, 0.5, 0.1]])
    split = predictions(logits, [0, 0, 1, 1])
    found = {name: metric.of([split, split])[0] / metric.scale for name, metric in METRICS.items()}
    assert (found["balanced_accuracy"], found["worst_class"]) == (0.75, 0.5)
    assert found["macro_f1"] == pytest.approx((2 / 3 + 1) / 2)
    assert found["nll"] == pytest.approx(-np.log([0.7, 0.3, 0.7, 0.5]).mean())
    areas = [roc_auc_score(np.array([0, 0, 1, 1]) == k, logits[:, k]) for k in (0, 1)]
    assert found["auroc"] == pytest.approx(np.mean(areas))


def test_what_has_no_value_is_never_given_one():
    right = predictions([[1, 0], [0, 1]], [0, 1])
    one_class, brief = predictions([[0, 1], [1, 0]], [1, 1]), predictions([[], []], [0, 1])
    brief.predicted, brief.probabilities = right.predicted, right.probabilities
    first, second, third = METRICS["auroc"].of([one_class, brief, right])
    assert ("only one" in first, "too many to store" in second, third) == (True, True, 100)
    spoiled = [predictions([[value, 1]], [0]) for value in (math.nan, math.inf)]
    for metric in METRICS.values():
        assert np.isnan(metric.of([*spoiled, right])).tolist() == [True, True, False]


def test_a_class_that_the_head_never_saw_has_a_large_but_finite_loss():
    assert METRICS["nll"].of([predictions([[0, -1e30]], [1])]) == pytest.approx([36.04], abs=0.01)
