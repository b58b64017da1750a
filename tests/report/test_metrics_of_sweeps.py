"""`--metric` and `--select_by`, against predictions that are made here."""

import json
import pickle
import re
import shutil

import numpy as np
import pytest
import safetensors.numpy
import torch
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression, RidgeClassifier
from sklearn.metrics import confusion_matrix
from sklearn.multiclass import OneVsRestClassifier

import dare_domainbed
from dare_domainbed import DAREClassifier, load_features, load_predictions, register_head
from dare_domainbed.data.splits import split_domains
from dare_domainbed.evaluation.metrics import METRICS
from dare_domainbed.heads import registry
from dare_domainbed.store import head_folders
from dare_domainbed.store.results import read_finished
from support import data, stock
from support.commands import cli, leaderboard, python, refusal, table
from support.fake_sweeps import write_row
from support.judged_metrics import judged

pytestmark = [pytest.mark.domainbed, pytest.mark.slow]
X, Y, DOMAIN = data.domains(sizes=(150, 160, 170))
X = X.astype(np.float32)
CLASSES, ENVS = ["ant", "bee", "<cow>"], ["a", "b", "c"]
OTHERS = [name for name in METRICS if name != "accuracy"]


def fit(folder, *flags, draws=1):
    file = folder / "toy.npz"
    np.savez(file, X=X, y=Y, domain=DOMAIN, class_names=CLASSES, domain_names=ENVS)
    common = ["--output_dir", folder / "heads", "--n_trials", 1, "--n_hparams", draws]
    cli("fit-heads", "--features", file, *common, *flags)
    return folder / "heads"


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    return fit(tmp_path_factory.mktemp("toy"), "--algorithms", "ERM-probe", "DARE-JIT", draws=4)


def rows(env, split):
    return getattr(split_domains(DOMAIN, trial=0)[env], f"{split}_rows")


def heads(sweep, name, envs):
    found = (read_finished(path.parent) for path in sweep.glob("*/done"))
    wanted = (one for one in found if (one.job.algorithm, set(one.job.test_envs)) == (name, envs))
    return sorted(wanted, key=lambda one: one.job.hparams_seed)


def score(head, metric, env, split):
    layer = safetensors.numpy.load_file(head.folder / "head.safetensors")
    logits = X[rows(env, split)].astype(float) @ layer["weight"].T + layer["bias"]
    return judged(metric, Y[rows(env, split)], softmax(logits, 1))


def chosen(sweep, *flags):
    """Give (rule, row, env) -> the folder and the value."""
    lines = table("collect", "--input_dir", sweep, "--show_hparams", *flags)
    return {
        (one["selection"], one["algorithm"], one["test_env"]): (run["folder"], float(one["mean"]))
        for one in lines
        for run in json.loads(one["selected"])
    }


@pytest.mark.parametrize("metric", OTHERS)
def test_a_metric_scores_the_runs_that_accuracy_selected(sweep, metric):
    by_accuracy, found = chosen(sweep), chosen(sweep, "--metric", metric)
    assert len(found) == 3 * 2 * 3
    for (rule, name, env), (folder, value) in found.items():
        assert folder == by_accuracy[rule, name, env][0]
        if name == "ERM-probe":
            expected = score(read_finished(sweep / folder), metric, ENVS.index(env), "in")
            assert value == pytest.approx(expected, abs=1e-3)


def test_a_head_that_adapts_is_scored_as_it_adapted(sweep):
    found = {m: chosen(sweep, "--metric", m)["oracle", "DARE-JIT", "a"] for m in ("nll", "auroc")}
    hparams = read_finished(sweep / found["nll"][0]).last.hparams
    train, test = np.r_[rows(1, "in"), rows(2, "in")], rows(0, "in")
    head = DAREClassifier(hparams["dare_shrinkage"], 0, hparams["head_l2"], tol=1e-7)
    adapted = head.fit(X[train], Y[train], DOMAIN[train]).adapt(X[test])
    for metric, (_, value) in found.items():
        expected = judged(metric, Y[test], adapted.predict_proba(X[test]))
        assert value == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("Ensemble-probe", []),
        ("Adaptive-probe", []),
        ("T3A-probe", []),
        ("ERM-probe", ["--hparams", '{"head_normalize": true}']),
    ],
)
def test_a_head_that_is_more_than_a_layer_is_scored_as_its_estimator(tmp_path, name, flags):
    sweep = fit(tmp_path, "--algorithms", name, "--test_envs", 0, "--single_test_envs", *flags)
    [stored], head_spec = heads(sweep, name, {0}), registry.head_spec(name)
    loaded, train = load_predictions(stored.folder), np.r_[rows(1, "in"), rows(2, "in")]
    test = loaded.row_names[loaded.split == "in"].astype(int)
    head = head_spec.build(stored.last.hparams).fit(X[train], Y[train], DOMAIN[train])
    probabilities = (head.adapt(X[test]) if head_spec.adapts else head).predict_proba(X[test])
    for metric in OTHERS:
        found = leaderboard(sweep, flags=["--metric", metric])[name, "a"]
        assert found == pytest.approx(judged(metric, Y[test], probabilities), rel=1e-3)
    found = softmax(loaded.logits[loaded.split == "in"], 1)
    np.testing.assert_allclose(found, probabilities, atol=1e-3)


@pytest.mark.parametrize("metric", ["nll", "ece", "auroc"])
def test_each_rule_selects_by_the_metric(sweep, metric):
    found, by_accuracy = chosen(sweep, "--select_by", metric), chosen(sweep)
    best = np.argmin if METRICS[metric].lower_is_better else np.argmax
    for env, name in enumerate(ENVS):
        single, others = heads(sweep, "ERM-probe", {env}), {0, 1, 2} - {env}
        pairs = {other: heads(sweep, "ERM-probe", {env, other}) for other in others}
        for rule, values in {
            "train_domain": [[score(h, metric, e, "out") for h in single] for e in others],
            "oracle": [[score(h, metric, env, "out") for h in single]],
            "leave_one_out": [[score(h, metric, e, "in") for h in pairs[e]] for e in others],
        }.items():
            folder, accuracy = found[rule, "ERM-probe", name]
            draw, means = read_finished(sweep / folder).job.hparams_seed, np.mean(values, 0)
            assert means[draw] == pytest.approx(means[best(means)], abs=1e-4)
            assert accuracy == 100 * single[draw].last.accuracy(env, "in")
    assert found != by_accuracy


def test_lower_is_better_in_the_ranking_and_the_marks(sweep):
    command = ["collect", "--input_dir", sweep, "--selection", "oracle", "--metric", "nll"]
    two = shutil.copytree(sweep, sweep.with_name("two"), dirs_exist_ok=True)
    for head in (one for env in range(3) for one in heads(two, "ERM-probe", {env})[1:]):
        file = head.folder / "results.jsonl"  # Make a second ranked row of the other draws.
        file.write_text(file.read_text().replace('"algorithm": "ERM-probe"', '"algorithm": "B"'))
    printed = cli(*command[:2], two, *command[3:], "--baseline", "B").out
    first, second = (re.findall(r"(\d\.\d{3})( \*)?", line) for line in printed.splitlines()[3:5])
    assert float(first[3][0]) < float(second[3][0])
    for one, other in zip(first[:4], second[:4], strict=True):
        assert min(one, other)[1] or one[0] == other[0]
    assert "a negative difference is a gain" in printed
    assert "Leave out --published" in refusal(*command, "--published")


def test_accuracy_is_the_default_and_needs_no_torch(sweep):
    program = "import sys; from dare_domainbed.cli.main import main; main(sys.argv[1:]); "
    program += "assert not {'torch', 'sklearn'} & set(sys.modules)"
    flags = ["--metric", "accuracy", "--select_by", "accuracy"]
    printed = python("-c", program, "collect", "--input_dir", sweep, *flags).out
    assert printed == cli("collect", "--input_dir", sweep).out


def test_python_gives_the_rows_of_the_csv(sweep):
    pandas = pytest.importorskip("pandas")
    found = dare_domainbed.leaderboard(str(sweep), selection="oracle", metric="macro_f1")
    printed = table(
        "collect", "--input_dir", sweep, "--selection", "oracle", "--metric", "macro_f1"
    )
    assert [{k: "" if v is None else str(v) for k, v in one.items()} for one in found] == printed
    assert pandas.DataFrame(found)["mean"].tolist() == [float(one["mean"]) for one in printed]
    assert f"<td>{found[0]['mean']:.1f}</td>" in pickle.loads(pickle.dumps(found))._repr_html_()
    for mistake in ({"metric": "f1"}, {"selection": "best"}):
        with pytest.raises(ValueError, match="Valid: "):
            dare_domainbed.leaderboard(sweep, **mistake)


@pytest.mark.parametrize("name", ["ERM-probe", "DARE-JIT"])
def test_loaded_predictions_are_named_and_have_the_recorded_accuracies(sweep, name):
    head = heads(sweep, name, {1})[0]
    found, features = load_predictions(head.folder), load_features(sweep.with_name("toy.npz"))
    assert (found.class_names, found.domain_names) == (CLASSES, ENVS)
    assert features.class_names == CLASSES
    np.testing.assert_array_equal(features.y[found.row_names.astype(int)], found.y)
    np.testing.assert_array_equal(found.logits.argmax(1), found.predicted)
    for env, split in [(0, "out"), (1, "in"), (1, "out"), (2, "out")]:
        right = (found.predicted == found.y)[(found.domain == env) & (found.split == split)]
        assert right.mean() == head.last.accuracy(env, split)
    with pytest.raises(ValueError, match="no finished job"):
        load_predictions(sweep)


def test_html_has_each_held_out_domains_confusion_matrix(sweep):
    page = cli("collect", "--input_dir", sweep, "--format", "html").out
    [_, section, _] = page.split("<details>")[1:]
    found = load_predictions(chosen(sweep)["train_domain", "ERM-probe", "b"][0])
    counts = confusion_matrix(found.y[found.split == "in"], found.predicted[found.split == "in"])
    cells = "<td>{}</td><td>{}</td><td><b>{}</b></td>".format(*counts[2])
    assert f"<td>&lt;cow&gt;</td>{cells}</tr>" in section
    assert f"<td>ant</td><td>{100 * counts[0, 0] / counts[0].sum():.1f}</td>" in section


def test_logits_that_are_too_many_cost_only_auroc(tmp_path, monkeypatch):
    y = Y + 3 * (np.arange(len(Y)) % 2)  # With three classes, the logits would be no larger.
    np.savez(file := tmp_path / "six.npz", X=X, y=y, domain=DOMAIN)
    command = ["fit-heads", "--features", file, "--algorithms", "DARE-JIT", "--single_test_envs"]
    command += ["--n_trials", 1, "--n_hparams", 1, "--output_dir"]
    cli(*command, whole := tmp_path / "whole")
    monkeypatch.setattr(head_folders, "_MAX_LOGIT_BYTES", 0)
    cli(*command, brief := tmp_path / "brief")
    for metric in set(OTHERS) - {"auroc"}:
        flags = ["--metric", metric]
        assert leaderboard(brief, flags=flags) == pytest.approx(leaderboard(whole, flags=flags))
    assert "too many to store" in cli("collect", "--input_dir", brief, "--metric", "auroc").out
    assert load_predictions(next(brief.glob("*/done")).parent).logits is None


class OneAgainstTheRest(OneVsRestClassifier):
    """Its layer names the same classes, but a softmax of it is not its probabilities."""

    def __init__(self):
        super().__init__(LogisticRegression())

    def fit(self, X, y):
        super().fit(X, y)
        self.coef_ = np.concatenate([one.coef_ for one in self.estimators_])
        self.intercept_ = np.concatenate([one.intercept_ for one in self.estimators_])
        return self


def test_a_users_head_is_scored_by_its_own_probabilities(tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "_SPECS", dict(registry.head_specs()))
    register_head("Mine", OneAgainstTheRest, {})
    sweep = fit(tmp_path, "--algorithms", "Mine", "--single_test_envs")
    train, test = np.r_[rows(1, "in"), rows(2, "in")], rows(0, "in")
    probabilities = OneAgainstTheRest().fit(X[train], Y[train]).predict_proba(X[test])
    found = leaderboard(sweep, flags=["--metric", "nll"])["Mine", "a"]
    assert found == pytest.approx(judged("nll", Y[test], probabilities), abs=1e-4)


def test_a_head_without_probabilities_gets_none_made_up(tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "_SPECS", dict(registry.head_specs()))
    register_head("Ridge", RidgeClassifier, {})
    sweep = fit(tmp_path, "--algorithms", "Ridge", "--single_test_envs")
    for metric in OTHERS:
        printed = cli("collect", "--input_dir", sweep, "--metric", metric).out
        assert ("has no predict_proba" in printed) == (metric in ("auroc", "nll", "ece"))


def test_class_weights_go_by_the_classes_names(tmp_path):
    flags = ["--algorithms", "ERM-probe", "--single_test_envs", "--hparams"]
    sweep = fit(tmp_path, *flags, '{"head_class_weight": {"bee": 1e6}}')
    found = load_predictions(heads(sweep, "ERM-probe", {0})[0].folder)
    assert {found.class_names[code] for code in found.predicted} == {"bee"}
    command = ["fit-heads", "--features", tmp_path / "toy.npz", "--output_dir", tmp_path / "more"]
    assert "ant" in refusal(*command, *flags, '{"head_class_weight": {"1": 2}}')


def test_a_cell_whose_files_are_gone_or_changed_says_so(tmp_path):
    sweep = fit(tmp_path, "--algorithms", "ERM-probe", "--single_test_envs")
    command = ["collect", "--input_dir", sweep, "--selection", "oracle", "--metric", "nll"]
    before = cli(*command).out
    moved = (tmp_path / "toy.npz").rename(tmp_path / "elsewhere.npz")
    assert "toy.npz is gone; put it back" in cli(*command).out
    assert "toy.npz is gone" in cli(*command[:-2], "--select_by", "nll").out
    moved.rename(sweep / "toy.npz")
    assert cli(*command).out == before
    layers = [heads(sweep, "ERM-probe", {env})[0].folder / "head.safetensors" for env in range(3)]
    layers[0].write_bytes(layers[0].read_bytes()[:-9])
    negated = {name: -one for name, one in safetensors.numpy.load_file(layers[1]).items()}
    safetensors.numpy.save_file(negated, layers[1], {"format": "1"})
    printed = cli(*command).out
    assert re.search(r"on a, because .* is damaged", printed)
    assert "on b, because its stored files do not give its recorded accuracy" in printed
    np.savez(sweep / "toy.npz", X=X + 1, y=Y, domain=DOMAIN)
    assert "toy.npz has changed" in cli(*command).out


def test_stock_records_say_how_to_get_another_metric(tmp_path):
    for folder in write_row(tmp_path, "CORAL", 0.7):
        (folder / "model.pkl").touch()
    for flag in ("--metric", "--select_by"):
        printed = cli("collect", "--input_dir", tmp_path, flag, "ece").out
        assert "70.0" not in printed
        assert "accuracy alone" in printed
        assert "fit-heads --backbones CORAL, and add" in printed


@pytest.mark.filterwarnings("ignore:.*will understate")
def test_erm_is_scored_as_its_own_network_predicts(tmp_path):
    job = stock.train(tmp_path / "erm" / "job", steps=20, hparams={"batch_size": 8})
    fitting = ["fit-heads", "--input_dir", tmp_path / "erm", "--n_hparams", 1]
    cli(*fitting, "--algorithms", "ERM-probe", "--output_dir", tmp_path / "heads")
    images, labels = map(torch.stack, zip(*job["in_splits"][0][0], strict=True))
    probabilities = job["algorithm"].eval().predict(images).double().softmax(1).detach().numpy()
    for metric in ("macro_f1", "nll"):
        flags = ["--metric", metric, "--select_by", metric]
        found = leaderboard(tmp_path / "erm", tmp_path / "heads", flags=flags)["ERM", "0"]
        assert found == pytest.approx(judged(metric, labels.numpy(), probabilities), abs=1e-3)
    with pytest.raises(ValueError, match="as heads_dir"):
        load_predictions(tmp_path / "erm" / "job")
    found = load_predictions(tmp_path / "erm" / "job", tmp_path / "heads")
    np.testing.assert_array_equal(found.predicted[found.split == "in"], probabilities.argmax(1))
    [file] = (tmp_path / "heads").rglob("*-0.safetensors")
    assert load_features(file).domain_names == found.domain_names == ["0", "15", "30", "45"]

    cli(
        *fitting,
        "--algorithms",
        "ERM-probe",
        "--output_dir",
        tmp_path / "lean",
        "--discard_features",
    )
    lean, kept = (leaderboard(tmp_path / n, flags=["--metric", "nll"]) for n in ("lean", "heads"))
    assert lean["ERM-probe", "0"] == pytest.approx(kept["ERM-probe", "0"], abs=1e-4)
    again = cli(*fitting, "--output_dir", tmp_path / "heads", "--discard_features")
    assert file.exists()
    assert "are kept, for the metrics of earlier heads" in again.err
