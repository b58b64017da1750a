"""A CSV file of features, as arrays."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from dare_domainbed.data.columns import REMEDY, Columns, among, giveaways
from dare_domainbed.data.features import FileContents
from dare_domainbed.data.label_sets import is_missing
from dare_domainbed.data.tabular.cells import Numbers, is_number
from dare_domainbed.data.tabular.tables import Table, open_table
from dare_domainbed.errors import UserError
from dare_domainbed.notices import abridged, warn

# Some stored heads were fitted without every column of such a name, so this must not change.
_ROW_NAMES = re.compile(
    r"|#|unnamed: \d+|(.*[ _])?(id|idx|index|path|file(name)?|name)"
    r"|(row|sample|image)[ _]?(id|no|num|number)?"
)
_LIKE_A_MEASURE = re.compile(r"(?!row|sample|image).+[ _]index")


@dataclass(frozen=True)
class Reading:
    """How one file, or each file of one folder, is read."""

    columns: Columns
    to_compare: bool = True
    """Otherwise it is for one model, which needs no second domain and no label in every row."""
    by_name: bool = False
    """Whether to drop every column that is named like an id, as some stored heads did."""
    codes: dict[str, dict[str, int]] = field(default_factory=dict)
    """For each column of text, in lower case, the number of each category met so far."""


def _labels(texts: Sequence[str]) -> np.ndarray:
    """Whole numbers sort as numbers, also if a spreadsheet wrote them as 1.0."""
    whole = {text: re.fullmatch(r"([+-]?\d{1,18})(?:[.,]0*)?", text) for text in set(texts)}
    numbers = {text: int(found[1]) for text, found in whole.items() if found}
    return np.array([numbers[text] for text in texts] if len(numbers) == len(whole) else texts)


def _names_the_rows(
    path: Path, name: str, cells: Sequence[str], y: np.ndarray, domain: np.ndarray
) -> bool:
    """Judge a column that is named like an id by what it holds."""
    filled = np.array([not is_missing(cell) for cell in cells])
    texts, y, domain = np.array(cells)[filled], y[filled], domain[filled]
    may_measure = _LIKE_A_MEASURE.fullmatch(name.casefold())
    values = np.array([float(cell.replace(",", ".")) for cell in texts if is_number(cell)])
    if 2 * len(values) <= len(texts):  # Text, unless it is numbers such as 12%.
        if may_measure and len(texts) and not any(map(str.isalpha, "".join(texts))):
            return False
        if len(set(texts)) >= len(texts) / 10:  # These are too many for categories.
            return True
        values = np.unique(texts, return_inverse=True)[1]
    elif (values != values.round()).any():
        return not may_measure and bool((np.diff(values) > 0).mean() > 0.9)
    if len(values) == len(texts) and any(giveaways(values[:, None], y, domain)):
        return True
    n_values = len(set(zip(texts, domain, strict=True)))
    if may_measure and n_values < len(texts):
        return False
    if not may_measure and n_values in (len(texts), len(np.unique(domain))):
        return True  # It has a value for each row, or one for each domain.
    raise UserError(f"In {path}, the column {name!r} may be an id or a measurement. {REMEDY}.")


def _features(table: Table, places: list[int], reading: Reading) -> tuple[np.ndarray, set[str]]:
    """Give `X`, with NaN for an empty cell and a number for a category, and the columns of text."""
    numbers = Numbers(table, places)
    texts, stated = sorted(numbers.first_text), among(table.columns, reading.columns.features)
    for at, cells in zip(texts, table.cells(texts), strict=True):
        numbers.check_categories(at, cells, stated[at])
        codes = reading.codes.setdefault(table.columns[at], {})
        coded = [codes.setdefault(cell, len(codes)) if cell else np.nan for cell in cells]
        numbers.X[:, places.index(at)] = coded
    return numbers.X, {table.columns[at] for at in texts}


def read_table(path: Path, with_domains: bool, reading: Reading) -> FileContents:
    table = open_table(path, ["label", "domain"] if with_domains else ["label"])
    if not reading.to_compare:
        table, n_lines = table.labelled(), sum(1 for _ in table.rows())
    columns = reading.columns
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
        raise UserError(f"{path} has no labelled rows below its header.")
    cells = dict(zip([*labelling, *like_ids], zip(*texts, strict=True), strict=True))
    y = _labels(cells["label"])
    domain = _labels(cells["domain"]) if "domain" in cells else np.zeros(len(y), int)
    row_names = None
    for at in like_ids:
        if reading.by_name or _names_the_rows(path, names[at], cells[at], y, domain):
            places.remove(at)
            if any(cells[at]):
                warn(f"In {path}, the column {names[at]!r} names the rows, and is no feature.")
                row_names = np.array(cells[at]) if row_names is None else row_names
    if not places:
        raise UserError(f"{path} has no features. Its columns are: {abridged(names, 8)}.")
    if not reading.to_compare:
        if "" in (used := [table.columns[at] for at in places]):
            raise UserError(f"{path} has a feature with no name. Name it in the header.")
        open_table(path, used)  # `predict` finds columns by name, so no two may share one.
        if n_lines > len(y):
            warn(f"In {path}, {n_lines - len(y):,} row(s) have no label, and are passed over.")
    X, text_columns = _features(table, places, reading)
    used, offered = [names[at] for at in places], [names[at] for at in others]
    return FileContents(X, y, domain, used, offered, text_columns, row_names=row_names)
