"""Run what is missing of a sweep."""

import argparse
import shlex
from dataclasses import replace
from functools import partial

from dare_domainbed.cli import flags
from dare_domainbed.cli.status import print_status
from dare_domainbed.errors import UserError
from dare_domainbed.notices import suggest
from dare_domainbed.sweep.dry_run import DryRun
from dare_domainbed.sweep.launch import LaunchResult, SubmitLimitError, launch
from dare_domainbed.sweep.spec_file import CLUSTERS, DEVICES


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("spec", type=flags.path, metavar="SPEC.toml", help="the sweep's spec")
    add("--cluster", choices=CLUSTERS, help="where jobs run (the spec's, else slurm)")
    add("--data_dir", type=flags.path, metavar="DIR", help="in place of the spec's")
    add("--output_dir", type=flags.path, metavar="DIR", help="in place of the spec's")
    add("--device", choices=DEVICES, help="what jobs run on (the spec's, else auto)")
    add_rows = partial(add, nargs="+", action="extend", default=[], metavar="NAME")
    add_rows("--redo", help="set these rows aside, and make them again with variants and heads")
    add_rows("--keep", help="state that the edit of these rows' code changed no result")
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


def _print_dry_run(found: DryRun) -> int:
    """Print what the launch would do. What would refuse it on any machine is an error here too."""
    if found.refusal and not found.refusal_is_of_this_machine:
        print(replace(found, refusal="", batch_script=None), flush=True)
        raise UserError(f"The launch would be refused. {found.refusal}")
    print(found)
    return 0


def run(args: argparse.Namespace) -> int:
    try:
        result = launch(
            args.spec,
            cluster=args.cluster,
            data_dir=args.data_dir,
            output_dir=args.output_dir,
            device=args.device,
            redo=args.redo,
            keep=args.keep,
            dry_run=args.dry_run,
            wait=args.wait,
        )
    except SubmitLimitError as error:
        _print_result(error.launched)
        raise
    if isinstance(result, DryRun):
        return _print_dry_run(result)
    _print_result(result)
    if result.status and not result.status.is_done:
        return 1
    return 0
