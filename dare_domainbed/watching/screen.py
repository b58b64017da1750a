"""Showing a live sweep: redrawn in a terminal, and as plain text anywhere else."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO

from dare_domainbed.watching import text
from dare_domainbed.watching.overview import SweepStatus

# The second screen is the one that pagers use: leaving it brings back what the user had.
_ENTER_SECOND_SCREEN = "\x1b[?1049h"
_LEAVE_SECOND_SCREEN = "\x1b[?1049l"
# With wrapping off, the terminal cuts a long line itself, however wide its characters are.
_BEGIN_FRAME = "\x1b[?7l\x1b[H"
_END_FRAME = "\x1b[J\x1b[?7h"
_CLEAR_LINE = "\x1b[K"
_USUAL_HEIGHT = 24  # For a terminal that states none.


class Terminal:
    """Draws each status over the one before."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def show(self, sweep: SweepStatus) -> None:
        height = os.get_terminal_size(self._stream.fileno()).lines or _USUAL_HEIGHT
        lines = [f"{_CLEAR_LINE}{line}\n" for line in text.frame(sweep, max(height - 1, 1))]
        print(_BEGIN_FRAME, *lines, _END_FRAME, sep="", end="", file=self._stream, flush=True)


class Pipe:
    """Appends each status that has news. The mere passing of time is none."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._shown: object = None

    def show(self, sweep: SweepStatus) -> None:
        news: list[object] = [sweep.counts]
        for run in sweep.running:
            if run.progress:
                news.append((run.name, run.progress.phase, run.progress.step, run.progress.stalled))
        if news != self._shown:
            print(*text.frame(sweep), "", sep="\n", file=self._stream, flush=True)
        self._shown = news


@contextmanager
def screen(stream: TextIO) -> Iterator[Terminal | Pipe]:
    """Give what shows a status on `stream`. A terminal is left as it was found."""
    if not stream.isatty() or os.environ.get("TERM") == "dumb":
        yield Pipe(stream)
        return
    try:
        print(_ENTER_SECOND_SCREEN, end="", file=stream, flush=True)
        yield Terminal(stream)
    finally:
        print(_LEAVE_SECOND_SCREEN, end="", file=stream, flush=True)
