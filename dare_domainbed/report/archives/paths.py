"""Finding a machine's paths in text, and putting a numbered stand-in in the place of each.

Equal paths get equal stand-ins, and different ones get different stand-ins in the same order. So
jobs that a path told apart still differ, and ties between rows are still broken in the same way.
"""

import getpass
import os
import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import PurePosixPath

REMOVED = "/removed"
_ENDS_A_PATH = r"""\s"'`,;:=|\\()\[\]{}<>"""
_NAME = rf"[^/{_ENDS_A_PATH}]*[^/.{_ENDS_A_PATH}]|\.\.?(?=/)"  # A last dot ends the sentence.
# A slash inside a word, a relative path, a web address or a closing tag starts no path.
_START = r"(?:(?<![\w/.~*)\]}<>-])|(?<=file://)|(?<=\s-\w))"
# A value that is a path to its end, perhaps after `hf:` or an architecture's name.
_VALUE = re.compile(r"(?P<prefix>(?:[\w.-]+[:=])??)(?P<path>(?:~[\w.-]*)?/[^/\n].*|[A-Za-z]:\\.*)")
_QUOTED = re.compile(r""""([^"\n]*)"|'([^'\n]*)'""")


def path_in(value: str) -> str | None:
    """Give the absolute path that a setting's value is, if it is one."""
    match = _VALUE.fullmatch(value)
    return match["path"] if match else None


def quoted_values(text: str) -> list[str]:
    """Give the strings of a spec or of code, less their quotes."""
    return [double or single for double, single in _QUOTED.findall(text)]


def _pattern(values: Iterable[str]) -> re.Pattern[str]:
    """Give the pattern of a path in prose. It has a space only where one of `values` has."""
    unusual = set()
    for value in values:
        path = PurePosixPath(path_in(value) or "")
        for folder in (path, *path.parents):
            if re.search(f"[{_ENDS_A_PATH}]", folder.name):
                unusual.add(str(folder))
    starts = [re.escape(start) for start in sorted(unusual, key=len, reverse=True)]
    starts.append(rf"(?:~[\w.-]*)?/(?:{_NAME})")
    return re.compile(rf"{_START}(?:{'|'.join(starts)})(?:/+(?:{_NAME}))*")


def paths_in_code(line: str) -> list[str]:
    """Give the absolute paths in a line of code."""
    return _pattern(quoted_values(line)).findall(line) if "/" in line else []


def _names_of_the_user() -> set[str]:
    names = {os.path.basename(os.path.expanduser("~"))}
    with suppress(KeyError, OSError):  # A container's user may have no name.
        names.add(getpass.getuser())
    return {name.lower() for name in names if name}


class PathRemover:
    """Takes the paths out of the `values` of settings, and out of some `prose`.

    The paths in `named` keep their last part, which says what network or file a row stands on.
    """

    def __init__(
        self, values: Collection[str], prose: Collection[str], named: Collection[str]
    ) -> None:
        self._pattern = _pattern(values)
        self._named = {path_in(value) for value in named}
        self._user = _names_of_the_user()
        paths: set[str] = set()
        for value in values:
            path = path_in(value)
            paths.update([path] if path else self._pattern.findall(value))
        for text in prose:
            paths.update(self._pattern.findall(text))
        self._digits = len(str(len(paths)))
        self._numbers = {path: number for number, path in enumerate(sorted(paths), 1)}

    def _stand_in(self, path: str) -> str:
        # A job that is still running may have written a path since they were numbered.
        number = self._numbers.setdefault(path, len(self._numbers) + 1)
        stand_in = f"{REMOVED}-{number:0{self._digits}}"
        if path.startswith("~"):
            stand_in = f"~{stand_in}"
        name = re.split(r"[/\\]", path.rstrip("/\\"))[-1]
        if path in self._named and not any(user in name.lower() for user in self._user):
            return f"{stand_in}/{name}"
        return stand_in

    def from_prose(self, text: str) -> str:
        """Give a message, or the text of a file, without its paths."""
        if "/" not in text:
            return text
        return self._pattern.sub(lambda match: self._stand_in(match[0]), text)

    def from_value(self, value: str) -> str:
        """Give a setting's value without its paths."""
        match = _VALUE.fullmatch(value)
        if match:
            return match["prefix"] + self._stand_in(match["path"])
        return self.from_prose(value)
