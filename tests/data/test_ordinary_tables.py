"""Ordinary tables go through, and what is doubtful is refused once, with its flags."""

import argparse
import shlex
import warnings

import numpy as np
import pandas as pd
import pytest

from dare_domainbed.cli import flags
from dare_domainbed.data.columns import Columns
from dare_domainbed.data.feature_files import read_features, reread_features
from dare_domainbed.data.features import Features
from dare_domainbed.data.tabular.missing_codes import missing_codes
from dare_domainbed.errors import UserError
from support import tables

ROWS = tables.clinic()
N = len(ROWS)
FEATURES = ["weight", "dose", "height", "smoker"]
DAYS = pd.date_range("2020-01-01", periods=N)
RANDOM = np.random.default_rng(1)


@pytest.fixture(params=["file", "DataFrame"])
def read(request, tmp_path):
    """Give the features of a table, and the warnings as one text."""

    def run(rows, **options):
        if request.param == "file":
            rows.to_csv(tmp_path / "t.csv", index=False)
            rows = tmp_path / "t.csv"
        columns = Columns.from_options(label_column="outcome", domain_column="Hospital", **options)
        with warnings.catch_warnings(record=True) as given:
            warnings.simplefilter("always")
            features = read_features(rows, columns, to_compare=False).features
        return features, " ".join(str(warning.message) for warning in given)

    return run


def pasted(refusal):
    """Parse the last line of a refusal as the command line would."""
    parser = argparse.ArgumentParser()
    flags.add_column_flags(parser)
    options = flags.column_options(parser.parse_args(shlex.split(str(refusal).splitlines()[-1])))
    return {name: value for name, value in options.items() if value}


UNUSABLE = {
    "rownames": (range(1, N + 1), "names the rows"),
    "PatientID": (RANDOM.permutation(10**6)[:N], "names the rows"),
    "ticket": ([f"T-{n}" for n in RANDOM.permutation(N)], "ids or free text"),
    "notes": ([f"seen by doctor {n}, stable" for n in range(N)], "ids or free text"),
    "seen": (DAYS, "dates"),
    "seen_us": (DAYS.strftime("%m/%d/%y")[np.arange(N) % 30], "dates"),
    "seen_words": (DAYS.strftime("%b %d, %Y")[np.arange(N) % 30], "dates"),
    "seen_digits": (DAYS.strftime("%Y%m%d").astype(int)[np.arange(N) % 40], "dates"),
    "hour": ([f"{n % 24}:{n % 2 * 30:02}" for n in range(N)], "times"),
    "version": (3, "is constant"),
    "study": ("pilot", "is constant"),
    "later": (np.nan, "is empty"),
}


@pytest.mark.parametrize("name", UNUSABLE)
def test_a_column_that_no_model_can_use_is_left_out_and_named_once(read, name):
    cells, reason = UNUSABLE[name]
    features, said = read(ROWS.assign(**{name: cells}))
    assert features.column_names == FEATURES
    assert (said.count(repr(name)), reason in said) == (1, True)


@pytest.mark.parametrize(
    ("name", "cells", "n_categories"),
    [
        ("wave", DAYS[RANDOM.integers(20, size=N)], 20),
        ("births", RANDOM.choice(["0", "1", "1.0", "2", "3+"], N), 4),
        ("section", RANDOM.choice(["1.1", "1.10", "other"], N), 3),
        ("drug_name", RANDOM.choice(["x", "y", "z"], N), 3),
        ("ticked", RANDOM.choice(["x", ""], N), 1),
        ("stage", RANDOM.choice([f"{n}{letter}" for n in range(8) for letter in "abc"], N), 24),
    ],
)
def test_text_with_few_values_is_categories(read, name, cells, n_categories):
    features, _ = read(ROWS.assign(**{name: cells}))
    assert len(features.categories[4]) == n_categories


def test_rows_with_no_label_or_no_domain_are_left_out(read):
    rows = ROWS.copy()
    rows.loc[[3, 70], "Outcome"], rows.loc[[5, 100], "Hospital"] = ["NA", None], ["NA", None]
    features, said = read(rows)
    assert features.digest() == read(ROWS.drop([3, 5, 70, 100]))[0].digest()
    assert "4 row(s) have no label or no domain" in said
    assert read(ROWS.replace({"ill": "NA", "well": "EU"}))[0].class_names == ["EU", "NA"]


@pytest.mark.parametrize(
    ("typed", "classes"),
    [
        ("042 007 100", "007 042 100"),
        ("10 9.0 9", "9 10"),
        ("1.0 0.0 2.0", "0.0 1.0 2.0"),
        ("1.1 1.10 1.2", "1.1 1.10 1.2"),
    ],
)
def test_labels_stay_as_typed(read, typed, classes):
    labels = np.random.default_rng(0).choice(typed.split(), N)
    assert read(ROWS.assign(Outcome=labels))[0].class_names == classes.split()


def test_one_refusal_has_every_finding_and_its_flags_settle_them(read):
    labels = RANDOM.integers(-1, 2, N)
    rows = ROWS.assign(Outcome=labels, price=[f"${n % 70}" for n in range(N)]).astype(object)
    rows["-the answer"] = 5 * labels
    rows.loc[4, "weight"], rows.loc[9, "smoker"] = "7O.5", "Yes"
    with pytest.raises(UserError, match="5 findings") as refusal:
        read(rows)
    for words in ("7O.5", "'Yes'", "'$0'", "label -1", "repeats the label"):
        assert words in str(refusal.value)
    features, said = read(rows, **pasted(refusal.value))
    assert features.column_names == FEATURES[1:]
    assert "allowed as odd-label" in said


def test_options_that_cannot_be_meant_are_refused():
    with pytest.raises(UserError, match="Did you mean 'odd-label'"):
        Columns.from_options(allow="odd_label")
    with pytest.raises(UserError, match="both the label and the domain"):
        Columns.from_options(label_column="x", domain_column="X")
    with pytest.raises(UserError, match=r"'Hospital', 'Outcome', .*--label_column NAME"):
        read_features(ROWS, to_compare=False)
    with pytest.raises(UserError, match="--domain_column NAME"):
        read_features(ROWS, Columns(label="Outcome", domain="site"), to_compare=False)


def visits(ids, labels_change=False):
    """Give the same 60 patients in three years."""
    random = np.random.default_rng(0)
    first = pd.DataFrame(random.normal(size=(60, 6)), columns=list("abcdef"))
    labels, years = random.choice(["ill", "well"], 60), []
    for year in (2021, 2022, 2023):
        labels = random.permutation(labels) if labels_change else labels
        rows = first + random.normal(0, 0.1, first.shape)
        years.append(rows.assign(Hospital=year, Outcome=labels, **ids))
    return pd.concat(years, ignore_index=True).sample(frac=1, random_state=0)


@pytest.mark.parametrize("labels_change", [False, True])
@pytest.mark.parametrize(
    "ids",
    [
        {"patient_id": [f"P{n}" for n in range(60)]},
        {"who": [f"P{n}" for n in range(60)]},
        {"id": range(60)},
        {"chart": RANDOM.permutation(10**6)[:60]},
    ],
    ids=lambda ids: next(iter(ids)),
)
def test_the_same_patients_in_several_domains_are_a_finding(read, ids, labels_change):
    [name], rows = ids, visits(ids, labels_change)
    with pytest.raises(UserError, match=f"60 values of the column '{name}'") as refusal:
        read(rows)
    assert read(rows, **pasted(refusal.value))[0].column_names == list("abcdef")
    with pytest.raises(UserError, match="--allow recurring-id"):
        read(rows, ignore_columns=name)


def test_an_id_in_a_dataframes_index_is_looked_into():
    rows = visits({"patient": range(60)}).set_index(["patient", "Hospital"])
    with pytest.raises(UserError, match="'patient' occur in several domains"):
        read_features(rows, Columns(label="Outcome", domain="Hospital"))


@pytest.mark.parametrize("order", ["Outcome", "weight", "dose"])
def test_ids_that_start_anew_at_each_site_are_no_finding(read, order):
    rows = tables.clinic(n=300).sort_values(["Hospital", order])
    numbers = np.arange(900) % 300
    features, _ = read(rows.assign(id=numbers, code=[f"P{n}" for n in numbers]))
    assert features.column_names == FEATURES


@pytest.mark.parametrize(
    ("values", "extra", "codes"),
    [
        (range(18, 90), [-9999], [-9999]),
        (range(18, 90), [999, -99], [-99, 999]),
        (range(1, 6), [97, 98, 99], [97, 98, 99]),
        (range(0, 200_000, 500), [-999], [-999]),
        (np.linspace(-3, 3, 50), [999.9], [999.9]),
        (range(18, 90), [99], []),
        (range(56, 2030), [], []),
        (range(600, 990), [999], []),
        (range(-80, 50), [-99], []),
        (range(18, 90), [1234], []),
        ([19, 29, 49], [999], []),
        (range(1, 6), [77] * 3, [77]),
        (range(1, 6), [9] * 3, [9]),
        (range(1, 6), [-999.25] * 3, [-999.25]),
        (range(18, 90), [-1] * 3, [-1]),
        (range(90), [-1] * 3, []),
        ([1] * 5, [-9999], [-9999]),
        (range(1, 6), [np.float32(-999.9)], [float(np.float32(-999.9))]),
    ],
)
def test_a_code_for_missing_lies_far_outside_its_column(values, extra, codes):
    assert missing_codes(np.array([*values, *extra, np.nan], float)) == codes


def test_a_threshold_on_an_income_is_no_id(read):
    income = np.random.default_rng(0).integers(15_000, 120_000, N)
    rows = ROWS.assign(income=income, Outcome=income > 50_000, smoker_id=ROWS["smoker"])
    for ordered in (rows, rows.sort_values("income")):
        assert read(ordered)[0].column_names == [*FEATURES, "income", "smoker_id"]


def test_a_code_for_missing_is_an_empty_cell_unless_it_is_allowed(read):
    is_coded = np.arange(N) % 20 == 0
    coded = ROWS.assign(weight=ROWS["weight"].mask(is_coded, -9999))
    features, said = read(coded)
    assert features.digest() == read(ROWS.assign(weight=ROWS["weight"].mask(is_coded)))[0].digest()
    assert "-9999" in said
    assert read(coded, allow="extreme-value")[0].X.min() == -9999


@pytest.mark.parametrize(
    ("labels", "is_a_measurement"),
    [
        (RANDOM.normal(25, 4, 1800).round(1), True),
        (RANDOM.normal(100, 15, 1800).round(), True),
        (RANDOM.integers(18, 90, 1800), True),
        (RANDOM.integers(10**6, size=1800), True),
        (RANDOM.integers(65, size=1800), False),
        (RANDOM.integers(1, 201, size=1800), False),
        (RANDOM.choice(RANDOM.permutation(1000)[:40], 1800), False),
        (RANDOM.integers(1, 11, size=1800) / 2, False),
    ],
)
def test_a_label_that_is_a_measurement_is_refused(read, labels, is_a_measurement):
    rows = tables.clinic(n=600).assign(Outcome=labels)
    if is_a_measurement:
        with pytest.raises(UserError, match="--allow numeric-label"):
            read(rows)
    else:
        assert read(rows)[0].n_classes == len(set(labels))


def test_heads_of_earlier_releases_find_what_is_left_out_today(tmp_path):
    X = np.c_[ROWS["weight"].mask(np.arange(N) == 7, -9999), np.ones(N), np.arange(N)]
    y, domain = np.arange(N) % 2, np.arange(N) % 3
    rows = pd.DataFrame(X, columns=["weight", "version", "rownames"])
    rows.assign(id=range(N), label=y, domain=[f"0{env}" for env in domain]).to_csv(
        tmp_path / "t.csv", index=False
    )
    stored = Features(X.astype(np.float32), y, domain, [*"01"], [*"012"])
    found = reread_features(tmp_path / "t.csv", Columns(), stored.digest())
    assert found.checksum() == stored.checksum()
