"""A user's own images: a domain/class/image folder, or a table that lists them."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from dare_domainbed.data.columns import Columns
from dare_domainbed.data.image_folders import (
    Listing,
    files_under,
    is_image,
    list_images,
    normal,
    subfolders,
)
from dare_domainbed.errors import UserError
from dare_domainbed.notices import abridged

if TYPE_CHECKING:
    from dare_domainbed.data.tabular.table import Table

_COLUMNS = ("path", "label", "domain")


@dataclass(frozen=True)
class _Entry:
    """One row of a manifest."""

    where: str
    written: str
    path: str
    label: str
    domain: str


def is_manifest(place: Path) -> bool:
    return place.suffix.lower() == ".csv" and not place.is_dir()


def _read_manifest(manifest: Path) -> "Table":
    from dare_domainbed.data.tabular.reading import read_table

    try:
        return read_table(manifest, dict.fromkeys(_COLUMNS, ""))
    except OSError as error:
        raise UserError(f"The manifest {manifest} cannot be read: {error.strerror}.") from error


def _start_of_paths(table: "Table") -> Path:
    """Give the folder of a manifest's file, or the working folder for a DataFrame."""
    return table.source.parent if isinstance(table.source, Path) else Path()


def _locate(folder: Path, written: str) -> str:
    """Find a file. Backslashes are taken for Windows's separators, unless it really has them."""
    literal = os.path.normpath(os.path.join(folder, os.path.expanduser(written)))
    if "\\" not in written or os.path.isfile(literal):
        return literal
    return os.path.normpath(os.path.join(folder, os.path.expanduser(written.replace("\\", "/"))))


def listed_paths(table: "Table") -> list[str]:
    """Give the files of a table's column `path`, in its order."""
    table.require_filled(table.place("path"))
    folder = _start_of_paths(table)
    return [_locate(folder, written) for written in table.typed(table.place("path"))]


def _filled_cells(table: "Table", name: str) -> list[str]:
    table.require_filled(table.place(name))
    return table.text(table.place(name)).cells().tolist()


def _entries(table: "Table", columns: Columns) -> list[_Entry]:
    """Give a manifest's rows. With no column of domains, the file's name is the domain."""
    paths = listed_paths(table)
    written = table.typed(table.place("path"))
    labels = _filled_cells(table, columns.label_name)
    if table.has(columns.domain_name):
        domains = _filled_cells(table, columns.domain_name)
    else:
        domains = [Path(table.source).stem] * len(table)
    entries = []
    for row, path in enumerate(paths):
        entries.append(_Entry(table.where(row), written[row], path, labels[row], domains[row]))
    return entries


def _check_files(table: "Table", entries: list[_Entry]) -> None:
    """Refuse a manifest that lists a missing file, or one file twice."""
    first_entries: dict[tuple[int, int], _Entry] = {}
    missing, repeated = [], []
    for entry in entries:
        if not os.path.isfile(entry.path):
            missing.append(f"{entry.written} ({entry.where})")
            continue
        status = os.stat(entry.path)  # Links and other spellings of a path lead to the same file.
        first = first_entries.setdefault((status.st_dev, status.st_ino), entry)
        if first is not entry:
            repeated.append(
                f"{entry.written} ({entry.where} in {entry.domain}, and {first.where} in "
                f"{first.domain})"
            )
    faults = []
    if missing:
        faults.append(f"lists {len(missing):,} missing file(s): {abridged(missing)}")
    if repeated:
        faults.append(
            f"lists {len(repeated):,} image(s) twice, which would leak: {abridged(repeated)}"
        )
    if faults:
        start = _start_of_paths(table).absolute()
        raise UserError(f"{table.source} {', and '.join(faults)}. Paths start at {start}.")


def list_manifest(table: "Table", columns: Columns) -> Listing:
    """List the images of a table in which every row has a label."""
    entries = _entries(table, columns)
    _check_files(table, entries)
    # Sorted as a folder is, so that the order of the lines changes no split.
    entries.sort(key=lambda entry: (normal(entry.domain), normal(entry.label), normal(entry.path)))
    images: dict[str, dict[str, list[str]]] = {}
    for entry in entries:
        images.setdefault(entry.domain, {}).setdefault(entry.label, []).append(entry.path)
    return Listing(Path(table.source), images, is_from_a_table=True)


def _refuse_other_lists(place: Path) -> None:
    if place.is_file() and not is_manifest(place):
        raise UserError(
            f"{place} is neither a folder nor a .csv manifest. Write a list of images as a .csv "
            f"file with the header {','.join(_COLUMNS)}, and all domains in it."
        )


def list_own(place: Path) -> Listing:
    """List the images of a user's dataset, which is a folder or a manifest."""
    _refuse_other_lists(place)
    if is_manifest(place):
        return list_manifest(_read_manifest(place), Columns())
    return list_images(place)


def list_labelled(folder: Path) -> Listing:
    """List a folder of images for one model, for which class/image will do as one domain."""
    listing = list_images(folder)
    if listing.paths():
        return listing
    root = folder.resolve()
    images = {name: list(filter(is_image, files_under(root / name))) for name in subfolders(root)}
    return Listing(root.parent, {root.name: images})


def domains_of(place: Path) -> list[str]:
    """Give the domains of a user's dataset, in order."""
    _refuse_other_lists(place)
    if is_manifest(place):
        return sorted(set(_filled_cells(_read_manifest(place), "domain")), key=normal)
    return subfolders(place)
