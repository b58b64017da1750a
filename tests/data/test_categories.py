"""Tables with text and empty cells, which only training rows may shape the encoding of."""

import json

import numpy as np
import pytest

from dare_domainbed import LinearProbe, load_predictions
from dare_domainbed.data.columns import Columns
from dare_domainbed.data.feature_files import read_features
from dare_domainbed.data.splits import Holdout, split_domains
from dare_domainbed.data.tabular.encoding import Encoding
from dare_domainbed.errors import UserError
from support import tables
from support.commands import cli

pytestmark = pytest.mark.filterwarnings("ignore:.*names the rows")
COLUMNS = tables.mixed()
DOMAIN = np.arange(160) // 40


def encoded(path, columns=Columns()):  # noqa: B008
    features = read_features(path, columns).features
    return Encoding.fitted(features).encode(features).X


@pytest.mark.parametrize("mark", ["", "NA", "nan", "?", ".", "#N/A"])
def test_each_mark_of_a_missing_number_is_an_empty_cell(tmp_path, mark):
    b = [mark if cell == "" else str(cell).replace(".", ",") for cell in COLUMNS["b"]]
    commas = {name: [str(cell).replace(".", ",") for cell in COLUMNS[name]] for name in "ac"}
    path = tables.write(tmp_path / "t.csv", {**COLUMNS, **commas, "b": b}, delimiter=";")
    np.testing.assert_allclose(encoded(path), tables.encoded(COLUMNS, slice(None)), rtol=1e-6)


def test_the_files_of_a_folder_share_their_categories(tmp_path):
    for env in range(4):
        order = reversed(COLUMNS) if env else COLUMNS
        tables.write(
            tmp_path / f"{env}.csv", {name: COLUMNS[name] for name in order}, env == DOMAIN
        )
    np.testing.assert_allclose(encoded(tmp_path), tables.encoded(COLUMNS, slice(None)), rtol=1e-6)
    tables.write(tmp_path / "0.csv", {**COLUMNS, "colour": COLUMNS["a"]}, DOMAIN == 0)
    with pytest.raises(UserError, match=r"colour has numbers in one domain, and text in another"):
        read_features(tmp_path)


@pytest.mark.parametrize(
    ("cells", "said", "width_if_stated"),
    [
        (["0", "1", "2"] * 53 + ["3+"], "'3\\+' in the column new is not a number, though", 4),
        (["Aa", "AA"] * 40 + ["aa"] * 80, "differ only in how they are written", 3),
        ([name.upper() for name in COLUMNS["label"]], "repeats the label", 3),
        ([f"{n % 50}%" for n in range(160)], "50 different values are too many", 0),
        (["1.O", *COLUMNS["a"][1:]], "line 2: '1.O'", 0),
    ],
)
def test_text_that_may_be_no_categories_is_refused(tmp_path, cells, said, width_if_stated):
    path = tables.write(tmp_path / "t.csv", {**COLUMNS, "new": cells})
    with pytest.raises(UserError, match=said):
        read_features(path, Columns(features=() if width_if_stated else ("new",)))
    if width_if_stated:
        assert encoded(path, Columns(features=("new",))).shape[1] == 9 + width_if_stated


def test_fit_heads_encodes_by_the_training_rows_alone(tmp_path):
    columns = {**COLUMNS, "b": np.where(DOMAIN == 3, 50.0 + COLUMNS["a"], COLUMNS["b"])}
    table = tables.write(tmp_path / "t.csv", columns)
    flags = ["--algorithms", "ERM-probe", "--n_hparams", 1, "--n_trials", 1, "--test_envs", "D"]
    cli("fit-heads", "--features", table, *flags, "--single_test_envs", "--output_dir", tmp_path)
    [file] = tmp_path.glob("*/encoding.json")
    assert json.loads(file.read_text())["categories"] == [["", "blue", "none", "red"]]
    rows = Holdout(split_domains(DOMAIN, 0), [3]).training_rows()
    X, stored = tables.encoded(columns, rows), load_predictions(file.parent)
    head = LinearProbe(l2=1e-3).fit(X[rows], columns["label"][rows], DOMAIN[rows])
    scored = [int(name[1:]) for name in stored.row_names]
    np.testing.assert_allclose(stored.logits, head.decision_function(X[scored]), atol=0.05)


def test_the_diagnosis_reads_them_too(tmp_path):
    table = tables.write(tmp_path / "t.csv", COLUMNS)
    flags = ["--n_hparams", 1, "--n_trials", 1, "--test_domains", "D"]
    assert "cheating-probe" in cli("diagnose", "--features", table, *flags).out
