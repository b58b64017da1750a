"""What `predict` gives: its columns as a DataFrame and as a CSV file, and its scores."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypedDict

import numpy as np
import pandas as pd

from dare_domainbed.data.tabular.cells import NameFinder, as_number, missing_marks
from dare_domainbed.data.tabular.table import TextColumn
from dare_domainbed.files import atomic_path
from dare_domainbed.model.given_labels import ELSEWHERE, GivenLabels
from dare_domainbed.model.inputs import Inputs
from dare_domainbed.model.labelling import Guesses
from dare_domainbed.model.new_rows import other_columns
from dare_domainbed.model.report import Score
from dare_domainbed.notices import abridged, warn
from dare_domainbed.report.render.formats import csv_line

_DECIMALS = 6


class NewScore(TypedDict):
    """The accuracies, in percent, on the rows of one new domain that have a true label."""

    domain: str
    rows: int
    accuracy: float
    balanced_accuracy: float


def _guess_columns(
    inputs: Inputs, guesses: Guesses, classes: Sequence[str], rows: np.ndarray
) -> dict[str, np.ndarray]:
    """Give the output's own columns, which come before those that are copied from the input."""
    columns = {
        inputs.key: np.array(inputs.names, int if inputs.key == "row" else object)[rows],
        "label": np.array(classes, object)[guesses.labels[rows]],
        "probability": guesses.confidence[rows].round(_DECIMALS),
    }
    if guesses.probabilities is not None:
        for name, column in zip(classes, guesses.probabilities[rows].T, strict=True):
            columns[f"probability_{name}"] = column.round(_DECIMALS)
    return columns


def _copied_columns(inputs: Inputs, rows: np.ndarray, with_features: bool) -> dict[str, np.ndarray]:
    """Give the input's cells as text, by their names in the output."""
    cells = inputs.others
    if with_features and inputs.table:
        places = other_columns(inputs.table, used=())
        cells = {name: inputs.table.typed(place) for name, place in places.items()}
    return {inputs.output_name(name): column[rows] for name, column in cells.items()}


def output_frame(
    inputs: Inputs, guesses: Guesses, classes: Sequence[str], suggested: np.ndarray | None
) -> pd.DataFrame:
    """Give a row for each input, or else for each suggested one with all of its cells."""
    rows = np.arange(len(inputs.X)) if suggested is None else suggested
    columns: dict[str, Any] = _guess_columns(inputs, guesses, classes, rows)
    columns.update(_copied_columns(inputs, rows, with_features=suggested is not None))
    source = inputs.sources[0]
    if isinstance(source, Path) or len(inputs.sources) > 1:
        return pd.DataFrame(columns)
    # A DataFrame gets its own index back, and its own values in place of their text.
    given = source.iloc[inputs.frame_rows[rows]]
    for name, column in given.loc[:, ~given.columns.duplicated()].items():
        copied = inputs.output_name(str(name).strip())
        if copied in columns:
            columns[copied] = column.array
    return pd.DataFrame(columns, index=given.index)


def _as_field(cell: Any) -> Any:
    """Keep a number such as -1e-05 from the apostrophe that marks a formula as text."""
    if (
        isinstance(cell, str)
        and cell.startswith(("-", "+"))
        and not cell[1:].replace(".", "").isdigit()
    ):
        number = as_number(cell)
        return cell if number is None else number
    return cell


def write_output(
    path: Path,
    inputs: Inputs,
    guesses: Guesses,
    classes: Sequence[str],
    suggested: np.ndarray | None,
) -> None:
    """Write the columns of `output_frame` to a new CSV file, with the input's cells as typed."""
    rows = np.arange(len(inputs.X)) if suggested is None else suggested
    columns = _guess_columns(inputs, guesses, classes, rows)
    columns.update(_copied_columns(inputs, rows, with_features=suggested is not None))
    with (
        atomic_path(path, overwrite=False) as temporary,
        temporary.open("w", encoding="utf-8", errors="surrogateescape", newline="") as file,
    ):
        file.write(csv_line(columns))
        for cells in zip(*(column.tolist() for column in columns.values()), strict=True):
            file.write(csv_line(map(_as_field, cells)))


def _true_classes(cells: np.ndarray, classes: Sequence[str]) -> np.ndarray:
    """Give each row's class, or -1 if it has none. Those that the model lacks get later numbers."""
    column = TextColumn.of(cells)
    finder = NameFinder(classes)
    marks = missing_marks([*classes, *column.values]) - set(classes)
    numbers, unknown = [], []
    for value in column.values:
        number = -1 if value in marks else finder.find(value)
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
    inputs: Inputs,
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
        labels[given.places[given.places != ELSEWHERE]] = -1
    scores = []
    for domain in sorted(set(inputs.domain[labels >= 0])):
        rows = (inputs.domain == domain) & (labels >= 0)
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
