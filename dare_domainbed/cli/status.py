"""See how far a sweep is."""

import argparse
from collections import Counter

from dare_domainbed.cli import flags
from dare_domainbed.cluster.status import log_tail
from dare_domainbed.sweep.status import FAILURES_SHOWN, SweepOutOfReachError, SweepStatus, status

_LOG_LINES = 8
_REASONS_SHOWN = 5
_RARE_STATES = ("stopped", "unknown")  # They are shown only if some run has them.


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=flags.path, metavar="DIR", help="the sweep's output_dir")
    parser.add_argument("--all", action="store_true", help=f"show over {FAILURES_SHOWN} failures")


def _print_failures(sweep: SweepStatus) -> None:
    """Print why each run has failed, with the end of its logs."""
    for failure in sweep.failures:
        print(f"Failed: {failure.label}: {failure.reason}.")
        for log in failure.logs:
            print(f"  {log}")
            for line in log_tail(log, _LOG_LINES):
                print(f"  | {line}")
    n_hidden = sweep.counts["failed"] - len(sweep.failures)
    if n_hidden:
        print(f"`status --all` shows the other {n_hidden:,} failures.")


def print_status(sweep: SweepStatus) -> None:
    """Print the failures, the number of runs in each state, and why Slurm keeps some waiting."""
    _print_failures(sweep)
    counts = []
    for state, count in sweep.counts.items():
        if count or state not in _RARE_STATES:
            counts.append(f"{count:,} {state}")
    print(f"{len(sweep.runs):,} runs: {', '.join(counts)}")
    waits = Counter(run.reason for run in sweep.runs if run.state == "queued" and run.reason)
    if waits:
        reasons = [f"{why} ({count:,})" for why, count in waits.most_common(_REASONS_SHOWN)]
        print(f"Slurm's reasons: {', '.join(reasons)}")
    if sweep.counts["failed"] or sweep.counts["stopped"]:
        print("The same launch command starts the failed and stopped runs again.")


def run(args: argparse.Namespace) -> int:
    try:
        print_status(status(args.folder, all=args.all))
    except SweepOutOfReachError as error:
        print_status(error.status)
        raise
    return 0
