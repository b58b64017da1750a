"""Save a fitted head with its backbone."""

import argparse

from dare_domainbed.cli import flags
from dare_domainbed.model.export import MAX_TRIAL, export
from dare_domainbed.report.boards.board import RULES


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("job_dir", type=flags.path, metavar="DIR", help="a job's folder, or a sweep's")
    add("--output", type=flags.path, required=True, metavar="FILE", help="a new .safetensors file")
    add("--data_dir", type=flags.path, metavar="DIR", help="if the data has moved")
    add(
        "--checkpoint",
        type=flags.path,
        metavar="FILE",
        help="in place of a job's selected step; for a head, its backbone if that has moved",
    )
    add(
        "--allow",
        nargs="+",
        action="extend",
        default=[],
        metavar="CODE",
        help="training-rows exports an earlier version's head, although it holds training rows",
    )
    add = parser.add_argument_group("a cell of a sweep, as `collect` names it").add_argument
    add("--algorithm", metavar="ROW", help="the row's name")
    add("--test_env", metavar="ENV", help="the held-out domain's name or number")
    add("--dataset", metavar="NAME", help="if the sweep has several")
    add("--selection", choices=RULES, help="default: train_domain")
    add("--trial", type=flags.whole_number(0, MAX_TRIAL), metavar="N", help="default: 0")


def run(args: argparse.Namespace) -> int:
    result = export(
        args.job_dir,
        output=args.output,
        data_dir=args.data_dir,
        checkpoint=args.checkpoint,
        algorithm=args.algorithm,
        test_env=args.test_env,
        dataset=args.dataset,
        selection=args.selection,
        trial=args.trial,
        allow=args.allow,
    )
    weights = f", with the weights in {result.checkpoint}" if result.checkpoint else ""
    print(f"Exported {result.job_dir}{weights}.")
    if result.step is not None:
        print(f"Its network is that of step {result.step}.")
    for domain, accuracy in result.recorded_accuracies.items():
        print(f"On the held-out domain {domain}, its record has an accuracy of {accuracy:.1%}.")
    print(f"Load it with dare_domainbed.load_model({str(result.output)!r}).")
    return 0
