"""Add heads to a finished sweep, to pretrained backbones, or to features files."""

import argparse
import shlex
from functools import cache, partial
from pathlib import Path

from dare_domainbed.checks.catalog import require_data
from dare_domainbed.checks.folders import declare_paths
from dare_domainbed.cli import flags
from dare_domainbed.devices import resolve_device
from dare_domainbed.errors import UserError
from dare_domainbed.host import checkout
from dare_domainbed.host.hparams import FOR_EVERY_ALGORITHM
from dare_domainbed.networks.names import absolute_name
from dare_domainbed.notices import abridged, suggest, warn
from dare_domainbed.probing.finished_sweeps import requests_on_sweeps
from dare_domainbed.probing.request import (
    OnFile,
    Request,
    SplitPlan,
    on_files,
    on_pretrained,
)
from dare_domainbed.probing.run import carry_out
from dare_domainbed.probing.search import (
    MAX_AUGMENTED_PASSES,
    MAX_DRAWS,
    Search,
    head_rows,
)
from dare_domainbed.progress import progress_bar
from dare_domainbed.store import launches
from dare_domainbed.store.launches import Launch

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
    source("--input_dir", type=flags.path, metavar="DIR", help="finished sweeps")
    source(
        "--pretrained",
        metavar="BACKBONE",
        help="timm models or weights, hf:NAME or module:function",
    )
    source("--features", type=flags.path, metavar="FILE", help="files or folders of features")
    add, draws = parser.add_argument, flags.whole_number(1, MAX_DRAWS)
    add("--output_dir", type=flags.path, required=True, metavar="DIR")
    heads = ["DARE", "ERM-probe"]
    add("--algorithms", nargs="+", default=heads, metavar="HEAD", help="default: DARE ERM-probe")
    add("--n_hparams", type=draws, default=20, metavar="N", help="draws per cell in all (20)")
    add("--hparams", type=flags.json_object, default={}, metavar="JSON", help="hparams to fix")
    add("--data_dir", type=flags.path, metavar="DIR", help="default: the one each job recorded")
    passes = flags.whole_number(0, MAX_AUGMENTED_PASSES)
    add("--augmented_passes", type=passes, default=0, metavar="N", help="add N augmented copies")
    add("--discard_features", action="store_true", help="keep no feature files")
    flags.add_device_flag(parser)
    flags.add_column_flags(parser)
    add = parser.add_argument_group("with --input_dir").add_argument
    add("--backbones", nargs="+", metavar="ALGORITHM", help="whose jobs get heads (ERM)")
    add("--backbone_step", choices=["last", "selected"], help="which checkpoint (last)")
    add("--average_weights", action="store_true", help="also fit on the checkpoints' mean")
    add = parser.add_argument_group("with --pretrained or --features").add_argument
    add(
        "--datasets",
        nargs="+",
        metavar="NAME",
        help="names, folders or manifests, for --pretrained",
    )
    add("--n_trials", type=draws, metavar="N", help="default: 3")
    add("--test_envs", nargs="+", metavar="ENV", help="names or numbers (default: all)")
    add("--single_test_envs", action="store_true", help="leave out the two-env heads")


def _requests(args: argparse.Namespace) -> list[Request]:
    for flag, sources in _GOES_WITH.items():
        if getattr(args, flag) and not any(getattr(args, source) for source in sources):
            raise UserError(f"--{flag} goes with --{' or --'.join(sources)} only.")
    hparams, sweep, columns = dict(args.hparams), args.output_dir.absolute(), flags.columns(args)
    of_backbone = FOR_EVERY_ALGORITHM if args.pretrained else ()
    overrides = {key: hparams.pop(key) for key in of_backbone if key in hparams}
    rows = head_rows(args.algorithms, hparams)
    search = Search(rows, args.n_hparams, 1, args.augmented_passes, not args.discard_features)
    if args.input_dir:
        backbones = args.backbones or ["ERM"]
        return list(
            requests_on_sweeps(
                args.input_dir,
                backbones,
                args.backbone_step,
                args.average_weights,
                args.data_dir,
                search,
                sweep,
            )
        )
    split = SplitPlan(args.n_trials or 3, not args.single_test_envs, args.test_envs or ())
    if args.features:
        return [Request(str(sweep), search, one) for one in on_files(args.features, columns, split)]
    if not args.datasets:
        raise UserError("--pretrained needs --datasets.")
    networks = list(map(absolute_name, args.pretrained))
    data_dir = args.data_dir and str(args.data_dir.absolute())
    frozen = on_pretrained(declare_paths(args.datasets), networks, overrides, split, sweep)
    return [Request(str(sweep), search, one, data_dir) for one in frozen]


def _check_data(requests: list[Request]) -> list[Launch]:
    """Check each dataset once, before any work. Give what each request's heads will run on."""
    checked, of_a_file = cache(require_data), Launch(None, launches.versions("torch"), {})
    return [
        of_a_file if isinstance(one.source, OnFile) else checked(one.source.dataset, one.data_dir)
        for one in requests
    ]


def run(args: argparse.Namespace) -> int:
    device = resolve_device(args.device)
    lack = ""
    try:
        checkout.root()
    except UserError as error:
        if not args.features:
            raise
        warn(lack := f"These heads need no DomainBed, but `collect` does, to report them. {error}")
    requests, n_heads, served, problems = _requests(args), 0, 0, []
    work = list(zip(requests, _check_data(requests), strict=True))
    for request, facts in progress_bar(work, "Backbones", leave=False):
        written, problem = carry_out(request, device)
        if written:
            launches.record(Path(request.sweep), facts, written)
        n_heads, served = n_heads + len(written), served + bool(written or not problem)
        problems += [problem] if problem else []
    sources = "features file(s)" if args.features else "backbone(s)"
    if served:
        print(f"Fitted {n_heads:,} new head(s) on {served:,} {sources}.")
    if len(requests) > 1 and problems:
        raise UserError(
            f"{len(problems):,} {sources} lack heads: {abridged(dict.fromkeys(problems))}"
        )
    if problems:
        raise UserError(problems[0])
    folders = shlex.join(dict.fromkeys(map(str, [*(args.input_dir or ()), args.output_dir])))
    first = f"{checkout.clone_command()} && " if lack else ""
    suggest(f"Next: {first}dare-domainbed collect --input_dir {folders}")
    return 0
