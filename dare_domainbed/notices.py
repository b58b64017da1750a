"""The one way to tell the user something that is neither a result nor an error."""

import os
import sys
import traceback
import unicodedata
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from itertools import takewhile
from typing import Literal

from dare_domainbed.errors import UserError
from dare_domainbed.patching import swapped


def is_ours(file: str) -> bool:
    return file.startswith(os.path.dirname(__file__))


def _warn_the_caller(text: str) -> None:
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe()))
    warnings.warn(text, stacklevel=len(list(takewhile(is_ours, files))) + 1)


_listeners: list[Callable[[str], None]] = [_warn_the_caller]


def warn(text: str) -> None:
    """Give a Python warning; in a command, a line on stderr; in a report, a part of it too."""
    _listeners[-1](text)


def suggest(text: str) -> None:
    print(text, file=sys.stderr)


@contextmanager
def _listening(listener: Callable[[str], None]) -> Iterator[None]:
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.pop()


@contextmanager
def plain_warnings() -> Iterator[None]:
    """Print each warning once, as one line with no file name or source. Libraries' too."""
    show = cache(lambda text: suggest(f"warning: {text}"))
    with _listening(show), swapped(warnings, "showwarning", lambda text, *_: show(str(text))):
        yield


@contextmanager
def warnings_kept() -> Iterator[list[str]]:
    """Gather the warnings for a report to hold. If the block fails, they are given at once."""
    kept: list[str] = []
    try:
        with _listening(kept.append):
            yield kept
    except UserError:
        for text in kept:
            warn(text)
        raise


@contextmanager
def warnings_noted() -> Iterator[list[str]]:
    """Give the warnings as usual, and gather them too, for a record to hold."""
    noted: list[str] = []
    give = _listeners[-1]

    def note(text: str) -> None:
        noted.append(text)
        give(text)

    with _listening(note):
        yield noted


@dataclass(frozen=True)
class Finding:
    """What a check found. An error would crash a run or give wrong numbers."""

    level: Literal["ok", "table", "warning", "error"]
    text: str


def enforce(findings: Iterable[Finding]) -> None:
    errors = []
    for finding in dict.fromkeys(findings):
        if finding.level == "warning":
            warn(finding.text)
        elif finding.level == "error":
            errors.append(finding.text)
    if errors:
        raise UserError("\n".join(errors))


def abridged(names: Iterable[object], most: int = 5) -> str:
    listed = list(map(str, names))
    more = f" and {len(listed) - most:,} more" if len(listed) > most else ""
    return ", ".join(listed[:most]) + more


def one_line(text: str) -> str:
    """Put a space for each character that would move the cursor, or cannot be written."""
    return "".join(" " if unicodedata.category(c) in ("Cc", "Cs", "Zl", "Zp") else c for c in text)
