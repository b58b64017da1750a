"""`fit` on rows, and the honesty of what it says to expect."""

import os
import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression

from dare_domainbed import AdaptiveProbe, LinearProbe, load_model, register_head
from dare_domainbed.cli.fit import report_text
from dare_domainbed.data.features import Features
from dare_domainbed.evaluation.cross_validation import CrossValidation
from dare_domainbed.evaluation.source import GivenFeatures
from dare_domainbed.heads import registry
from dare_domainbed.model.report import DomainScores, FitReport, Score
from support import data, tables
from support.commands import cli, python, refusal

QUICK = ("--head", "ERM-probe", "--hparams", '{"head_l2": 0.01}')


def reported(text):
    lines = re.findall(r"^ *(\S+) +(\d+)((?: +[\d.]+)+)$", text, re.MULTILINE)
    return {name: [int(rows), *map(float, cells.split())] for name, rows, cells in lines}


@pytest.fixture
def _own_heads(monkeypatch):
    monkeypatch.setattr(registry, "_SPECS", dict(registry._SPECS))


@pytest.mark.parametrize(
    ("head", "n_domains"), [("Adaptive-probe", 3), ("DARE", 3), ("T3A-probe", 2), ("ERM-probe", 7)]
)
def test_held_out_labels_cannot_change_the_model_that_is_scored_on_them(head, n_domains):
    X, y, domain = data.domains((24,) * n_domains, width=4)
    features = Features(X.astype(np.float32), y, domain, [*"abc"])

    def logits(labels, held_out):
        run = CrossValidation(GivenFeatures(replace(features, y=labels), ()), head, {}, "cpu")
        [predictor] = run.tuned(run.folds[0] if held_out else frozenset()).predictors_for(0)
        return predictor.logits(features.X[domain == 0])

    wrong = np.where(domain % 5 == 0, (y + 1) % 3, y)
    np.testing.assert_array_equal(logits(wrong, True), logits(y, True))
    assert not np.allclose(logits(wrong, False), logits(y, False), atol=0.01)


def test_the_report_has_what_the_estimator_scores_without_each_domain(tmp_path):
    columns = tables.mixed((40, 50, 60))
    printed = cli("fit", tables.write(tmp_path / "t.csv", columns), "--output", tmp_path / "m")
    assert re.search("Domain +Rows +Adaptive-probe +with --no_adapt +ERM-probe", printed.out)
    y, domain = columns["label"], columns["domain"]
    for name in "ABC":
        X, new = tables.encoded(columns, domain != name), domain == name
        head = AdaptiveProbe().fit(X[~new], y[~new], domain[~new])
        scores = [100 * one.score(X[new], y[new]) for one in (head.adapt(X[new]), head)]
        assert reported(printed.out)[name][:3] == pytest.approx([new.sum(), *scores], abs=0.06)


def test_many_domains_are_held_out_in_a_few_folds(tmp_path):
    table = tables.write(tmp_path / "t.csv", tables.mixed((20,) * 7 + (4,)))
    out = cli("fit", table, *QUICK, "--output", tmp_path / "m").out
    assert "in 5 folds" in out
    assert [cells[0] for cells in reported(out).values()] == [*[20] * 7, 4, 144]


def test_one_domain_is_enough_and_every_labelled_row_is_learnt_from(tmp_path):
    columns = tables.mixed()
    del columns["domain"]
    columns["label"][:10] = ""
    table = tables.write(tmp_path / "t.csv", columns)
    assert "cannot be known" in cli("fit", table, *QUICK, "--output", tmp_path / "m").out
    X, model = tables.encoded(columns, slice(10, None)), load_model(tmp_path / "m")
    np.testing.assert_allclose(rows := model.preprocess(table), X, rtol=1e-6)
    expected = LinearProbe(l2=0.01).fit(X[10:], columns["label"][10:]).predict_proba(X)
    np.testing.assert_allclose(model(rows).softmax(1).detach(), expected, atol=1e-3)
    assert model.classes == list(tables.CLASSES)


@pytest.mark.usefixtures("_own_heads")
@pytest.mark.parametrize("n_domains", [1, 2])
def test_a_users_head_is_tuned(tmp_path, n_domains):
    X, y, domain = data.domains((200,))
    y = np.minimum(y, 1)  # With the default C, it always names the larger class.
    np.savez(tmp_path / "f.npz", X=X, y=y, domain=np.arange(200) % n_domains + domain)
    register_head("Logistic", LogisticRegression, {"head_C": (1e-9, lambda random: 1.0)})
    out = cli("fit", tmp_path / "f.npz", "--head", "Logistic", "--output", tmp_path / "m").out
    assert "It chose head_C=1." in out
    logits = load_model(tmp_path / "m")(torch.tensor(X, dtype=torch.float32))
    np.testing.assert_array_equal(logits.argmax(1), LogisticRegression().fit(X, y).predict(X))


@pytest.mark.usefixtures("_own_heads")
def test_mistakes_are_refused_and_leave_no_file(tmp_path):
    register_head("Forest", RandomForestClassifier, {"head_n_estimators": (2, None)})
    table = tables.write(tmp_path / "t.csv", columns := tables.mixed())
    twice = tables.write(tmp_path / "twice.csv", {**columns, "A": columns["c"]})
    for words, said in [
        ([table, "--head", "Forest"], "holds no code"),
        ([table, "--head", "adaptive"], "Did you mean 'Adaptive-probe'"),
        ([table, "--pretrained", "resnet18"], "Features need no --pretrained"),
        ([twice], "two columns named a"),
        ([tmp_path / "absent"], "does not exist"),
    ]:
        assert said in refusal("fit", *words, "--output", tmp_path / "m")
    assert "not be overwritten" in refusal("fit", table, "--output", table)
    assert "cannot be written" in refusal("fit", table, "--output", table / "m")
    assert {path.name for path in tmp_path.iterdir()} == {"t.csv", "twice.csv"}


@pytest.mark.slow
def test_what_needs_domainbed_says_so_first_and_the_rest_runs_without(tmp_path, tiny_backbone):
    tables.write(tmp_path / "t.csv", tables.mixed())
    data.image_folder(tmp_path / "images")
    os.environ["DOMAINBED_DIR"] = str(tmp_path / "DomainBed")
    network = f"--pretrained {tiny_backbone['timm_backbone']}"
    statuses = {
        'fit t.csv --head ERM-probe --hparams {"head_l2":1} --output rows': 0,
        "predict rows t.csv --output rows.csv": 0,
        f"fit images/a {network} --head Ensemble-probe --output pictures": 0,
        "predict pictures images/b --output pictures.csv": 0,
        "fit-heads --features t.csv --n_hparams 1 --n_trials 1 --test_envs 0 --output_dir runs": 0,
        "diagnose --input_dir runs --n_hparams 1": 0,
        "collect --input_dir runs": 2,
        f"fit-heads {network} --datasets images --output_dir never": 2,
        "export runs --output never": 2,
    }
    program = "import sys; from dare_domainbed.cli.main import main\n"
    program += "for line in sys.argv[1:]: print('status', main(line.split()), file=sys.stderr)"
    said = re.findall(r"(?s)(.*?)status (\d)", python("-c", program, *statuses, cwd=tmp_path).err)
    assert [int(status) for _, status in said] == list(statuses.values())
    asks_for_it = ["git clone" in text.strip().split("\n")[0] for text, _ in said]
    assert asks_for_it == [False] * 4 + [True, False] + [True] * 3
    assert "Next: git clone" in said[4][0]
    assert not (tmp_path / "never").exists()


def test_only_the_model_that_is_kept_gives_warnings(tmp_path):
    table = tables.write(tmp_path / "t.csv", tables.mixed())
    flags = ["--head", "ERM-probe", "--hparams", '{"head_max_iter": 1}', "--output", tmp_path / "m"]
    assert cli("fit", table, *flags).err.count("converge") == 1


def test_a_fold_that_cannot_be_fitted_has_an_x_and_leaves_no_average():
    half, whole = Score(50, 50), Score(100, 100)
    domains = [
        DomainScores("A", 2, {"model": half, "probe": half, "majority": half}),
        DomainScores("B", 2, {"probe": whole, "majority": half}),
    ]
    lines = report_text(FitReport("DARE", "", 4, 2, 2, domains, [])).splitlines()
    assert [line.split()[2:4] for line in lines[-2:]] == [["X", "100.0"], ["X", "75.0"]]
