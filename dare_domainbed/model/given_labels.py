"""The files of `predict --labels`: some of the inputs, or other rows, each with its class."""

import math
import os
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from dare_domainbed.data.manifests import listed_paths
from dare_domainbed.data.tabular.cells import (
    NameFinder,
    as_number,
    as_whole_number,
    is_missing,
    likeness,
    missing_marks,
)
from dare_domainbed.data.tabular.reading import read_table
from dare_domainbed.data.tabular.table import Table
from dare_domainbed.errors import UserError
from dare_domainbed.model.inputs import Data, NewInputs
from dare_domainbed.model.labelling import ELSEWHERE, GivenLabels
from dare_domainbed.model.new_rows import RowReader
from dare_domainbed.model.output import copied_name
from dare_domainbed.networks.image_features import ImageNetwork
from dare_domainbed.notices import abridged, warn

# A spreadsheet saves a number with as few digits as it shows.
_ROUNDING = 1e-6


def _places_of_names(table: Table, column: str, names: Sequence[str], what: str) -> np.ndarray:
    """Give the place among `names` of each cell of a column, or refuse the cell."""
    finder = NameFinder(names)
    cells = table.text(table.place(column))
    places = []
    for value, cell in enumerate(cells.values):
        place = finder.find(cell)
        if place is None:
            problem = f"{cell!r} names no {what}. Write one of {abridged(names, 20)}"
            raise table.fault(cells.first_row(value), problem)
        places.append(place)
    return np.array(places, int)[cells.codes]


def _cell_value(cell: str) -> Hashable:
    """Give what stays of a cell when a spreadsheet saves it again."""
    if is_missing(cell):
        return ""
    number = as_number(cell.removeprefix("'"))
    return likeness(cell) if number is None else number


def _is_same_cell(first: str, second: str) -> bool:
    """Say whether two cells are equal but for what a spreadsheet changes."""
    values = _cell_value(first), _cell_value(second)
    if not (isinstance(values[0], float) and isinstance(values[1], float)):
        return values[0] == values[1]
    are_whole = values[0].is_integer() and values[1].is_integer()  # Ids must be equal.
    return math.isclose(values[0], values[1], rel_tol=0 if are_whole else _ROUNDING)


@dataclass(frozen=True)
class _SharedColumn:
    """A column that both a file of labels and the inputs have."""

    name: str
    labelled: np.ndarray
    of_inputs: np.ndarray
    is_feature: bool

    def matches(self, row: int, place: int) -> bool:
        """Say whether a labelled row may be an input. A cell that is no feature may be left out."""
        if not (self.is_feature or self.labelled[row]):
            return True
        return _is_same_cell(self.labelled[row], self.of_inputs[place])


@dataclass(frozen=True)
class LabelReader:
    """Finds the rows of files of labels among the inputs."""

    inputs: NewInputs
    classes: Sequence[str]
    label_column: str
    domain_column: str
    source_of_features: RowReader | ImageNetwork

    def read(self, sources: Sequence[Data]) -> GivenLabels | None:
        """Give the labels of all files together, or None if every one is empty."""
        parts = []
        label_of_input: dict[int, int] = {}
        for source in sources:
            table, y = self._labelled_rows(source)
            if not len(table):
                warn(f"Every label in {table.source} is empty, so there is nothing to learn from.")
                continue
            if isinstance(self.source_of_features, RowReader):
                X, places = self._rows(source, table, self.source_of_features)
            else:
                X, places = self._images(table, self.source_of_features)
            domain = self._domains(table, places)
            rows = self._new_rows(table, y, places, label_of_input)
            parts.append(GivenLabels(X[rows], y[rows], domain[rows], places[rows]))
        if not parts:
            return None
        return GivenLabels(
            np.concatenate([part.X for part in parts]),
            np.concatenate([part.y for part in parts]),
            np.concatenate([part.domain for part in parts]),
            np.concatenate([part.places for part in parts]),
        )

    def _new_rows(
        self, table: Table, y: np.ndarray, places: np.ndarray, label_of_input: dict[int, int]
    ) -> list[int]:
        """Give the rows whose inputs had no label yet, and refuse a second, different label."""
        rows = []
        for row, place in enumerate(places.tolist()):
            if place == ELSEWHERE or place not in label_of_input:
                rows.append(row)
                label_of_input[place] = y[row]
            elif label_of_input[place] != y[row]:
                earlier = self.classes[label_of_input[place]]
                raise table.fault(
                    row,
                    f"its {self.inputs.key} has another label above, or in an earlier file: the "
                    f"input {self.inputs.names[place]} is {self.classes[y[row]]!r} here, and "
                    f"{earlier!r} there. Keep one",
                )
        return rows

    def _read_with_labels(self, source: Data) -> tuple[Table, str]:
        """Read a file, and name its column of labels: `label`, or else the user's own."""
        try:
            table = read_table(source, {"label": ""})
        except UserError:
            if self.label_column == "label":
                raise
            return read_table(source, {self.label_column: ""}), self.label_column
        is_suggested = table.has("probability") or table.has("row")
        if table.has(self.label_column) and (self._is_the_input(source) or not is_suggested):
            return table, self.label_column
        return table, "label"

    def _labelled_rows(self, source: Data) -> tuple[Table, np.ndarray]:
        """Give the rows that have a label, and each one's class."""
        table, column = self._read_with_labels(source)
        cells = table.text(table.place(column))
        marks = missing_marks([*self.classes, *cells.values]) - set(self.classes)
        table = table.take(np.array([cell not in marks for cell in cells.cells()], bool))
        return table, _places_of_names(table, column, self.classes, "class of the model")

    def _is_the_input(self, source: Data) -> bool:
        given = self.inputs.sources[0]
        if isinstance(source, Path) and isinstance(given, Path):
            return source.samefile(given)
        return source is given

    def _rows(self, source: Data, table: Table, reader: RowReader) -> tuple[np.ndarray, np.ndarray]:
        """Give the features of labelled rows, and their places among the inputs."""
        inputs = self.inputs
        lacking = []
        for name in reader.encoding.columns:
            # Beside `input_probability`, a column `probability` is ours and not the model's.
            renamed = copied_name(name, inputs.key)
            if not table.has(name) or (renamed != name and table.has(renamed)):
                lacking.append(name)
        # The user's own column `row` is `input_row` in what --suggest writes.
        has_own_row = inputs.table is not None and inputs.table.has("row")
        is_a_copy = has_own_row and not table.has("input_row") and not lacking
        if inputs.table and self._is_the_input(source):
            places = np.searchsorted(inputs.table.lines, table.lines)
        elif table.has("row") and not is_a_copy:
            places = self._numbered_rows(table, reader)
        elif not lacking:
            X = reader.features_of(table, domain=None)
            return X, self._places_of_copies(table, X, reader.encoding.columns)
        else:
            raise UserError(
                f"{table.source} needs the column row, as --suggest writes it, or else all of the "
                f"model's columns. It lacks {abridged(lacking)}."
            )
        return inputs.X[places], places

    def _shared_columns(self, table: Table, features: Sequence[str]) -> list[_SharedColumn]:
        """Give the inputs' columns that a file of labels has too, apart from the labels."""
        inputs = self.inputs
        shared = []
        for name, cells in inputs.others.items():
            column = copied_name(name, inputs.key)
            if column.casefold() == "input_row" and not table.has(column):
                column = "row"
            holds_the_labels = name.casefold() == "label" or (
                name.casefold() == self.label_column.casefold() and not table.has("label")
            )
            if table.has(column) and not holds_the_labels:
                shared.append(_SharedColumn(name, table.typed(table.place(column)), cells, False))
        for name in features:
            column = copied_name(name, inputs.key)
            if inputs.table and table.has(column):
                cells = inputs.table.typed(inputs.table.place(name))
                shared.append(_SharedColumn(name, table.typed(table.place(column)), cells, True))
        return shared

    def _row_numbers(self, table: Table) -> np.ndarray:
        """Give the column `row`, and refuse a number that no input has."""
        numbers = []
        for row, cell in enumerate(table.typed(table.place("row"))):
            number = as_whole_number(cell)
            if number is None or not 0 <= number < self.inputs.count:
                last = self.inputs.count - 1
                raise table.fault(
                    row, f"{cell!r} names no row of the input. Write one of 0 to {last}"
                )
            numbers.append(number)
        return np.array(numbers, int)

    def _numbered_rows(self, table: Table, reader: RowReader) -> np.ndarray:
        """Give the inputs that the column `row` names, if their other cells still match."""
        places = self._row_numbers(table)
        for column in self._shared_columns(table, reader.encoding.columns):
            for row, place in enumerate(places):
                if not column.matches(row, place):
                    raise table.fault(
                        row,
                        f"its {column.name} is {column.labelled[row]!r}, but row {place} of the "
                        f"input has {column.of_inputs[place]!r}, so the two do not match. Give the "
                        "input in the order that these rows were numbered in, from 0. If it was "
                        "sorted since, remove the column row, and rows are matched by their cells. "
                        "If a spreadsheet has changed this column, remove it",
                    )
        return places

    def _places_of_copies(self, table: Table, X: np.ndarray, features: Sequence[str]) -> np.ndarray:
        """Find rows that have all of the model's columns among the inputs, by their cells."""
        inputs = self.inputs
        # Other cells, such as an id, tell equal rows apart.
        shared = [column for column in self._shared_columns(table, ()) if any(column.labelled)]
        domains = self._domains(table, np.full(len(table), ELSEWHERE))
        rows_by_cells = defaultdict(list)
        for row in range(len(table)):
            others = [_cell_value(column.labelled[row]) for column in shared]
            cells = (domains[row], X[row].tobytes(), *others)
            rows_by_cells[cells].append(row)
        inputs_by_cells = defaultdict(list)
        for place in range(len(inputs.X)):
            others = [_cell_value(column.of_inputs[place]) for column in shared]
            cells = (inputs.domain[place], inputs.X[place].tobytes(), *others)
            if cells in rows_by_cells:
                inputs_by_cells[cells].append(place)
        places = np.full(len(table), ELSEWHERE)
        for cells, rows in rows_by_cells.items():
            if len(inputs_by_cells[cells]) == len(rows):  # Equal rows then keep their order.
                places[rows] = inputs_by_cells[cells]
        unmatched = np.flatnonzero(places == ELSEWHERE).tolist()
        if table.has("probability") and not (inputs.table and inputs.table.has("probability")):
            # It came from --suggest, so each of its rows must be an input.
            shared = self._shared_columns(table, features)
            for row in unmatched:
                places[row] = self._only_match(table, row, X[row], shared)
        elif unmatched:
            warn(
                f"{len(unmatched):,} of the {len(table):,} labelled rows in {table.source} match "
                "no single input in all their cells. The head learns from them, but no input keeps "
                "their labels."
            )
        return places

    def _only_match(
        self, table: Table, row: int, features: np.ndarray, shared: Sequence[_SharedColumn]
    ) -> int:
        """Give the one input that a labelled row is but for rounding, or else refuse the file."""
        scale = self.inputs.X.std(0)
        distances = (abs(self.inputs.X - features) / np.where(scale > 0, scale, 1)).sum(1)
        nearest = np.flatnonzero(distances == distances.min()).tolist()
        matches = [place for place in nearest if all(c.matches(row, place) for c in shared)]
        if len(matches) == 1:
            return matches[0]
        problem = f"it equals the rows {abridged(matches)} of the input"
        if not matches:
            place = nearest[0]
            column = next(column for column in shared if not column.matches(row, place))
            problem = (
                f"its {column.name} is {column.labelled[row]!r}, but the nearest row of the input, "
                f"{place}, has {column.of_inputs[place]!r}"
            )
        raise table.fault(
            row,
            f"{problem}, so the two files do not match. Restore the column row and the input's "
            "order, or the cells that a spreadsheet has changed. If these rows are not meant to be "
            "among the inputs, remove the column probability",
        )

    def _images(self, table: Table, network: ImageNetwork) -> tuple[np.ndarray, np.ndarray]:
        """Give the features of labelled images, and their places among the inputs."""
        if not table.has("path"):
            raise UserError(f"{table.source} needs the column path, as --suggest writes it.")
        inputs = self.inputs
        place_of = {os.path.abspath(str(name)): place for place, name in enumerate(inputs.names)}
        paths = listed_paths(table)
        places = np.full(len(table), ELSEWHERE)
        for row, written in enumerate(table.typed(table.place("path"))):
            # `predict` writes paths from the working folder, and a manifest from its own.
            for spelling in (written, written.removeprefix("'"), paths[row]):
                if os.path.abspath(spelling) in place_of:
                    places[row] = place_of[os.path.abspath(spelling)]
                    break
        X = inputs.X[places]
        elsewhere = np.flatnonzero(places == ELSEWHERE)
        if len(elsewhere):
            X[elsewhere], faults = network.features([paths[row] for row in elsewhere])
            if faults:
                first = min(faults)
                raise UserError(
                    f"{table.source} labels {paths[elsewhere[first]]}, which is not among the "
                    f"inputs and cannot be read: {faults[first]}. Correct the path, or empty its "
                    "label."
                )
        return X, places

    def _domains(self, table: Table, places: np.ndarray) -> np.ndarray:
        """Give each labelled row's domain, which must be one of the inputs'."""
        names = sorted(set(self.inputs.domain))
        has_column = table.has(self.domain_column)
        has_one_domain = len(names) == 1 and not (names[0] and has_column)
        if has_one_domain or ELSEWHERE not in places:
            return self.inputs.domain[places]
        if not has_column:
            raise UserError(
                f"The inputs have several domains, so {table.source} needs a column "
                f"{self.domain_column}."
            )
        codes = _places_of_names(table, self.domain_column, names, "domain of the inputs")
        return np.array(names, object)[codes]
