"""What `predict` is to label: images, or the rows of one file, as features."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from dare_domainbed.data.image_folders import EXTENSIONS, files_under, is_image
from dare_domainbed.data.manifests import is_manifest, listed_paths
from dare_domainbed.data.tabular.tables import open_table
from dare_domainbed.errors import UserError
from dare_domainbed.model.model_file import ExportedModel
from dare_domainbed.model.new_rows import Carried, read_new_rows
from dare_domainbed.networks.image_features import ImageNetwork
from dare_domainbed.notices import abridged, one_line, warn


@dataclass(frozen=True)
class Inputs:
    """`names` are paths or row numbers, and `count` includes the images that cannot be read."""

    places: Sequence[Path]
    key: str
    names: Sequence[str | int]
    X: np.ndarray
    carried: Carried
    count: int

    @property
    def noun(self) -> str:
        return "row(s)" if self.key == "row" else "image(s)"

    @property
    def domain(self) -> np.ndarray:
        return np.array(self.carried.get("domain") or [""] * len(self.X))

    def output_name(self, column: str) -> str:
        is_taken = column.casefold() in (self.key, "label", "probability")
        return f"input_{column}" if is_taken else column


def _images_at(place: Path) -> tuple[list[str], Carried]:
    if is_manifest(place):
        return listed_paths(place), open_table(place, ["path"]).other_columns(["path"])
    if not place.is_dir():
        return [str(place)], {}
    files = files_under(place)
    if others := [one_line(path) for path in files if not is_image(path)]:
        warn(
            f"{len(others):,} file(s) get no row, since they end in none of "
            f"{' '.join(EXTENSIONS)}: {abridged(others)}."
        )
    return list(filter(is_image, files)), {}


def _images(model: ExportedModel, places: Sequence[Path], device: torch.device) -> Inputs:
    firsts: dict[str, tuple[str, dict[str, str]]] = {}
    for place in places:
        paths, carried = _images_at(place)
        if not paths:
            raise UserError(f"{place} has no images.")
        for at, path in enumerate(paths):  # Links stay apart, since each name may be wanted.
            cells = {name: column[at] for name, column in carried.items()}
            firsts.setdefault(os.path.abspath(path), (path, cells))
    images = list(firsts.values())
    X, kept = ImageNetwork(model.featurizer, model.preprocess, device).readable(
        [path for path, _ in images]
    )
    columns = dict.fromkeys(name for _, cells in images for name in cells)
    carried = {name: [images[at][1].get(name, "") for at in kept] for name in columns}
    return Inputs(places, "path", [images[at][0] for at in kept], X, carried, len(images))


def read_inputs(model: ExportedModel, places: Sequence[Path], device: torch.device) -> Inputs:
    for place in places:
        if not place.exists():
            raise UserError(f"{place} does not exist.")
    if not (encoding := model.description.encoding):
        return _images(model, places, device)
    if len(places) > 1 or places[0].is_dir():
        raise UserError(
            "This model learnt from rows of features, so give it one file of rows. A column "
            "named domain tells several domains apart."
        )
    X, carried = read_new_rows(places[0], encoding)
    return Inputs(places, "row", range(len(X)), X, carried, len(X))
