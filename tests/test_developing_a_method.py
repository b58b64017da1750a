"""The page that takes a method through a day, run as it stands but for its number of steps."""

import re
import shlex
from pathlib import Path

import pytest

from support.commands import REPOSITORY, cli, leaderboard, refusal
from support.planned import jobs_in_this_process

pytestmark = pytest.mark.domainbed
PAGE = (REPOSITORY / "docs" / "developing-a-method.md").read_text()
SMALLER = {"steps = 61": "steps = 2", "n_hparams = 2": "n_hparams = 1", "(2 job": "(1 job"}
PLUGIN, SPEC = Path("dropping.py"), Path("drop.toml")


def apply_diff(block):
    old, new = (line[1:] for line in block.splitlines())
    [file] = [file for file in (PLUGIN, SPEC) if old in file.read_text()]
    file.write_text(file.read_text().replace(old, new))


def follow(page):
    """Do what each block says, and give each command with what it printed."""
    printed = []
    for language, block in re.findall(r"```(\w+)\n(.*?)```", page, re.DOTALL):
        if language == "python":
            PLUGIN.write_text(block)
        elif language == "toml":
            with SPEC.open("a") as spec:
                spec.write(block)
        elif language == "diff":
            apply_diff(block)
        elif language == "text":
            assert refusal("launch", SPEC).split() == block.split()
        else:
            for line in block.splitlines():
                printed.append((line, cli(*shlex.split(line)[1:])))
    return printed


def test_a_method_goes_through_the_whole_day(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = PAGE
    for old, new in SMALLER.items():
        page = page.replace(old, new)
    with jobs_in_this_process():
        printed = follow(page)
    started = []
    for _, result in printed:
        started += re.findall(r"^(\d+) run\(s\) launched", result.out)
    assert started == ["2", "1", "0", "1", "3"]
    assert {row for row, _ in leaderboard("runs")} == {"ERM", "Drop", "Drop-half"}
    assert leaderboard("evidence.zip") == leaderboard("runs")
    assert "brightness" in Path("checkpoints.csv").read_text()
    assert Path("curves.png").read_bytes().startswith(b"\x89PNG")
    assert "Drop-half" in Path("report.html").read_text()
