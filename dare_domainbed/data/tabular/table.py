"""A table in memory, whether it came from a CSV file or from a DataFrame."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

from dare_domainbed.data.doubts import Doubt
from dare_domainbed.data.tabular.cells import as_number, is_missing
from dare_domainbed.data.tabular.csv_layout import column_key
from dare_domainbed.errors import UserError

_LIKE_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")


def may_mark_thousands(cell: str) -> bool:
    """Say whether the point or the comma of a number such as 1,234 could be read both ways."""
    return bool(_LIKE_THOUSANDS.fullmatch(cell))


def as_text(column: pd.Series) -> np.ndarray:
    """Give a DataFrame's column as the cells that `to_csv` would write."""
    cells = column.astype(str).to_numpy(dtype=object, copy=True)
    cells[column.isna().to_numpy()] = ""
    return cells


@dataclass(frozen=True)
class TextColumn:
    """A column's different cells, in the order of their first rows, and each row's place there."""

    values: list[str]
    codes: np.ndarray

    @classmethod
    def of(cls, cells: np.ndarray) -> "TextColumn":
        codes, values = pd.factorize(cells)
        return cls(values.tolist(), codes)

    def renamed(self, names: Sequence[str]) -> "TextColumn":
        """Give each value a new name. Values that get the same one are joined."""
        joined = self.of(np.array(names, object))
        return TextColumn(joined.values, joined.codes[self.codes])

    def cells(self) -> np.ndarray:
        return np.array(self.values, object)[self.codes]

    def counts(self) -> np.ndarray:
        """Give the number of rows of each value."""
        return np.bincount(self.codes, minlength=len(self.values))

    def first_row(self, value: int) -> int:
        return int((self.codes == value).argmax())

    @cached_property
    def numbers(self) -> np.ndarray:
        """Each value's number, or NaN if it has none."""
        return np.array(list(map(as_number, self.values)), np.float64)

    @cached_property
    def words(self) -> list[int]:
        """The places of the values that are neither numbers nor marks for a missing one."""
        others = np.flatnonzero(np.isnan(self.numbers)).tolist()
        return [place for place in others if not is_missing(self.values[place])]


@dataclass(frozen=True)
class Table:
    """Rows under a header. Columns are known by their places, since names may repeat."""

    source: Path | str
    """Its file or its folder, or else what messages call it."""
    names: list[str]
    frame: pd.DataFrame
    """Each column holds float64 with NaN for an empty cell, or text as it was typed."""
    lines: np.ndarray
    """Each row's line in its file, or its number in a DataFrame."""
    decimal_mark: str = "."
    """The mark that surely stands before decimals, or "" if neither is sure."""
    first_gap: int | None = None
    """The first line of empty cells among the rows. It is no row of `frame`."""
    files: np.ndarray | None = None
    """Each row's file, if the table joins several."""

    def __len__(self) -> int:
        return len(self.lines)

    @cached_property
    def _places(self) -> dict[str, int]:
        places: dict[str, int] = {}
        for place, name in enumerate(self.names):
            places.setdefault(column_key(name), place)
        return places

    @cached_property
    def _columns(self) -> list[np.ndarray]:
        return [column.to_numpy() for _, column in self.frame.items()]

    @cached_property
    def _is_float(self) -> list[bool]:
        return [column.dtype == np.float64 for column in self._columns]

    @cached_property
    def _texts(self) -> dict[int, TextColumn]:
        return {}

    def has(self, name: str) -> bool:
        return column_key(name) in self._places

    def place(self, name: str) -> int:
        """Give the place of a column that the table has, whatever the case of its name."""
        return self._places[column_key(name)]

    def name(self, place: int) -> str:
        """Give a column's name. One that has none is called as pandas calls it."""
        return self.names[place] or f"Unnamed: {place}"

    def take(self, rows: np.ndarray) -> "Table":
        """Give the rows for which `rows` is true."""
        if rows.all():
            return self
        files = None if self.files is None else self.files[rows]
        return replace(self, frame=self.frame[rows], lines=self.lines[rows], files=files)

    def where(self, row: int) -> str:
        """Say where the user finds a row."""
        if self.files is not None:
            return f"line {self.lines[row]} of {self.files[row]}"
        return f"{'line' if isinstance(self.source, Path) else 'row'} {self.lines[row]}"

    def fault(self, row: int, problem: str) -> UserError:
        return UserError(f"{self.source}, {self.where(row)}: {problem}.")

    def typed(self, place: int) -> np.ndarray:
        """Give a column's cells as they were typed, less the spaces around them."""
        cells = self.frame[place]
        column = TextColumn.of(as_text(cells) if self._is_float[place] else cells.to_numpy(object))
        return np.array([value.strip() for value in column.values], object)[column.codes]

    def text(self, place: int) -> TextColumn:
        """Give a column as text, in one Unicode form."""
        if place not in self._texts:
            column = TextColumn.of(self.typed(place))
            normal = [unicodedata.normalize("NFC", value) for value in column.values]
            self._texts[place] = column.renamed(normal)
        return self._texts[place]

    def require_filled(self, place: int) -> None:
        """Refuse a column that has an empty cell."""
        column = self.text(place)
        if "" in column.values:
            problem = f"its {column_key(self.name(place))} is empty. Fill it in, or remove the line"
            raise self.fault(column.first_row(column.values.index("")), problem)

    def has_words(self, place: int) -> bool:
        """Say whether a column has a cell that is neither a number nor missing."""
        return not self._is_float[place] and bool(self.text(place).words)

    def first_word(self, place: int) -> str:
        """Name the first cell of a column that is not a number, for a message."""
        column = self.text(place)
        value = column.words[0]
        return (
            f"{self.where(column.first_row(value))}: {column.values[value]!r} in the column "
            f"{self.name(place)} is not a number"
        )

    def numbers_of(self, place: int) -> np.ndarray:
        """Give a column as float64, with NaN for each cell that is no number. Do not change it."""
        if self._is_float[place]:
            return self._columns[place]
        column = self.text(place)
        return column.numbers[column.codes]

    def numbers(self, places: Sequence[int]) -> np.ndarray:
        """Give these columns of numbers side by side."""
        X = np.empty((len(self), len(places)), order="F")
        for target, place in enumerate(places):
            X[:, target] = self.numbers_of(place)
        return X

    def _marked_numbers(self, places: Sequence[int], mark: str) -> dict[int, list[int]]:
        """Give, for each column of text, the places of its values that are numbers with `mark`."""
        marked = {}
        for place in places:
            if self._is_float[place]:
                continue
            column = self.text(place)
            numbers = np.flatnonzero(~np.isnan(column.numbers)).tolist()
            values = [value for value in numbers if mark in column.values[value]]
            if values:
                marked[place] = values
        return marked

    def _has_fractions(self, places: Sequence[int]) -> bool:
        X = self.numbers([place for place in places if self._is_float[place]])
        return bool((np.floor(X) < X).any())

    def doubts_of_decimals(self, places: Sequence[int]) -> list[Doubt]:
        """Name the columns of numbers in which a point or a comma may mark thousands."""
        marked = {mark: self._marked_numbers(places, mark) for mark in ".,"}
        doubts = []
        for mark, other_mark in (".,", ",."):
            if mark == self.decimal_mark or not marked[mark]:
                continue
            both_occur = bool(marked[other_mark]) or self._has_fractions(places)
            is_sure = False
            for place, values in marked[mark].items():
                cells = self.text(place).values
                is_sure = is_sure or not all(may_mark_thousands(cells[value]) for value in values)
            if is_sure and not both_occur:
                continue
            for place, values in marked[mark].items():
                column = self.text(place)
                text = (
                    f"{self.where(column.first_row(values[0]))}: in {column.values[values[0]]!r} "
                    f"of the column {self.name(place)}, {mark!r} may mark decimals or thousands. "
                    "Save plain numbers with a decimal point."
                )
                doubts.append(Doubt(text, column=self.name(place)))
        return doubts
