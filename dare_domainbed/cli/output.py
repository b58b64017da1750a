"""The flags and the printing that every report shares."""

import argparse
import json
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from dare_domainbed.data.columns import Columns
from dare_domainbed.errors import UserError
from dare_domainbed.files import atomic_path, write_text
from dare_domainbed.notices import suggest, warn
from dare_domainbed.report.render.document import Document
from dare_domainbed.report.render.formats import FORMATS, SUFFIXES
from dare_domainbed.report.render.plot import PLOT_FORMATS, figure_bytes

_JOB_FILES = (".jsonl", ".pkl", ".safetensors", ".npz", ".toml")


def path(text: str) -> Path:
    return Path(text).expanduser()


def whole_number(low: int, high: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or len(text) > 20 or not low <= int(text) <= high:
            raise argparse.ArgumentTypeError(
                f"{text!r} is not a whole number from {low} to {high:,}"
            )
        return int(text)

    return parse


def json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not JSON: {error}") from error
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError(f"{text!r} is not a JSON object")
    return value


def require_new_file(file: Path) -> None:
    """Refuse a bad destination before the work, not after it."""
    if file.exists():
        raise UserError(f"{file} exists, and will not be overwritten. Choose another name.")
    folder = next(above for above in file.absolute().parents if above.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise UserError(
            f"{file} cannot be written, since {folder} is no folder that you may write."
        )


def add_device_flag(parser: argparse.ArgumentParser) -> None:
    text = "cpu, cuda or cuda:N (default: a GPU if torch can use one)"
    parser.add_argument("--device", default="auto", metavar="NAME", help=text)


def add_column_flags(parser: argparse.ArgumentParser) -> None:
    add = partial(parser.add_argument, nargs="+", default=(), metavar="NAME")
    add("--ignore_columns", help="columns of a features file to leave out")
    add("--feature_columns", help="columns that are features, though they look like ids")


def columns(args: argparse.Namespace) -> Columns:
    if (args.ignore_columns or args.feature_columns) and not args.features:
        raise UserError("--ignore_columns and --feature_columns go with --features only.")
    return Columns(tuple(args.ignore_columns), tuple(args.feature_columns))


def add_output_flags(parser: argparse.ArgumentParser) -> None:
    style = parser.add_mutually_exclusive_group()
    style.add_argument("--format", choices=FORMATS, help="default: by --output's suffix, or text")
    style.add_argument("--latex", dest="format", action="store_const", const="latex")
    parser.add_argument("--output", type=path, metavar="FILE", help="write here, not to stdout")
    parser.add_argument("--plot", type=path, metavar="FILE", help="a .pdf, .png or .svg figure")


def check_output_flags(args: argparse.Namespace) -> None:
    """Refuse a bad destination before the work, not after it."""
    if args.plot and args.plot.suffix.lower()[1:] not in PLOT_FORMATS:
        raise UserError(f"--plot {args.plot} must end in .pdf, .png or .svg.")
    for file in filter(None, (args.output, args.plot)):
        if file.is_dir():
            raise UserError(f"{file} is a folder. Give a file's name.")
        if file.exists() and (
            file.suffix in _JOB_FILES or file.name in ("done", "out.txt", "err.txt")
        ):
            raise UserError(f"{file} holds results or inputs, and will not be overwritten.")


def style(args: argparse.Namespace) -> str:
    return args.format or SUFFIXES.get(args.output.suffix.lower() if args.output else "", "text")


def emit(document: Document, args: argparse.Namespace) -> None:
    text = FORMATS[style(args)](document)
    if args.output and args.output.exists() and not args.output.is_file():
        args.output.write_text(text, encoding="utf-8")  # A device or a pipe must not be replaced.
    elif args.output:
        write_text(args.output, text)
    else:
        print(text, end="", flush=True)
    titles = [table.title for table in document.tables if not table.listing]
    if style(args) == "tabular" and len(titles) > 1:
        suggest(f"note: the {len(titles)} tabulars are, in order: {'; '.join(titles)}.")
    if style(args) in ("csv", "tabular"):  # These have no place for notes.
        for note in dict.fromkeys(note for table in document.tables for note in table.notes):
            suggest(f"note: {note}")
    for warning in document.warnings:
        warn(warning)
    if args.plot:
        if not document.panels:
            raise UserError("Every cell is empty, so there is nothing to plot.")
        with atomic_path(args.plot) as temporary:
            temporary.write_bytes(figure_bytes(document.panels, args.plot.suffix.lower()[1:]))
