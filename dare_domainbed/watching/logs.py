"""What may be shown of a run's log, in which DomainBed prints every domain's accuracy."""

import re
from collections.abc import Sequence
from pathlib import Path

from dare_domainbed.watching.readings import tail

_TAIL_BYTES = 262_144  # DomainBed prints a few hundred bytes at each checkpoint.
_STAGE_START = re.compile(r"--- \w{3} \w{3} .* on \S+")  # `cluster.worker` writes this.
_RESUMED = re.compile(r"Going on from the save at step (\d+)\.")
_TABLE_HEADING = re.compile(r"env\d+_\w+ +env\d+_\w+ ")
_TABLE_CELL = re.compile(r"\d\.\d{10}(?!\d)")
_TABLE_ROW = re.compile(r"\s*(?:[-+.\de]+\s+){3}")
_NAMES_AN_ACCURACY = re.compile(r"(?<![a-z])acc(s|uracy|uracies)?(?![a-z])", re.IGNORECASE)
_SCORE = re.compile(r"(?<![\w.])\d*\.\d+|\d+ ?%")
_NAMES_AN_ERROR = re.compile(r"error|exception|not found|no such", re.IGNORECASE)


def printable(text: str) -> str:
    """Put a space for each character that cannot be printed, or that would move the cursor."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else " " for character in text)


def _last_stage(log: Path) -> list[str]:
    """Give the lines since the log's last command began, as far back as its tail goes."""
    lines = []
    for raw in reversed(tail(log, _TAIL_BYTES)):
        lines.append(raw.decode(errors="replace"))
        if _STAGE_START.fullmatch(lines[-1]):
            break
    return lines[::-1]


def shown_lines(log: Path) -> list[str]:
    """Give what the log's last command printed, less blank lines and every accuracy."""
    lines = []
    for raw in _last_stage(log):
        line = printable(raw).rstrip()
        is_a_row = _TABLE_ROW.match(line) or len(_TABLE_CELL.findall(line)) > 1
        if not line or is_a_row or _TABLE_HEADING.match(line):
            continue
        if _NAMES_AN_ACCURACY.search(line):
            line = _SCORE.sub("(hidden)", line)
        lines.append(line)
    return lines


def _last_exception(lines: Sequence[str]) -> str:
    """Give the line that ends the last traceback, less those that Python ignored as it exited."""
    exception = ""
    in_traceback = False
    before = ""
    for line in lines:
        if line.endswith("Traceback (most recent call last):"):
            in_traceback = not before.startswith("Exception ignored")
        elif in_traceback and not line.startswith(" "):
            exception = line
            in_traceback = False
        before = line
    return exception


def last_error(logs: Sequence[Path]) -> str:
    """Give the last error that these logs state, or nothing. The first log is asked first."""
    for log in logs:
        lines = shown_lines(log)
        exception = _last_exception(lines)
        if exception:
            return exception
        for line in reversed(lines):
            if _NAMES_AN_ERROR.search(line):
                return line.strip()
    return ""


def first_step(log: Path) -> int | None:
    """Give the step at which the running attempt began to train, if the log's tail tells."""
    lines = _last_stage(log)
    for line in reversed(lines):
        resumed = _RESUMED.search(line)
        if resumed:
            return int(resumed[1]) + 1
    return 0 if lines and _STAGE_START.fullmatch(lines[0]) else None


def has_resumed(log: Path) -> bool:
    """Say whether any attempt in the log's tail went on from a save."""
    return bool(_RESUMED.search(b"\n".join(tail(log, _TAIL_BYTES)).decode(errors="replace")))
