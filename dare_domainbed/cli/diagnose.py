"""Features or head: which is the bottleneck?"""

import argparse

import torch

from dare_domainbed.checks.folders import declare_paths
from dare_domainbed.cli import flags, output
from dare_domainbed.devices import resolve_device
from dare_domainbed.diagnosis.arrays import study_features
from dare_domainbed.diagnosis.of_sweeps import Request, diagnose
from dare_domainbed.diagnosis.presentation import diagnosis_document
from dare_domainbed.diagnosis.study import Study
from dare_domainbed.errors import UserError
from dare_domainbed.notices import warnings_kept
from dare_domainbed.probing.search import MAX_DRAWS
from dare_domainbed.sources.file import FileSource


def add_flags(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group(required=True).add_argument
    source("--input_dir", type=flags.path, nargs="+", metavar="DIR", help="a finished sweep")
    source("--features", type=flags.path, metavar="FILE", help="a file or folder of features")
    add, count = parser.add_argument, flags.whole_number(1, MAX_DRAWS)
    add("--n_hparams", type=count, default=20, metavar="N", help="draws of each head (20)")
    add("--n_trials", type=count, metavar="N", help="default: the sweep's, or 3")
    flags.add_device_flag(parser)
    flags.add_column_flags(parser)
    output.add_output_flags(parser)
    add = parser.add_argument_group("with --features").add_argument
    unseen = "the domains that the network was never trained on (default: all)"
    add("--test_domains", nargs="+", metavar="NAME", help=unseen)
    add = parser.add_argument_group("with --input_dir").add_argument
    add("--datasets", nargs="+", metavar="NAME", help="only these datasets")
    add("--data_dir", type=flags.path, metavar="DIR", help="default: the one each job recorded")
    add("--skip_control", action="store_true", help="leave out the pretrained backbone's arms")


def _studies(args: argparse.Namespace, device: torch.device) -> list[Study]:
    columns = flags.columns(args)
    if args.input_dir:
        if args.test_domains:
            raise UserError("--test_domains goes with --features only.")
        where = args.input_dir, args.data_dir, declare_paths(args.datasets or ())
        return diagnose(
            Request(*where, args.n_hparams, args.n_trials, not args.skip_control, device)
        )
    if args.datasets or args.data_dir or args.skip_control:
        raise UserError("--datasets, --data_dir and --skip_control go with --input_dir only.")
    source = FileSource(args.features, columns)
    if not args.test_domains:
        source.require_known_network("--test_domains")
    return [
        study_features(
            source, source.dataset, args.n_trials or 3, args.n_hparams, args.test_domains, device
        )
    ]


def run(args: argparse.Namespace) -> int:
    device = resolve_device(args.device)
    output.check_output_flags(args)
    with warnings_kept() as warnings:
        studies = _studies(args, device)
    output.emit(diagnosis_document(studies, warnings), args)
    return 0
