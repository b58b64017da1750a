"""`predict` on rows: by name, by domain, and with a few labels."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest

from dare_domainbed import AdaptiveProbe, DAREClassifier
from support import data, tables
from support.commands import cli, refusal


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A model of the domains A to C, its estimator, and the rows of D and E."""
    root, columns = tmp_path_factory.mktemp("rows"), tables.mixed((50, 50, 50, 40, 30))
    old = np.isin(columns["domain"], [*"ABC"])
    cli("fit", tables.write(root / "old.csv", columns, old), "--output", root / "model")
    X, y = tables.encoded(columns, old), columns["label"]
    head = AdaptiveProbe().fit(X[old], y[old], columns["domain"][old])
    new = {name: np.asarray(cells)[~old] for name, cells in columns.items() if name != "label"}
    return SimpleNamespace(model=root / "model", head=head, new=new, X=X[~old], y=y[~old])


@pytest.fixture
def predict(site, tmp_path):
    numbers = itertools.count()

    def run(columns, *flags, refused=False):
        output, table = (
            tmp_path / f"{next(numbers)}.csv",
            tables.write(tmp_path / "new.csv", columns),
        )
        words = "predict", site.model, table, *flags, "--output", output
        return refusal(*words) if refused else cli(*words) and tables.read(output)

    return run


def assert_agrees(found, head, X, rows=slice(None)):
    np.testing.assert_array_equal(np.array(found["label"])[rows], head.predict(X[rows]))
    probabilities = np.array(found["probability"], float)[rows]
    np.testing.assert_allclose(probabilities, head.predict_proba(X[rows]).max(1), atol=2e-3)


def test_columns_are_matched_by_name_and_the_others_are_carried(site, predict):
    columns = {name.upper(): cells for name, cells in reversed(site.new.items())}
    columns["COLOUR"] = [cell.upper() for cell in columns["COLOUR"]]
    found = predict({**columns, "label": site.y}, "--no_adapt")
    assert list(found) == ["row", "label", "probability", "domain", "ID", "input_label"]
    assert (found["row"], found["ID"]) == (list(map(str, range(70))), list(site.new["id"]))
    assert_agrees(found, site.head, site.X)
    del columns["B"]
    assert "no header with the columns b." in predict(columns, refused=True)
    assert "'x' in the column a" in predict({**site.new, "a": ["x"] * 70}, refused=True)
    assert "infinity" in predict({**site.new, "a": ["inf"] * 70}, refused=True)


def test_each_domain_is_adapted_to_apart(tmp_path):
    X, y, domain = data.domains((40,) * 4)
    X, old, model = X.astype(np.float32), domain < 2, tmp_path / "model"
    np.savez(tmp_path / "old.npz", X=X[old], y=y[old], domain=domain[old])
    cli(
        "fit",
        tmp_path / "old.npz",
        "--head",
        "DARE-JIT",
        "--hparams",
        '{"head_l2": 0.01, "dare_shrinkage": 0.1}',
        "--output",
        model,
    )
    order = np.random.RandomState(0).permutation(np.flatnonzero(~old))
    np.savez(new := tmp_path / "new.npz", X=X[order], domain=domain[order])
    cli("predict", model, new, "--output", tmp_path / "out.csv")
    found = tables.read(tmp_path / "out.csv")
    head = DAREClassifier(penalty=0.0).fit(X[old], y[old].astype(str), domain[old])
    for rows in (domain[order] == 2, domain[order] == 3):
        assert_agrees(found, head.adapt(X[order][rows]), X[order], rows)
    assert "Adaptive-probe" in refusal(
        "predict", model, new, "--suggest", 3, "--output", tmp_path / "no"
    )
    np.savez(new, X=np.c_[y, X])
    assert "has 7 columns" in refusal("predict", model, new, "--output", tmp_path / "no")


def test_suggested_rows_are_corrected_and_learnt_from(site, predict, tmp_path):
    ask, guesses = predict(site.new, "--suggest", 12), predict(site.new)
    asked = np.array(ask["row"], int)
    assert ask["label"] == [guesses["label"][row] for row in asked]
    # As a spreadsheet may save it, and with the first row left open.
    ask["label"] = ["", *(f" {name.title()}" for name in site.y[asked[1:]])]
    labels = tables.write(tmp_path / "ask.csv", ask, delimiter=";")
    found = predict(site.new, "--labels", labels)
    for name in "DE":
        rows = np.flatnonzero(site.new["domain"] == name)
        assert list(asked[np.isin(asked, rows)]) == list(rows[site.head.suggest(site.X[rows], 6)])
        known = asked[1:][np.isin(asked[1:], rows)]
        head = site.head.adapt(site.X[rows], labelled=(site.X[known], site.y[known]))
        assert_agrees(found, head, site.X, np.setdiff1d(rows, known))
        assert [found["label"][row] for row in known] == list(site.y[known])
    again = predict(site.new, "--labels", labels, "--suggest", 12)["row"]
    assert len(set(again) - set(ask["row"][1:])) == 12


def test_labelled_rows_need_not_be_among_the_inputs(site, predict, tmp_path):
    labels = tables.write(tmp_path / "known.csv", {**site.new, "label": site.y}, slice(10))
    found = predict({name: cells[10:40] for name, cells in site.new.items()}, "--labels", labels)
    head = site.head.adapt(site.X[10:40], labelled=(site.X[:10], site.y[:10]))
    assert_agrees(found, head, site.X[10:40])


def test_a_copy_of_an_input_keeps_its_label(site, predict, tmp_path):
    wrong = np.where(site.y == "ant", "cow", "ant")
    labels = tables.write(tmp_path / "known.csv", {**site.new, "label": wrong}, slice(35, 45))
    found = predict(site.new, "--labels", labels)
    assert list(found["label"][35:45]) == list(wrong[35:45])
    assert set(found["probability"][35:45]) == {"1.0"}


def test_labels_of_another_domain_are_refused(site, predict, tmp_path):
    labels = tables.write(tmp_path / "known.csv", {**site.new, "label": site.y}, slice(40, 50))
    only_d = {name: cells[:40] for name, cells in site.new.items()}
    assert "'E' names no domain" in predict(only_d, "--labels", labels, refused=True)


def test_a_line_of_empty_cells_cannot_shift_the_row_numbers(site, tmp_path):
    words = "predict", site.model, tmp_path / "new.csv", "--output", tmp_path / "out.csv"
    (tmp_path / "new.csv").write_text("a,b,c,colour\n1,2,3,red\n,,,\n3,2,1,red\n")
    assert "line 3: all its cells are empty" in refusal(*words)
    (tmp_path / "new.csv").write_text("a,b,c,colour\n1,2,3,red\n\n3,2,1,red\n,,,\n")
    cli(*words)
    assert list(tables.read(tmp_path / "out.csv")["row"]) == ["0", "1"]


def test_an_input_may_hold_its_own_labels(site, predict, tmp_path):
    columns = {**site.new, "label": ["", "", "cow", *[""] * 67]}
    found = predict(columns, "--labels", tmp_path / "new.csv")
    assert (found["label"][2], found["probability"][2]) == ("cow", "1.0")


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("row,label\n0,ant\n1,wasp", "line 3: 'wasp' names no class"),
        ("row,label\n70,ant", "'70' names no row"),
        ("row,label\n-1,ant", "'-1' names no row"),
        ("row,label\n4,ant\n4,bee", "line 3: its row has another label"),
        ("row,label,id\n1,ant,P150", "row 1 of the input has 'P151'"),
        ("id,label\nP150,ant", "needs the column row"),
        ("a,b,c,colour,label\n1,2,3,red,ant", "needs a column domain"),
        ("a,b,c,colour,label,domain\n1,2,3,red,ant,Z", "'Z' names no domain"),
    ],
)
def test_labels_that_could_be_misread_are_refused(site, predict, tmp_path, text, said):
    (tmp_path / "labels.csv").write_text(text)
    assert said in predict(site.new, "--labels", tmp_path / "labels.csv", refused=True)


@pytest.mark.pacs
@pytest.mark.slow
def test_one_person_of_wisdm_is_labelled_as_the_estimator_does(tmp_path, monkeypatch):
    monkeypatch.setattr("dare_domainbed.evaluation.cross_validation.N_DRAWS", 1)
    file = np.load(data.REAL / "wisdm.npz")
    X, y, person = file["X"].astype(np.float32), file["class_names"][file["y"]], file["domain"]
    columns = {f"x{at}": column.astype(float) for at, column in enumerate(X.T)}
    old, new = np.isin(person, [1, 2]), person == 0
    tables.write(tmp_path / "old.csv", {**columns, "label": y, "domain": person}, old)
    cli("fit", tmp_path / "old.csv", "--output", tmp_path / "model")
    table = tables.write(tmp_path / "new.csv", columns, new)
    cli("predict", tmp_path / "model", table, "--output", tmp_path / "out.csv")
    X = X[:, np.ptp(X[old], axis=0) > 0]  # `fit` leaves out the one constant column.
    head = AdaptiveProbe().fit(X[old], y[old], person[old]).adapt(X[new])
    assert_agrees(tables.read(tmp_path / "out.csv"), head, X[new])
