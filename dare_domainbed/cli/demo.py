"""Run the whole experiment on built-in data."""

import argparse
import sys

from dare_domainbed.cli import output
from dare_domainbed.diagnosis.demo import run_demo
from dare_domainbed.diagnosis.presentation import diagnosis_document
from dare_domainbed.host.checkout import URL
from dare_domainbed.report.destination import Destination

_NEXT = f"""
Next, run a DomainBed sweep. Clone {URL} to ~/DomainBed, then:
  python -m domainbed.scripts.sweep launch --algorithms ERM DARE Ensemble-probe \\
    --datasets DebugDigits --data_dir . --output_dir runs/first --command_launcher local \\
    --n_trials 1 --n_hparams 1 --single_test_envs --skip_confirmation
  dare-domainbed collect --input_dir runs/first"""


def add_flags(parser: argparse.ArgumentParser) -> None:
    output.add_output_flags(parser)


def run(args: argparse.Namespace) -> int:
    destination = Destination(args.format, args.output, args.plot)
    document = diagnosis_document([run_demo()])
    destination.write(document)
    output.print_report(document, destination.style, is_in_a_file=bool(args.output))
    print(_NEXT, file=sys.stdout if args.format in (None, "text") else sys.stderr)
    return 0
