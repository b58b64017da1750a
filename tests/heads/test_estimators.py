import numpy as np
import pytest
import sklearn
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.model_selection import GridSearchCV, LeaveOneGroupOut
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator
from torch.utils.flop_counter import FlopCounterMode

from dare_domainbed import DAREClassifier, DARERegressor, LinearProbe, fit_many
from dare_domainbed.heads import linalg, validation
from dare_domainbed.heads.classifiers import GroupDROProbe, IRMProbe
from dare_domainbed.heads.solver import fit, operators
from dare_domainbed.heads.t3a import T3AProbe
from support import data

CLASSIFIERS = [DAREClassifier(), DAREClassifier(penalty=np.inf), LinearProbe()]
X, Y, DOMAIN = data.domains(width=12)
ONEDNN = hasattr(torch.ops.mkldnn, "_linear_pointwise") and torch.backends.mkl.is_available()


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.parametrize(
    "head",
    [DAREClassifier(), LinearProbe(), DARERegressor(), IRMProbe(), GroupDROProbe(), T3AProbe()],
    ids=repr,
)
def test_scikit_learns_own_checks(head):
    results = check_estimator(head, on_fail=None)
    assert len(results) > 40
    assert [(r["check_name"], r["exception"]) for r in results if r["status"] == "failed"] == []


@pytest.mark.parametrize("head", [DAREClassifier(), DARERegressor(), LinearProbe()], ids=repr)
def test_domains_are_routed_through_pipelines_and_searches(head):
    name = type(head).__name__.lower()
    with sklearn.config_context(enable_metadata_routing=True):
        pipeline = make_pipeline(StandardScaler(with_mean=False), head)
        search = GridSearchCV(pipeline, {f"{name}__l2": [0.01, 0.1]}, cv=LeaveOneGroupOut())
        found = search.fit(X, Y, sample_domain=DOMAIN, groups=DOMAIN).best_estimator_
    scaled = found[0].transform(X)
    np.testing.assert_allclose(found[-1].coef_, clone(found[-1]).fit(scaled, Y, DOMAIN).coef_)
    assert not np.allclose(found[-1].coef_, clone(found[-1]).fit(scaled, Y).coef_)


@pytest.mark.parametrize("head", CLASSIFIERS, ids=repr)
def test_any_container_and_any_kind_of_name_give_the_same_head(head):
    expected = clone(head).fit(X, Y, DOMAIN).predict(X)
    tensors = torch.tensor(X, requires_grad=True), torch.tensor(Y), torch.tensor(DOMAIN)
    assert (clone(head).fit(*tensors).predict(tensors[0]) == expected).all()
    names, places = np.array(["a", "b", "c"]), [[("x", 1), "y", -2.5][e] for e in DOMAIN]
    assert (clone(head).fit(X.tolist(), names[Y], places).predict(X) == names[expected]).all()
    for narrow in (X.astype(np.float16), torch.tensor(X).bfloat16()):
        assert (clone(head).fit(narrow, Y, DOMAIN).predict(narrow) == expected).mean() > 0.97
    one_domain = clone(head).fit(X, Y, ["all"] * len(Y))
    np.testing.assert_array_equal(clone(head).fit(X, Y).coef_, one_domain.coef_)


def _without_a_class():
    kept = (DOMAIN != 0) | (Y != 2)
    return X[kept], Y[kept], DOMAIN[kept]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("head", CLASSIFIERS, ids=repr)
@pytest.mark.parametrize(
    "problem",
    [
        data.domains((8, 9), width=300),
        (np.pad(X, ((0, 0), (0, 5))), Y, DOMAIN),
        data.domains(width=12, n_classes=2),
        _without_a_class(),
        data.domains((3, 2000), width=12),
        (X * 1e3, Y, DOMAIN),
    ],
    ids=["wide", "dead features", "two classes", "missing class", "unequal", "large scale"],
)
def test_awkward_data_just_works(head, problem, dtype):
    rows, y, domain = problem
    fitted = clone(head).fit(rows.astype(dtype), y, domain)
    best = clone(head).set_params(tol=1e-9).fit(rows, y, domain)
    assert fitted.converged_
    assert fitted.objective_ == pytest.approx(best.objective_, abs=1.1e-4)
    assert fitted.objective_ < 0.9 * np.log(len(set(y)))
    np.testing.assert_allclose(fitted.predict_proba(rows).sum(1), 1, atol=1e-6)


def _spoiled(value):
    spoiled = X.copy()
    spoiled[5, 2] = value
    return spoiled


@pytest.mark.parametrize("head", [DAREClassifier(), LinearProbe(), DARERegressor()], ids=repr)
@pytest.mark.parametrize(
    ("problem", "said"),
    [
        ((_spoiled(np.nan), Y, DOMAIN), "NaN or infinity.*column 2"),
        ((_spoiled(np.inf), Y, DOMAIN), "NaN or infinity"),
        ((X, Y[1:], DOMAIN), "inconsistent numbers"),
        ((X, Y, DOMAIN[1:]), "sample_domain has 149 values"),
        ((X, Y, [9, *DOMAIN[1:]]), "Domain 9 has only one row"),
        ((X, Y, [np.nan, *DOMAIN[1:]]), r"sample_domain\[0\]"),
        ((np.zeros((2, 70_000)), [0, 1], None), "the limit is 65,536"),
    ],
)
def test_bad_data_is_named_and_leaves_the_head_as_it_was(head, problem, said):
    head = clone(head).fit(X, Y, DOMAIN)
    before = head.predict(X)
    with pytest.raises(ValueError, match=said):
        head.fit(*problem)
    np.testing.assert_array_equal(head.predict(X), before)


@pytest.mark.parametrize(
    ("head", "problem", "said"),
    [
        (LinearProbe(), (X, 0 * Y), "only one class"),
        (DAREClassifier(shrinkage=1.5), (X, Y), "shrinkage must be"),
        (DAREClassifier(penalty=-1), (X, Y), "penalty must be"),
        (DAREClassifier(l2=np.nan), (X, Y), "l2 must be"),
        (DAREClassifier(whitening="zca"), (X, Y), "whitening must be one of"),
        (DARERegressor(test_whitener=None), (X, Y), "test_whitener must be one of"),
        (LinearProbe(max_iter=0), (X, Y), "max_iter must be"),
        (LinearProbe(device="gpu9"), (X, Y), "device='gpu9'"),
        (DAREClassifier(shrinkage=0), (X[:5], Y[:5]), "singular at shrinkage=0"),
        (DAREClassifier(penalty=np.inf), (X[:, :2], Y, DOMAIN), "span all 2"),
    ],
)
def test_an_impossible_setting_is_named(head, problem, said):
    with pytest.raises(ValueError, match=said):
        head.fit(*problem)
    with pytest.raises(NotFittedError):
        head.predict(X)


@pytest.mark.parametrize("silently", [False, True])
def test_an_eigendecomposition_that_fails_gives_way_to_another(monkeypatch, silently):
    def fail(matrix):
        if silently:
            return torch.ones(len(matrix)).to(matrix), matrix * torch.nan
        raise torch.linalg.LinAlgError("eigh did not converge")

    expected = DAREClassifier().fit(X, Y, DOMAIN).objective_
    monkeypatch.setattr(torch.linalg, "eigh", fail)
    head = DAREClassifier().fit(X.astype(np.float32), Y, DOMAIN)
    assert head.objective_ == pytest.approx(expected, abs=1.1e-4)


def test_a_solver_that_stops_short_warns():
    with pytest.warns(ConvergenceWarning, match="did not converge in 2"):
        assert not DAREClassifier(max_iter=2).fit(X, Y, DOMAIN).converged_


settings = st.tuples(
    st.floats(0.03, 0.95), st.sampled_from([0, 1, 100, np.inf]), st.floats(1e-4, 1)
)


@given(drawn=st.lists(settings, min_size=1, max_size=4))
@pytest.mark.slow
def test_heads_fitted_together_are_those_fitted_alone(drawn):
    heads = [head for s in drawn for head in (DAREClassifier(*s), LinearProbe(s[2]))]
    rows = X.astype(np.float32)
    together = fit_many(heads, rows, Y, sample_domain=DOMAIN)
    assert all(a is b for a, b in zip(heads, together, strict=True))
    for head in together:
        least = clone(head).set_params(tol=1e-9).fit(X, Y, DOMAIN).objective_
        assert head.objective_ == pytest.approx(least, abs=1.1e-4)


@given(st.lists(st.sampled_from([*np.geomspace(1e-4, 1, 30)]), min_size=12, max_size=16))
@pytest.mark.slow
def test_probes_started_from_their_neighbours_are_those_fitted_alone(l2s):
    problem = data.domains(n_classes=2 + len(l2s) % 2)
    heads = fit_many([LinearProbe(l2, tol=1e-10) for l2 in l2s], *problem)
    for head in heads[::4]:
        alone = clone(head).fit(*problem)
        assert head.objective_ == pytest.approx(alone.objective_, abs=1e-8)
        assert head.predict_proba(problem[0]) == pytest.approx(
            alone.predict_proba(problem[0]), abs=1e-3
        )


def test_a_search_of_probes_takes_fewer_iterations_than_its_heads_alone():
    problem = data.domains(width=40)
    heads = fit_many([LinearProbe(l2) for l2 in np.geomspace(1e-4, 1, 20)], *problem)
    alone = sum(clone(head).fit(*problem).n_iter_ for head in heads)
    assert sum(head.n_iter_ for head in heads) < 0.6 * alone


def test_working_in_blocks_changes_nothing(monkeypatch):
    def coefficients():
        heads = [DAREClassifier(s, tol=1e-10) for s in (0.1, 0.5)] + [LinearProbe(tol=1e-10)]
        return [head.coef_ for head in fit_many(heads, X, Y, DOMAIN)]

    whole = coefficients()
    monkeypatch.setattr(validation, "ROWS_PER_BLOCK", 7)
    monkeypatch.setattr(fit, "_NUMBERS_PER_BATCH", 1)
    monkeypatch.setattr(operators, "_LARGEST_COPY_BYTES", 0)
    np.testing.assert_allclose(coefficients(), whole, atol=1e-3)


@pytest.mark.skipif(not ONEDNN, reason="This torch lacks oneDNN's linear operator, or MKL.")
@pytest.mark.parametrize("layout", [torch.clone, lambda b: b.T.contiguous().T, lambda b: b[:, ::2]])
def test_the_fast_product_is_the_plain_one(layout):
    left, right = torch.randn(5, 7, 700), layout(torch.randn(700, 600))
    assert linalg._onednn_works()
    with FlopCounterMode(display=False) as plain:  # It does not count oneDNN's operator.
        result = linalg.product(left, right)
    assert (plain.get_total_flops() == 0) == (right.shape[1] == 600)  # Strided ones go to `@`.
    torch.testing.assert_close(result, left @ right, atol=1e-3, rtol=0)


def test_fitting_leaves_its_inputs_and_the_random_streams_alone():
    rows, state = X.astype(np.float32), torch.get_rng_state()
    rows.setflags(write=False)
    fit_many([DAREClassifier(), LinearProbe(), DARERegressor()], rows, Y, DOMAIN)
    assert torch.equal(torch.get_rng_state(), state)
    np.testing.assert_array_equal(rows, X.astype(np.float32))
