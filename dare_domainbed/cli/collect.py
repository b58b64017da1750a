"""Turn DomainBed sweeps into leaderboards."""

import argparse
import inspect

from dare_domainbed.checks.folders import declare_paths
from dare_domainbed.cli import flags, output
from dare_domainbed.evaluation.metrics import METRICS
from dare_domainbed.notices import warnings_kept
from dare_domainbed.report.boards.board import RULES
from dare_domainbed.report.leaderboard import leaderboard


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--input_dir", type=flags.path, nargs="+", action="extend", required=True, metavar="DIR")
    add("--selection", nargs="+", choices=RULES, help="default: all that the sweep has jobs for")
    add("--metric", choices=METRICS, default="accuracy", help="what the cells show")
    add("--select_by", choices=METRICS, default="accuracy", help="what the rules validate on")
    add("--datasets", nargs="+", metavar="NAME", help="only these datasets")
    add("--algorithms", nargs="+", metavar="NAME", help="only these algorithms")
    add("--baseline", metavar="ROW", help="add each row's paired difference from this one")
    add("--layout", type=flags.path, metavar="FILE.toml", help="rename, order, group and hide")
    add("--published", action="store_true", help="add DomainBed's published rows")
    add("--show_hparams", action="store_true", help="the folder, step and hparams of each cell")
    add("--include_unfinished", action="store_true", help="count runs that have not finished")
    output.add_output_flags(parser)


def run(args: argparse.Namespace) -> int:
    output.check_output_flags(args)
    args.datasets = declare_paths(args.datasets or ())
    names = inspect.signature(leaderboard).parameters
    options = {name: value for name, value in vars(args).items() if name in names}
    with warnings_kept():  # The document holds them, and they are printed after its tables.
        found = leaderboard(**options, _by_class=output.style(args) == "html")
    output.emit(found.document, args)
    return 0
