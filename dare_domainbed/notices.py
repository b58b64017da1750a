"""The one way to tell the user something that is neither a result nor an error."""

import contextlib
import os
import sys
import traceback
import unicodedata
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Literal

from dare_domainbed.errors import UserError
from dare_domainbed.patching import swapped

# Controls, surrogates, and the separators of lines and of paragraphs.
_UNPRINTABLE_CATEGORIES = ("Cc", "Cs", "Zl", "Zp")


def is_ours(file: str) -> bool:
    """Say whether a file of code belongs to this package, at whose top this module must lie."""
    return file.startswith(os.path.dirname(__file__))


def _warn_the_caller(text: str) -> None:
    """Give a Python warning that points at the first line outside this package."""
    level = 1
    for frame, _ in traceback.walk_stack(sys._getframe()):
        # Our functions' decorators put frames of contextlib between the caller and us.
        if not is_ours(frame.f_code.co_filename) and frame.f_globals is not vars(contextlib):
            break
        level += 1
    warnings.warn(text, stacklevel=level)


_listeners: list[Callable[[str], None]] = [_warn_the_caller]


def warn(text: str) -> None:
    """Give a Python warning; in a command, a line on stderr; in a report, a part of it too."""
    _listeners[-1](text)


def suggest(text: str) -> None:
    """Print a line of progress or advice on stderr."""
    print(text, file=sys.stderr)


@contextmanager
def _listening(listener: Callable[[str], None]) -> Iterator[None]:
    """Send the warnings of the block to `listener` alone."""
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.pop()


@contextmanager
def plain_warnings() -> Iterator[None]:
    """Print each warning once, as one line with no file name or source. Libraries' too."""

    @cache
    def show(text: str) -> None:
        suggest(f"warning: {text}")

    def show_python_warning(message: Warning | str, *_: object) -> None:
        show(str(message))

    with _listening(show), swapped(warnings, "showwarning", show_python_warning):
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
    """Give each warning once, and then raise all errors as one."""
    errors = []
    for finding in dict.fromkeys(findings):
        if finding.level == "warning":
            warn(finding.text)
        elif finding.level == "error":
            errors.append(finding.text)
    if errors:
        raise UserError("\n".join(errors))


def abridged(names: Iterable[object], most: int = 5) -> str:
    """List the first few names with commas between, and count the rest."""
    listed = [str(name) for name in names]
    text = ", ".join(listed[:most])
    if len(listed) > most:
        text += f" and {len(listed) - most:,} more"
    return text


def one_line(text: str) -> str:
    """Put a space for each character that would move the cursor, or cannot be written."""
    characters = list(text)
    for place, character in enumerate(text):
        if unicodedata.category(character) in _UNPRINTABLE_CATEGORIES:
            characters[place] = " "
    return "".join(characters)
