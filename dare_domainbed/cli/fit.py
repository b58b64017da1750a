"""Make one model from every labelled row."""

import argparse
import shlex

import numpy as np
from tabulate import tabulate

from dare_domainbed.cli import flags
from dare_domainbed.data.columns import Columns
from dare_domainbed.data.features import Features
from dare_domainbed.devices import resolve_device
from dare_domainbed.files import require_new_file
from dare_domainbed.host.hparams import check_hparams
from dare_domainbed.model.fit import DEFAULT_NETWORK, Fitted, fit, open_source
from dare_domainbed.model.model_file import save_model
from dare_domainbed.notices import one_line, suggest
from dare_domainbed.probing.search import head_rows


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("data", type=flags.path, metavar="DATA", help="a folder, a manifest or a features file")
    add("--output", type=flags.path, required=True, metavar="MODEL", help="a new .safetensors file")
    add("--pretrained", metavar="BACKBONE", help=f"for images (default: {DEFAULT_NETWORK})")
    add("--head", default="Adaptive-probe", metavar="NAME", help="default: Adaptive-probe")
    add("--hparams", type=flags.json_object, default={}, metavar="JSON", help="hparams to fix")
    flags.add_column_flags(parser)
    flags.add_device_flag(parser)


def _percent(value: float) -> str:
    """A fold that could not be fitted has an X, as an empty cell of a leaderboard does."""
    return "X" if np.isnan(value) else f"{value:.1f}"


def _expectation(fitted: Fitted, features: Features) -> str:
    if not any(fitted.accuracies.values()):
        return (
            "Its accuracy on a new domain cannot be known. That takes two or more domains, so that "
            "one can be held out, which no network was trained on."
        )
    columns, sizes = fitted.accuracies.values(), np.bincount(features.domain)
    envs = sorted({env for column in columns for env in column})
    cells = 100 * np.array([[column.get(env, np.nan) for column in columns] for env in envs])
    names = [one_line(features.domain_names[env]) for env in envs]
    lines = [
        *zip(names, sizes[envs], cells, strict=True),
        ("Avg", sizes[envs].sum(), cells.mean(0)),
    ]
    rows = [[name, f"{size:,}", *map(_percent, row)] for name, size, row in lines]
    table = tabulate(
        rows, ["Domain", "Rows", *fitted.accuracies], disable_numparse=True, stralign="right"
    )
    folds = f", in {fitted.n_folds} folds" if fitted.n_folds < len(envs) else ""
    return (
        f"Accuracy (%) on each domain when it was held out of fitting and tuning{folds}:\n{table}"
    )


def run(args: argparse.Namespace) -> int:
    device = resolve_device(args.device)
    require_new_file(args.output)
    hparams = dict(args.hparams)
    check_hparams({"timm_input_size": (size := hparams.pop("timm_input_size", None))})
    [head] = head_rows([args.head], hparams)
    columns = Columns(tuple(args.ignore_columns), tuple(args.feature_columns))
    source = open_source(args.data, args.pretrained, size, columns, device)
    fitted, features = fit(source, head, device), source.features
    save_model(fitted.model, args.output)
    print(
        f"Wrote {args.output}: {head.head} on {source.description}, from {len(features.y):,} rows "
        f"of {features.n_classes:,} classes in {len(features.domain_names):,} domain(s)."
    )
    if fitted.choice:
        print(f"It chose {fitted.choice}.")
    print(f"\n{_expectation(fitted, features)}")
    suggest(f"Next: dare-domainbed predict {shlex.quote(str(args.output))} NEW --output labels.csv")
    return 0
