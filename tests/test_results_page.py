"""The results page's run at DomainBed's real size is what its committed records give."""

import re

import numpy as np
import pytest
from scipy.stats import bootstrap

from benchmarks import paired_images
from dare_domainbed import leaderboard
from support.commands import REPOSITORY, cli

ARCHIVE = paired_images.COMMITTED / "archive.zip"
PAGE = (REPOSITORY / "docs" / "results.md").read_text(encoding="utf-8")


def table_lines(text):
    """Give the cells of each line of a text's Markdown tables, less the rules."""
    lines = re.findall(r"^\|(.*\w.*)\|$", text, re.MULTILINE)
    return [[cell.strip() for cell in line.split("|")] for line in lines]


@pytest.mark.domainbed
def test_collect_prints_the_pages_table(monkeypatch):
    monkeypatch.chdir(REPOSITORY)
    joined = PAGE.replace("\\\n", "")
    [command] = re.findall(r"^dare-domainbed (collect .*archive\.zip.*)", joined, re.MULTILINE)
    printed = table_lines(cli(*command.split()).out)
    assert printed[0][:6] == ["Algorithm", "A", "C", "P", "S", "Avg"]
    assert table_lines(PAGE)[: len(printed)] == printed


@pytest.mark.domainbed
def test_the_images_that_each_row_got_right_give_its_accuracy():
    tables = paired_images.read_right_images()
    cells = leaderboard(ARCHIVE, selection="train_domain")
    cells = [cell for cell in cells if cell["test_env"] != "Avg"]
    assert len(cells) == sum(len(table.columns) for table in tables.values()) == 48
    for cell in cells:
        is_right = tables[cell["test_env"]][cell["algorithm"]]
        assert 100 * is_right.mean() == pytest.approx(cell["mean"])


def test_the_pages_intervals_are_those_of_the_images(capsys):
    paired_images.main(paired_images.COMMITTED)
    printed = table_lines(capsys.readouterr().out)
    assert len(printed) > 10
    assert [line for line in printed if line not in table_lines(PAGE)] == []


def test_a_bootstrap_within_each_domain_gives_the_same_interval():
    tables = list(paired_images.read_right_images().values())
    gains = [100 * (table["DARE"] - table["ERM"]).to_numpy() for table in tables]

    def mean_over_domains(*samples, axis):
        return np.mean([sample.mean(axis) for sample in samples], axis=0)

    found = bootstrap(gains, mean_over_domains, n_resamples=2000, method="percentile", rng=0)
    _, *ends = paired_images.difference(tables, "DARE", "ERM")
    assert ends == pytest.approx(list(found.confidence_interval), abs=0.1)
