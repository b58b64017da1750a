"""A user's head has the powers of ours, and is held to the same rules."""

import copy
from functools import partial

import msgspec
import numpy as np
import pytest
import sklearn
from scipy.special import entr, softmax
from sklearn.ensemble import ExtraTreesClassifier
from sklearn.linear_model import LogisticRegression, RidgeClassifierCV
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import normalize

from dare_domainbed import (
    DAREClassifier,
    FitInfo,
    Layer,
    LinearProbe,
    leaderboard,
    plugins,
    register_head,
)
from dare_domainbed.data.features import Features
from dare_domainbed.data.splits import Holdout, split_domains
from dare_domainbed.devices import CPU
from dare_domainbed.errors import UserError
from dare_domainbed.evaluation.evaluate import Draws, evaluate
from dare_domainbed.evaluation.metrics import METRICS
from dare_domainbed.evaluation.source import GivenFeatures
from dare_domainbed.heads import registry
from dare_domainbed.isolation import isolated
from dare_domainbed.probing.request import Request
from dare_domainbed.probing.run import carry_out
from dare_domainbed.store.results import jobs_in
from dare_domainbed.sweep.plan import plan
from dare_domainbed.sweep.spec import read_spec
from support import data
from support.commands import cli

X, Y, DOMAIN = data.domains((150, 150, 150))
ROWS = Features(X.astype(np.float32), Y, DOMAIN)
HOLDOUT = Holdout(split_domains(DOMAIN, 0), [2])


@pytest.fixture(autouse=True)
def _own_registry(monkeypatch):
    monkeypatch.setattr(registry, "_SPECS", dict(registry.head_specs()))


def evaluation(estimator, seed=0, **options):
    registry._SPECS.pop("Mine", None)
    register_head("Mine", estimator, {}, **options)
    return evaluate(GivenFeatures(ROWS, ()), HOLDOUT, [Draws("Mine", [{}], seed)])[0]


def predicted(estimator, env=2, **options):
    [[predictions]] = evaluation(estimator, **options).predict(env, HOLDOUT.splits[env].in_rows)
    return predictions.predicted


class ShiftsItsLabels(LinearProbe):
    def fit(self, X, y, sample_domain=None):
        return super().fit(X, (y + 1) % 3, sample_domain)


class ShiftsItsAnswers(LinearProbe):
    def predict(self, X):
        return (super().predict(X) + 1) % 3


class ShiftsItsScores(LinearProbe):
    def decision_function(self, X):
        return np.roll(super().decision_function(X), 1, axis=1)


@pytest.mark.parametrize("kind", [ShiftsItsLabels, ShiftsItsAnswers, ShiftsItsScores])
def test_whatever_a_subclass_overrides_is_called(kind):
    assert np.mean(predicted(kind) == (predicted(LinearProbe) + 1) % 3) > 0.98
    assert (evaluation(kind).predictors[0].layer is None) == (kind is not ShiftsItsLabels)


def test_a_subclass_that_adapts_in_its_own_way_is_not_stored_as_its_parent():
    class Stays(DAREClassifier):
        def adapt(self, X):
            return self

    assert np.array_equal(predicted(Stays, adapts=True), predicted(DAREClassifier))
    assert evaluation(Stays, adapts=True).predictors[0].layer is None
    assert evaluation(DAREClassifier, adapts=True).predictors[0].layer.config.adapter


class Centres(LinearProbe):
    def predict(self, X):
        return super().predict(X - X.mean(0))


class CentresLargeBatches(LinearProbe):
    def decision_function(self, X):
        return super().decision_function(X - X.mean(0) * (len(X) > 100))


class BalancesItsAnswers(LinearProbe):
    def predict(self, X):
        probabilities = self.predict_proba(X)
        return (probabilities / probabilities.mean(0)).argmax(1)


class LearnsAsItGoes(LinearProbe):
    def decision_function(self, X):
        self.intercept_ = self.intercept_ - 0.5 * super().decision_function(X).mean(0)
        return super().decision_function(X)


@pytest.mark.parametrize("kind", [Centres, CentresLargeBatches, BalancesItsAnswers, LearnsAsItGoes])
def test_a_head_that_looks_at_other_rows_must_say_that_it_adapts(kind):
    with pytest.raises(UserError, match=r"depends on the other rows.*adapts=True"):
        predicted(kind)
    assert len(predicted(kind, adapts=True)) == 120


class AdaptsInPlace(LinearProbe):
    def adapt(self, X):
        self.intercept_ -= self.coef_ @ X.mean(0)


class AdaptsItsBatchInPlace(AdaptsInPlace):
    @classmethod
    def adapt_batch(cls, heads, X):
        return [head.adapt(X) or head for head in heads]


@pytest.mark.parametrize("kind", [AdaptsInPlace, AdaptsItsBatchInPlace])
def test_adapting_to_one_domain_leaves_no_trace_in_the_next(kind):
    fitted, rows = evaluation(kind, adapts=True), HOLDOUT.splits[2].in_rows
    [[first]], [[second]] = list(fitted.predict(2, rows)), list(fitted.predict(2, rows))
    np.testing.assert_array_equal(first.logits, second.logits)
    assert not np.allclose(first.logits, fitted.predictors[0].logits(ROWS.X[rows]))


def test_adapting_inside_predict_leaves_no_trace_either():
    class Remembers(LogisticRegression):
        shift = 0

        def predict(self, X):
            self.shift = self.shift + X.mean(0)
            return super().predict(X - self.shift)

    fitted, rows = evaluation(Remembers, adapts=True), HOLDOUT.splits[2].in_rows
    [[first]], [[second]] = list(fitted.predict(2, rows)), list(fitted.predict(2, rows))
    np.testing.assert_array_equal(first.predicted, second.predicted)


class NamesNoClasses:
    def fit(self, X, y):
        self.model = LogisticRegression().fit(X, y)

    def predict(self, X):
        return self.model.predict(X)

    def predict_proba(self, X):
        return self.model.predict_proba(X)


class StatesOneRow(LogisticRegression):
    def to_layer(self):
        return Layer(self.coef_, self.intercept_)


class PassesKeywordsOn(LogisticRegression):
    def fit(self, X, y, **keywords):
        return super().fit(X, y, **keywords)


@pytest.mark.domainbed
def test_wrappers_of_one_classifier_get_its_metrics(fit, tmp_path):
    np.savez(tmp_path / "f.npz", X=X, y=Y == 1, domain=DOMAIN)
    threshold = partial(FixedThresholdClassifier, LogisticRegression(), threshold=0.05)
    heads = [LogisticRegression, NamesNoClasses, StatesOneRow, PassesKeywordsOn, threshold]
    for name, head in zip("ABCDE", heads, strict=True):
        register_head(name, head, {})
    fit(*"ABCDE")
    for metric in ("auroc", "nll", "accuracy"):
        rows = leaderboard(tmp_path / "out", selection="oracle", metric=metric)
        means = {row["algorithm"]: row["mean"] for row in rows if row["test_env"] == "Avg"}
        alike = "".join(name for name in "ABCDE" if abs(means[name] - means["A"]) < 1e-3)
        assert alike == ("ABCD" if metric == "accuracy" else "ABCDE")


def test_a_classifier_that_routes_its_keywords_is_a_head():
    assert np.mean(predicted(RidgeClassifierCV) == predicted(LinearProbe)) > 0.7


def test_a_space_that_draws_from_the_global_state_is_refused():
    with pytest.raises(UserError, match="other values each time"):
        register_head("Mine", LogisticRegression, {"head_C": (1, lambda _: np.random.rand())})


class DrawsFromNumpy:
    def fit(self, X, y):
        self.classes_, self.coef_, self.intercept_ = np.unique(y), np.random.randn(3, 6), 0


class MakesAGenerator(DrawsFromNumpy):
    random_state = None

    def fit(self, X, y):
        super().fit(X, y)
        self.coef_ = np.random.default_rng(self.random_state).normal(size=(3, 6))


@pytest.mark.parametrize(
    "kind", [DrawsFromNumpy, MakesAGenerator, lambda: make_pipeline(ExtraTreesClassifier(1))]
)
def test_a_random_head_follows_its_trial_and_leaves_the_callers_stream(kind):
    before = np.random.get_state()[1].copy()
    with sklearn.config_context(enable_metadata_routing=True):
        first, again, other = (predicted(kind, seed=seed) for seed in (1, 1, 2))
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)
    assert np.array_equal(np.random.get_state()[1], before)


def test_the_optional_members_serve_a_users_head():
    class Batched:
        fit_info_ = FitInfo(False, 7, "the means")

        def fit(self, X, y):
            raise AssertionError("fit_batch stands for this.")

        @classmethod
        def fit_batch(cls, heads, data):
            for head in heads:
                head.classes_ = np.unique(data.y)
                head.means = np.stack([data.X[data.y == k].mean(0) for k in head.classes_])

        def to_layer(self):
            return Layer(self.means, -(self.means**2).sum(1) / 2)

    fitted = evaluation(Batched)
    assert (fitted.fit_summary(0).converged, fitted.fit_summary(0).candidates) == (False, 7)
    assert fitted.predictors[0].layer.weight.shape == (3, 6)


MODULE = """from functools import partial
from sklearn.neighbors import KNeighborsClassifier
from dare_domainbed import register_head
from helper import scale, NAME, VERSION
POWER = 2
def unused(): return 1
def weights(distances): return scale(distances) ** POWER
class Base(KNeighborsClassifier):
    level = 1
DEFAULT, ATTRIBUTE = 10, 20
PLACE, N_JOBS = "cpu", -1
class Config: pass
CONFIG = Config()
CONFIG.size, CONFIG.itself = 30, CONFIG
def listed(): return 40
TABLE = {"one": listed}
def closing_over(size):
    class Made:
        def size(self): return size
    return Made
class Mine(Base, closing_over(50)):
    attribute = ATTRIBUTE
    def other(self, size=DEFAULT, place=PLACE):
        from late import SIZE
        return CONFIG.size, TABLE["one"](), below(), SIZE, N_JOBS
estimator = partial(Mine, n_neighbors=3, weights=weights)
register_head(NAME, estimator, {}, version=VERSION)
def below(): return 60
"""


@pytest.mark.parametrize(
    ("old", "new", "matters"),
    [
        ("n_neighbors=3", "n_neighbors=4", True),
        ("POWER = 2", "POWER = 3", True),
        ("level = 1", "level = 2", True),
        ("1 / x", "2 / x", True),
        *((f"{size}", "99", True) for size in range(10, 80, 10)),
        ("return 1\n", "return 2\n", False),
        ('"cpu", -1', '"cuda:0", 8', True),
    ],
)
def test_a_revision_follows_all_that_the_user_wrote(tmp_path, old, new, matters):
    def revision(folder, edit, version=None):
        folder.mkdir()
        names = f"NAME, VERSION = {folder.name!r}, {version}\n"
        (folder / "own.py").write_text(edit(MODULE))
        (folder / "helper.py").write_text(edit("def scale(x): return 1 / x\n") + names)
        (folder / "late.py").write_text("from sizes import SIZE\n")
        (folder / "sizes.py").write_text(edit("SIZE = 70\n"))
        with isolated():
            plugins.declare(["own"], [str(folder)])
            return registry.head_spec(folder.name).revision

    first, edit = revision(tmp_path / "a", str), lambda text: text.replace(old, new)
    assert revision(tmp_path / "b", str) == first
    assert (revision(tmp_path / "c", edit) != first) == matters
    assert revision(tmp_path / "d", edit, version=2) == "2"


class OwnT3A(LinearProbe):
    def adapt(self, X):
        rows = np.r_[self.coef_ - self.coef_.mean(0), X]
        probabilities = softmax(self.decision_function(rows), 1)
        guessed, order = probabilities.argmax(1), entr(probabilities).sum(1).argsort(kind="stable")
        surest = [order[guessed[order] == k][:100] for k in range(len(self.classes_))]
        adapted = copy.copy(self)
        adapted.coef_ = normalize([normalize(rows[some]).sum(0) for some in surest])
        adapted.intercept_ = np.zeros(len(surest))
        return adapted


@pytest.fixture
def fit(tmp_path):
    np.savez(tmp_path / "f.npz", X=X, y=Y, domain=DOMAIN)
    words = ("--features", tmp_path / "f.npz", "--output_dir", tmp_path / "out", "--n_hparams", 1)
    return partial(cli, "fit-heads", *words, "--n_trials", 1, "--single_test_envs", "--algorithms")


@pytest.fixture
def spec(tmp_path):
    (file := tmp_path / "spec.toml").write_text(
        'features = "f.npz"\nalgorithms = "Mine"\noutput_dir = "out"\nn_trials = 1\n'
        'n_hparams = 1\ncluster = "local"'
    )
    return file


def register_neighbours(count):
    registry._SPECS.pop("Mine", None)
    register_head("Mine", partial(KNeighborsClassifier, n_neighbors=count), {})


class Wrapped:
    def __init__(self, max_iter):
        self.probe = LinearProbe(max_iter=max_iter)

    def fit(self, X, y):
        self.predict = self.probe.fit(X, y).predict


@pytest.mark.domainbed
def test_a_users_t3a_is_the_equal_of_ours(fit, tmp_path):
    register_head("Mine", OwnT3A, {}, adapts=True)
    fit("Mine", "T3A-probe")
    for metric in METRICS:
        rows = leaderboard(tmp_path / "out", selection="oracle", metric=metric)
        mine, ours = ([r for r in rows if r["algorithm"] == n] for n in ("Mine", "T3A-probe"))
        assert [r["mean"] for r in mine] == pytest.approx([r["mean"] for r in ours], abs=1e-2)
        assert {row["note"] for row in mine} == {"uses test inputs"}


@pytest.mark.domainbed
@pytest.mark.parametrize("command", ["fit-heads", "launch"])
def test_the_revision_last_asked_for_has_the_bare_name(fit, spec, tmp_path, command):
    means = {}
    for neighbours in (25, 1, 9, 25, 1):
        register_neighbours(neighbours)
        cli("launch", spec) if command == "launch" and neighbours in means else fit("Mine")
        rows = leaderboard(tmp_path / "out", selection="oracle")
        [latest] = [r["mean"] for r in rows if (r["algorithm"], r["test_env"]) == ("Mine", "Avg")]
        assert means.setdefault(neighbours, latest) == latest
    assert len(set(means.values())) == 3


@pytest.mark.domainbed
def test_a_worker_refuses_a_head_that_was_edited_after_the_launch(fit, spec, tmp_path):
    register_neighbours(25)
    [run] = plan(read_spec(spec)).runs
    register_neighbours(1)
    written, problem = carry_out(msgspec.json.decode(run.stages[0].argv[-1], type=Request), CPU)
    assert (written, list(tmp_path.glob("out/*/done"))) == ([], [])
    assert "Launch again" in problem


@pytest.mark.domainbed
@pytest.mark.parametrize("estimator", [LogisticRegression, Wrapped])
def test_a_convergence_warning_counts_against_its_own_draw(fit, tmp_path, estimator):
    register_head("Mine", estimator, {"head_max_iter": (1, lambda random: 500)})
    assert "warning: Mine did not converge: " in fit("Mine").err
    assert "did not converge" in cli("collect", "--input_dir", tmp_path / "out").err
    fit("Mine", "--n_hparams", 2)
    heads = {(one.job.hparams_seed, one.last.fit.converged) for one in jobs_in(tmp_path / "out")}
    assert heads == {(0, False), (1, True)}
