"""Choosing which columns of a table are features, and saying why the others are not."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from dare_domainbed.data.columns import Columns, among
from dare_domainbed.data.doubts import Doubt
from dare_domainbed.data.features import LARGEST_VALUE
from dare_domainbed.data.tabular import roles
from dare_domainbed.data.tabular.cells import missing_marks
from dare_domainbed.data.tabular.csv_layout import column_key
from dare_domainbed.data.tabular.roles import Role
from dare_domainbed.data.tabular.table import Table, TextColumn
from dare_domainbed.notices import abridged

_COLUMNS_NAMED = 50


def is_filled(column: TextColumn) -> np.ndarray:
    """Say for each row whether its cell has a value."""
    marks = missing_marks(column.values)
    return np.array([value not in marks for value in column.values], bool)[column.codes]


class ColumnChoice:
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
        return np.where(is_filled(column), column.codes, np.nan)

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
