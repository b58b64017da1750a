"""Run what is missing of a sweep."""

import argparse
import shlex

from dare_domainbed.cli import flags
from dare_domainbed.cli.status import print_status
from dare_domainbed.notices import suggest
from dare_domainbed.sweep.dry_run import DryRun
from dare_domainbed.sweep.launch import LaunchResult, SubmitLimitError, launch
from dare_domainbed.sweep.spec_file import CLUSTERS, DEVICES


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("spec", type=flags.path, metavar="SPEC.toml")
    add("--cluster", choices=CLUSTERS, help="default: the spec's, else slurm")
    add("--data_dir", type=flags.path, metavar="DIR", help="in place of the spec's")
    add("--output_dir", type=flags.path, metavar="DIR", help="in place of the spec's")
    add("--device", choices=DEVICES, help="default: the spec's, else auto")
    add("--dry_run", action="store_true", help="show what would be done, and stop")
    add("--wait", action="store_true", help="follow the Slurm jobs until they end")


def _print_result(result: LaunchResult) -> None:
    """Print what was launched, how it has ended if that is known, and what to run next."""
    print(result.summary, flush=True)
    folder = shlex.quote(str(result.output_dir))
    if result.status is None:
        suggest(f"Follow them with: dare-domainbed status {folder}")
        return
    print_status(result.status)
    if result.status.is_done:
        rules = " ".join(result.selection)
        suggest(f"Next: dare-domainbed collect --input_dir {folder} --selection {rules}")


def run(args: argparse.Namespace) -> int:
    try:
        result = launch(
            args.spec,
            cluster=args.cluster,
            data_dir=args.data_dir,
            output_dir=args.output_dir,
            device=args.device,
            dry_run=args.dry_run,
            wait=args.wait,
        )
    except SubmitLimitError as error:
        _print_result(error.launched)
        raise
    if isinstance(result, DryRun):
        print(result)
        return 0
    _print_result(result)
    if result.status and not result.status.is_done:
        return 1
    return 0
