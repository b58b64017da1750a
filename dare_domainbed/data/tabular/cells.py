"""The cells of a table's feature columns: numbers, text categories, or nothing."""

import re
from collections.abc import Sequence

import numpy as np

from dare_domainbed.data.label_sets import is_missing
from dare_domainbed.data.tabular.tables import Table
from dare_domainbed.errors import UserError

_LIKE_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
# With more different values, a column holds ids or free text; or else dates or numbers with units.
_MOST_CATEGORIES, _MOST_STATED, _MOST_LIKE_NUMBERS = 200, 1_000, 20


def is_number(cell: str) -> bool:
    try:
        float(cell.replace(",", "."))
    except ValueError:
        return False
    return True


class Numbers:
    """Some columns as `X`, with NaN for each cell that is no number. Decimals may have a comma."""

    def __init__(self, table: Table, places: Sequence[int]) -> None:
        self.table, self.places = table, places
        self.first_text: dict[int, tuple[int, str]] = {}  # Its line and cell, by column.
        self._first_marked: dict[str, tuple[int, str]] = {}
        self._surely_decimal = {"."} if table.delimiter != ";" else set()
        self.X = np.array([self._read(line, row) for line, row in table.rows()])
        if not len(self.X):
            raise UserError(f"{table.path} has no rows below its header.")
        for mark, (line, cell) in sorted(self._first_marked.items()):
            if len(self._first_marked) > 1 or mark not in self._surely_decimal:
                problem = f"in {cell!r}, {mark!r} may mark decimals or thousands"
                raise table.fault(line, f"{problem}. Save plain numbers with a decimal point")

    def _read(self, line: int, row: Sequence[str]) -> np.ndarray:
        cells = [row[place] for place in self.places]
        joined = "".join(cells)
        try:
            pointed = [cell.replace(",", ".") for cell in cells] if "," in joined else cells
            values = np.array(pointed, np.float64)
        except ValueError:
            for place, cell in zip(self.places, cells, strict=True):
                if not is_number(cell) and not is_missing(cell):
                    self.first_text.setdefault(place, (line, cell))
            return self._read(line, [cell if is_number(cell) else "nan" for cell in row])
        for mark in (mark for mark in ".," if mark in joined):
            if mark not in self._first_marked or mark not in self._surely_decimal:
                marked = [cell.strip() for cell in cells if mark in cell]
                self._first_marked.setdefault(mark, (line, marked[0]))
                if not all(map(_LIKE_THOUSANDS.fullmatch, marked)):
                    self._surely_decimal.add(mark)
        return values

    def not_a_number(self, place: int, rest: str) -> UserError:
        line, cell = self.first_text[place]
        name = self.table.as_written[place]
        return self.table.fault(line, f"{cell!r} in the column {name} is not a number{rest}")

    def check_categories(self, place: int, cells: Sequence[str], is_stated: bool) -> None:
        """Refuse a column with text, unless its values can be taken for categories."""
        values = {cell for cell in cells if not is_missing(cell)}
        remedy = "Correct it, or leave the column out with --ignore_columns"
        most = _MOST_STATED if is_stated else min(_MOST_CATEGORIES, len(cells) // 2)
        if 2 * sum(bool(re.match(r"\W*\d", value)) for value in values) > len(values):
            most = min(most, _MOST_LIKE_NUMBERS)
        if len(values) > most:
            problem = f"its {len(values):,} different values are too many for categories"
            raise self.not_a_number(place, f", and {problem}. {remedy}")
        if not is_stated and any(map(is_number, values)):
            otherwise = "If all of them are categories, name it in --feature_columns"
            raise self.not_a_number(place, f", though other cells are. {remedy}. {otherwise}")
