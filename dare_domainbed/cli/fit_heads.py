"""Add heads to a finished ERM sweep, or to a pretrained backbone."""

import argparse
import json
import shlex

from dare_domainbed.checks.needs import Needs
from dare_domainbed.cli import output
from dare_domainbed.errors import UserError
from dare_domainbed.host.hparams import FOR_EVERY_ALGORITHM, check_hparams
from dare_domainbed.notices import some, suggest
from dare_domainbed.pipeline import fit_heads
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


def add_flags(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group(required=True).add_argument
    source("--input_dir", type=output.path, nargs="+", metavar="DIR", help="a finished ERM sweep")
    source("--pretrained", metavar="BACKBONE", help="a timm model or local weights, not fine-tuned")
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
    add = parser.add_argument_group("with --pretrained").add_argument
    add("--datasets", nargs="+", metavar="NAME")
    add("--n_trials", type=draws, metavar="N", help="default: 3")
    add("--single_test_envs", action="store_true", help="leave out the two-env heads")


def run(args: argparse.Namespace) -> int:
    hparams = dict(args.hparams)
    of_backbone = FOR_EVERY_ALGORITHM if args.pretrained else ()
    overrides = {key: hparams.pop(key) for key in of_backbone if key in hparams}
    search = Search(
        fit_heads.head_rows(args.algorithms, hparams),
        args.n_hparams,
        augmented_passes=args.augmented_passes,
        keep_features=not args.discard_features,
    )
    sweep = args.output_dir.absolute()
    if args.pretrained:
        if not args.datasets:
            raise UserError("--pretrained needs --datasets.")
        overrides["timm_backbone"] = args.pretrained
        check_hparams(overrides)
        needs = Needs(
            args.datasets, args.data_dir and args.data_dir.absolute(), overrides=overrides
        )
        protocol = args.n_trials or 3, not args.single_test_envs
        outcome = fit_heads.fit_on_pretrained(needs, sweep, search, *protocol)
    elif args.datasets or args.n_trials or args.single_test_envs:
        raise UserError("--datasets, --n_trials and --single_test_envs go with --pretrained only.")
    else:
        outcome = fit_heads.fit_on_sweeps(args.input_dir, sweep, search, args.data_dir)
    print(f"Fitted {outcome.n_heads:,} new head(s) on {outcome.n_backbones:,} backbone(s).")
    if outcome.problems:
        problems = some(dict.fromkeys(outcome.problems))
        raise UserError(f"{len(outcome.problems):,} backbone(s) lack heads: {problems}")
    folders = shlex.join(dict.fromkeys(map(str, [*(args.input_dir or ()), args.output_dir])))
    suggest(f"Next: dare-domainbed collect --input_dir {folders}")
    return 0
