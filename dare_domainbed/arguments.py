"""Checking the arguments of a public function, as the command line checks its flags."""

import os
from collections.abc import Collection, Iterable
from numbers import Integral
from pathlib import Path
from typing import Any

from dare_domainbed.errors import UserError, unknown_name

PathLike = str | os.PathLike[str]


def as_list(given: Any) -> list[Any]:
    """Give the values of an argument that takes one value or several. None gives none."""
    if given is None:
        return []
    if isinstance(given, str) or not isinstance(given, Iterable):
        return [given]
    return list(given)


def as_path(argument: str, given: PathLike) -> Path:
    """Give the path that an argument names, with `~` expanded."""
    if not isinstance(given, str | os.PathLike):
        raise UserError(f"{argument} takes a path, not a {type(given).__name__}.")
    return Path(given).expanduser()


def as_optional_path(argument: str, given: PathLike | None) -> Path | None:
    return None if given is None else as_path(argument, given)


def as_texts(argument: str, given: Any) -> list[str]:
    """Give the values of an argument that takes names or paths, as text."""
    texts = []
    for value in as_list(given):
        if not isinstance(value, str | os.PathLike):
            raise UserError(f"{argument} takes names, and {value!r} is none.")
        texts.append(os.fspath(value))
    return texts


def as_whole_number(argument: str, given: Any, low: int, high: int) -> int:
    """Give the argument as an `int`, or refuse one outside the range."""
    if isinstance(given, bool) or not isinstance(given, Integral) or not low <= int(given) <= high:
        raise UserError(f"{argument}: {given!r} is not a whole number from {low} to {high:,}.")
    return int(given)


def check_choice(kind: str, name: str, valid: Collection[str]) -> None:
    """Refuse a name that is not among the `valid` ones, and suggest the nearest."""
    if name not in valid:
        raise unknown_name(kind, str(name), valid)
