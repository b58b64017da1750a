"""Label images with an exported model."""

import argparse

from dare_domainbed.cli import output
from dare_domainbed.devices import choose_device
from dare_domainbed.errors import UserError
from dare_domainbed.networks.custom import find_function
from dare_domainbed.networks.export import load_model
from dare_domainbed.pipeline.predict import predict


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=output.path, metavar="MODEL", help="what `export` wrote")
    add("inputs", type=output.path, nargs="+", metavar="INPUT", help="images, folders or manifests")
    add("--output", type=output.path, required=True, metavar="FILE.csv", help="a new file")
    output.add_device_flag(parser)
    add("--backbone", metavar="MODULE:FUNCTION", help="if the model is on a network of your own")


def run(args: argparse.Namespace) -> int:
    choose_device(args.device)
    if args.output.exists():
        raise UserError(f"{args.output} exists, and will not be overwritten. Choose another name.")
    if not args.model.is_file():
        raise UserError(f"{args.model} is no file. Make a model from a job's folder with `export`.")
    model = load_model(args.model, find_function(args.backbone) if args.backbone else None)
    labelled, named = predict(model, args.inputs, args.output)
    print(f"Labelled {labelled:,} of {named:,} image(s) in {args.output}.")
    return 0
