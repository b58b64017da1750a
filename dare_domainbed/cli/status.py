"""See how far a sweep is."""

import argparse
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from dare_domainbed.cli import flags
from dare_domainbed.cluster.ledger import Ledger
from dare_domainbed.cluster.status import STATES, Survey, log_tail, survey
from dare_domainbed.errors import UserError

_FAILURES_SHOWN = 20
_LOG_LINES = 8


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=flags.path, metavar="DIR", help="the sweep's output_dir")
    parser.add_argument("--all", action="store_true", help=f"show over {_FAILURES_SHOWN} failures")


def launched_sweep(folder: Path) -> Ledger:
    ledger = Ledger(folder)
    if not folder.is_dir() or not ledger.plan():
        raise UserError(f"No sweep has been launched in {folder}. Give the sweep's output_dir.")
    return ledger


def print_status(found: Survey, labels: Mapping[str, str], every_failure: bool = False) -> None:
    failed = [(name, run) for name, run in found.runs.items() if run.state == "failed"]
    for name, run in failed if every_failure else failed[:_FAILURES_SHOWN]:
        print(f"Failed: {labels[name]}: {run.reason}.")
        for log in run.logs:
            print(f"  {log}", *(f"  | {line}" for line in log_tail(log, _LOG_LINES)), sep="\n")
    if not every_failure and len(failed) > _FAILURES_SHOWN:
        print(f"`status --all` shows the other {len(failed) - _FAILURES_SHOWN:,} failures.")
    counts = found.counts()
    shown = [state for state in STATES if counts[state] or state not in ("stopped", "unknown")]
    print(f"{len(found.runs):,} runs: " + ", ".join(f"{counts[s]:,} {s}" for s in shown))
    waits = Counter(r.reason for r in found.runs.values() if r.state == "queued" and r.reason)
    if waits:
        print("Slurm's reasons: " + ", ".join(f"{why} ({n:,})" for why, n in waits.most_common(5)))
    if counts["failed"] or counts["stopped"]:
        print("The same launch command starts the failed and stopped runs again.")


def run(args: argparse.Namespace) -> int:
    ledger = launched_sweep(args.folder)
    plan = ledger.plan()
    found = survey(ledger, plan)
    print_status(found, {name: planned.label for name, planned in plan.items()}, args.all)
    if found.moved:
        raise UserError(found.moved)
    if found.unreachable:
        raise UserError(f"{found.unreachable} The unknown runs may be alive; try again later.")
    return 0
