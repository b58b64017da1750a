"""The file of `predict --labels`: some of the inputs, or other rows, each with its class."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from unicodedata import normalize

import numpy as np
import torch

from dare_domainbed.data.manifests import listed_paths
from dare_domainbed.data.tabular.cells import is_number
from dare_domainbed.data.tabular.encoding import Encoding
from dare_domainbed.data.tabular.tables import Table, open_table
from dare_domainbed.errors import UserError
from dare_domainbed.model.inputs import Inputs
from dare_domainbed.model.model_file import ExportedModel
from dare_domainbed.model.new_rows import features_of
from dare_domainbed.networks.image_features import ImageNetwork
from dare_domainbed.notices import abridged

ELSEWHERE = -1


@dataclass(frozen=True)
class Known:
    """Labelled rows. `places` has each one's place among the inputs, or `ELSEWHERE`."""

    X: np.ndarray
    y: np.ndarray
    domain: np.ndarray
    places: np.ndarray


def _value(cell: str) -> str | float:
    """Give what stays of a cell when a spreadsheet saves it again, as 07 becomes 7."""
    text = normalize("NFC", cell).strip().removeprefix("'").casefold()
    return float(text.replace(",", ".")) if is_number(text) and text != "nan" else text


def _places_in(table: Table, column: str, valid: Sequence[str], what: str) -> list[int]:
    """Look up each cell of a column as it is written, or else by its value if that is clear."""
    exact, by_value = {name: at for at, name in enumerate(valid)}, {}
    for name, at in exact.items():
        by_value[_value(name)] = None if _value(name) in by_value else at
    places = []
    for line, row in table.rows():
        cell = table.text(line, row, column)
        if (place := exact.get(cell, by_value.get(_value(cell)))) is None:
            raise table.fault(line, f"{cell!r} names no {what}. Write one of {abridged(valid, 20)}")
        places.append(place)
    return places


def _numbered_rows(table: Table, inputs: Inputs) -> list[int]:
    places = _places_in(table, "row", list(map(str, inputs.names)), "row of the input")
    # The other cells show whether the numbers still mean the same rows.
    for name, cells in inputs.carried.items():
        column = inputs.output_name(name).casefold()
        if column == "input_row" and column not in table.columns:
            column = "row"
        if column not in table.columns or column == "input_label":
            continue
        at = table.columns.index(column)
        for (line, row), place in zip(table.rows(), places, strict=True):
            if row[at].strip() and _value(row[at]) != _value(cells[place]):
                raise table.fault(
                    line,
                    f"its {name} is {row[at]!r}, but row {place} of the input has {cells[place]!r}."
                    " Give the input that these rows were numbered in, from 0. If a spreadsheet "
                    "has changed this column, remove it",
                )
    return places


def _places_of_copies(X: np.ndarray, table: Table, inputs: Inputs) -> list[int]:
    """A row with all the model's columns is an input if it is the same as exactly one."""
    domains = _domains(table, inputs, [ELSEWHERE] * len(X))
    keys = [(name, row.tobytes()) for name, row in zip(domains, X, strict=True)]
    copies: dict[tuple[str, bytes], list[int]] = {key: [] for key in keys}
    for at, (name, row) in enumerate(zip(inputs.domain, inputs.X, strict=True)):
        copies.get((name, row.tobytes()), []).append(at)
    counts = Counter(keys)
    return [copies[key][0] if len(copies[key]) == counts[key] == 1 else ELSEWHERE for key in keys]


def _rows(table: Table, encoding: Encoding, inputs: Inputs) -> tuple[np.ndarray, list[int]]:
    if table.path.samefile(inputs.places[0]):
        [labels] = replace(table, only_with="").cells(table.places(["label"]))
        places = [at for at, label in enumerate(labels) if label]
    elif not (lacking := [n for n in encoding.columns if n.casefold() not in table.columns]):
        return (X := features_of(table, encoding)), _places_of_copies(X, table, inputs)
    elif "row" in table.columns:
        places = _numbered_rows(table, inputs)
    else:
        raise UserError(
            f"{table.path} needs the column row, as --suggest writes it, or else all of the "
            f"model's columns. It lacks {abridged(lacking)}."
        )
    return inputs.X[places], places


def _images(
    table: Table, model: ExportedModel, inputs: Inputs, device: torch.device
) -> tuple[np.ndarray, list[int]]:
    """`predict` writes paths that start at the working folder. A manifest's start at its own."""
    paths, places = listed_paths(table.path, only_labelled=True), []
    among = {os.path.abspath(str(name)): at for at, name in enumerate(inputs.names)}
    for (line, row), path in zip(table.rows(), paths, strict=True):
        written = table.text(line, row, "path")
        spellings = map(os.path.abspath, (written, written.removeprefix("'"), path))
        places.append(next((among[one] for one in spellings if one in among), ELSEWHERE))
    X = inputs.X[places]
    if others := [at for at, place in enumerate(places) if place == ELSEWHERE]:
        network = ImageNetwork(model.featurizer, model.preprocess, device)
        X[others], faults = network.features([paths[at] for at in others])
        if faults:
            raise UserError(
                f"{table.path} labels {paths[others[min(faults)]]}, which is not among the inputs "
                f"and cannot be read: {faults[min(faults)]}. Correct the path, or empty its label."
            )
    return X, places


def _domains(table: Table, inputs: Inputs, places: list[int]) -> np.ndarray:
    names = np.unique(inputs.domain)
    is_plain = len(names) == 1 and not (names[0] and "domain" in table.columns)
    if is_plain or ELSEWHERE not in places:
        return inputs.domain[places]
    if "domain" not in table.columns:
        raise UserError(f"The inputs have several domains, so {table.path} needs a column domain.")
    return names[_places_in(table, "domain", names.tolist(), "domain of the inputs")]


def read_known(
    path: Path, model: ExportedModel, inputs: Inputs, device: torch.device
) -> Known | None:
    """Give nothing if every label is empty."""
    table = open_table(path, ["label"]).labelled()
    if not (y := _places_in(table, "label", model.classes, "class of the model")):
        return None
    if encoding := model.description.encoding:
        X, places = _rows(table, encoding, inputs)
    else:
        X, places = _images(table, model, inputs, device)
    firsts: dict[int, int] = {}
    for at, ((line, _), place) in enumerate(zip(table.rows(), places, strict=True)):
        if y[firsts.setdefault(-1 - at if place == ELSEWHERE else place, at)] != y[at]:
            raise table.fault(line, f"its {inputs.key} has another label above. Keep one")
    once = list(firsts.values())
    domain = _domains(table, inputs, places)
    return Known(X[once], np.array(y)[once], domain[once], np.array(places)[once])
