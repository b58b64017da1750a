"""Rows that a fitted model is to label. Their columns are matched to its own by name."""

from collections.abc import Sequence
from pathlib import Path
from unicodedata import normalize

import numpy as np

from dare_domainbed.data.columns import among
from dare_domainbed.data.feature_files import TABLES, read_unlabelled
from dare_domainbed.data.tabular.cells import Numbers
from dare_domainbed.data.tabular.encoding import Encoding
from dare_domainbed.data.tabular.tables import Table, open_table
from dare_domainbed.errors import UserError
from dare_domainbed.notices import abridged, warn

Carried = dict[str, list[str]]  # The cells of the columns that are no features, by name.


def _plain(cell: str) -> str:
    return normalize("NFKC", cell).casefold().rstrip(".")


def _as_known(path: Path, name: str, cells: Sequence[str], known: Sequence[str]) -> list[str]:
    spellings = {_plain(one): one for one in known} | {one: one for one in known}
    cells = [spellings.get(cell) or spellings.get(_plain(cell), cell) for cell in cells]
    if unseen := sorted(set(cells) - set(known)):
        warn(
            f"In {path}, the column {name} has {abridged(map(repr, unseen))}, which no training "
            f"row had. Such a cell counts as none of {abridged(map(repr, known))}."
        )
    return cells


def _encoded(path: Path, X: np.ndarray, texts: list[list[str]], encoding: Encoding) -> np.ndarray:
    if len(huge := np.argwhere(abs(X) >= np.float64(1e15))):
        raise UserError(
            f"In {path}, row {huge[0, 0]} has infinity or a huge value in the column "
            f"{encoding.numbers[huge[0, 1]]}. Correct it."
        )
    if len(gaps := np.setdiff1d(np.flatnonzero(np.isnan(X).any(0)), encoding.marked)):
        warn(
            f"In {path}, there are empty cells in {abridged(encoding.numbers[at] for at in gaps)}, "
            "where the training rows had none. They get the training rows' median."
        )
    columns = zip(encoding.texts, texts, encoding.categories, strict=True)
    return encoding.apply(X, [_as_known(path, *column) for column in columns])


def features_of(table: Table, encoding: Encoding) -> np.ndarray:
    numbers = Numbers(table, table.places(encoding.numbers))
    if numbers.first_text:
        raise numbers.not_a_number(min(numbers.first_text), ". Correct it, or leave it empty")
    return _encoded(table.path, numbers.X, table.cells(table.places(encoding.texts)), encoding)


def read_new_rows(path: Path, encoding: Encoding) -> tuple[np.ndarray, Carried]:
    if path.suffix.lower() in TABLES:
        table = open_table(path, [name.casefold() for name in encoding.columns])
        table.refuse_empty_rows()
        return features_of(table, encoding), table.other_columns(encoding.columns)
    X, carried = read_unlabelled(path)
    if not (n_unnamed := encoding.n_unnamed):
        raise UserError(
            f"{path} does not name its columns, and this model matches them by name. Save a CSV "
            f"file with the header {abridged(encoding.columns, 8)}."
        )
    if X.shape[1] != n_unnamed:
        raise UserError(
            f"{path} has {X.shape[1]:,} columns, but the model's data had {n_unnamed:,}."
        )
    used = among(list(map(str, range(n_unnamed))), encoding.numbers)
    carried |= {str(at): X[:, at].astype(str).tolist() for at in np.flatnonzero(~used)}
    return _encoded(path, X if used.all() else X[:, used], [], encoding), carried
