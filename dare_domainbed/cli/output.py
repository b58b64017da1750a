"""The flags that say where a report goes, and printing it."""

import argparse
from collections.abc import Sequence

from dare_domainbed.cli import flags
from dare_domainbed.notices import suggest, warn
from dare_domainbed.report.render.document import Document, ReportTable
from dare_domainbed.report.render.formats import FORMATS


def add_output_flags(parser: argparse.ArgumentParser) -> None:
    style = parser.add_mutually_exclusive_group()
    style.add_argument("--format", choices=FORMATS, help="default: by --output's suffix, or text")
    style.add_argument(
        "--latex",
        dest="format",
        action="store_const",
        const="latex",
        help="short for --format latex",
    )
    parser.add_argument(
        "--output", type=flags.path, metavar="FILE", help="write here, not to stdout"
    )
    parser.add_argument(
        "--plot", type=flags.path, metavar="FILE", help="a .pdf, .png or .svg figure"
    )


def _describe_tabulars(tables: Sequence[ReportTable]) -> None:
    """Say what bare tabulars show, since their captions must."""
    titles = "; ".join(table.title for table in tables)
    if len(tables) > 1:
        suggest(f"note: the {len(tables)} tabulars are, in order: {titles}.")
    else:
        suggest(f"note: the tabular is: {titles}.")
    suggest("note: A cell is the mean over the trials, with DomainBed's error bar if it has one.")
    if any(table.marks_a_best() for table in tables):
        suggest("note: Bold is the best ranked row of its column.")


def print_report(document: Document, style: str, is_in_a_file: bool) -> None:
    """Print the report, unless it went to a file, and then what its format has no place for."""
    if not is_in_a_file:
        print(FORMATS[style](document), end="", flush=True)
    if style == "tabular":
        _describe_tabulars([table for table in document.tables if not table.listing])
    if style in ("csv", "tabular"):
        notes: list[str] = []
        for table in document.tables:
            notes += table.notes
        for note in dict.fromkeys(notes):
            suggest(f"note: {note}")
    for warning in document.warnings:
        warn(warning)
