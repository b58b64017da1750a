"""What `predict` is to label: images, or the rows of one table or array, as features."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

import numpy as np
import pandas as pd

from dare_domainbed.data.image_folders import EXTENSIONS, files_under, is_image
from dare_domainbed.data.manifests import is_manifest, listed_paths
from dare_domainbed.data.tabular.csv_layout import column_key
from dare_domainbed.data.tabular.reading import read_table
from dare_domainbed.data.tabular.table import Table
from dare_domainbed.errors import UserError
from dare_domainbed.model.new_rows import RowReader, domain_cells, other_columns
from dare_domainbed.networks.image_features import ImageNetwork
from dare_domainbed.notices import abridged, one_line, warn

Data: TypeAlias = Path | pd.DataFrame


def as_data(given: object) -> Data:
    """Give a DataFrame as it is, and a path as a `Path`. Refuse anything else."""
    if isinstance(given, pd.DataFrame):
        return given
    if isinstance(given, str | os.PathLike):
        return Path(given).expanduser()
    raise UserError(f"Give a path or a pandas DataFrame, not a {type(given).__name__}.")


@dataclass(frozen=True)
class NewInputs:
    """The images or rows that can be labelled, and the cells that came with them."""

    sources: Sequence[Data]
    key: str
    """The output's first column: "path" or "row"."""
    names: Sequence[str | int]
    """Each input's path or number."""
    X: np.ndarray
    others: dict[str, np.ndarray]
    """The columns that are no features, which are copied to the output."""
    domain: np.ndarray
    """Each input's domain, which is "" if there is no column for it."""
    count: int
    """The number of inputs, with the images that cannot be read."""
    frame_rows: np.ndarray
    """Each input's row in its DataFrame, if it came from one."""
    table: Table | None = None

    @property
    def noun(self) -> str:
        return "row(s)" if self.key == "row" else "image(s)"

    def other(self, name: str) -> np.ndarray | None:
        """Give the cells of one of the other columns, whatever the case of its name."""
        for other, cells in self.others.items():
            if column_key(other) == column_key(name):
                return cells
        return None


def _images_in(source: Data) -> tuple[list[str], dict[str, np.ndarray]]:
    """Give the images of a folder, a manifest or one file, and a manifest's other columns."""
    if not isinstance(source, Path) or is_manifest(source):
        table = read_table(source, {"path": ""})
        others = other_columns(table, ["path"])
        return listed_paths(table), {name: table.typed(place) for name, place in others.items()}
    if not source.is_dir():
        return [str(source)], {}
    files = files_under(source)
    skipped = [one_line(path) for path in files if not is_image(path)]
    if skipped:
        warn(
            f"{len(skipped):,} file(s) get no row, since they end in none of "
            f"{' '.join(EXTENSIONS)}: {abridged(skipped)}."
        )
    return list(filter(is_image, files)), {}


@dataclass(frozen=True)
class _Image:
    """An image, its place in what listed it, and its other cells there."""

    path: str
    row: int
    cells: dict[str, str]


def read_images(sources: Sequence[Data], network: ImageNetwork, domain_column: str) -> NewInputs:
    """Give the features of every image that can be read. One that is named twice counts once."""
    by_path: dict[str, _Image] = {}
    columns: dict[str, None] = {}
    for source in sources:
        paths, others = _images_in(source)
        if not paths:
            name = source if isinstance(source, Path) else "The DataFrame"
            raise UserError(f"{name} has no images.")
        columns.update(dict.fromkeys(others))
        for row, path in enumerate(paths):  # Links stay apart, since each name may be wanted.
            cells = {name: column[row] for name, column in others.items()}
            by_path.setdefault(os.path.abspath(path), _Image(path, row, cells))
    listed = list(by_path.values())
    X, readable = network.readable([image.path for image in listed])
    images = [listed[place] for place in readable]
    others = {}
    for name in columns:
        others[name] = np.array([image.cells.get(name, "") for image in images], object)
    return NewInputs(
        sources,
        key="path",
        names=[image.path for image in images],
        X=X,
        others=others,
        domain=domain_cells(others, domain_column, len(images)),
        count=len(listed),
        frame_rows=np.array([image.row for image in images]),
    )


def read_rows(sources: Sequence[Data], reader: RowReader, as_typed: bool) -> NewInputs:
    """Give the features of one table's or array's rows."""
    source = sources[0]
    if len(sources) > 1 or (isinstance(source, Path) and source.is_dir()):
        raise UserError(
            "This model learnt from rows of features, so give it one file of rows. A column "
            f"named {reader.domain_column} tells several domains apart."
        )
    rows = reader.read(source, as_typed)
    count = len(rows.X)
    return NewInputs(
        sources,
        key="row",
        names=range(count),
        X=rows.X,
        others=rows.others,
        domain=domain_cells(rows.others, reader.domain_column, count),
        count=count,
        frame_rows=np.arange(count),
        table=rows.table,
    )
