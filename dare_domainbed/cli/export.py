"""Save a fitted head with its backbone."""

import argparse

from dare_domainbed.cli import output
from dare_domainbed.pipeline.export import export


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("job_dir", type=output.path, metavar="JOB_DIR", help="as `collect --show_hparams` names it")
    add("--output", type=output.path, required=True, metavar="FILE", help="a new .safetensors file")
    add("--data_dir", type=output.path, metavar="DIR", help="if the data has moved")
    add(
        "--checkpoint",
        type=output.path,
        metavar="FILE",
        help="in place of the job's model.pkl",
    )


def run(args: argparse.Namespace) -> int:
    export(args.job_dir, args.output, args.data_dir, args.checkpoint)
    print(f"Load it with dare_domainbed.load_model({str(args.output)!r}).")
    return 0
