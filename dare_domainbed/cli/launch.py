"""Run what is missing of a sweep."""

import argparse
import shlex

from dare_domainbed.cli import flags
from dare_domainbed.cli.status import print_status
from dare_domainbed.errors import UserError
from dare_domainbed.notices import suggest
from dare_domainbed.sweep.dry_run import dry_run
from dare_domainbed.sweep.plan import plan
from dare_domainbed.sweep.spec import read_spec


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("spec", type=flags.path, metavar="SPEC.toml")
    add("--cluster", choices=["slurm", "local"], help="default: the spec's, else slurm")
    add("--data_dir", type=flags.path, metavar="DIR", help="in place of the spec's")
    add("--output_dir", type=flags.path, metavar="DIR", help="in place of the spec's")
    add("--device", choices=["auto", "cpu", "cuda"], help="default: the spec's, else auto")
    add("--dry_run", action="store_true", help="show what would be done, and stop")
    add("--wait", action="store_true", help="follow the Slurm jobs until they end")


def run(args: argparse.Namespace) -> int:
    spec = read_spec(args.spec, args.data_dir, args.output_dir)
    spec.file.device = args.device or spec.file.device
    cluster, planned = args.cluster or spec.file.cluster, plan(spec)
    if args.dry_run:
        print(*dry_run(spec, planned, cluster), sep="\n")
        return 0
    launcher = planned.launcher(spec, cluster)
    launched = launcher.launch(planned.runs)
    print(launched.summary(), flush=True)
    folder = shlex.quote(str(spec.output_dir))
    if (
        not args.wait
        and (cluster == "slurm" or launched.n_alive)
        and launched.n_done < len(planned.runs)
    ):
        suggest(f"Follow them with: dare-domainbed status {folder}")
        if launched.left:
            raise UserError(launched.advice())
        return 0
    found = launcher.follow(planned.runs, launched.left)
    print_status(found, {run.name: run.label for run in planned.runs})
    if found.counts()["done"] < len(planned.runs):
        return 1
    rules = " ".join(spec.file.selection)
    suggest(f"Next: dare-domainbed collect --input_dir {folder} --selection {rules}")
    return 0
