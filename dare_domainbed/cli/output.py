"""Where a report goes and in which format, and printing it there."""

import argparse

from dare_domainbed.cli import flags
from dare_domainbed.errors import UserError
from dare_domainbed.files import atomic_path, write_text
from dare_domainbed.notices import suggest, warn
from dare_domainbed.report.render.document import Document
from dare_domainbed.report.render.formats import FORMATS, SUFFIXES
from dare_domainbed.report.render.plot import PLOT_FORMATS, figure_bytes

_JOB_FILES = (".jsonl", ".pkl", ".safetensors", ".npz", ".toml")


def add_output_flags(parser: argparse.ArgumentParser) -> None:
    style = parser.add_mutually_exclusive_group()
    style.add_argument("--format", choices=FORMATS, help="default: by --output's suffix, or text")
    style.add_argument("--latex", dest="format", action="store_const", const="latex")
    parser.add_argument(
        "--output", type=flags.path, metavar="FILE", help="write here, not to stdout"
    )
    parser.add_argument(
        "--plot", type=flags.path, metavar="FILE", help="a .pdf, .png or .svg figure"
    )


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
