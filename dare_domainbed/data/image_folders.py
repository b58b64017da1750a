"""Folders laid out as domain/class/image: declaring them, and listing what is in them."""

import os
import re
import unicodedata
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from dare_domainbed.errors import UserError
from dare_domainbed.files import file_digest, json_digest

VARIABLE = "DARE_DOMAINBED_DATASETS"
# The same as torchvision's ImageFolder takes.
EXTENSIONS = (".jpg", ".jpeg", ".png", ".ppm", ".bmp", ".pgm", ".tif", ".tiff", ".webp")
_CLUTTER = ("__MACOSX", "__pycache__", "@eaDir", "lost+found", "$RECYCLE.BIN", "Thumbs.db")


def check_name(name: str) -> None:
    if not re.fullmatch(r"[A-Za-z][\w-]*", name):
        raise UserError(
            f"The dataset name {name!r} must be a letter, then letters, digits, _ or -."
        )


def declared() -> dict[str, Path]:
    """Give the datasets that the environment declares, as `Name=folder` joined like PATH."""
    folders = {}
    for item in filter(None, os.environ.get(VARIABLE, "").split(os.pathsep)):
        name, _, folder = (part.strip() for part in item.partition("="))
        if not folder:
            raise UserError(f"{VARIABLE} holds {item!r}; write it as Name=/path/to/folder.")
        check_name(name)
        folders[name] = Path(folder).expanduser().absolute()
    return folders


def declare(folders: Mapping[str, Path]) -> None:
    """Add datasets to the environment, for this process and its children."""
    for name, folder in folders.items():
        check_name(name)
        if os.pathsep in str(folder):
            raise UserError(f"The folder of {name} has a {os.pathsep!r} in its path: {folder}.")
    if every := {**declared(), **folders}:
        os.environ[VARIABLE] = os.pathsep.join(f"{name}={path}" for name, path in every.items())


def is_clutter(name: str) -> bool:
    return name.startswith(".") or name in _CLUTTER


def normal(name: str) -> str:
    return unicodedata.normalize("NFC", name)


def subfolders(folder: Path, *, clutter: bool = False) -> list[str]:
    try:
        with os.scandir(folder) as entries:
            names = [e.name for e in entries if e.is_dir() and (clutter or not is_clutter(e.name))]
    except OSError as error:
        raise UserError(f"The folder {folder} cannot be read: {error.strerror}.") from error
    return sorted(names, key=None if clutter else normal)


def _images(
    folder: str, clutter: bool, above: frozenset[str], keep_dead_links: bool = False
) -> Iterator[str]:
    real = os.path.realpath(folder)
    if real in above:  # A symlink leads back up.
        return
    with os.scandir(folder) as found:
        entries = [entry for entry in found if clutter or not is_clutter(entry.name)]
    for entry in entries:
        if entry.is_dir():
            yield from _images(entry.path, clutter, above | {real}, keep_dead_links)
        elif entry.name.lower().endswith(EXTENSIONS):
            if entry.is_symlink() and not keep_dead_links and not os.path.exists(entry.path):
                raise UserError(f"{entry.path} is a link to nothing. Restore or remove it.")
            yield entry.path


def images_under(folder: Path) -> list[str]:
    return sorted(_images(str(folder), False, frozenset(), keep_dead_links=True), key=normal)


@dataclass(frozen=True)
class Listing:
    """The image files of a dataset."""

    root: Path
    """Its folder, or its manifest."""
    images: dict[str, dict[str, list[str]]]
    """domain -> class -> paths, each in order."""

    @property
    def classes(self) -> list[str]:
        return sorted({name for domain in self.images.values() for name in domain}, key=normal)

    def counts(self) -> dict[str, int]:
        return {name: sum(map(len, domain.values())) for name, domain in self.images.items()}

    def class_counts(self) -> dict[str, dict[str, int]]:
        return {
            d: {name: len(paths) for name, paths in of.items()} for d, of in self.images.items()
        }

    def paths(self) -> list[str]:
        return [path for of in self.images.values() for paths in of.values() for path in paths]

    def samples(self) -> list[str]:
        """Give the first image of each class in each domain."""
        return [paths[0] for of in self.images.values() for paths in of.values() if paths]

    def fingerprint(self) -> str:
        """Hash all names and a sample of the files: enough to tell a copy from other data."""
        every = (paths for of in self.images.values() for paths in of.values())
        names = [self.class_counts(), [list(map(os.path.basename, paths)) for paths in every]]
        return json_digest([names, [file_digest(Path(path)) for path in self.samples()]])


def list_images(root: Path, *, clutter: bool = False) -> Listing:
    """List a dataset. With `clutter`, see it as DomainBed's own datasets do: hidden files too."""
    images: dict[str, dict[str, list[str]]] = {}
    for domain in subfolders(root, clutter=clutter):
        images[domain] = {}
        for name in subfolders(root / domain, clutter=clutter):
            try:
                paths = _images(str(root / domain / name), clutter, frozenset())
                images[domain][name] = sorted(paths, key=normal)
            except OSError as error:
                raise UserError(f"{error.filename} cannot be read: {error.strerror}.") from error
    return Listing(root, images)
