"""`fit` and `predict` on ordinary tables: the report, a new site, and rounds of labels."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import accuracy_score, balanced_accuracy_score

from dare_domainbed import fit, load_model, predict
from dare_domainbed.data.features import Features
from dare_domainbed.data.tabular.encoding import Encoding
from dare_domainbed.errors import UserError
from dare_domainbed.model.column_summaries import summarize
from dare_domainbed.model.report import score_domains
from support import data, tables
from support.commands import cli, records, refusal

NAMES = {"label_column": "Outcome", "domain_column": "Hospital"}
FLAGS = ("--label_column", "Outcome", "--domain_column", "Hospital")
QUICK = {"head": "ERM-probe", "hparams": {"head_l2": 0.01}}
OLD = tables.clinic()
TRUE = tables.clinic("N", seed=1).set_axis([f"p{n}" for n in range(60)])
NEW = TRUE.drop(columns="Outcome")


@pytest.fixture(scope="module")
def model():
    return fit(OLD, **NAMES)


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(rows, name):
    rows.to_csv(name, index=False)
    return name


def test_a_dataframe_gives_what_its_file_gives(capsys):
    model = fit(OLD, **NAMES, **QUICK)
    labels = predict(model, NEW, probabilities=True)
    assert capsys.readouterr().out == ""
    quick = ("--head", "ERM-probe", "--hparams", '{"head_l2": 0.01}')
    cli("fit", saved(OLD, "old.csv"), *FLAGS, *quick, "--output", "m")
    cli("predict", "m", saved(NEW, "new.csv"), "--probabilities", "--output", "out.csv")
    pd.testing.assert_frame_equal(load_model("m").report, model.report)
    expected = pd.read_csv("out.csv").set_axis(NEW.index)
    pd.testing.assert_frame_equal(labels, expected, check_dtype=False)
    both = labels[["probability_ill", "probability_well"]]
    np.testing.assert_allclose(both.sum(axis=1), 1, atol=1e-5)
    assert list(both.idxmax(axis=1)) == list("probability_" + labels["label"])


@pytest.mark.parametrize(
    ("call", "said"),
    [
        (lambda model: fit(np.zeros((3, 3))), "path or a pandas DataFrame"),
        (lambda model: fit(OLD, **NAMES, hparams="l2"), "not a JSON object"),
        (lambda model: predict(model, NEW, suggest=0), "whole number from 1"),
        (lambda model: predict(model, NEW, labels=TRUE, no_adapt=True), "not allowed with"),
        (lambda model: predict(model, NEW, allow="anything"), "Unknown code"),
        (lambda model: predict(model, NEW, domain_column="site"), "none of the input's"),
        (lambda model: predict(model, NEW[:0]), "no rows"),
        (lambda model: predict(model, NEW.drop(columns="dose")), "no column dose"),
        (lambda model: predict(NEW, model), "path or a pandas DataFrame"),
    ],
)
def test_wrong_arguments_are_refused(model, call, said):
    with pytest.raises(UserError, match=said):
        call(model)


def test_the_report_has_scikit_learns_scores_of_a_model_without_each_domain():
    report = fit(OLD, **NAMES, **QUICK).report.set_index("domain")
    for name in "ABC":
        old, new = OLD[OLD["Hospital"] != name], OLD[OLD["Hospital"] == name]
        ours = predict(fit(old, **NAMES, **QUICK), new)["label"]
        majority = [old["Outcome"].mode()[0]] * len(new)
        for prefix, guesses in (("", ours), ("majority_", majority)):
            for column, score in (("", accuracy_score), ("balanced_", balanced_accuracy_score)):
                found = report.loc[name, f"{prefix}{column}accuracy"]
                assert found == pytest.approx(100 * score(new["Outcome"], guesses))
    assert report.loc["Avg", "accuracy"] == pytest.approx(report["accuracy"][:3].mean())
    assert not report.attrs["verdicts"]


def test_a_model_of_noise_says_that_it_is_not_worth_using():
    rows = OLD.assign(Outcome=np.where(np.arange(len(OLD)) % 15, "alive", "dead"))
    out = cli("fit", saved(rows, "t.csv"), *FLAGS, "--head", "ERM-probe", "--output", "m").out
    verdicts = load_model("m").report.attrs["verdicts"]
    assert out.splitlines()[-2:] == verdicts
    assert "no better than always guessing the majority class" in verdicts[0]
    assert "never finds the class(es) dead (12 rows)" in verdicts[1]


@pytest.mark.parametrize(("n_right", "said"), [(106, ["its lead is within chance."]), (140, [])])
def test_a_lead_counts_only_beyond_chance(n_right, said):
    y = np.arange(200) % 2
    features = Features(np.zeros((200, 1)), y, y * 0, ["a", "b"], ["A"])
    guesses = {"model": {0: np.where(np.arange(200) < n_right, y, 1 - y)}, "majority": {0: y * 0}}
    verdicts = score_domains(features, guesses)[1]
    assert [verdict.split(": ")[-1] for verdict in verdicts] == said


MISTAKES = {
    "tenfold": ({"dose": NEW["dose"] * 10}, "shifted-column"),
    "a tenth": ({"dose": NEW["dose"] / 10}, "shifted-column"),
    "metres": ({"height": NEW["height"] / 100}, "shifted-column"),
    "swapped": ({"weight": NEW["height"], "height": NEW["weight"]}, "shifted-column"),
    "a slipped point": ({"weight": [7550, *NEW["weight"][1:]]}, "shifted-column"),
    "empty": ({"weight": np.nan}, "empty-column"),
    "no category": ({"smoker": "NA"}, "empty-column"),
    "a code": ({"weight": [999, *NEW["weight"][1:]]}, "missing-code"),
    "zero for missing": ({"weight": [0, 0, 0, *NEW["weight"][3:]]}, "missing-code"),
    "only a code": ({"weight": -9999}, "missing-code empty-column"),
    "a word": ({"dose": ["trace", *NEW["dose"][1:]]}, "not-a-number"),
    "Y and N": ({"smoker": NEW["smoker"].str[0].str.upper()}, "new-categories"),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_at_a_new_site_is_refused_by_its_column(model, mistake):
    changes, codes = MISTAKES[mistake]
    with pytest.raises(UserError, match=rf"(?s){next(iter(changes))}.*\n  --allow {codes}$"):
        predict(model, NEW.assign(**changes))
    assert len(predict(model, NEW.assign(**changes), no_adapt=True, allow=codes.split())) == 60


def test_a_mistake_at_one_of_several_sites_is_found(model):
    rows = tables.clinic("KLMNOP", seed=2)
    rows.loc[rows["Hospital"] == "M", "height"] /= 100
    with pytest.raises(UserError, match="in the domain M, the column height runs from 1"):
        predict(model, rows)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "rows",
    [
        NEW.assign(weight=NEW["weight"] + 24, dose=NEW["dose"] * 2),
        NEW.assign(smoker="NO", height=170),
        NEW.assign(weight=NEW["weight"].mask(np.arange(60) % 4 == 0)),
        NEW.assign(smoker=["former"] * 10 + list(NEW["smoker"][10:])),
        NEW[:1].assign(dose=np.nan),
        NEW.nlargest(2, "dose"),
    ],
    ids=["shifted", "one kind", "gaps", "a new category", "one row", "two extremes"],
)
def test_an_honest_shift_passes(model, rows):
    assert len(predict(model, rows, no_adapt=True)) == len(rows)


@pytest.mark.filterwarnings("ignore")
def test_a_code_for_missing_is_never_a_measurement():
    is_coded = np.arange(60) < 6
    coded, empty = (NEW.assign(weight=NEW["weight"].mask(is_coded, v)) for v in (-9999, np.nan))
    knows_it = fit(OLD.assign(weight=[-9999, *OLD["weight"][1:]]), **NAMES, **QUICK)
    assert predict(knows_it, coded).equals(predict(knows_it, empty))
    model = fit(OLD, **NAMES, **QUICK)
    assert predict(model, coded, allow="missing-code").equals(predict(model, empty))


def test_no_summary_of_a_column_is_a_cell_of_it():
    values = np.random.default_rng(0).normal(50, 10, 33).astype(np.float32).astype(float)
    rows = pd.DataFrame({"x": values, "label": np.arange(33) // 2 % 2, "domain": [*"AB" * 16, "C"]})
    with pytest.warns(UserWarning, match="no rows of the class"):
        description = fit(rows, **QUICK).description
    summary = description.summaries["x"].numbers
    stored = [*description.encoding.medians, summary.low, summary.high]
    stored += [summary.means.lowest, summary.means.highest]
    stored += [10**summary.sizes.lowest, 10**summary.sizes.highest]
    assert abs(values[:, None] - stored).min() > 1e-4


def test_the_inputs_own_labels_are_scored(model):
    model.save("m")
    rows = TRUE.assign(Outcome=[None, *TRUE["Outcome"][1:]])
    out = cli("predict", "m", saved(rows, "new.csv"), "--output", "out.csv").out
    true, guesses = TRUE["Outcome"][1:], pd.read_csv("out.csv")["label"][1:]
    scores = [f"{100 * f(true, guesses):.1f}" for f in (accuracy_score, balanced_accuracy_score)]
    assert out.splitlines()[-1].split() == ["N", "59", *scores]
    given = pd.DataFrame({"row": range(10), "label": TRUE["Outcome"][:10]})
    assert predict(model, TRUE, labels=given).attrs["scores"][0]["rows"] == 50


def contrary(asked):
    """Give suggestions the label that the model did not guess."""
    return asked.assign(label=np.where(asked["label"] == "ill", "well", "ill"))


def test_labels_stay_with_their_rows_or_the_files_are_refused(model):
    model.save("m")
    cli("predict", "m", saved(NEW, "new.csv"), "--suggest", 8, "--output", "ask.csv")
    asked = contrary(pd.read_csv("ask.csv"))
    assert asked[list(NEW)].to_numpy().tolist() == NEW.iloc[asked["row"]].to_numpy().tolist()
    expected = dict(zip(NEW.index[asked["row"]], asked["label"], strict=True))
    by_weight = NEW.sort_values("weight")
    for rows, labels in ((NEW, asked.sort_values("dose")), (by_weight, asked.drop(columns="row"))):
        found = predict(model, rows, labels=saved(labels, "labels.csv"))
        assert found["label"][list(expected)].to_dict() == expected
    words = "predict", "m", saved(by_weight, "new.csv"), "--labels", saved(asked, "labels.csv")
    assert "do not match" in refusal(*words, "--output", "out.csv")


@pytest.mark.parametrize("key", ["row", "chart"])
def test_equal_rows_keep_their_own_labels(model, key):
    rows = pd.concat([NEW, NEW[:1]], ignore_index=True).assign(chart=range(100, 161))
    labels = rows.loc[[60, 0]].assign(label=["ill", "well"], row=[60, 0])
    labels = labels.drop(columns="chart" if key == "row" else "row")
    assert list(predict(model, rows, labels=labels)["label"][[60, 0]]) == ["ill", "well"]


def test_the_files_of_several_rounds_all_count(model):
    first = contrary(predict(model, NEW, suggest=4))
    second = contrary(predict(model, NEW, suggest=4, labels=first))
    model.save("m")
    rounds = "--labels", saved(first, "a.csv"), "--labels", saved(second, "b.csv")
    cli("predict", "m", saved(NEW, "new.csv"), *rounds, "--output", "out.csv")
    both = pd.concat([first, second])
    assert both["row"].nunique() == 8
    assert list(pd.read_csv("out.csv")["label"][both["row"]]) == list(both["label"])
    with pytest.raises(UserError, match="another label"):
        predict(model, NEW, labels=[first, contrary(first)])


def test_a_file_that_appears_during_predict_is_kept(model, tmp_path, monkeypatch):
    theirs = lambda path: path.write_text("theirs")  # noqa: E731
    monkeypatch.setattr("dare_domainbed.model.predict.require_new_file", theirs)
    with pytest.raises(UserError, match="not be overwritten"):
        predict(model, NEW, output="out.csv")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["theirs"]


def test_records_and_models_keep_what_was_allowed(tmp_path):
    rows = OLD.assign(Outcome=np.digitize(OLD["weight"], [70, 80]) - 1)
    with pytest.warns(UserWarning, match="allowed as odd-label"):
        fit(rows, **NAMES, **QUICK, allow="odd-label", output="m")
    assert load_model("m").description.allowed == ("odd-label",)
    words = ["fit-heads", "--features", saved(rows, "t.csv"), *FLAGS, "--output_dir", "out"]
    words += ["--n_trials", 1, "--n_hparams", 1, "--single_test_envs", "--test_envs", "A"]
    cli(*words, "--allow", "odd-label")
    for [record] in records(tmp_path / "out").values():
        assert record["source"]["columns"]["allow"] == ["odd-label"]
    assert refusal(*words).endswith("\n  --allow odd-label\n")


def test_a_dataframe_may_list_images(tmp_path, tiny_backbone):
    files = sorted(data.image_folder(tmp_path / "images", "ab").glob("*/*/*"))
    listed = pd.DataFrame({"path": [str(file.relative_to(tmp_path)) for file in files]})
    listed["animal"] = [file.parent.name for file in files]
    network = {"pretrained": tiny_backbone["timm_backbone"], "head": "ERM-probe"}
    hparams = {"timm_input_size": 32, "head_l2": 0.01}
    model = fit(listed, label_column="animal", hparams=hparams, **network)
    labels = predict(model, listed[::-3])
    assert (model.classes, list(labels.index)) == (["cat", "dog"], list(listed.index[::-3]))
    accuracy = 100 * (labels["label"] == labels["animal"]).mean()
    assert labels.attrs["scores"][0]["accuracy"] == pytest.approx(accuracy)
    assert accuracy > 70


def test_suggested_rows_whose_cells_have_changed_are_refused(model):
    asked = contrary(predict(model, NEW, suggest=5)).drop(columns="row")
    rounded = asked.assign(dose=asked["dose"] * (1 + 3e-7) + 1e-9)
    found = predict(model, NEW[::-1], labels=rounded)
    assert (found["label"][asked.index] == asked["label"]).all()
    with pytest.raises(UserError, match=r"its weight is .* do not match"):
        predict(model, NEW[::-1], labels=asked.assign(weight=asked["weight"] + 0.04))


@pytest.mark.parametrize("n_others", [0, 8])
def test_a_usual_value_does_not_give_a_lone_one_away(n_others):
    values, domain = np.zeros(60), np.arange(60) // 20
    values[0], values[20 : 20 + n_others] = -7342.5, np.arange(1, n_others + 1)
    features = Features(values[:, None], domain % 2, domain)
    summary = summarize(features, Encoding.fitted(features), {})["0"].numbers
    assert (summary is None) == (n_others == 0)
    if summary:
        assert -7342.5 not in (round(5 * summary.low, 1), round(20 * summary.means.lowest, 1))


def test_later_dates_among_categories_only_get_a_warning():
    model = fit(OLD.assign(wave=["2020-01-01", "2020-06-01"] * 90), **NAMES, **QUICK)
    with pytest.warns(UserWarning, match="2021-01-01"):
        predict(model, NEW.assign(wave="2021-01-01"))
