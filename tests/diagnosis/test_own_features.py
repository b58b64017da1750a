"""`diagnose --features`, on data with a known answer."""

import json

import numpy as np
import pytest

from dare_domainbed.data.feature_files import read_features
from dare_domainbed.notices import warnings_kept
from support.commands import cli, refusal, table


def signal_in_own_block(blocks, size=150, strength=4):
    """Each domain shows its label in the block of features that `blocks` gives it, or in none."""
    random = np.random.RandomState(0)
    domain, y = np.repeat(range(len(blocks)), size), random.randint(3, size=size * len(blocks))
    X = random.randn(len(y), 3 * len(blocks))
    for row, block in enumerate(np.repeat(blocks, size)):
        if block >= 0:
            X[row, 3 * block + y[row]] += strength
    return {"X": X, "y": y, "domain": domain}


def diagnose(tmp_path, arrays):
    np.savez(tmp_path / "mine.npz", **arrays)
    return ["diagnose", "--features", tmp_path / "mine.npz", "--n_hparams", 3]


@pytest.mark.parametrize(
    ("arrays", "flags", "blamed", "least_share"),
    [
        (signal_in_own_block([0, 1, 2]), [], "head", 30),
        (signal_in_own_block([0, 0, 1]), ["--test_domains", 2], "head", 30),
        (signal_in_own_block([0, 0, -1], size=500), [], "features", 15),
        (signal_in_own_block([0, 0, -1]), ["--test_domains", 2], "features", 50),
        (signal_in_own_block([0, 0, 0], strength=20), [], "neither", None),
        (signal_in_own_block([-1, -1, -1], size=500), [], "unknown", None),
    ],
)
@pytest.mark.slow
def test_the_part_that_fails_is_blamed(tmp_path, arrays, flags, blamed, least_share):
    report = json.loads(cli(*diagnose(tmp_path, arrays), *flags, "--format", "json").out)
    found = report["verdicts"]["mine"]
    assert (found["bottleneck"], found["separated"]) == (blamed, least_share is not None)
    assert least_share is None or found[blamed]["mean"] > least_share


@pytest.mark.slow
def test_a_column_in_other_units_is_diagnosed(tmp_path):
    arrays = signal_in_own_block([0, 0], size=50)
    rows = table(*diagnose(tmp_path, {**arrays, "X": arrays["X"] * [1, 1, 1, 1e9, 1, 1]}))
    assert min(float(row["mean"]) for row in rows if row["arm"] in ("DARE", "ERM-probe")) > 85


@pytest.mark.slow
def test_a_domain_held_out_alone_keeps_its_numbers(tmp_path):
    command = diagnose(tmp_path, signal_in_own_block([0, 0, 1], size=50))
    alone = table(*command, "--test_domains", 2)
    assert {row["test_env"] for row in alone} == {"2", "Avg"}
    assert [row for row in table(*command) if row["test_env"] == "2"] == alone[::2]
    assert "Unknown test env of mine: '3'" in refusal(*command, "--test_domains", 3)


@pytest.mark.parametrize(("held_out", "averages"), [([2], 1), ([1, 2], 2)])
@pytest.mark.slow
def test_the_average_curve_never_hides_the_only_domains(tmp_path, held_out, averages):
    command = diagnose(tmp_path, signal_in_own_block([0, 0, 1], size=50))
    printed = cli(*command, "--test_domains", *held_out, "--plot", tmp_path / "plot.svg")
    assert "too few rows" not in printed.out
    assert (tmp_path / "plot.svg").read_text().count("<!-- Avg -->") == averages


@pytest.mark.slow
def test_names_of_any_kind_give_the_same_numbers_and_a_figure(tmp_path):
    arrays = signal_in_own_block([0, 1], size=50)
    numbered = table(*diagnose(tmp_path, {**arrays, "domain_names": ["day", "night"]}))
    assert ",".join(numbered[0]).startswith("dataset,test_env,arm,mean,stderr,n_trials")
    named = {
        "y": np.array([*"abc"])[arrays["y"]],
        "domain": np.array([b"day", b"night"])[arrays["domain"]],
    }
    assert (
        table(*diagnose(tmp_path, {**arrays, **named}), "--plot", tmp_path / "plot.svg") == numbered
    )
    assert "Labelled rows" in (tmp_path / "plot.svg").read_text()


@pytest.mark.parametrize(
    ("numbers", "names"),
    [
        ([1, 2], ["day", "night"]),
        ([0, 2], ["day", "dusk", "night"]),
        ([0, 1], np.repeat(["day", "night"], 50)),
    ],
)
def test_each_way_of_naming_domains_names_them_rightly(tmp_path, numbers, names):
    arrays = signal_in_own_block([0, 1], size=50)
    diagnose(tmp_path, {**arrays, "domain": np.repeat(numbers, 50), "domain_names": names})
    with warnings_kept() as warned:
        assert (read_features(tmp_path / "mine.npz").features.domain_names, warned) == (
            ["day", "night"],
            [],
        )


@pytest.mark.slow
def test_a_file_that_would_mislead_gets_a_warning(tmp_path):
    arrays = signal_in_own_block([0, 1], size=50)
    command = diagnose(tmp_path, {key: np.r_[rows, rows[:5]] for key, rows in arrays.items()})
    [warning] = json.loads(cli(*command, "--format", "json").out)["warnings"]
    assert "5% of the rows repeat" in warning


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda a: {"X": a["X"], "labels": a["y"]}, "lacks domain. It has: X, labels"),
        (lambda a: {**a, "y": a["y"][1:]}, "y has the shape (99,)"),
        (lambda a: {**a, "y": np.eye(3)[a["y"]]}, "argmax"),
        (lambda a: {**a, "y": a["y"] / 2}, "fractions"),
        (lambda a: {**a, "y": a["y"].astype(object)}, "could run code"),
        (lambda a: {**a, "X": a["X"] * np.nan}, "row 0 of X has NaN"),
        (lambda a: {**a, "X": a["X"][:, 0]}, "of shape (100,)"),
        (lambda a: {**a, "y": a["y"] + a["domain"]}, "seems to count from 1"),
        (lambda a: {**a, "y": np.where(a["domain"], -1, a["y"])}, "Domain '1' has the label -1"),
        (
            lambda a: {**a, "y": np.array([[*"abc"], [*"ABC"]])[a["domain"], a["y"]]},
            "label 'A' where domain '0' has 'a'",
        ),
        (lambda a: {**a, "domain": 0 * a["domain"]}, "domain has 1 value(s)"),
        (lambda a: {**a, "domain": np.arange(100) < 3}, "the domain True has 3 row(s)"),
        (lambda a: {**a, "domain_names": ["day"]}, "do not match the 2 domains"),
        (lambda a: {**a, "domain_names": ["day", "night"] * 50}, "do not match the 2 domains"),
        (lambda a: {**a, "domain_names": ["day", "day"]}, "the same name"),
    ],
)
def test_a_bad_file_is_named(tmp_path, change, said):
    assert said in refusal(*diagnose(tmp_path, change(signal_in_own_block([0, 1], size=50))))
