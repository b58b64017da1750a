"""A table of labelled rows as arrays: its labels, its domains and the columns that are features."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd

from dare_domainbed.data.columns import Columns, among
from dare_domainbed.data.doubts import Doubt, refuse_unless_allowed
from dare_domainbed.data.features import LARGEST_VALUE, FileContents
from dare_domainbed.data.tabular import roles
from dare_domainbed.data.tabular.cells import as_whole_number, identity, missing_marks
from dare_domainbed.data.tabular.csv_layout import column_key
from dare_domainbed.data.tabular.missing_codes import missing_codes
from dare_domainbed.data.tabular.reading import join_tables, read_table
from dare_domainbed.data.tabular.roles import Role
from dare_domainbed.data.tabular.table import Table, TextColumn
from dare_domainbed.errors import UserError
from dare_domainbed.notices import abridged, warn

_COLUMNS_NAMED = 50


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


def _is_filled(column: TextColumn) -> np.ndarray:
    """Say for each row whether its cell has a value."""
    marks = missing_marks(column.values)
    return np.array([value not in marks for value in column.values], bool)[column.codes]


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


class _ColumnChoice:
    """Judges each column of a table, and gathers what is to be said of them."""

    def __init__(self, table: Table, y: np.ndarray, domain: np.ndarray, columns: Columns) -> None:
        self.table = table
        self.y = y
        self.domain = domain
        self.columns = columns
        self.features: dict[int, Role] = {}
        self.left_out: dict[Role, list[int]] = {}
        self.ids: dict[str, np.ndarray] = {}
        self.unused: dict[str, np.ndarray] = {}
        self.doubts: list[Doubt] = []

    def judge_all(self, places: Sequence[int]) -> None:
        """Sort these columns into features, those that are left out, and doubtful ones."""
        names = [self.table.name(place) for place in places]
        ignored, stated = among(names, self.columns.ignore), among(names, self.columns.features)
        for place, is_ignored, is_stated in zip(places, ignored, stated, strict=True):
            role = roles.judge(self.table, place, self.y, self.domain, is_stated)
            if role in (Role.ID, Role.FREE_TEXT):  # Ignoring an id does not undo its leak.
                self.ids[self.table.name(place)] = self._id_numbers(place)
            elif isinstance(role, Doubt) or (is_ignored and role.is_feature):
                self.unused[self.table.name(place)] = self._id_numbers(place)
            if is_ignored:
                continue
            if isinstance(role, Doubt):
                self.doubts.append(role)
            elif role.is_feature:
                self.features[place] = role
            elif role is not Role.EMPTY or self.table.names[place]:  # Else it is a stray comma.
                self.left_out.setdefault(role, []).append(place)

    def _id_numbers(self, place: int) -> np.ndarray:
        """Give a number for each row's id, in the ids' own order, and NaN where there is none."""
        if not self.table.has_words(place):
            return self.table.numbers_of(place)
        column = self.table.text(place)
        return np.where(_is_filled(column), column.codes, np.nan)

    def _doubt(self, place: int, text: str) -> None:
        self.doubts.append(Doubt(text, column=self.table.name(place)))
        del self.features[place]

    def doubt_partial(self, places: frozenset[int]) -> None:
        """Doubt the features that some file of a folder lacks."""
        for place in sorted(places & self.features.keys()):
            name = self.table.name(place)
            self._doubt(place, f"only some files have the column {name}. Name it alike in all.")

    def doubt_names(self, places: Sequence[int]) -> None:
        """A model finds its columns by name, so each needs one of its own."""
        counts = pd.Series([column_key(self.table.names[place]) for place in places]).value_counts()
        for place in list(self.features):
            key = column_key(self.table.names[place])
            if not key:
                self._doubt(place, f"column {place} is a feature with no name. Name it.")
            elif counts[key] > 1:
                self._doubt(place, f"there are two columns named {key}. Keep one.")

    def doubt_numbers(self) -> None:
        """Doubt the columns with an unclear decimal mark, or with a value too large."""
        places = [place for place, role in self.features.items() if role is Role.NUMBERS]
        for doubt in self.table.doubts_of_decimals(places):
            self.doubts.append(doubt)
            self.features.pop(self.table.place(doubt.column or ""), None)
        for place in places:
            is_huge = abs(self.table.numbers_of(place)) >= LARGEST_VALUE
            if is_huge.any() and place in self.features:
                self._doubt(
                    place,
                    f"{self.table.where(int(is_huge.argmax()))} has infinity or a huge value in "
                    f"the column {self.table.name(place)}. Correct it.",
                )

    def notes(self) -> list[str]:
        """Name each column that was left out, with its reason."""
        notes = []
        for role, places in self.left_out.items():
            names = abridged([repr(self.table.name(place)) for place in places], _COLUMNS_NAMED)
            of_one, of_several = role.value
            if len(places) == 1:
                notes.append(f"the column {names} {of_one}, and is no feature.")
            else:
                notes.append(f"the columns {names} {of_several}, and are no features.")
            if role in (Role.ID, Role.FREE_TEXT):
                notes[-1] += " --feature_columns keeps a real feature."
        return notes

    def row_names(self) -> np.ndarray | None:
        """Give the cells of the first column that names the rows, if there is one."""
        places = self.left_out.get(Role.ID, [])
        named = [place for place in places if roles.may_name_the_rows(self.table.name(place))]
        return self.table.typed(named[0]).astype(str) if named else None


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
    is_usable = _is_filled(labelled.labels)
    if labelled.table.files is None:  # In a folder, the domain is the file's name.
        is_usable &= _is_filled(labelled.domains)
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

    choice = _ColumnChoice(table, y, domain, columns)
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
    choice = _ColumnChoice(table, y, domain, columns)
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
