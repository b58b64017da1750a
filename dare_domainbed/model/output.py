"""What `predict` gives: its columns as a DataFrame and as a CSV file, and its scores."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypedDict

import numpy as np
import pandas as pd

from dare_domainbed.data.tabular.cells import NameFinder, as_number, missing_marks
from dare_domainbed.data.tabular.csv_layout import column_key
from dare_domainbed.data.tabular.table import TextColumn
from dare_domainbed.files import atomic_path
from dare_domainbed.model.inputs import NewInputs
from dare_domainbed.model.labelling import ELSEWHERE, GivenLabels, Guesses
from dare_domainbed.model.new_rows import other_columns
from dare_domainbed.model.report import Score
from dare_domainbed.notices import abridged, warn
from dare_domainbed.report.render.formats import csv_line

_DECIMALS = 6
_NO_LABEL = -1

OutputColumns = dict[str, np.ndarray]


def _labels(guesses: Guesses, classes: Sequence[str]) -> np.ndarray:
    return np.array(classes, object)[guesses.labels]


def _probabilities(guesses: Guesses, classes: Sequence[str]) -> np.ndarray:
    return guesses.probability.round(_DECIMALS)


# The columns that follow `row` or `path`, each with the function that gives every input's cell.
_OWN_COLUMNS: dict[str, Callable[[Guesses, Sequence[str]], np.ndarray]] = {
    "label": _labels,
    "probability": _probabilities,
}
_PREFIX_OF_A_CLASS = "probability_"


class NewScore(TypedDict):
    """The accuracies, in percent, on the rows of one new domain that have a true label."""

    domain: str
    rows: int
    accuracy: float
    balanced_accuracy: float


def copied_name(name: str, first_column: str) -> str:
    """Give the name of an input's column in the output, where its own may be taken."""
    key = column_key(name)
    is_taken = key == first_column or key in _OWN_COLUMNS or key.startswith(_PREFIX_OF_A_CLASS)
    return f"input_{name}" if is_taken else name


def output_columns(
    inputs: NewInputs, guesses: Guesses, classes: Sequence[str], rows: np.ndarray, all_cells: bool
) -> OutputColumns:
    """Give the output for these inputs: our own columns, and then the input's as they were typed.

    Only with `all_cells` are a table's features among those.
    """
    columns = {inputs.key: np.array(inputs.names, int if inputs.key == "row" else object)}
    for name, cells_of in _OWN_COLUMNS.items():
        columns[name] = cells_of(guesses, classes)
    if guesses.by_class is not None:
        for name, column in zip(classes, guesses.by_class.T, strict=True):
            columns[_PREFIX_OF_A_CLASS + name] = column.round(_DECIMALS)
    copied = inputs.others
    if all_cells and inputs.table:
        places = other_columns(inputs.table, used=())
        copied = {name: inputs.table.typed(place) for name, place in places.items()}
    for name, cells in copied.items():
        columns[copied_name(name, inputs.key)] = cells
    return {name: column[rows] for name, column in columns.items()}


def output_frame(columns: OutputColumns, inputs: NewInputs, rows: np.ndarray) -> pd.DataFrame:
    """Give the output as a DataFrame. One that was given gets its own index and values back."""
    source = inputs.sources[0]
    if isinstance(source, Path) or len(inputs.sources) > 1:
        return pd.DataFrame(columns)
    given = source.iloc[inputs.frame_rows[rows]]
    with_own_values: dict[str, Any] = dict(columns)
    for name, column in given.loc[:, ~given.columns.duplicated()].items():
        copied = copied_name(str(name).strip(), inputs.key)
        if copied in columns:
            with_own_values[copied] = column.array
    return pd.DataFrame(with_own_values, index=given.index)


def _as_field(cell: Any) -> Any:
    """Keep a number such as -1e-05 from the apostrophe that marks a formula as text."""
    if not isinstance(cell, str) or not cell.startswith(("-", "+")):
        return cell
    number = as_number(cell)
    is_plain = cell[1:].replace(".", "").isdigit()
    return cell if number is None or is_plain else number


def write_output(columns: OutputColumns, path: Path) -> None:
    """Write the output to a new CSV file."""
    with (
        atomic_path(path, overwrite=False) as temporary,
        temporary.open("w", encoding="utf-8", errors="surrogateescape", newline="") as file,
    ):
        file.write(csv_line(columns))
        for cells in zip(*(column.tolist() for column in columns.values()), strict=True):
            file.write(csv_line(map(_as_field, cells)))


def _true_classes(cells: np.ndarray, classes: Sequence[str]) -> np.ndarray:
    """Give each row's class, or `_NO_LABEL`. Classes that the model lacks get later numbers."""
    column = TextColumn.of(cells)
    finder = NameFinder(classes)
    marks = missing_marks([*classes, *column.values]) - set(classes)
    numbers = []
    unknown: list[str] = []
    for value in column.values:
        number = _NO_LABEL if value in marks else finder.find(value)
        if number is None:
            number = len(classes) + len(unknown)
            unknown.append(value)
        numbers.append(number)
    if unknown:
        warn(
            f"The input has the label(s) {abridged(map(repr, unknown))}, and the model only "
            f"{abridged(map(repr, classes))}. In the scores, such rows count as wrong."
        )
    return np.array(numbers, int)[column.codes]


def scores_of(
    inputs: NewInputs,
    guesses: Guesses,
    classes: Sequence[str],
    label_column: str,
    given: GivenLabels | None,
) -> list[NewScore]:
    """Score each domain on the input's own labels, if it has any that the head was not given."""
    cells = inputs.other(label_column)
    if cells is None:
        return []
    labels = _true_classes(cells, classes)
    if given is not None:
        labels[given.places[given.places != ELSEWHERE]] = _NO_LABEL
    scores = []
    for domain in sorted(set(inputs.domain[labels != _NO_LABEL])):
        rows = (inputs.domain == domain) & (labels != _NO_LABEL)
        score = Score.of(labels[rows], guesses.labels[rows])
        scores.append(
            NewScore(
                domain=domain,
                rows=int(rows.sum()),
                accuracy=score.accuracy,
                balanced_accuracy=score.balanced_accuracy,
            )
        )
    return scores
