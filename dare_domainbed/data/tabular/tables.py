"""CSV files as spreadsheets and scripts save them."""

import csv
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from unicodedata import normalize

from dare_domainbed.errors import UserError
from dare_domainbed.notices import abridged

MAX_BYTES = 16 << 30
_DELIMITERS = ",;\t|"
_LINES_ABOVE_HEADER = 20
_FROM_R = "In R, save it with write.csv(table, file, row.names = FALSE), not write.table"


def _rows(path: Path, delimiter: str, with_blank: bool = False) -> Iterator[tuple[int, list[str]]]:
    """Give each row, with the number of its line."""
    with path.open(encoding="utf-8-sig", newline="") as file:
        reader = csv.reader(file, delimiter=delimiter, skipinitialspace=True)
        try:
            for row in reader:
                if with_blank or any(map(str.strip, row)):
                    yield reader.line_num, row
        except UnicodeDecodeError as error:
            raise UserError(f"{path} is not UTF-8. Save it as 'CSV UTF-8'.") from error
        except csv.Error as error:
            if reader.line_num > _LINES_ABOVE_HEADER:  # Above that, it is the wrong delimiter.
                raise UserError(f"{path}, line {reader.line_num}: {error}.") from error


@dataclass(frozen=True)
class Table:
    """A file whose header has been found. `columns` are in lower case."""

    path: Path
    delimiter: str
    header_line: int
    columns: list[str]
    as_written: list[str]
    only_with: str = ""
    """If this names a column, lines that leave it empty are passed over."""

    def rows(self) -> Iterator[tuple[int, list[str]]]:
        named = max(at for at, name in enumerate(self.columns) if name) + 1
        for line, row in _rows(self.path, self.delimiter):
            if line <= self.header_line:
                continue
            if len(row) < named or any(map(str.strip, row[len(self.columns) :])):
                problem = f"it has {len(row)} cells, but the header has {named}"
                if len(row) == named + 1:
                    problem += f". If the first names the row, add it to the header. {_FROM_R}"
                raise self.fault(line, problem)
            if not self.only_with or row[self.columns.index(self.only_with)].strip():
                yield line, row + [""] * (len(self.columns) - len(row))

    def refuse_empty_rows(self) -> None:
        """A line of empty cells may be a row or a gap, which changes the later rows' numbers."""
        empty = 0
        for line, row in _rows(self.path, self.delimiter, with_blank=True):
            if any(map(str.strip, row)):
                if empty:
                    raise self.fault(
                        empty, "all its cells are empty. Remove it, or write NA in one"
                    )
            elif line > self.header_line and max(len(row), 1) >= len(self.columns):
                empty = empty or line

    def labelled(self) -> "Table":
        return replace(self, only_with="label")

    def places(self, names: Sequence[str]) -> list[int]:
        place_of = {name: at for at, name in enumerate(self.columns)}
        return [place_of[name.casefold()] for name in names]

    def cells(self, places: Sequence[int]) -> list[list[str]]:
        """Give each of these columns, whole."""
        rows = ([row[at].strip() for at in places] for _, row in (self.rows() if places else ()))
        return [[normalize("NFC", cell) for cell in column] for column in zip(*rows, strict=True)]

    def other_columns(self, used: Sequence[str]) -> dict[str, list[str]]:
        """Give the cells of the rest by name, less those with no name and no content."""
        places, others = sorted(set(range(len(self.columns))) - set(self.places(used))), {}
        for at, cells in zip(places, self.cells(places), strict=False):
            name = "domain" if self.columns[at] == "domain" else self.as_written[at]
            if name or any(cells):
                others[name if name and name not in others else f"Unnamed: {at}"] = cells
        for line, row in self.rows() if not all(others.get("domain", ())) else ():
            self.text(line, row, "domain")  # It names the line whose domain is empty.
        return others

    def text(self, line: int, row: Sequence[str], column: str) -> str:
        if not (value := row[self.columns.index(column)].strip()):
            raise self.fault(line, f"its {column} is empty. Fill it in, or remove the line")
        return value if column == "path" else normalize("NFC", value)

    def fault(self, line: int, problem: str) -> UserError:
        return UserError(f"{self.path}, line {line}: {problem}.")


def open_table(path: Path, required: Sequence[str]) -> Table:
    """The header is the first line that has the `required` columns, whatever separates them."""
    if path.stat().st_size > MAX_BYTES:
        raise UserError(f"{path} is larger than the limit of {MAX_BYTES >> 30} GB for a CSV file.")
    widest: list[str] = []
    lacking = required
    for delimiter in _DELIMITERS:
        for at, (line, row) in enumerate(islice(_rows(path, delimiter), _LINES_ABOVE_HEADER)):
            columns = [cell.strip().casefold() for cell in row]
            counts = Counter(columns)
            if not (lacking := min(lacking, [n for n in required if not counts[n]], key=len)):
                if twice := [name for name in required if counts[name] > 1]:
                    raise UserError(f"{path} has two columns named {twice[0]}. Keep one.")
                return Table(path, delimiter, line, columns, [cell.strip() for cell in row])
            widest = widest if at else max(widest, row, key=len)
    spaced = next(_rows(path, " "), (0, []))[1]
    if set(required) <= {cell.casefold() for cell in spaced}:
        raise UserError(f"{path} has spaces between its cells. Use commas. {_FROM_R}.")
    raise UserError(
        f"{path} has no header with the columns {abridged(lacking, 8)}. Its first line has: "
        f"{abridged(map(ascii, widest), 8) or 'nothing'}. Begin the file with a line that names "
        "every column, those among them, with commas between."
    )
