"""The step before pandas: finding a CSV file's header and delimiter, and checking its rows.

Alone, pandas would take a title for the header, fill up short rows, and shift every column of rows
that end in a comma.
"""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

import numpy as np

from dare_domainbed.errors import UserError
from dare_domainbed.notices import abridged

MAX_BYTES = 16 << 30
_DELIMITERS = ",;\t|"
_LINES_ABOVE_HEADER = 20
_COLUMNS_LISTED = 60
_BLOCK = 1 << 16  # Characters that are checked at once.
_FROM_R = "In R, save it with write.csv(table, file, row.names = FALSE), not write.table"

# The columns that a table must have, each with the flag that names another in its place, or "".
Required = Mapping[str, str]


@dataclass(frozen=True)
class CsvHeader:
    """Where a CSV file's header is, and the names in it."""

    path: Path
    delimiter: str
    line: int
    names: list[str]


def column_key(name: str) -> str:
    """Give the form in which the names of columns are compared."""
    return name.strip().casefold()


@contextmanager
def _opened(path: Path) -> Iterator[io.TextIOWrapper]:
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            yield file
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8. Save it as 'CSV UTF-8'.") from error


def _first_rows(path: Path, delimiter: str) -> list[CsvHeader]:
    """Give the first rows that are not blank, as this delimiter would divide them."""
    rows = []
    with _opened(path) as file:
        reader = csv.reader(file, delimiter=delimiter, skipinitialspace=True)
        try:
            for cells in reader:
                names = [cell.strip() for cell in cells]
                if any(names):
                    rows.append(CsvHeader(path, delimiter, reader.line_num, names))
                if len(rows) == _LINES_ABOVE_HEADER:
                    break
        except csv.Error:  # With the wrong delimiter, a whole line is one overlong cell.
            pass
    return rows


def _lacking(names: Sequence[str], required: Required) -> list[str]:
    keys = set(map(column_key, names))
    return [name for name in required if column_key(name) not in keys]


def require_columns(place: object, names: Sequence[str], required: Required) -> None:
    """Refuse a header that lacks a required column, or has one twice."""
    lacking = _lacking(names, required)
    if lacking:
        listed = abridged(map(repr, filter(None, names)), _COLUMNS_LISTED) or "nothing"
        flags = [f"{required[name]} NAME" for name in lacking if required[name]]
        is_a_file = isinstance(place, Path)
        problem = "no header with the columns" if is_a_file and not flags else "no column"
        message = f"{place} has {problem} {abridged(lacking, 8)}. It has: {listed}."
        if flags:
            message += f" Name your own with {' and '.join(flags)}."
        if is_a_file:
            message += " Is there no header? Begin the file with a line that names every column."
        raise UserError(message)
    counts = Counter(map(column_key, names))
    for name in required:
        if counts[column_key(name)] > 1:
            raise UserError(f"{place} has two columns named {name}. Keep one.")


def _likeliest_header(candidates: Sequence[list[CsvHeader]], required: Required) -> list[str]:
    """Give the names to show when no row has all the required ones."""
    best_names: list[str] = []
    best_score = (0, 0, 0)
    for rows in candidates:
        widths = Counter(len(row.names) for row in rows)
        for row in rows:
            n_found = len(required) - len(_lacking(row.names, required))
            n_filled = sum(map(bool, row.names))
            # A header is as wide as the rows below it, and a title fills only one cell.
            n_as_wide = widths[len(row.names)] if n_filled > 1 else 0
            score = (n_found, n_as_wide, len(row.names))
            if score > best_score:
                best_names, best_score = row.names, score
    return best_names


def find_header(path: Path, required: Required) -> CsvHeader:
    """Find the first line that has the `required` columns, whatever separates them."""
    if path.stat().st_size > MAX_BYTES:
        raise UserError(f"{path} is larger than the limit of {MAX_BYTES >> 30} GB for a CSV file.")
    candidates = []
    for delimiter in _DELIMITERS:
        candidates.append(_first_rows(path, delimiter))
        for row in candidates[-1]:
            if not _lacking(row.names, required):
                require_columns(path, row.names, required)
                return row
    spaced = _first_rows(path, " ")
    if spaced and not _lacking(spaced[0].names, required):
        raise UserError(f"{path} has spaces between its cells. Use commas. {_FROM_R}.")
    require_columns(path, _likeliest_header(candidates, required), required)
    raise AssertionError("A row with every required column would have been the header.")


def _lines_of(block: str) -> Iterator[str]:
    return io.StringIO(block, newline="")


def _count_plain_rows(block: str, header: CsvHeader) -> int:
    """Count a block's lines if each is plainly one row as wide as the header, or else give 0.

    Most blocks are so, and counting their delimiters is many times as fast as parsing them.
    """
    if '"' in block or "\0" in block or not block.endswith("\n"):
        return 0
    characters = np.frombuffer(block.encode(), np.uint8)
    ends = np.flatnonzero(characters == ord("\n"))
    if "\r" in block:  # Alone, it ends a line too.
        n_returns = np.count_nonzero(characters == ord("\r"))
        if n_returns != np.count_nonzero(characters[ends - 1] == ord("\r")):
            return 0
    starts = np.append(0, ends[:-1] + 1)
    firsts = characters[starts]
    may_be_blank = (firsts <= ord(" ")) | (firsts > ord("~")) | (firsts == ord(header.delimiter))
    is_delimiter = (characters == ord(header.delimiter)).view(np.uint8)
    n_delimiters = np.add.reduceat(is_delimiter, starts, dtype=np.uint32)
    if may_be_blank.any() or (n_delimiters != len(header.names) - 1).any():
        return 0
    return len(ends)


class CheckedRows(io.TextIOBase):
    """The rows below a header as a text file for pandas, each exactly as wide as the header.

    Blank rows are dropped, and ragged ones refused. Once it has been read, `lines` has the number
    of each row's line.
    """

    def __init__(self, header: CsvHeader) -> None:
        self.header = header
        self.lines: list[int] = []
        self.first_gap: int | None = None
        """The first line of empty cells that stands above a row."""
        self._last_named = max(place for place, name in enumerate(header.names) if name)
        self._empty_line: int | None = None
        self._line = header.line  # The last one that was read.
        self._blocks = self._checked_blocks()

    def read(self, size: int | None = -1) -> str:
        """Give the next block of whole rows, whatever its size, or "" at the end."""
        return next(self._blocks, "")

    def first_cells(self, n_rows: int) -> list[list[str]]:
        """Give the cells of the first rows."""
        lines = chain.from_iterable(map(_lines_of, self._blocks))
        reader = csv.reader(lines, delimiter=self.header.delimiter, skipinitialspace=True)
        return list(islice(reader, n_rows))

    def _fault(self, line: int, problem: str) -> UserError:
        return UserError(f"{self.header.path}, line {line}: {problem}.")

    def _rewritten(self, cells: list[str], line: int) -> str:
        """Write a row as wide as the header, with no space before a quote, or refuse it."""
        width, n_named = len(self.header.names), self._last_named + 1
        if len(cells) < n_named or any(map(str.strip, cells[width:])):
            problem = f"it has {len(cells)} cells, but the header has {n_named}"
            if len(cells) == n_named + 1:
                problem += f". If the first names the row, add it to the header. {_FROM_R}"
            raise self._fault(line, problem)
        text = io.StringIO()
        writer = csv.writer(text, delimiter=self.header.delimiter)
        writer.writerow(cells[:width] + [""] * (width - len(cells)))
        return text.getvalue()

    def _checked_blocks(self) -> Iterator[str]:
        with _opened(self.header.path) as file:
            for _ in range(self.header.line):
                file.readline()
            while True:
                block = file.read(_BLOCK) + file.readline()
                if not block:
                    return
                n_plain = _count_plain_rows(block, self.header)
                if n_plain:
                    self.lines += range(self._line + 1, self._line + 1 + n_plain)
                    self._line += n_plain
                    self.first_gap = self._empty_line
                else:
                    block = "".join(self._checked_rows(_lines_of(block), file))
                if block:
                    yield block

    def _checked_rows(self, lines: Iterator[str], rest_of_file: Iterator[str]) -> Iterator[str]:
        """Check a block row by row. A quoted cell may go on beyond it, in the rest of the file."""
        delimiter, width = self.header.delimiter, len(self.header.names)
        has_no_cell = re.compile(rf"[\s{re.escape(delimiter)}]*").fullmatch
        for text in lines:
            self._line += 1
            if "\0" in text:
                raise self._fault(self._line, "it has a zero byte. Save the file as 'CSV UTF-8'")
            if '"' in text or text.count(delimiter) != width - 1 or has_no_cell(text):
                cells, taken = self._parsed(text, chain(lines, rest_of_file), self._line)
                self._line += len(taken) - 1
                if not any(map(str.strip, cells)):
                    if max(len(cells), 1) >= width and self._empty_line is None:
                        self._empty_line = self._line
                    continue
                text = "".join(taken)
                if len(cells) != width or ' "' in text:
                    text = self._rewritten(cells, self._line)
            self.first_gap = self._empty_line
            self.lines.append(self._line)
            yield text[:-1] + "\n" if text.endswith("\r") else text

    def _parsed(
        self, first: str, remaining: Iterator[str], line: int
    ) -> tuple[list[str], list[str]]:
        """Give the cells of the row that starts with `first`, and the lines that it takes."""
        taken = [first]

        def lines() -> Iterator[str]:
            yield first
            for text in remaining:
                taken.append(text)
                yield text
            raise self._fault(line, "a quotation mark opens a cell, and none closes it")

        reader = csv.reader(lines(), delimiter=self.header.delimiter, skipinitialspace=True)
        try:
            return next(reader), taken
        except csv.Error as error:
            raise self._fault(line, str(error)) from error
