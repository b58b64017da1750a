"""Make one model from every labelled row."""

import argparse
import shlex

import numpy as np
import pandas as pd
from tabulate import tabulate

from dare_domainbed.cli import flags
from dare_domainbed.model.fit import DEFAULT_HEAD, PROBE, fit
from dare_domainbed.model.report import FitReport, report_frame
from dare_domainbed.model.training_data import DEFAULT_NETWORK
from dare_domainbed.notices import one_line, suggest


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("data", type=flags.path, metavar="DATA", help="a table, features, or labelled images")
    add("--output", type=flags.path, required=True, metavar="MODEL", help="a new .safetensors file")
    add("--pretrained", metavar="BACKBONE", help=f"for images (default: {DEFAULT_NETWORK})")
    add("--head", default=DEFAULT_HEAD, metavar="NAME", help=f"default: {DEFAULT_HEAD}")
    add("--hparams", type=flags.json_object, metavar="JSON", help="hparams to fix")
    flags.add_column_flags(parser)
    flags.add_device_flag(parser)


def _percent(value: float) -> str:
    """Show a score. A fold that could not be fitted has an X in its place."""
    return "X" if np.isnan(value) else f"{value:.1f}"


def _titles(report: FitReport, frame: pd.DataFrame) -> dict[str, str]:
    """Give the title of each column of scores that is printed."""
    titles = {
        "accuracy": report.head,
        "unadapted_accuracy": "with --no_adapt",
        "probe_accuracy": PROBE,
        "majority_accuracy": "Majority",
        "balanced_accuracy": f"Balanced:\n{report.head}",
        "probe_balanced_accuracy": f"Balanced:\n{PROBE}",
        "majority_balanced_accuracy": "Balanced:\nMajority",
    }
    return {column: title for column, title in titles.items() if column in frame}


def report_text(report: FitReport) -> str:
    """Give the table of held-out scores, and below it what speaks against the model."""
    if not report.domains:
        return (
            "Its accuracy on a new domain cannot be known. That takes two or more domains, so that "
            "one can be held out, which no network was trained on. --domain_column names a "
            "table's column of domains."
        )
    frame = report_frame(report)
    titles = _titles(report, frame)
    rows = []
    for row in frame.to_dict("records"):
        scores = [_percent(row[column]) for column in titles]
        rows.append([one_line(row["domain"]), f"{row['rows']:,}", *scores])
    headers = []
    for title in ["Domain", "Rows", *titles.values()]:
        headers.append(title if "\n" in title else f"\n{title}")
    table = tabulate(rows, headers, disable_numparse=True, stralign="right")
    folds = f", in {report.n_folds} folds" if report.n_folds < len(report.domains) else ""
    title = f"Accuracy (%) on each domain when it was held out of fitting and tuning{folds}:"
    return "\n".join([title, table, *map(one_line, report.verdicts)])


def run(args: argparse.Namespace) -> int:
    model = fit(
        args.data,
        output=args.output,
        pretrained=args.pretrained,
        head=args.head,
        hparams=args.hparams,
        device=args.device,
        **flags.column_options(args),
    )
    report = model.description.report
    assert report is not None
    print(
        f"Wrote {args.output}: {report.head} on {model.description.architecture or args.data}, "
        f"from {report.n_rows:,} rows of {len(model.classes):,} classes in {report.n_domains:,} "
        "domain(s)."
    )
    if report.choice:
        print(f"It chose {report.choice}.")
    print(f"\n{report_text(report)}")
    suggest(f"Next: dare-domainbed predict {shlex.quote(str(args.output))} NEW --output labels.csv")
    return 0
