"""The manual's commands, run as they stand, on less data and with fewer draws."""

import os
import re
import shlex
from pathlib import Path

import pytest

from dare_domainbed import leaderboard
from support import data
from support.commands import REPOSITORY, cli, python
from support.fake_sweeps import write_row

pytestmark = [pytest.mark.domainbed, pytest.mark.slow]


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def blocks(page, language):
    text = (REPOSITORY / "docs" / "reference" / page).read_text()
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def commands(block):
    return list(map(shlex.split, block.replace("\\\n", "").splitlines()))


def test_adding_a_head():
    features, plain, adapting, *_ = blocks("adding-a-head.md", "python")
    exec(features, {})
    Path("my_heads.py").write_text(plain + adapting)
    [[_, *variables], *rest] = commands("".join(blocks("adding-a-head.md", "sh")))
    os.environ.update(one.replace("$PWD", os.getcwd()).split("=") for one in variables)
    for _, *words in rest:
        if words[0] == "fit-heads":  # A fresh process, since it imports the module.
            python("-m", "dare_domainbed", *words, "--n_trials", 1, "--n_hparams", 2)
        else:
            printed = cli(*words).out
    assert "CentredMean (unranked)" in printed
    spec, _ = blocks("adding-a-head.md", "toml")
    Path("heads.toml").write_text(spec + "n_trials = 1\nn_hparams = 2\n")
    unnamed = {
        k: v for k, v in os.environ.items() if k not in ("DARE_DOMAINBED_PLUGINS", "PYTHONPATH")
    }
    again = python("-m", "dare_domainbed", "launch", "heads.toml", env=unnamed)
    assert "0 run(s) launched; 1 were done" in again.out
    train = ["-m", "domainbed.scripts.train", "--dataset", "DebugDigits", "--steps", 30]
    python(*train, "--algorithm", "NearestMean", "--output_dir", "stock/job")

    shared, stock = (
        {(r["algorithm"], r["test_env"]): r["mean"] for r in leaderboard(one, selection="oracle")}
        for one in ("runs/digits", "stock")
    )
    assert shared["CentredMean", "Avg"] > shared["NearestMean", "Avg"] > 60
    assert stock["NearestMean", "0"] > 30


@pytest.mark.pacs
def test_on_a_rare_class_balanced_accuracy_picks_other_heads():
    Path("pacs_resnet18.npz").symlink_to(data.REAL / "pacs_resnet18.npz")
    exec(blocks("metrics.md", "python")[0], {})
    (_, *fit), (_, *collect) = commands(blocks("metrics.md", "sh")[1])
    cli(*fit, "--n_trials", 1, "--n_hparams", 8)
    assert cli(*collect).out.splitlines()[3].startswith("DARE ")
    by_accuracy, balanced = (
        leaderboard("runs/rare", selection="train_domain", select_by=metric, show_hparams=True)
        for metric in ("accuracy", "balanced_accuracy")
    )
    assert by_accuracy[0]["algorithm"] == "ERM-probe"
    plain, other = (
        {run["folder"] for row in rows for run in row["selected"]}
        for rows in (by_accuracy, balanced)
    )
    assert len(plain) == len(other) == 8
    assert plain != other


def test_the_example_layout_fits_a_sweep():
    for name in ("ERM", "IRM", "ERM-probe", "DARE"):
        write_row(Path("runs/pacs"), name, 0.5)
    Path("layout.toml").write_text(*blocks("leaderboard.md", "toml"))
    [[_, *collect]] = commands(blocks("leaderboard.md", "sh")[1])
    cli(*collect)
    assert r"Method & Avg & C & S & Art & P \\" in Path("table.tex").read_text()
