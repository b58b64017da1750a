"""Stop a sweep's jobs, and no others."""

import argparse

from dare_domainbed.cli import flags
from dare_domainbed.sweep.cancel import cancel


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=flags.path, metavar="DIR", help="the sweep's output_dir")


def run(args: argparse.Namespace) -> int:
    stopped = cancel(args.folder).n_stopped
    print(f"Stopped {stopped:,} run(s). Finished work is kept, and a new launch goes on from it.")
    return 0
