"""Save a fitted head with its backbone."""

import argparse

from dare_domainbed.cli import flags
from dare_domainbed.errors import UserError
from dare_domainbed.files import require_new_file
from dare_domainbed.host import checkout
from dare_domainbed.model.export import Cell, export, selected_in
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
        help="in place of the job's model.pkl",
    )
    add = parser.add_argument_group("a cell of a sweep, as `collect` names it").add_argument
    add("--algorithm", metavar="ROW")
    add("--test_env", metavar="ENV", help="the held-out domain's name or number")
    add("--dataset", metavar="NAME", help="if the sweep has several")
    add("--selection", choices=RULES, help="default: train_domain")
    add("--trial", type=flags.whole_number(0, 10_000), metavar="N", help="default: 0")


def run(args: argparse.Namespace) -> int:
    checkout.root()
    require_new_file(args.output)
    folder, checkpoint = args.job_dir, None
    if args.algorithm and args.test_env:
        rule = args.selection or "train_domain"
        cell = Cell(args.algorithm, args.test_env, args.dataset, rule, args.trial or 0)
        folder, checkpoint = selected_in(args.job_dir, cell)
        print(f"In trial {cell.trial}, {rule} selects {checkpoint or folder}.")
    elif args.algorithm or args.test_env or args.dataset or args.selection or args.trial:
        raise UserError("To name a cell, give both --algorithm and --test_env.")
    export(folder, args.output, args.data_dir, args.checkpoint or checkpoint)
    print(f"Load it with dare_domainbed.load_model({str(args.output)!r}).")
    return 0
