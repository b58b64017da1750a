"""Where a report goes and in which format. No file is replaced that is not itself a report.

A bare LaTeX table of ours looks just like one that its user typed, and a report that was edited
holds its user's work. So a report is known by its checksum, which is kept when it is written.
"""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

from dare_domainbed.errors import UserError, unknown_name
from dare_domainbed.files import atomic_path, cache_folder, file_digest, require_new_file
from dare_domainbed.report.render.document import Document
from dare_domainbed.report.render.formats import FORMATS, SUFFIXES, is_data_report
from dare_domainbed.report.render.plot import PLOT_FORMATS, figure_bytes

Place = str | os.PathLike
# Enough for the header of a CSV report, and for the first keys of a JSON one.
_START_BYTES = 4096
# A job's own files, which may rightly be empty.
_JOB_FILES = ("done", "out.txt", "err.txt", "results.jsonl")


def _receipt(digest: str) -> Path:
    """Give the empty file whose existence says that a report with this checksum was written."""
    return cache_folder() / "reports" / digest


def _may_replace(file: Path) -> bool:
    """Say whether an existing file is a report of ours, or has nothing in it to lose."""
    with file.open("rb") as opened:
        start = opened.read(_START_BYTES)
    if not start:
        return file.name not in _JOB_FILES
    if is_data_report(start.decode(errors="replace")):
        return True
    with suppress(OSError):
        return _receipt(file_digest(file)).exists()
    return False


class ReportFile:
    """A file to write a report or a figure to. A bad one is refused before the work."""

    def __init__(self, place: Place) -> None:
        self.path = Path(place).expanduser()
        if self.path.is_dir():
            raise UserError(f"{self.path} is a folder. Give a file's name.")
        self._is_stream = self.path.exists() and not self.path.is_file()
        self.target = Path(os.path.realpath(self.path))  # A link stays a link.
        self._is_new = not self.path.exists()
        if self._is_new:
            require_new_file(self.target if self.path.is_symlink() else self.path)
        elif not self._is_stream:
            self._require_replaceable()

    def _require_replaceable(self) -> None:
        if not _may_replace(self.target):
            raise UserError(
                f"{self.path} exists, and will not be overwritten: it is no report of ours, or it "
                "has been edited. Remove it, or choose another name."
            )

    def write(self, content: bytes) -> None:
        """Write the file, unless another has taken its name since it was checked."""
        if self._is_stream:  # A device or a pipe must not be replaced.
            self.path.write_bytes(content)
            return
        replaces = not self._is_new and self.target.exists()
        with atomic_path(self.target, overwrite=replaces) as temporary:
            temporary.write_bytes(content)
            if replaces:
                self._require_replaceable()
            with suppress(OSError):  # The cache never fails a command.
                receipt = _receipt(hashlib.sha256(content).hexdigest())
                receipt.parent.mkdir(parents=True, exist_ok=True)
                receipt.touch()


class Destination:
    """The flags `--format`, `--output` and `--plot`, checked before the report is made."""

    def __init__(self, style: str | None, output: Place | None, plot: Place | None) -> None:
        if style is not None and style not in FORMATS:
            raise unknown_name("format", style, FORMATS)
        self.plot_format = Path(plot or "").suffix.lower().removeprefix(".")
        if plot and self.plot_format not in PLOT_FORMATS:
            raise UserError(f"--plot {plot} must end in .pdf, .png or .svg.")
        self.style = style or SUFFIXES.get(Path(output or "").suffix.lower(), "text")
        self.output = ReportFile(output) if output else None
        self.plot = ReportFile(plot) if plot else None
        if self.output and self.plot and self.output.target == self.plot.target:
            raise UserError(f"--output and --plot both name {plot}. Give each its own file.")

    def write(self, document: Document) -> None:
        """Write the report and the figure, where they were asked for."""
        if self.output:
            self.output.write(FORMATS[self.style](document).encode("utf-8", "backslashreplace"))
        if self.plot:
            if not document.panels:
                raise UserError("Every cell is empty, so there is nothing to plot.")
            self.plot.write(figure_bytes(document.panels, self.plot_format))
