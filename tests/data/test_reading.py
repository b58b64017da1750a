"""The reader of tables gives what Python's own csv and float give, whatever the file's form."""

import csv
import io
import random

import numpy as np
import pandas as pd
import pytest

from dare_domainbed.data.tabular import csv_layout, reading
from dare_domainbed.data.tabular.cells import NameFinder, identity, missing_marks
from dare_domainbed.data.tabular.reading import read_table
from dare_domainbed.errors import UserError

TEXTS = ["007", "NA", "True", "a,b", "x;y", 'say "no"', "two\nlines", "é", "1.10", "", "a\tb", "#1"]
MARKS = ["", "NA", "nan", "unknown", "--"]


def read(path, text, *numeric):
    path.write_bytes(text.encode())
    return read_table(path, {"label": "--label_column"}, set(numeric).__contains__)


def random_file(seed):
    """Give a file's text, and the labels, texts and numbers in it."""
    draw = random.Random(seed)
    delimiter, ending = draw.choice(",;\t|"), draw.choice(["\n", "\r\n", "\r"])
    mark = draw.choice(".,")
    quoting = draw.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
    rows, lines = [], [["A title"], []][: draw.randrange(3)]
    lines.append(["x", "Label", "note", "z"] + [""] * draw.randrange(2))
    for _ in range(30):
        x = draw.gauss(0, 1) * 10 ** draw.randrange(-9, 9)
        z = draw.choice([float(draw.randrange(5)), -0.0, np.nan])
        rows.append([x, draw.choice(TEXTS[:9]), draw.choice(TEXTS), z])
        z_cell = draw.choice(MARKS) if np.isnan(z) else f"{z:g}"
        lines.append(
            [repr(x).replace(".", mark), *rows[-1][1:3], z_cell] + [""] * draw.randrange(3)
        )
        lines += [[""] * draw.randrange(6)] * (draw.random() < 0.1)
    text = ""
    for cells in lines:
        csv.writer(line := io.StringIO(), delimiter=delimiter, quoting=quoting).writerow(cells)
        text += line.getvalue().removesuffix("\r\n") + ending
    return draw.choice(["", "\ufeff"]) + text, list(zip(*rows, strict=True))


@pytest.mark.parametrize("size", [1, 50, 10_000])
def test_any_form_gives_the_cells_that_were_written(tmp_path, monkeypatch, size):
    monkeypatch.setattr(reading, "_SAMPLE_CELLS", size)
    monkeypatch.setattr(csv_layout, "_BLOCK", size)
    for seed in range(60):
        text, (x, labels, notes, z) = random_file(seed)
        table = read(tmp_path / "t.csv", text, "x", "z")
        assert table.numbers([0, 3]).T.tobytes() == np.array([x, z]).tobytes(), seed
        assert (tuple(table.typed(1)), tuple(table.typed(2))) == (labels, notes), seed
        assert not table.doubts_of_decimals([0, 3]), seed


def test_text_far_down_a_column_of_numbers_is_named_by_its_line(tmp_path, monkeypatch):
    monkeypatch.setattr(csv_layout, "_BLOCK", 1_000)
    text = "title\n\nlabel,x,z\n" + "a,1.5,2\n" * 5_000 + '"b\nc",1,2\n\na,1O4,3\n'
    table = read(tmp_path / "t.csv", text, "x", "z")
    assert table.first_word(1) == "line 5007: '1O4' in the column x is not a number"
    assert not table.has_words(2)


@pytest.mark.parametrize(
    ("delimiter", "first", "last", "is_doubted"),
    [
        (";", "1", "1,234", True),
        (";", "1", "1.234", True),
        (";", "1", "1,25", False),
        (";", "0,5", "1,234", False),
        (";", "0,5", "1.234", True),
        (",", "1", "1.234", False),
        (",", "1", '"1,234"', True),
        (",", "0.5", '"1,25"', True),
    ],
)
def test_a_mark_that_may_be_for_thousands_is_doubted(tmp_path, delimiter, first, last, is_doubted):
    lines = ["label x", *[f"a {first}"] * 5_001, f"a {last}"]
    table = read(tmp_path / "t.csv", "\n".join(lines).replace(" ", delimiter), "x")
    assert bool(table.doubts_of_decimals([1])) == is_doubted
    assert table.numbers([1])[-1, 0] == float(last.strip('"').replace(",", "."))


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("label,x,z\n" + "a,1,2\n" * 4_000 + "a,1\n", "line 4002: it has 2 cells"),
        ("label,x\na,1,2\n", "line 2: it has 3 cells"),
        ('label,x\na,1\n"b,2\nc,3\n', "line 3: a quotation mark"),
        ("My data\n\nkind;x;z\na;1,5;2,5\nb;2,5;3,5\n", "'kind', 'x', 'z'.*--label_column"),
        ("label,x,Label\n", "two columns named label"),
    ],
    ids=["short", "long", "quote", "no label", "twice"],
)
def test_a_file_that_pandas_would_misread_is_refused(tmp_path, text, said):
    with pytest.raises(UserError, match=said):
        read(tmp_path / "t.csv", text, "x", "z")


def test_spaces_may_begin_far_down_a_file(tmp_path, monkeypatch):
    monkeypatch.setattr(csv_layout, "_BLOCK", 1_000)
    text = "x,label,z\n" + "1.5,a,2\n" * 4_000 + ' 2.5, "b,c", 3\n3.5, d , NA\n4.5,e, \n'
    table = read(tmp_path / "t.csv", text, "x", "z")
    assert list(table.typed(1)[-3:]) == ["b,c", "d", "e"]
    np.testing.assert_array_equal(
        table.numbers([0, 2])[-3:].T, [[2.5, 3.5, 4.5], [3, np.nan, np.nan]]
    )


def test_a_dataframe_is_read_as_its_file_is(tmp_path):
    frame = pd.DataFrame(
        {
            "label": pd.Categorical(["a", None, "b"]),
            "x": pd.array([1, None, 3], "Int64"),
            "z": np.array([0.5, np.nan, 2], np.float32),
            "flag": [True, False, True],
            "day": pd.to_datetime(["2020-01-01", None, "2020-01-03"]),
            "score": [1.0, np.nan, 2.5],
        }
    )
    of_file = read(tmp_path / "t.csv", frame.to_csv(index=False), "x", "z", "flag")
    of_frame = read_table(frame, {"label": ""}, {"x", "z", "flag"}.__contains__)
    np.testing.assert_array_equal(of_frame.numbers([1, 2]), of_file.numbers([1, 2]))
    for place in (0, 3, 4, 5):
        assert list(of_frame.typed(place)) == list(of_file.typed(place))


def test_cells_are_the_same_if_only_a_spreadsheet_told_them_apart():
    assert identity("1.0") == identity(" 1 ") == identity("1,0") == "1"
    assert len(set(map(identity, ["7", "007", "1.1", "1.10", "1,000", "1"]))) == 6


@pytest.mark.parametrize(
    ("names", "cell", "place"),
    [
        ("007 042", "7", 0),
        ("007 7", "7.0", 1),
        ("007 07", "7", None),
        ("1.1 1.10", "1.10", 1),
        ("1.1 1.2", "1.10", None),
        ("1.10 1.2", "1.1", 0),
        ("-a Cat", "'-a", 0),
        ("dog Cat", "cat.", 1),
    ],
)
def test_a_cell_finds_the_one_name_that_it_can_mean(names, cell, place):
    assert NameFinder(names.split()).find(cell) == place


@pytest.mark.parametrize(
    ("names", "marks"),
    [
        ("cat dog NA", "NA"),
        ("0 1 NA ? null", "NA ? null"),
        ("Y N NA", "NA"),
        ("YES NO NA", "NA"),
        ("EU AS NA", ""),
        ("EMEA APAC NA N/A", "N/A"),
        ("mild severe none None", ""),
        ("a b ? -", ""),
    ],
)
def test_na_is_missing_but_among_codes(names, marks):
    assert missing_marks(names.split()) == set(marks.split())
