"""Turn DomainBed sweeps into leaderboards."""

import argparse
from functools import partial

from dare_domainbed.cli import flags, output
from dare_domainbed.evaluation.metrics import METRICS
from dare_domainbed.notices import warnings_kept
from dare_domainbed.report.boards.board import RULES
from dare_domainbed.report.leaderboard import leaderboard


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_list = partial(add, nargs="+", action="extend")
    sweeps = "the folders of sweeps, or archives"
    add_list("--input_dir", type=flags.path, required=True, metavar="DIR", help=sweeps)
    add_list("--selection", choices=RULES, help="the rules (default: all that have jobs)")
    add("--metric", choices=METRICS, default="accuracy", help="what the cells show (accuracy)")
    add("--select_by", choices=METRICS, default="accuracy", help="what the rules use (accuracy)")
    add_list("--datasets", metavar="NAME", help="only these datasets")
    add_list("--algorithms", metavar="NAME", help="only these algorithms")
    add("--baseline", metavar="ROW", help="add each row's paired difference from this one")
    add("--layout", type=flags.path, metavar="FILE.toml", help="rename, order, group and hide")
    add("--published", action="store_true", help="add DomainBed's published rows")
    add("--show_hparams", action="store_true", help="the folder, step and hparams of each cell")
    add("--include_unfinished", action="store_true", help="count runs that have not finished")
    output.add_output_flags(parser)


def run(args: argparse.Namespace) -> int:
    with warnings_kept():  # The document holds them, and they are printed after its tables.
        board = leaderboard(
            args.input_dir,
            selection=args.selection,
            metric=args.metric,
            select_by=args.select_by,
            datasets=args.datasets,
            algorithms=args.algorithms,
            baseline=args.baseline,
            layout=args.layout,
            published=args.published,
            show_hparams=args.show_hparams,
            include_unfinished=args.include_unfinished,
            format=args.format,
            output=args.output,
            plot=args.plot,
        )
    output.print_report(board.document, board.format, is_in_a_file=bool(args.output))
    return 0
