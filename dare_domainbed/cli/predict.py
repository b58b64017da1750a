"""Label images or rows of features with a model."""

import argparse
from collections.abc import Sequence

from tabulate import tabulate

from dare_domainbed.cli import flags
from dare_domainbed.model.output import NewScore
from dare_domainbed.model.predict import MOST_SUGGESTIONS, predict
from dare_domainbed.notices import one_line, suggest


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=flags.path, metavar="MODEL", help="what `fit` or `export` wrote")
    inputs = "images, folders or manifests; or one file of rows"
    add("data", type=flags.path, nargs="+", metavar="INPUT", help=inputs)
    add("--output", type=flags.path, required=True, metavar="FILE.csv", help="a new file")
    add("--probabilities", action="store_true", help="add a column for each class")
    count = flags.whole_number(1, MOST_SUGGESTIONS)
    add("--suggest", type=count, metavar="N", help="list only the N rows most worth labelling")
    either = parser.add_mutually_exclusive_group().add_argument
    labels = "learn from these labelled rows; repeat it for several files"
    either("--labels", type=flags.path, action="append", metavar="FILE.csv", help=labels)
    either("--no_adapt", action="store_true", help="label each row by itself")
    add("--label_column", metavar="NAME", help="true labels to score on (default: as in `fit`)")
    add("--domain_column", metavar="NAME", help="the column of domains (default: as in `fit`)")
    flags.add_allow_flag(parser)
    flags.add_device_flag(parser)
    add("--backbone", metavar="MODULE:FUNCTION", help="if the model is on a network of your own")


def _scores_text(scores: Sequence[NewScore]) -> str:
    rows = []
    for score in scores:
        accuracies = f"{score['accuracy']:.1f}", f"{score['balanced_accuracy']:.1f}"
        rows.append([one_line(score["domain"]) or "all", f"{score['rows']:,}", *accuracies])
    headers = ["Domain", "Rows", "Accuracy", "Balanced accuracy"]
    table = tabulate(rows, headers, disable_numparse=True, stralign="right")
    return f"Scores (%) on the input's own labels, which the model was not given:\n{table}"


def run(args: argparse.Namespace) -> int:
    result = predict(
        args.model,
        args.data,
        output=args.output,
        probabilities=args.probabilities,
        suggest=args.suggest,
        labels=args.labels,
        no_adapt=args.no_adapt,
        label_column=args.label_column,
        domain_column=args.domain_column,
        allow=args.allow,
        device=args.device,
        backbone=args.backbone,
    )
    done = "Suggested" if args.suggest else "Labelled"
    noun = "row(s)" if result.columns[0] == "row" else "image(s)"
    print(f"{done} {len(result):,} of {result.attrs['n_inputs']:,} {noun} in {args.output}.")
    if result.attrs["scores"]:
        print(f"\n{_scores_text(result.attrs['scores'])}")
    if args.suggest:
        suggest(
            "Next: correct each label in that file, or empty it, and pass the file as --labels."
        )
    return 0
