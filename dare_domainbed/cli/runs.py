"""Print every checkpoint of every job as one table."""

import argparse
import sys
from functools import partial

from dare_domainbed.cli import flags
from dare_domainbed.notices import suggest
from dare_domainbed.report.runs import checkpoint_table, csv_lines


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_list = partial(add, nargs="+", action="extend")
    sweeps = "the folders of sweeps, or archives"
    add_list("--input_dir", type=flags.path, required=True, metavar="DIR", help=sweeps)
    add_list("--datasets", metavar="NAME", help="only these datasets")
    add_list("--algorithms", metavar="NAME", help="only these algorithms")
    add("--output", type=flags.path, metavar="FILE.csv", help="write here, not to stdout")
    add("--plot", type=flags.path, metavar="FILE", help="learning curves, as .pdf, .png or .svg")


def run(args: argparse.Namespace) -> int:
    table = checkpoint_table(
        args.input_dir,
        datasets=args.datasets,
        algorithms=args.algorithms,
        output=args.output,
        plot=args.plot,
    )
    if not args.output:
        sys.stdout.writelines(csv_lines(table))
    for written in (args.output, args.plot):
        if written:
            suggest(f"Wrote {written}.")
    return 0
