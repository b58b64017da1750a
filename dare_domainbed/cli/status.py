"""See how far a sweep is."""

import argparse
import sys

from dare_domainbed.cli import flags
from dare_domainbed.notices import suggest
from dare_domainbed.sweep.status import SweepOutOfReachError, status, watch_sweep
from dare_domainbed.watching.overview import SweepStatus
from dare_domainbed.watching.text import report

_INTERRUPTED = 130  # The status that shells give a command which Ctrl-C has ended.


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", type=flags.path, metavar="DIR", help="the sweep's output_dir")
    add("--all", action="store_true", help="show every failure and running job")
    add("--watch", action="store_true", help="follow the running jobs until the sweep ends")


def print_status(sweep: SweepStatus, show_all: bool = False) -> None:
    """Print the failures, the running jobs, and the number of runs in each state."""
    print(*report(sweep, show_all), sep="\n")


def run(args: argparse.Namespace) -> int:
    try:
        if args.watch:
            sweep = watch_sweep(args.folder, sys.stdout, all_failures=args.all)
        else:
            sweep = status(args.folder, all=args.all)
    except SweepOutOfReachError as error:
        print_status(error.status, args.all)
        raise
    except KeyboardInterrupt:
        suggest("Stopped watching. The sweep's jobs are left as they are.")
        return _INTERRUPTED
    print_status(sweep, args.all)
    return 0
