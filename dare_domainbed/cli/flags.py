"""The kinds of value that flags take, and the flags that several commands share."""

import argparse
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any


def path(text: str) -> Path:
    """Parse a path, which may start with ~."""
    return Path(text).expanduser()


def whole_number(low: int, high: int) -> Callable[[str], int]:
    """Give the parser of a flag that takes a whole number from `low` to `high`."""

    def parse(text: str) -> int:
        if not text.isdecimal() or len(text) > 20 or not low <= int(text) <= high:
            raise argparse.ArgumentTypeError(
                f"{text!r} is not a whole number from {low} to {high:,}"
            )
        return int(text)

    return parse


def json_object(text: str) -> dict[str, Any]:
    """Parse a flag that takes a JSON object."""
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


def add_allow_flag(parser: argparse.ArgumentParser) -> None:
    text = "accept these findings about the data; a refusal names their codes"
    parser.add_argument(
        "--allow", nargs="+", action="extend", default=[], metavar="CODE", help=text
    )


def add_column_flags(parser: argparse.ArgumentParser) -> None:
    """Add the flags of every command that reads a features file."""
    add_name = partial(parser.add_argument, metavar="NAME")
    add_name("--label_column", help="the column of a table that holds the class (default: label)")
    add_name("--domain_column", help="the column that holds the domain (default: domain)")
    add_names = partial(add_name, nargs="+", action="extend", default=[])
    add_names("--ignore_columns", help="columns of a features file to leave out")
    add_names("--feature_columns", help="columns that are features, whatever they look like")
    add_allow_flag(parser)


def column_options(args: argparse.Namespace) -> dict[str, Any]:
    """Give the flags of `add_column_flags` as the keywords of a public function."""
    names = ("label_column", "domain_column", "ignore_columns", "feature_columns", "allow")
    return {name: getattr(args, name) for name in names}
