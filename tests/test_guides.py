"""The commands of the README and of the guides, run as they stand but on less data."""

import csv
import json
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

from support import data, stock
from support.commands import REPOSITORY, cli, leaderboard
from support.planned import jobs_in_this_process

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def blocks(page, language, replacing=None):
    text = (REPOSITORY / page).read_text(encoding="utf-8")
    found = "\0".join(re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL))
    for old, new in (replacing or {}).items():
        assert old in found, f"{page} no longer has {old}."
        found = found.replace(old, new)
    return found.split("\0")


def commands(*shell_blocks):
    lines = "".join(shell_blocks).replace("\\\n", "").splitlines()
    return [shlex.split(line, comments=True) for line in lines]


def without_scores(leaderboard_text):
    """Give the words of a leaderboard that do not depend on how well its networks learnt."""
    return sorted(re.sub(r"\d+\.\d|\*|-{3,}", "", leaderboard_text).split())


@pytest.mark.domainbed
def test_the_readmes_sweep_prints_its_leaderboard(monkeypatch):
    def train_here(command, shell):
        stock.script("train", *shlex.split(command)[3:])

    # DomainBed's local launcher starts Python for each job, which takes longer than the job.
    monkeypatch.setattr(subprocess, "call", train_here)
    sweep, collect = commands(blocks("README.md", "sh", {"--steps 101": "--steps 2"})[1])
    assert sweep[:3] == ["python", "-m", "domainbed.scripts.sweep"]
    stock.script("sweep", *sweep[3:])
    [shown] = blocks("README.md", "text")
    assert without_scores(cli(*collect[1:]).out) == without_scores(shown)


@pytest.mark.domainbed
@pytest.mark.latex
def test_comparing_methods(tiny_backbone):
    page = "docs/comparing-methods.md"
    data.image_folder(Path("data/PACS"), data.PACS_DOMAINS, each=6)
    smaller = {"~/data": "data", "n_trials = 3": "n_trials = 1", "n_hparams = 20": "n_hparams = 1"}
    spec, layout = blocks(page, "toml", {**smaller, "resume = true": "steps = 2"})
    for key, value in tiny_backbone.items():
        spec += f"hparams.{key} = {json.dumps(value)}\n"
    Path("compare.toml").write_text(spec)
    Path("layout.toml").write_text(layout)
    stand_ins = {
        "~/data": "data",
        "resnet18.a1_in1k": f"{tiny_backbone['timm_backbone']} --n_trials 1 --n_hparams 1",
    }
    with jobs_in_this_process():
        for _, *words in commands(*blocks(page, "sh", stand_ins)):
            assert "X for" not in cli(*words).out

    assert "confusion matrix" in Path("report.html").read_text()
    assert "Algorithm & Art & Cartoon & Photo & Sketch & Avg" in Path("table.tex").read_text()
    [table] = blocks(page, "latex")
    paper = rf"\documentclass{{article}}\begin{{document}}{table}\end{{document}}"
    Path("paper.tex").write_text(paper)
    latex = ["pdflatex", "-halt-on-error", "-no-shell-escape", "-draftmode", "paper.tex"]
    subprocess.run(latex, check=True, stdin=subprocess.DEVNULL)


@pytest.mark.domainbed
def test_the_slurm_guides_dry_run_prints_what_it_shows():
    page = "docs/running-on-slurm.md"
    shutil.copytree(REPOSITORY / "sweeps", "sweeps")
    [dry_run] = [words for words in commands(*blocks(page, "sh")) if "--dry_run" in words]
    [shown] = blocks(page, "text")
    assert cli(*dry_run[1:]).out.startswith(shown)


@pytest.mark.domainbed
@pytest.mark.slurm
@pytest.mark.usefixtures("slurm")
def test_running_on_slurm():
    page = "docs/running-on-slurm.md"
    this_site = {'partition = "gpu"': 'partition = "main"', 'gres = "gpu:1"\n': ""}
    Path("try.toml").write_text(*blocks(page, "toml", this_site))
    small_sweep = {"sweeps/pacs.toml": "try.toml", "runs/pacs": "runs/try"}
    for _, *words in commands(*blocks(page, "sh", small_sweep)):
        cli(*words)
    scores = leaderboard("runs/try")
    assert scores["ERM", "0"] > 20
    assert scores["DARE", "0"] > 20


def test_labelling_a_domain(tiny_backbone):
    data.image_folder(Path("sites"), each=6)
    data.image_folder(Path("new_site"), ["photos"], each=20, seed=1)
    network = f"fit sites --pretrained {tiny_backbone['timm_backbone']}"
    network += """ --hparams '{"timm_input_size": 32}'"""
    for _, *words in commands(*blocks("docs/labelling-a-domain.md", "sh", {"fit sites": network})):
        cli(*words)

    def read(name):
        return list(csv.DictReader(Path(name).read_text().splitlines()))

    assert len(read("ask.csv")) == 30
    for name in ("labels.csv", "better.csv"):
        assert list(read(name)[0]) == ["path", "label", "probability"]
        assert [row["label"] for row in read(name)] == 20 * ["cat"] + 20 * ["dog"]
