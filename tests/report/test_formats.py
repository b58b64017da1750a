"""Formatting alone, from boards that are made here."""

import csv
import io
import subprocess
from html.parser import HTMLParser

import pytest

from dare_domainbed.report.boards.board import Board, Cell, Row, Rule
from dare_domainbed.report.render.document import ReportTable
from dare_domainbed.report.render.formats import FORMATS
from dare_domainbed.report.statistics import Estimate
from dare_domainbed.report.views.presentation import leaderboard_document
from dare_domainbed.report.views.view import View
from support.fake_sweeps import AWKWARD


def written(style, names=AWKWARD):
    estimate = Estimate.of({0: 50.0})
    rows = [Row(name, [Cell(estimate, [1])]) for name in names]
    board = Board(Rule("oracle", "an oracle", None, None), "ColoredMNIST", ["+90%"], rows)
    document = leaderboard_document([board], names, View(baseline=names[0]))
    document.tables.append(ReportTable("Selected runs", names, [names], listing=True))
    return FORMATS[style](document)


def test_names_stay_text_in_html():
    class Page(HTMLParser):
        texts, links = [], []
        handle_data = texts.append

        def handle_starttag(self, tag, attributes):
            self.links.extend(value for name, value in attributes if name in ("src", "href"))

    Page().feed(written("html"))
    assert {*AWKWARD, "+90%"} <= set(Page.texts)
    assert [link[:19] for link in Page.links] == ["data:image/svg+xml;"]


def test_names_stay_text_in_csv_and_markdown():
    rows = list(csv.DictReader(io.StringIO(written("csv"))))
    assert {row["algorithm"] for row in rows} == {"'=cmd()", AWKWARD[0], *AWKWARD[2:]}
    assert rows[0]["test_env"] == "+90%"
    assert r"\[a\]\|\*é\*" in written("markdown")


def test_a_carriage_return_breaks_no_table():
    rows = csv.DictReader(io.StringIO(written("csv", ["a\rb"]), newline=""))
    assert [row["algorithm"] for row in rows] == ["a\rb"] * 2
    assert all("\r" not in written(style, ["a\rb"]) for style in ("text", "markdown", "latex"))


@pytest.mark.latex
def test_latex_compiles_and_names_stay_text(tmp_path):
    (tmp_path / "table.tex").write_text(source := written("latex"))
    command = ["pdflatex", "-halt-on-error", "-no-shell-escape", "table.tex"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, stdin=subprocess.DEVNULL)
    assert done.returncode == 0, done.stdout
    assert all(text in source for text in (r"IB\_ERM", r"+90\%", r"\textbackslash{}input\{x\}"))
