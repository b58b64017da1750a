"""Features or head: which is the bottleneck?"""

import argparse

from dare_domainbed.cli import flags, output
from dare_domainbed.diagnosis.diagnose import DEFAULT_DRAWS, diagnose
from dare_domainbed.notices import warnings_kept
from dare_domainbed.probing.search import MAX_DRAWS


def add_flags(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument(
        "--input_dir",
        type=flags.path,
        nargs="+",
        action="extend",
        metavar="DIR",
        help="a finished sweep",
    )
    source.add_argument(
        "--features", type=flags.path, metavar="FILE", help="a file or folder of features"
    )
    count = flags.whole_number(1, MAX_DRAWS)
    draws = f"draws of each head ({DEFAULT_DRAWS})"
    parser.add_argument("--n_hparams", type=count, default=DEFAULT_DRAWS, metavar="N", help=draws)
    parser.add_argument("--n_trials", type=count, metavar="N", help="trials (the sweep's, or 3)")
    flags.add_device_flag(parser)
    flags.add_column_flags(parser)
    output.add_output_flags(parser)

    add = parser.add_argument_group("with --features").add_argument
    unseen = "the domains that the network was never trained on (default: all)"
    add("--test_domains", nargs="+", action="extend", metavar="NAME", help=unseen)

    add = parser.add_argument_group("with --input_dir").add_argument
    add("--datasets", nargs="+", action="extend", metavar="NAME", help="only these datasets")
    add("--data_dir", type=flags.path, metavar="DIR", help="where the data is, if it has moved")
    add("--skip_control", action="store_true", help="leave out the pretrained backbone's arms")


def run(args: argparse.Namespace) -> int:
    with warnings_kept():  # The document holds them, and they are printed after its tables.
        diagnosis = diagnose(
            args.input_dir,
            features=args.features,
            n_hparams=args.n_hparams,
            n_trials=args.n_trials,
            device=args.device,
            datasets=args.datasets,
            data_dir=args.data_dir,
            skip_control=args.skip_control,
            test_domains=args.test_domains,
            format=args.format,
            output=args.output,
            plot=args.plot,
            **flags.column_options(args),
        )
    output.print_report(diagnosis.document, diagnosis.format, is_in_a_file=bool(args.output))
    return 0
