"""A table of labelled rows as arrays: its labels, its domains and the columns that are features."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd

from dare_domainbed.data.columns import Columns, among
from dare_domainbed.data.doubts import refuse_unless_allowed
from dare_domainbed.data.features import FileContents
from dare_domainbed.data.tabular import roles
from dare_domainbed.data.tabular.cells import as_whole_number, identity
from dare_domainbed.data.tabular.column_choice import ColumnChoice, is_filled
from dare_domainbed.data.tabular.csv_layout import column_key
from dare_domainbed.data.tabular.missing_codes import missing_codes
from dare_domainbed.data.tabular.reading import join_tables, read_table
from dare_domainbed.data.tabular.roles import Role
from dare_domainbed.data.tabular.table import Table, TextColumn
from dare_domainbed.errors import UserError
from dare_domainbed.notices import abridged, warn


@dataclass(frozen=True)
class LabelledTable:
    """A table with the cells that give each row's class and domain."""

    table: Table
    labels: TextColumn
    domains: TextColumn
    other_places: list[int]
    """The columns that may be features."""
    partial_places: frozenset[int] = frozenset()
    """In a folder, the columns that some file lacks."""
    index: dict[str, TextColumn] = field(default_factory=dict)
    """The named levels of a DataFrame's index, which may hold ids."""


def _read(data: Path | pd.DataFrame, columns: Columns, needs_domain: bool) -> Table:
    """Read a table with its labels, its domains and any ids as text."""
    required = {columns.label_name: "--label_column"}
    if needs_domain or columns.domain:
        required[columns.domain_name] = "--domain_column"
    labelling = {column_key(columns.label_name), column_key(columns.domain_name)}
    return read_table(
        data, required, lambda name: name not in labelling and not roles.may_name_the_rows(name)
    )


def _labelled(table: Table, columns: Columns) -> LabelledTable:
    """Find a table's columns of labels and domains."""
    taken = [table.place(columns.label_name)]
    domains = TextColumn(["0"], np.zeros(len(table), int))
    if table.has(columns.domain_name):
        taken.append(table.place(columns.domain_name))
        domains = table.text(taken[1])
    others = [place for place in range(len(table.names)) if place not in taken]
    return LabelledTable(table, table.text(taken[0]), domains, others)


def read_labelled(data: Path | pd.DataFrame, columns: Columns, needs_domain: bool) -> LabelledTable:
    """Read one file or DataFrame. Without a column of domains, it is one domain."""
    if isinstance(data, Path):
        return _labelled(_read(data, columns, needs_domain), columns)
    levels = [name for name in data.index.names if name is not None and name not in data.columns]
    labelling = among(list(map(str, levels)), [columns.label_name, columns.domain_name])
    index = {}
    for level, is_labelling in zip(levels, labelling, strict=True):
        cells = data.index.get_level_values(level)
        if is_labelling:
            data = data.assign(**{str(level): cells})
        elif cells.dtype.kind != "M":  # Days recur in every domain, and are no ids.
            index[str(level)] = TextColumn.of(cells.astype(str).to_numpy(object))
    labelled = _labelled(_read(data, columns, needs_domain), columns)
    labelled.index.update(index)
    return labelled


def read_labelled_folder(folder: Path, files: Sequence[Path], columns: Columns) -> LabelledTable:
    """Read a folder whose files are one domain each."""
    tables = [_read(file, columns, needs_domain=False) for file in files]
    for table in tables:
        if len(set(map(identity, _labelled(table, columns).domains.values))) > 1:
            raise UserError(
                f"{table.source} holds several domains, but each file of a folder is one domain. "
                "Name the file itself, with all rows in it."
            )
    joined = _labelled(join_tables(folder, tables), columns)
    codes = np.repeat(np.arange(len(files)), list(map(len, tables)))
    partial_places = set()
    for place, name in enumerate(joined.table.names):
        if not all(table.has(name) for table in tables):
            partial_places.add(place)
    domains = TextColumn([file.stem for file in files], codes)
    return LabelledTable(
        joined.table, joined.labels, domains, joined.other_places, frozenset(partial_places)
    )


def joined_spellings(column: TextColumn) -> TextColumn:
    """Join the cells that are the same, such as 1.0 and 1, under the shortest that was typed."""
    shortest: dict[str, str] = {}
    for value in sorted(column.values, key=len):
        shortest.setdefault(identity(value), value)
    return column.renamed([shortest[identity(value)] for value in column.values])


def _numbered(column: TextColumn, by_value: bool) -> tuple[np.ndarray, np.ndarray]:
    """Give the names in order, and each row's place there. Whole numbers may sort by value."""
    names = sorted(column.values)
    numbers = {name: as_whole_number(name) for name in names}
    if by_value and None not in numbers.values():
        names.sort(key=lambda name: numbers[name] or 0)
    places = {name: place for place, name in enumerate(names)}
    return np.array(names), np.array([places[name] for name in column.values])[column.codes]


def _category_codes(column: TextColumn) -> tuple[np.ndarray, list[str]]:
    """Give each row's category as a number, or NaN if its cell is empty, and the categories."""
    categories = [value for value in column.values if value]
    is_named = np.array(list(map(bool, column.values)), bool)
    numbers = np.where(is_named, np.cumsum(is_named) - 1.0, np.nan)
    return numbers[column.codes], categories


def feature_columns(
    table: Table, places: Sequence[int], texts: dict[int, TextColumn]
) -> tuple[np.ndarray, dict[int, list[str]]]:
    """Give `X`, and the categories by their place in it. `texts` has the columns of categories."""
    X = table.numbers(places)
    categories = {}
    for target, place in enumerate(places):
        if place in texts:
            X[:, target], categories[target] = _category_codes(texts[place])
    return X, categories


def _blank_missing_codes(contents: FileContents) -> None:
    """Turn each code for a missing value into an empty cell, and note that."""
    for place, name in enumerate(contents.columns):
        if place in contents.categories:
            continue
        column = contents.X[:, place]
        codes = missing_codes(column)
        if codes:
            is_code = np.isin(column, codes)
            column[is_code] = np.nan
            contents.missing_codes[name] = codes
            contents.notes.append(
                f"{abridged(f'{code:.7g}' for code in codes)} lies far outside the other values "
                f"of the column {name!r}, so its {is_code.sum():,} cell(s) count as missing. If it "
                "is a measurement, add --allow extreme-value."
            )


def _usable_rows(labelled: LabelledTable) -> tuple[np.ndarray, list[str]]:
    """Say which rows have a label and a domain, and give a note of the others."""
    is_usable = is_filled(labelled.labels)
    if labelled.table.files is None:  # In a folder, the domain is the file's name.
        is_usable &= is_filled(labelled.domains)
    if not is_usable.any():
        raise UserError(f"{labelled.table.source} has no labelled rows below its header.")
    if is_usable.all():
        return is_usable, []
    note = (
        f"{(~is_usable).sum():,} row(s) have no label or no domain, and are left out. The first "
        f"is {labelled.table.where(int(is_usable.argmin()))}."
    )
    return is_usable, [note]


def rows_with_labels(table: Table, columns: Columns) -> Table:
    """Give the rows that have a label and a domain, and warn of the others."""
    is_usable, notes = _usable_rows(_labelled(table, columns))
    for note in notes:
        warn(f"In {table.source}, {note}")
    return table.take(is_usable)


def _of_rows(column: TextColumn, rows: np.ndarray) -> TextColumn:
    return TextColumn.of(column.cells()[rows])


def table_contents(labelled: LabelledTable, columns: Columns, for_a_model: bool) -> FileContents:
    """Give a table's usable rows and columns, with what is doubtful about the others."""
    is_folder = labelled.table.files is not None
    is_usable, notes = _usable_rows(labelled)
    table = labelled.table.take(is_usable)
    class_names, y = _numbered(joined_spellings(_of_rows(labelled.labels, is_usable)), True)
    domains = _of_rows(labelled.domains, is_usable)
    if not is_folder:  # The domain 3.0 is called 3, as the user would name it in --test_envs.
        domains = domains.renamed(list(map(identity, domains.values)))
    domain_names, domain = _numbered(domains, by_value=not is_folder)

    choice = ColumnChoice(table, y, domain, columns)
    choice.judge_all(labelled.other_places)
    choice.doubt_partial(labelled.partial_places)
    if for_a_model:
        choice.doubt_names(labelled.other_places)
    choice.doubt_numbers()
    if not choice.features:
        refuse_unless_allowed(table.source, choice.doubts, columns.allow)
        reasons = " ".join(note[0].upper() + note[1:] for note in choice.notes())
        listed = abridged(map(table.name, range(len(table.names))), 8)
        raise UserError(f"{table.source} has no features. Its columns are: {listed}. {reasons}")
    for name, level in labelled.index.items():
        choice.ids.setdefault(name, level.codes[is_usable].astype(float))

    texts = {}
    for place, role in choice.features.items():
        if role is Role.CATEGORIES:
            texts[place] = joined_spellings(table.text(place))
    X, categories = feature_columns(table, list(choice.features), texts)
    contents = FileContents(
        X,
        y,
        domain,
        columns=[table.name(place) for place in choice.features],
        all_columns=[table.name(place) for place in labelled.other_places],
        class_names=class_names,
        domain_names=domain_names,
        row_names=choice.row_names(),
        is_table=True,
        categories=categories,
        ids=choice.ids,
        unused=choice.unused,
        doubts=choice.doubts,
        notes=choice.notes() + notes,
    )
    if "extreme-value" not in columns.allow:
        _blank_missing_codes(contents)
    return contents


def numbers_only(labelled: LabelledTable, columns: Columns) -> FileContents:
    """Give a table that must match arrays by the places of its columns, so constant ones stay."""
    table = labelled.table
    table.require_filled(table.place(columns.label_name))
    y, domain = labelled.labels.codes, labelled.domains.codes
    choice = ColumnChoice(table, y, domain, columns)
    choice.judge_all(labelled.other_places)
    choice.doubt_numbers()
    refuse_unless_allowed(table.source, choice.doubts, columns.allow)
    places = sorted([*choice.features, *choice.left_out.get(Role.CONSTANT, [])])
    all_columns = [table.name(place) for place in labelled.other_places]
    used_columns = [table.name(place) for place in places]
    labels = numbers_if_whole(labelled.labels)
    return FileContents(table.numbers(places), labels, domain, used_columns, all_columns)


def numbers_if_whole(column: TextColumn) -> np.ndarray:
    """Give each row's label as an array would hold it: as a number if all are whole, or as text."""
    numbers = list(map(as_whole_number, column.values))
    return np.array(column.values if None in numbers else numbers)[column.codes]
