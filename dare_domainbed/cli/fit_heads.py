"""Add heads to a finished sweep, to pretrained backbones, or to features files."""

import argparse
import shlex
from functools import partial

from dare_domainbed.cli import flags
from dare_domainbed.errors import UserError
from dare_domainbed.host import checkout
from dare_domainbed.notices import suggest
from dare_domainbed.probing.builder import BACKBONE_STEPS
from dare_domainbed.probing.fit_heads import DEFAULT_HEADS, fit_heads
from dare_domainbed.probing.outcomes import FittedHeads, HeadsMissingError
from dare_domainbed.probing.search import MAX_AUGMENTED_PASSES, MAX_DRAWS


def add_flags(parser: argparse.ArgumentParser) -> None:
    draws = flags.whole_number(1, MAX_DRAWS)
    passes = flags.whole_number(0, MAX_AUGMENTED_PASSES)

    sources = parser.add_mutually_exclusive_group(required=True)
    add_list = partial(sources.add_argument, nargs="+", action="extend")
    add_list("--input_dir", type=flags.path, metavar="DIR", help="finished sweeps")
    add_list(
        "--pretrained",
        metavar="BACKBONE",
        help="timm models or weights, hf:NAME or module:function",
    )
    add_list("--features", type=flags.path, metavar="FILE", help="files or folders of features")

    add = parser.add_argument
    add_list = partial(add, nargs="+", action="extend")
    add("--output_dir", type=flags.path, required=True, metavar="DIR", help="where heads go")
    add_list("--algorithms", metavar="HEAD", help=f"the heads ({' '.join(DEFAULT_HEADS)})")
    add("--n_hparams", type=draws, default=20, metavar="N", help="draws of each head (20)")
    add("--hparams", type=flags.json_object, metavar="JSON", help="hparams to fix")
    add(
        "--data_dir",
        type=flags.path,
        metavar="DIR",
        help="where the datasets are (default: where each job recorded)",
    )
    add("--augmented_passes", type=passes, default=0, metavar="N", help="add N augmented copies")
    add("--discard_features", action="store_true", help="keep no feature files")
    flags.add_device_flag(parser)
    flags.add_column_flags(parser)

    add = parser.add_argument_group("with --input_dir").add_argument
    add_list = partial(add, nargs="+", action="extend")
    add_list("--backbones", metavar="ALGORITHM", help="whose jobs get heads (ERM)")
    add(
        "--backbone_step",
        choices=BACKBONE_STEPS,
        help="which checkpoint (selected, if every job kept it)",
    )
    add("--average_weights", action="store_true", help="also fit on the checkpoints' mean")

    add = parser.add_argument_group("with --pretrained or --features").add_argument
    add_list = partial(add, nargs="+", action="extend")
    add_list("--datasets", metavar="NAME", help="names, folders or manifests, for --pretrained")
    add("--n_trials", type=draws, metavar="N", help="the number of trials (3)")
    add_list("--test_envs", metavar="ENV", help="domains to hold out, by name or number (all)")
    add("--single_test_envs", action="store_true", help="leave out the two-env heads")


def _print_count(fitted: FittedHeads, args: argparse.Namespace) -> None:
    sources = "features file(s)" if args.features else "backbone(s)"
    if fitted.n_sources:
        print(f"Fitted {len(fitted.new_heads):,} new head(s) on {fitted.n_sources:,} {sources}.")


def _next_command(args: argparse.Namespace) -> str:
    """Give the command that reports the heads, after one that gets DomainBed if it is missing."""
    folders = [str(folder) for folder in args.input_dir or ()] + [str(args.output_dir)]
    collect = f"dare-domainbed collect --input_dir {shlex.join(dict.fromkeys(folders))}"
    try:
        checkout.root()
    except UserError:
        return f"{checkout.clone_command()} && {collect}"
    return collect


def run(args: argparse.Namespace) -> int:
    try:
        fitted = fit_heads(
            output_dir=args.output_dir,
            input_dir=args.input_dir,
            pretrained=args.pretrained,
            features=args.features,
            algorithms=args.algorithms or DEFAULT_HEADS,
            n_hparams=args.n_hparams,
            hparams=args.hparams,
            data_dir=args.data_dir,
            augmented_passes=args.augmented_passes,
            discard_features=args.discard_features,
            device=args.device,
            backbones=args.backbones,
            backbone_step=args.backbone_step,
            average_weights=args.average_weights,
            datasets=args.datasets,
            n_trials=args.n_trials,
            test_envs=args.test_envs,
            single_test_envs=args.single_test_envs,
            **flags.column_options(args),
        )
    except HeadsMissingError as error:
        _print_count(error.fitted, args)
        raise
    _print_count(fitted, args)
    suggest(f"Next: {_next_command(args)}")
    return 0
