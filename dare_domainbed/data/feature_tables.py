"""A CSV file of features, as arrays."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dare_domainbed.data.columns import REMEDY, Columns, among, giveaways
from dare_domainbed.data.label_sets import is_missing
from dare_domainbed.data.tables import Table, open_table
from dare_domainbed.errors import UserError
from dare_domainbed.notices import some, warn

# Some stored heads were fitted without every column of such a name, so this must not change.
_ROW_NAMES = re.compile(
    r"|#|unnamed: \d+|(.*[ _])?(id|idx|index|path|file(name)?|name)"
    r"|(row|sample|image)[ _]?(id|no|num|number)?"
)
_LIKE_A_MEASURE = re.compile(r"(?!row|sample|image).+[ _]index")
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
            problem = f"{row[at]!r} in the column {self.table.as_written[at]} is not a number"
            remedy = "Correct it, or leave the column out with --ignore_columns"
            raise self.table.fault(line, f"{problem}. {remedy}") from None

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


def _names_the_rows(
    path: Path, name: str, cells: Sequence[str], y: np.ndarray, domain: np.ndarray
) -> bool:
    """Judge a column that is named like an id by what it holds."""
    filled = [cell.replace(",", ".") for cell in cells if not is_missing(cell)]
    values = np.array([float(cell) for cell in filled if _is_number(cell)])
    may_measure = _LIKE_A_MEASURE.fullmatch(name.casefold())
    if 2 * len(values) <= len(filled):  # Text, unless it is numbers such as 12%.
        return not (may_measure and filled and not any(map(str.isalpha, "".join(filled))))
    if (values != values.round()).any():
        return not may_measure and bool((np.diff(values) > 0).mean() > 0.9)
    if len(values) == len(cells) and any(giveaways(values[:, None], y, domain)):
        return True
    n_values = len(set(zip(cells, domain.tolist(), strict=True)))
    if may_measure and n_values < len(cells):
        return False
    if not may_measure and (n_values >= len(cells) / 10 or n_values == len(np.unique(domain))):
        return True
    raise UserError(f"In {path}, the column {name!r} may be an id or a measurement. {REMEDY}.")


def read_table(path: Path, with_domains: bool, columns: Columns, by_name: bool) -> dict[str, Any]:
    """With `by_name`, drop every column that is named like an id, as some stored heads did."""
    table = open_table(path, ["label", "domain"] if with_domains else ["label"])
    labelling = [name for name in ("label", "domain") if name in table.columns]
    names = [name or f"Unnamed: {at}" for at, name in enumerate(table.as_written)]
    others = [at for at, name in enumerate(table.columns) if name not in labelling]
    ignored, stated = among(names, columns.ignore), among(names, columns.features)
    places = [at for at in others if not ignored[at]]
    like_ids = [at for at in places if _ROW_NAMES.fullmatch(table.columns[at]) and not stated[at]]
    texts = [
        [table.text(line, row, name) for name in labelling] + [row[at].strip() for at in like_ids]
        for line, row in table.rows()
    ]
    if not texts:
        raise UserError(f"{path} has no rows below its header.")
    cells = dict(zip([*labelling, *like_ids], zip(*texts, strict=True), strict=True))
    y = _labels(cells["label"])
    domain = _labels(cells["domain"]) if "domain" in cells else np.zeros(len(y), int)
    arrays: dict[str, Any] = {"y": y, "domain": domain, "offered": [names[at] for at in others]}
    for at in like_ids:
        if by_name or _names_the_rows(path, names[at], cells[at], y, domain):
            places.remove(at)
            if any(cells[at]):
                warn(f"In {path}, the column {names[at]!r} names the rows, and is no feature.")
                arrays.setdefault("row_names", np.array(cells[at]))
    if not places:
        raise UserError(f"{path} has no features. Its columns are: {some(names, 8)}.")
    numbers = _Numbers(table, places)
    arrays["X"] = np.stack([numbers.read(line, row) for line, row in table.rows()])
    numbers.check()
    return arrays | {"columns": [names[at] for at in places]}
