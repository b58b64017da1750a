"""The one reader of tables: a CSV file through pandas, a DataFrame, or a folder of files."""

import warnings
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from packaging.version import Version

from dare_domainbed.data.features import DATAFRAME
from dare_domainbed.data.tabular.cells import as_number, is_missing
from dare_domainbed.data.tabular.csv_layout import (
    CheckedRows,
    CsvHeader,
    Required,
    column_key,
    find_header,
    require_columns,
)
from dare_domainbed.data.tabular.table import Table, as_text, may_mark_thousands
from dare_domainbed.errors import UserError

# These first cells show which columns hold numbers, and which mark stands before decimals.
_SAMPLE_CELLS = 10_000
_FEWEST_SAMPLE_ROWS = 10
# Any other mark for a missing number is found too, by a slower way.
_USUAL_MARKS = ["", "NA", "N/A", "n/a", "NaN", "nan", "null", "NULL", "None", "?", ".", "#N/A"]
# No number has this character, so with it pandas reads only whole ones.
_NO_DECIMAL_MARK = "\x01"
# The digests that name stored heads need every number rounded correctly. Newer versions do so.
_EXACT = {"float_precision": "round_trip"} if Version(pd.__version__).release < (3, 1) else {}

# Says by a column's name, in lower case, whether its cells may be taken as numbers.
MayBeNumbers = Callable[[str], bool]


def _never(name: str) -> bool:
    return False


def _is_number_or_missing(cell: str) -> bool:
    return as_number(cell) is not None or is_missing(cell)


def _sampled_numbers(header: CsvHeader, may_be_numbers: MayBeNumbers) -> dict[int, list[str]]:
    """Give the first numbers, as typed, of each column that begins with nothing but numbers."""
    n_rows = max(_SAMPLE_CELLS // len(header.names), _FEWEST_SAMPLE_ROWS)
    sample = CheckedRows(header).first_cells(n_rows)
    numbers = {}
    for place, cells in enumerate(zip(*sample, strict=True)):
        if may_be_numbers(column_key(header.names[place])):
            filled = [cell.strip() for cell in cells if as_number(cell) is not None]
            are_numbers = len(filled) == len(cells) or all(map(_is_number_or_missing, cells))
            if filled and are_numbers:
                numbers[place] = filled
    return numbers


def _decimal_mark(delimiter: str, sampled: Collection[list[str]]) -> str:
    """Give the mark that surely stands before decimals in most columns, or "" if there is none."""
    votes: Counter[str] = Counter()
    for cells in sampled:
        for mark in ".,":
            if any(mark in cell and not may_mark_thousands(cell) for cell in cells):
                votes[mark] += 1
    if votes:
        return votes.most_common(1)[0][0]
    # Semicolons come from countries where a point marks thousands.
    return "" if delimiter == ";" else "."


def _parse(rows: CheckedRows, numeric: Collection[int], mark: str, dtype: Any) -> pd.DataFrame:
    """Run pandas' C parser. The `numeric` columns get `dtype`, or else the type that it finds."""
    places = range(len(rows.header.names))
    dtypes: dict[int, Any] = {place: object for place in places if place not in numeric}
    if dtype:
        dtypes.update(dict.fromkeys(numeric, dtype))
    # Skipping spaces slows the parser, and either way gives the same table in the end.
    has_spaces = f"{rows.header.delimiter} " in CheckedRows(rows.header).read()
    return pd.read_csv(
        rows,
        engine="c",
        sep=rows.header.delimiter,
        header=None,
        names=places,
        index_col=False,
        dtype=dtypes,
        decimal=mark or _NO_DECIMAL_MARK,
        skipinitialspace=has_spaces,
        skip_blank_lines=False,
        keep_default_na=False,
        na_values=dict.fromkeys(numeric, _USUAL_MARKS),
        **_EXACT,
    )


def _columns_without_text(header: CsvHeader, numeric: Collection[int], mark: str) -> set[int]:
    """Give those of the `numeric` columns that pandas can read as numbers down to the last row."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", pd.errors.DtypeWarning)
        frame = _parse(CheckedRows(header), numeric, mark, dtype=None)
    return {place for place in numeric if frame[place].dtype.kind in "iuf"}


def _read_file(header: CsvHeader, may_be_numbers: MayBeNumbers) -> Table:
    """Read a file's columns of numbers as floats, and all the others as text."""
    sampled = _sampled_numbers(header, may_be_numbers)
    mark = _decimal_mark(header.delimiter, sampled.values())
    other_marks = set(".,") - {mark}
    numeric = {place for place, cells in sampled.items() if other_marks.isdisjoint("".join(cells))}
    rows = CheckedRows(header)
    try:
        frame = _parse(rows, numeric, mark, np.float64)
    except UserError:
        raise
    except ValueError:  # A column has text further down, so it must be read as text.
        rows = CheckedRows(header)
        frame = _parse(rows, _columns_without_text(header, numeric, mark), mark, np.float64)
    return Table(header.path, header.names, frame, np.array(rows.lines, int), mark, rows.first_gap)


def _read_frame(given: pd.DataFrame, required: Required, may_be_numbers: MayBeNumbers) -> Table:
    """Give a DataFrame as the table that its CSV file would give."""
    names = [str(name).strip() for name in given.columns]
    require_columns(DATAFRAME, names, required)
    columns = {}
    for place, (_, column) in enumerate(given.items()):
        if column.dtype.kind in "iuf" and may_be_numbers(column_key(names[place])):
            columns[place] = pd.Series(column.to_numpy(np.float64, na_value=np.nan))
        else:
            columns[place] = pd.Series(as_text(column), dtype=object)
    return Table(DATAFRAME, names, pd.DataFrame(columns), np.arange(len(given)))


def read_table(
    data: Path | pd.DataFrame, required: Required, may_be_numbers: MayBeNumbers = _never
) -> Table:
    """Read a table that has the `required` columns. By default, every cell stays text."""
    if isinstance(data, Path):
        return _read_file(find_header(data, required), may_be_numbers)
    return _read_frame(data, required, may_be_numbers)


def _keys(table: Table) -> list[tuple[str, int]]:
    """Give each column's name, and how many columns of that name come before it."""
    seen: Counter[str] = Counter()
    keys = []
    for name in map(column_key, table.names):
        keys.append((name, seen[name]))
        seen[name] += 1
    return keys


def _joined_column(tables: Sequence[Table], places: Sequence[int | None]) -> pd.Series:
    """Join one column of several tables. It is empty in the rows of a table that lacks it."""
    parts = []
    for table, place in zip(tables, places, strict=True):
        parts.append(
            pd.Series(np.full(len(table), np.nan)) if place is None else table.frame[place]
        )
    if all(part.dtype == np.float64 for part in parts):
        return pd.Series(np.concatenate(parts))
    return pd.Series(np.concatenate(list(map(as_text, parts))), dtype=object)


def join_tables(folder: Path, tables: Sequence[Table]) -> Table:
    """Put the rows of a folder's files below each other, with their columns matched by name."""
    names: dict[tuple[str, int], str] = {}
    places_by_table = []
    for table in tables:
        keys = _keys(table)
        places_by_table.append({key: place for place, key in enumerate(keys)})
        for key, name in zip(keys, table.names, strict=True):
            names.setdefault(key, name)
    columns = {}
    for target, key in enumerate(names):
        columns[target] = _joined_column(tables, [places.get(key) for places in places_by_table])
    files = np.array([Path(table.source).name for table in tables], object)
    return Table(
        folder,
        list(names.values()),
        pd.DataFrame(columns),
        np.concatenate([table.lines for table in tables]),
        tables[0].decimal_mark,
        files=np.repeat(files, list(map(len, tables))),
    )
