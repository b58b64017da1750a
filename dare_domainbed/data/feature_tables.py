"""A CSV file of features, as arrays."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from dare_domainbed.data.tables import Table, open_table
from dare_domainbed.errors import UserError
from dare_domainbed.notices import some, warn

# A row's number often gives its label away, so such a column must never become a feature.
_ROW_NAMES = re.compile(
    r"|#|unnamed: \d+|(.*[ _])?(id|idx|index|path|file(name)?|name)"
    r"|(row|sample|image)[ _]?(id|no|num|number)?"
)
_LIKE_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")


class _Numbers:
    """Reads cells with a decimal point or a decimal comma, and keeps track of which it has met."""

    def __init__(self, table: Table, places: Sequence[int]) -> None:
        self.table, self.places = table, places
        self.first: dict[str, tuple[int, str]] = {}
        self.surely_decimal = {"."} if table.delimiter != ";" else set()

    def read(self, line: int, row: Sequence[str]) -> np.ndarray:
        cells = [row[place] for place in self.places]
        joined = "".join(cells)
        for mark in (mark for mark in ".," if mark in joined):
            if mark not in self.first or mark not in self.surely_decimal:
                marked = [cell.strip() for cell in cells if mark in cell]
                self.first.setdefault(mark, (line, marked[0]))
                self.surely_decimal |= (
                    set() if all(map(_LIKE_THOUSANDS.fullmatch, marked)) else {mark}
                )
        if "," in joined:
            cells = [cell.replace(",", ".") for cell in cells]
        try:
            return np.array(cells, np.float64)
        except ValueError:
            at = next(p for p, cell in zip(self.places, cells, strict=True) if not _is_number(cell))
            problem = f"{row[at]!r} in the column {self.table.columns[at]} is not a number"
            raise self.table.fault(line, problem) from None

    def check(self) -> None:
        for mark, (line, cell) in sorted(self.first.items()):
            if len(self.first) > 1 or mark not in self.surely_decimal:
                problem = f"in {cell!r}, {mark!r} may mark decimals or thousands"
                raise self.table.fault(line, f"{problem}. Save plain numbers with a decimal point")


def _is_number(cell: str) -> bool:
    try:
        float(cell)
    except ValueError:
        return False
    return True


def _labels(texts: Sequence[str]) -> np.ndarray:
    """Whole numbers sort as numbers, also if a spreadsheet wrote them as 1.0."""
    whole = {text: re.fullmatch(r"([+-]?\d{1,18})(?:[.,]0*)?", text) for text in set(texts)}
    numbers = {text: int(found[1]) for text, found in whole.items() if found}
    return np.array([numbers[text] for text in texts] if len(numbers) == len(whole) else texts)


def read_table(path: Path, with_domains: bool) -> dict[str, np.ndarray]:
    table = open_table(path, ["label", "domain"] if with_domains else ["label"])
    texts: dict[str, list[str]] = {
        name: [] for name in ("label", "domain") if name in table.columns
    }
    others = [at for at, name in enumerate(table.columns) if name not in texts]
    naming = [at for at in others if _ROW_NAMES.fullmatch(table.columns[at])]
    numbers, rows = _Numbers(table, sorted(set(others) - set(naming))), []
    names: dict[int, list[str]] = {at: [] for at in naming}
    for line, row in table.rows():
        for column, values in texts.items():
            values.append(table.text(line, row, column))
        for at, values in names.items():
            values.append(row[at].strip())
        rows.append(numbers.read(line, row))
    numbers.check()
    if not rows or not numbers.places:
        raise UserError(f"{path} has no features. Its columns are: {some(table.columns, 8)}.")
    arrays = {"X": np.stack(rows), "y": _labels(texts["label"])}
    arrays["columns"] = np.array([table.columns[at] for at in numbers.places])
    arrays.update({"domain": _labels(texts["domain"])} if "domain" in texts else {})
    for at in (at for at in naming if any(names[at])):
        warn(
            f"In {path}, column {at + 1} ({table.columns[at]!r}) names the rows, and is no feature."
        )
        arrays.setdefault("row_names", np.array(names[at]))
    return arrays
