"""A model's file: it replaces none, proves itself whole, and holds no row's cell."""

import numpy as np
import pytest
from safetensors import safe_open

from dare_domainbed import load_model
from dare_domainbed.data.features import Features
from dare_domainbed.data.tabular.encoding import Encoding
from dare_domainbed.errors import UserError
from dare_domainbed.heads.layer import Layer
from dare_domainbed.model import model_file

WEIGHT = np.arange(4, dtype=np.float32).reshape(2, 2)


@pytest.fixture
def model():
    encoding = Encoding(["a", "b"], [0.5, 1.5], [], [], [])
    return model_file.row_model(encoding, Layer(WEIGHT, WEIGHT[0]), ["no", "yes"])


def test_a_saved_model_has_the_newest_format_and_opens(model, tmp_path):
    model.save(str(tmp_path / "m"))
    with safe_open(tmp_path / "m", "np") as file:
        assert file.metadata()["format"] == "6"
    np.testing.assert_array_equal(load_model(tmp_path / "m").layer().weight, WEIGHT)


def test_no_flipped_bit_gives_another_model(model, tmp_path):
    model.save(tmp_path / "m")
    whole = (tmp_path / "m").read_bytes()
    for place in range(len(whole)):
        damaged = bytearray(whole)
        damaged[place] ^= 2
        (tmp_path / "damaged").write_bytes(damaged)
        with pytest.raises(UserError, match="damaged"):
            load_model(tmp_path / "damaged")


def test_a_file_that_appears_during_the_work_is_kept(model, tmp_path, monkeypatch):
    monkeypatch.setattr(model_file, "require_new_file", lambda path: path.write_text("theirs"))
    with pytest.raises(UserError, match="not be overwritten"):
        model.save(tmp_path / "m")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["theirs"]


@pytest.mark.parametrize(
    ("values", "median"),
    [([1, 2, 4, 8, 16, 32, 64], 12.4), ([1, 2, 4, 8, 16, 32], 10.5), ([7, 8, 9, 10], 0)],
)
def test_a_median_averages_at_least_five_rows(values, median):
    X = np.array([*values, np.nan], np.float32)[:, None]
    zeros = np.zeros(len(X), int)
    assert Encoding.fitted(Features(X, zeros, zeros)).medians == pytest.approx([median])
