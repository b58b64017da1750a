"""The kinds of value that flags take, and the flags that several commands share."""

import argparse
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from dare_domainbed.data.columns import Columns
from dare_domainbed.errors import UserError


def path(text: str) -> Path:
    return Path(text).expanduser()


def whole_number(low: int, high: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or len(text) > 20 or not low <= int(text) <= high:
            raise argparse.ArgumentTypeError(
                f"{text!r} is not a whole number from {low} to {high:,}"
            )
        return int(text)

    return parse


def json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not JSON: {error}") from error
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError(f"{text!r} is not a JSON object")
    return value


def add_device_flag(parser: argparse.ArgumentParser) -> None:
    text = "cpu, cuda or cuda:N (default: a GPU if torch can use one)"
    parser.add_argument("--device", default="auto", metavar="NAME", help=text)


def add_column_flags(parser: argparse.ArgumentParser) -> None:
    add = partial(parser.add_argument, nargs="+", default=(), metavar="NAME")
    add("--ignore_columns", help="columns of a features file to leave out")
    add("--feature_columns", help="columns that are features, though they look like ids")


def columns(args: argparse.Namespace) -> Columns:
    if (args.ignore_columns or args.feature_columns) and not args.features:
        raise UserError("--ignore_columns and --feature_columns go with --features only.")
    return Columns(tuple(args.ignore_columns), tuple(args.feature_columns))
