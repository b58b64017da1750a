"""Write a sweep's records, spec and code to one zip file for reviewers."""

import argparse

from dare_domainbed.cli import flags
from dare_domainbed.report.archive import archive


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("input_dir", type=flags.path, nargs="+", metavar="DIR", help="a sweep's output_dir")
    add("--output", type=flags.path, required=True, metavar="FILE.zip", help="a new file")


def run(args: argparse.Namespace) -> int:
    written = archive(args.input_dir, output=args.output)
    print(
        f"Wrote {written.path} ({written.n_bytes / 1000:,.0f} kB), with {written.n_jobs:,} job(s), "
        f"{len(written.specs)} spec(s) and {len(written.code)} file(s) of code."
    )
    return 0
