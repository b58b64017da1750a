"""Check the checkout, data, weights and Slurm."""

import argparse

from dare_domainbed.cli import flags
from dare_domainbed.errors import UserError
from dare_domainbed.notices import Finding
from dare_domainbed.sweep.doctor import doctor
from dare_domainbed.sweep.spec_file import CLUSTERS


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("spec", type=flags.path, nargs="?", metavar="SPEC.toml", help="check what this spec needs")
    add("--data_dir", type=flags.path, metavar="DIR", help="the folder of DomainBed's datasets")
    add(
        "--datasets",
        nargs="+",
        action="extend",
        metavar="NAME",
        help="names, folders or manifests (default: the spec's, or all that are found)",
    )
    add("--backbone", metavar="NAME", help="a timm model or local weights; default: the spec's")
    add("--cluster", choices=CLUSTERS, help="where jobs would run (default: the spec's)")
    add("--read_images", action="store_true", help="also decode every image")
    add("--fetch_weights", action="store_true", help="download the backbone's weights now")


def _print_finding(finding: Finding) -> None:
    if finding.level == "table":
        print(f"\n{finding.text}\n", flush=True)
    else:
        print(f"{finding.level + ':':9}{finding.text}", flush=True)


def run(args: argparse.Namespace) -> int:
    report = doctor(
        args.spec,
        data_dir=args.data_dir,
        datasets=args.datasets,
        backbone=args.backbone,
        cluster=args.cluster,
        read_images=args.read_images,
        fetch_weights=args.fetch_weights,
        on_finding=_print_finding,
    )
    if report.errors:
        raise UserError(f"{len(report.errors)} finding(s) would crash a run or give wrong numbers.")
    print(f"No errors, and {len(report.warnings)} warning(s).")
    return 0
