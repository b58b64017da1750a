"""Turn DomainBed sweeps into leaderboards."""

import argparse

from dare_domainbed.cli import output
from dare_domainbed.host import declarations, selection
from dare_domainbed.notices import warnings_kept
from dare_domainbed.pipeline.data_folders import data_folders
from dare_domainbed.report.collect import collect
from dare_domainbed.report.leaderboard import RULES
from dare_domainbed.report.presentation import leaderboard_document
from dare_domainbed.store.sweeps import read_sweeps


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--input_dir", type=output.path, nargs="+", action="extend", required=True, metavar="DIR")
    add("--selection", nargs="+", choices=RULES, default=RULES, help="default: all three")
    add("--datasets", nargs="+", metavar="NAME", help="only these datasets")
    add("--algorithms", nargs="+", metavar="NAME", help="only these algorithms")
    add("--baseline", metavar="ROW", help="add each row's paired difference from this one")
    add("--published", action="store_true", help="add DomainBed's published rows")
    add("--show_hparams", action="store_true", help="the folder, step and hparams of each cell")
    add("--include_unfinished", action="store_true", help="count runs that have not finished")
    output.add_output_flags(parser)


def run(args: argparse.Namespace) -> int:
    output.check_output_flags(args)
    with warnings_kept() as warnings:
        sweeps = read_sweeps(args.input_dir, declarations.default_steps, args.include_unfinished)
        boards = collect(
            sweeps,
            selection.rules(args.selection),
            declarations.environments,
            data_folders([*sweeps.results, *sweeps.unfinished]),
            datasets=args.datasets,
            algorithms=args.algorithms,
            baseline=args.baseline,
            published_latex=selection.published_latex() if args.published else "",
        )
    output.emit(leaderboard_document(boards, warnings, args.baseline, args.show_hparams), args)
    return 0
