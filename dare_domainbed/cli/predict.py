"""Label images or rows of features with a model."""

import argparse

import numpy as np

from dare_domainbed.cli import flags
from dare_domainbed.devices import resolve_device
from dare_domainbed.errors import UserError
from dare_domainbed.files import require_new_file
from dare_domainbed.model.inputs import read_inputs
from dare_domainbed.model.known import read_known
from dare_domainbed.model.model_file import load_model
from dare_domainbed.model.predict import predict, suggestions, write
from dare_domainbed.networks.custom import find_function
from dare_domainbed.notices import suggest, warn


def add_flags(parser: argparse.ArgumentParser) -> None:
    add, inputs = parser.add_argument, "images, folders or manifests; or one file of rows"
    add("model", type=flags.path, metavar="MODEL", help="what `fit` or `export` wrote")
    add("inputs", type=flags.path, nargs="+", metavar="INPUT", help=inputs)
    add("--output", type=flags.path, required=True, metavar="FILE.csv", help="a new file")
    count = flags.whole_number(1, 10_000)
    add("--suggest", type=count, metavar="N", help="list only the N rows most worth labelling")
    either = parser.add_mutually_exclusive_group().add_argument
    either("--labels", type=flags.path, metavar="FILE.csv", help="learn from these labelled rows")
    either("--no_adapt", action="store_true", help="label each row by itself")
    flags.add_device_flag(parser)
    add("--backbone", metavar="MODULE:FUNCTION", help="if the model is on a network of your own")


def run(args: argparse.Namespace) -> int:
    device = resolve_device(args.device)
    require_new_file(args.output)
    if not args.model.is_file():
        raise UserError(f"{args.model} is no file. Make a model with `fit` or `export`.")
    if args.labels and not args.labels.is_file():
        raise UserError(f"--labels {args.labels} is no file. Give a CSV file with a column label.")
    model = load_model(args.model, find_function(args.backbone) if args.backbone else None)
    layer = model.layer()
    if (args.labels or args.suggest) and layer.config.adapter != "strategies":
        raise UserError(
            "This model's head cannot learn from further labels. For --suggest and --labels, "
            "make a model with `fit` and its default head, Adaptive-probe."
        )
    inputs = read_inputs(model, args.inputs, device)
    known = read_known(args.labels, model, inputs, device) if args.labels else None
    if args.labels and not known:
        warn(f"Every label in {args.labels} is empty, so there is nothing to learn from.")
    codes, probabilities = predict(layer, inputs, not args.no_adapt, known)
    rows = suggestions(layer, inputs, args.suggest, known) if args.suggest else range(len(codes))
    write(args.output, inputs, rows, np.array(model.classes, object)[codes], probabilities)
    done = "Suggested" if args.suggest else "Labelled"
    print(f"{done} {len(rows):,} of {inputs.count:,} {inputs.noun} in {args.output}.")
    if args.suggest:
        suggest(
            "Next: correct each label in that file, or empty it, and pass the file as --labels."
        )
    return 0
