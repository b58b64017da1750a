"""Check the checkout, data, weights and Slurm."""

import argparse
import os
from collections import Counter
from dataclasses import replace

from tabulate import tabulate

from dare_domainbed.cli import output
from dare_domainbed.errors import UserError
from dare_domainbed.host import launcher
from dare_domainbed.pipeline.doctor import Counts, Examination, examine
from dare_domainbed.pipeline.spec import read_spec


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("spec", type=output.path, nargs="?", metavar="SPEC.toml", help="check what this spec needs")
    add("--data_dir", type=output.path, metavar="DIR")
    add("--datasets", nargs="+", metavar="NAME", help="default: the spec's, or all that are found")
    add("--backbone", metavar="NAME", help="a timm model or local weights; default: the spec's")
    add("--cluster", choices=["slurm", "local"], help="default: the spec's")
    add("--read_images", action="store_true", help="also decode every image")
    add("--fetch_weights", action="store_true", help="download the backbone's weights now")


def _examination(args: argparse.Namespace) -> Examination:
    if args.spec:
        spec = read_spec(args.spec, args.data_dir, needs_output=False)
        keys, cluster = spec.keys, args.cluster or spec.keys.cluster
        slurm = spec.slurm if cluster == "slurm" else None
        exam = Examination(
            keys.datasets,
            spec.data_dir,
            spec.overrides,
            keys.holdout_fraction,
            spec.output_dir,
            slurm,
        )
    else:
        cluster = args.cluster or ("slurm" if os.environ.get(launcher.CONFIG) else "local")
        slurm = launcher.configured_options() if cluster == "slurm" else None
        exam = Examination(data_dir=args.data_dir and args.data_dir.absolute(), slurm=slurm)
    return replace(
        exam,
        datasets=args.datasets or exam.datasets,
        overrides={**exam.overrides, **({"timm_backbone": args.backbone} if args.backbone else {})},
        read_images=args.read_images,
        fetch_weights=args.fetch_weights,
    )


def _counts_table(counts: Counts) -> str:
    classes = dict.fromkeys(name for domain in counts.images.values() for name in domain)
    columns = [[domain.get(name, 0) for name in classes] for domain in counts.images.values()]
    rows = [[name, *row, sum(row)] for name, *row in zip(classes, *columns, strict=True)]
    rows.append(["all", *map(sum, columns), sum(map(sum, columns))])
    return tabulate(rows, [counts.dataset, *counts.images, "all"], disable_numparse=[0])


def run(args: argparse.Namespace) -> int:
    levels: Counter[str] = Counter()
    for item in examine(_examination(args)):
        if isinstance(item, Counts):
            print(f"\n{_counts_table(item)}\n", flush=True)
        else:
            levels[item.level] += 1
            print(f"{item.level + ':':9}{item.text}", flush=True)
    if levels["error"]:
        raise UserError(f"{levels['error']} finding(s) would crash a run or give wrong numbers.")
    print(f"No errors, and {levels['warning']} warning(s).")
    return 0
