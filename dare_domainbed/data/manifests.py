"""A user's own images: a domain/class/image folder, or a CSV file that lists them."""

import os
from collections.abc import Iterator
from pathlib import Path

from dare_domainbed.data.image_folders import (
    Listing,
    files_under,
    is_image,
    list_images,
    normal,
    subfolders,
)
from dare_domainbed.data.tabular.tables import open_table
from dare_domainbed.errors import UserError
from dare_domainbed.notices import abridged

_COLUMNS = ("path", "label", "domain")


def is_manifest(place: Path) -> bool:
    return place.suffix.lower() == ".csv" and not place.is_dir()


def _entries(manifest: Path, to_compare: bool = True) -> Iterator[tuple[int, str, str, str]]:
    try:
        table = open_table(manifest, _COLUMNS if to_compare else _COLUMNS[:2])
    except OSError as error:
        raise UserError(f"The manifest {manifest} cannot be read: {error.strerror}.") from error
    for line, row in (table if to_compare else table.labelled()).rows():
        path, label = (table.text(line, row, column) for column in _COLUMNS[:2])
        domain = table.text(line, row, "domain") if "domain" in table.columns else manifest.stem
        yield line, path, label, domain


def _locate(manifest: Path, written: str) -> str:
    """Backslashes are taken for Windows's separators, unless a file really has them."""
    spellings = (os.path.expanduser(one) for one in (written, written.replace("\\", "/")))
    literal, turned = (os.path.normpath(os.path.join(manifest.parent, one)) for one in spellings)
    return literal if literal == turned or os.path.isfile(literal) else turned


def listed_paths(manifest: Path, only_labelled: bool = False) -> list[str]:
    """Give the files in a manifest's order. It needs no other column."""
    table = open_table(manifest, ["path"])
    rows = (table.labelled() if only_labelled else table).rows()
    return [_locate(manifest, table.text(line, row, "path")) for line, row in rows]


def _list_manifest(manifest: Path, to_compare: bool = True) -> Listing:
    first: dict[tuple[int, int], tuple[int, str]] = {}
    listed, missing, repeated = [], [], []
    for line, written, label, domain in _entries(manifest, to_compare):
        if not os.path.isfile(path := _locate(manifest, written)):
            missing.append(f"{written} (line {line})")
            continue
        status = os.stat(path)  # Links and other spellings of a path lead to the same file.
        before, where = first.setdefault((status.st_dev, status.st_ino), (line, domain))
        if before != line:
            repeated.append(f"{written} (line {line} in {domain}, and line {before} in {where})")
        listed.append((domain, label, path))
    faults = [f"lists {len(missing):,} missing file(s): {abridged(missing)}"] if missing else []
    if repeated:
        faults.append(
            f"lists {len(repeated):,} image(s) twice, which would leak: {abridged(repeated)}"
        )
    if faults:
        raise UserError(f"{manifest} {', and '.join(faults)}. Paths start at {manifest.parent}.")
    # Sorted as a folder is, so that the order of the lines changes no split.
    images: dict[str, dict[str, list[str]]] = {}
    for domain, label, path in sorted(listed, key=lambda names: list(map(normal, names))):
        images.setdefault(domain, {}).setdefault(label, []).append(path)
    return Listing(manifest, images)


def _refuse_other_lists(place: Path) -> None:
    if place.is_file() and not is_manifest(place):
        raise UserError(
            f"{place} is neither a folder nor a .csv manifest. Write a list of images as a .csv "
            f"file with the header {','.join(_COLUMNS)}, and all domains in it."
        )


def list_own(place: Path) -> Listing:
    _refuse_other_lists(place)
    return _list_manifest(place) if is_manifest(place) else list_images(place)


def list_labelled(place: Path) -> Listing:
    """For one model, one domain will do: class/image, or a manifest with no column for it."""
    if is_manifest(place):
        return _list_manifest(place, to_compare=False)
    if (listing := list_images(place)).paths():
        return listing
    root = place.resolve()
    images = {name: list(filter(is_image, files_under(root / name))) for name in subfolders(root)}
    return Listing(root.parent, {root.name: images})


def domains_of(place: Path) -> list[str]:
    _refuse_other_lists(place)
    if is_manifest(place):
        return sorted({domain for _, _, _, domain in _entries(place)}, key=normal)
    return subfolders(place)
