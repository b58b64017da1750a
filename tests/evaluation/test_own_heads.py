"""Heads that users write, and their likely mistakes."""

import numpy as np
import pytest
import sklearn
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

from dare_domainbed import DAREClassifier, LinearProbe, fit_many, register_head
from dare_domainbed.errors import UserError
from dare_domainbed.heads import registry
from dare_domainbed.heads.adapter import layer_of
from dare_domainbed.probing.search import head_rows
from support import data


class Fixed:
    def __init__(self, attributes=None):
        self.attributes = attributes or {}

    def fit(self, X, y, sample_domain=None):
        X *= 0
        y[:] = sample_domain[:] = 0
        vars(self).update(self.attributes)
        return self


@pytest.fixture(autouse=True)
def _own_catalog(monkeypatch):
    monkeypatch.setattr(registry, "_SPECS", dict(registry.head_specs()))


def test_a_head_that_overwrites_its_input_spoils_no_other():
    alone = LinearProbe().fit(*data.domains())
    _, after = fit_many([Fixed(), LinearProbe()], *data.domains())
    np.testing.assert_array_equal(after.coef_, alone.coef_)


def test_domains_reach_a_head_inside_a_pipeline_or_are_refused():
    pipelines = [make_pipeline(DAREClassifier()), make_pipeline(LogisticRegression())]
    with pytest.raises(ValueError, match="sample_domain"):
        fit_many(pipelines, *data.domains())
    with sklearn.config_context(enable_metadata_routing=True):
        fit_many(pipelines, *data.domains())
    np.testing.assert_array_equal(
        pipelines[0][0].coef_, DAREClassifier().fit(*data.domains()).coef_
    )


@pytest.mark.parametrize(
    ("attributes", "said"),
    [
        ({"coef_": np.ones((3, 5))}, "Fixed.fit must set intercept_"),
        ({"coef_": np.ones((5, 3)), "intercept_": 0}, "has 5 rows"),
        ({"coef_": np.ones((1, 5)), "intercept_": 0}, "has 1 rows"),
        ({"coef_": np.full((3, 5), np.nan), "intercept_": 0}, "NaN"),
    ],
)
def test_a_fit_that_gives_no_layer_is_named(attributes, said):
    with pytest.raises(UserError, match=said):
        layer_of(Fixed({"classes_": np.arange(3), **attributes}).fit(*data.domains()), 3)


def test_an_hparam_that_the_class_lacks_is_refused():
    with pytest.raises(UserError, match="unexpected keyword argument 'alpha'"):
        register_head("Mine", Fixed, {"head_alpha": (1, None)})


@pytest.mark.domainbed
def test_a_head_cannot_take_the_name_of_a_stock_algorithm():
    register_head("CORAL", Fixed, {})
    with pytest.raises(UserError, match="would pass for"):
        head_rows(["CORAL"], {})


def test_dares_penalty_never_reaches_the_just_in_time_head():
    rows = head_rows(["DARE", "DARE-JIT"], {"dare_penalty": 50})
    assert [registry.head_spec(row.head).build(row.fixed).penalty for row in rows] == [50, 0]
