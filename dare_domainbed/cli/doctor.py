"""Check the checkout, data, weights and Slurm."""

import argparse
import os
from collections import Counter
from dataclasses import replace

from dare_domainbed.checks import catalog, folders, machine
from dare_domainbed.checks.context import Preflight
from dare_domainbed.cli import flags
from dare_domainbed.errors import UserError
from dare_domainbed.sweep import stock_launcher
from dare_domainbed.sweep.spec import read_spec


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("spec", type=flags.path, nargs="?", metavar="SPEC.toml", help="check what it needs")
    add("--data_dir", type=flags.path, metavar="DIR")
    add("--datasets", nargs="+", metavar="NAME", help="default: the spec's, or all that are found")
    add("--backbone", metavar="NAME", help="a timm model or local weights; default: the spec's")
    add("--cluster", choices=["slurm", "local"], help="default: the spec's")
    add("--read_images", action="store_true", help="also decode every image")
    add("--fetch_weights", action="store_true", help="download the backbone's weights now")


def _preflight(args: argparse.Namespace) -> Preflight:
    if args.spec:
        spec = read_spec(args.spec, args.data_dir, needs_output=False)
        context = spec.preflight(args.cluster or spec.file.cluster)
    else:
        wanted = args.cluster == "slurm" if args.cluster else os.environ.get(stock_launcher.CONFIG)
        slurm = stock_launcher.configuration()[0] if wanted else None
        context = Preflight(data_dir=args.data_dir and args.data_dir.absolute(), slurm=slurm)
    datasets = folders.declare_paths(args.datasets) if args.datasets else context.datasets
    if not datasets and not args.spec and machine.domainbed(context)[0].level == "ok":
        datasets = folders.present(context.data_dir)
    networks = [args.backbone] if args.backbone else context.networks
    return replace(context, datasets=datasets, networks=networks)


def run(args: argparse.Namespace) -> int:
    levels: Counter[str] = Counter()
    for found in catalog.examine(_preflight(args), args.read_images, args.fetch_weights):
        levels[found.level] += 1
        line = (
            f"\n{found.text}\n" if found.level == "table" else f"{found.level + ':':9}{found.text}"
        )
        print(line, flush=True)
    if levels["error"]:
        raise UserError(f"{levels['error']} finding(s) would crash a run or give wrong numbers.")
    print(f"No errors, and {levels['warning']} warning(s).")
    return 0
