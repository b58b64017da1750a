"""Add heads to a finished sweep, to pretrained backbones, or to features files."""

import argparse
import json
import shlex
from functools import partial

from dare_domainbed.checks.context import Preflight
from dare_domainbed.cli import output
from dare_domainbed.devices import choose_device
from dare_domainbed.errors import UserError
from dare_domainbed.host.hparams import FOR_EVERY_ALGORITHM, check_hparams
from dare_domainbed.networks.names import absolute_name
from dare_domainbed.notices import some, suggest
from dare_domainbed.pipeline.fitting import run as fitting
from dare_domainbed.pipeline.fitting.request import SplitPlan, check_input_size
from dare_domainbed.store.job import Hparams
from dare_domainbed.store.search import MAX_AUGMENTED_PASSES, MAX_DRAWS, Search


def _json_object(text: str) -> Hparams:
    try:
        value = json.loads(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not JSON: {error}") from error
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError(f"{text!r} is not a JSON object")
    return value


_GOES_WITH = {
    "backbones": ["input_dir"],
    "backbone_step": ["input_dir"],
    "average_weights": ["input_dir"],
    "datasets": ["pretrained"],
    "n_trials": ["features", "pretrained"],
    "single_test_envs": ["features", "pretrained"],
    "test_envs": ["features", "pretrained"],
    "data_dir": ["input_dir", "pretrained"],
    "augmented_passes": ["input_dir", "pretrained"],
}


def add_flags(parser: argparse.ArgumentParser) -> None:
    source = partial(parser.add_mutually_exclusive_group(required=True).add_argument, nargs="+")
    source("--input_dir", type=output.path, metavar="DIR", help="finished sweeps")
    source(
        "--pretrained",
        metavar="BACKBONE",
        help="timm models or weights, hf:NAME or module:function",
    )
    source("--features", type=output.path, metavar="FILE", help="files or folders of features")
    add, draws = parser.add_argument, output.whole_number(1, MAX_DRAWS)
    add("--output_dir", type=output.path, required=True, metavar="DIR")
    heads = ["DARE", "ERM-probe"]
    add("--algorithms", nargs="+", default=heads, metavar="HEAD", help="default: DARE ERM-probe")
    add("--n_hparams", type=draws, default=20, metavar="N", help="draws per cell in all (20)")
    add("--hparams", type=_json_object, default={}, metavar="JSON", help="hparams to fix")
    add("--data_dir", type=output.path, metavar="DIR", help="default: the one each job recorded")
    passes = output.whole_number(0, MAX_AUGMENTED_PASSES)
    add("--augmented_passes", type=passes, default=0, metavar="N", help="add N augmented copies")
    add("--discard_features", action="store_true", help="keep no feature files")
    output.add_device_flag(parser)
    output.add_column_flags(parser)
    add = parser.add_argument_group("with --input_dir").add_argument
    add("--backbones", nargs="+", metavar="ALGORITHM", help="whose jobs get heads (ERM)")
    add("--backbone_step", choices=["last", "selected"], help="which checkpoint (last)")
    add("--average_weights", action="store_true", help="also fit on the checkpoints' mean")
    add = parser.add_argument_group("with --pretrained or --features").add_argument
    add("--datasets", nargs="+", metavar="NAME", help="for --pretrained")
    add("--n_trials", type=draws, metavar="N", help="default: 3")
    add("--test_envs", nargs="+", metavar="ENV", help="names or numbers (default: all)")
    add("--single_test_envs", action="store_true", help="leave out the two-env heads")


def _fit(args: argparse.Namespace) -> fitting.Outcome:
    for flag, sources in _GOES_WITH.items():
        if getattr(args, flag) and not any(getattr(args, source) for source in sources):
            raise UserError(f"--{flag} goes with --{' or --'.join(sources)} only.")
    columns = output.columns(args)
    hparams, sweep = dict(args.hparams), args.output_dir.absolute()
    of_backbone = FOR_EVERY_ALGORITHM if args.pretrained else ()
    overrides = {key: hparams.pop(key) for key in of_backbone if key in hparams}
    search = Search(
        fitting.head_rows(args.algorithms, hparams),
        args.n_hparams,
        augmented_passes=args.augmented_passes,
        keep_features=not args.discard_features,
    )
    if args.input_dir:
        weights = [args.backbone_step or "last", *["averaged"] * args.average_weights]
        asked = fitting.Backbones(args.input_dir, args.backbones or ["ERM"], weights, args.data_dir)
        return fitting.fit_on_sweeps(asked, sweep, search)
    split_plan = SplitPlan(args.n_trials or 3, not args.single_test_envs, args.test_envs or ())
    if args.features:
        return fitting.fit_on_files(args.features, columns, sweep, search, split_plan)
    if not args.datasets:
        raise UserError("--pretrained needs --datasets.")
    check_hparams(overrides)
    check_input_size(args.pretrained, overrides)
    data_dir = args.data_dir and args.data_dir.absolute()
    needs = Preflight(
        args.datasets,
        data_dir,
        overrides=overrides,
        networks=list(map(absolute_name, args.pretrained)),
    )
    return fitting.fit_on_pretrained(needs, sweep, search, split_plan)


def run(args: argparse.Namespace) -> int:
    choose_device(args.device)
    outcome = _fit(args)
    print(f"Fitted {outcome.n_heads:,} new head(s) on {outcome.n_backbones:,} backbone(s).")
    if outcome.problems:
        problems = some(dict.fromkeys(outcome.problems))
        raise UserError(f"{len(outcome.problems):,} backbone(s) lack heads: {problems}")
    folders = shlex.join(dict.fromkeys(map(str, [*(args.input_dir or ()), args.output_dir])))
    suggest(f"Next: dare-domainbed collect --input_dir {folders}")
    return 0
