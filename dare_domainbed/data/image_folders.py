"""Folders laid out as domain/class/image: declaring them, and listing what is in them."""

import os
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from dare_domainbed.errors import UserError
from dare_domainbed.files import file_digest, json_digest

_declared_in_call: dict[str, Path] = {}
VARIABLE = "DARE_DOMAINBED_DATASETS"
# The same as torchvision's ImageFolder takes.
EXTENSIONS = (".jpg", ".jpeg", ".png", ".ppm", ".bmp", ".pgm", ".tif", ".tiff", ".webp")
_CLUTTER = ("__MACOSX", "__pycache__", "@eaDir", "lost+found", "$RECYCLE.BIN", "Thumbs.db")


def check_name(name: str) -> None:
    """Refuse a name that a dataset cannot have."""
    if not re.fullmatch(r"[A-Za-z][\w-]*", name):
        raise UserError(
            f"The dataset name {name!r} must be a letter, then letters, digits, _ or -."
        )


def declared_by_variable() -> dict[str, Path]:
    """Give the datasets that the environment declares, as `Name=folder` joined like PATH."""
    folders = {}
    for item in os.environ.get(VARIABLE, "").split(os.pathsep):
        if not item:
            continue
        name, _, folder = map(str.strip, item.partition("="))
        if not folder:
            raise UserError(f"{VARIABLE} holds {item!r}; write it as Name=/path/to/folder.")
        check_name(name)
        folders[name] = Path(folder).expanduser().absolute()
    return folders


def declared() -> dict[str, Path]:
    """Give the user's own datasets by name: the variable's, and those of the running call."""
    return {**declared_by_variable(), **_declared_in_call}


def declare(folders: Mapping[str, Path]) -> None:
    """Make these names stand for these folders, until the running call ends."""
    for name, folder in folders.items():
        check_name(name)
        if os.pathsep in str(folder):
            raise UserError(f"The folder of {name} has a {os.pathsep!r} in its path: {folder}.")
    _declared_in_call.update(folders)


@contextmanager
def declarations_undone() -> Iterator[None]:
    """Forget afterwards what the block declares."""
    before = dict(_declared_in_call)
    try:
        yield
    finally:
        _declared_in_call.clear()
        _declared_in_call.update(before)


def is_clutter(name: str) -> bool:
    """Say whether a file or folder is hidden, or is one that a system leaves behind."""
    return name.startswith(".") or name in _CLUTTER


def is_image(name: str) -> bool:
    return name.lower().endswith(EXTENSIONS)


def normal(name: str) -> str:
    """Give a name in the one Unicode form by which names are sorted."""
    return unicodedata.normalize("NFC", name)


def _contents(folder: str | Path, clutter: bool) -> list[tuple[os.DirEntry, bool]]:
    """Give each entry, and whether it is a folder."""
    contents = []
    try:
        with os.scandir(folder) as entries:
            for entry in entries:
                if clutter or not is_clutter(entry.name):
                    contents.append((entry, entry.is_dir()))
    except OSError as error:
        raise UserError(f"The folder {folder} cannot be read: {error.strerror}.") from error
    return contents


def subfolders(folder: Path, *, clutter: bool = False) -> list[str]:
    """Give the names of a folder's folders. With `clutter`, all are sorted as DomainBed does."""
    names = [entry.name for entry, is_folder in _contents(folder, clutter) if is_folder]
    return sorted(names, key=None if clutter else normal)


def _walk(folder: str, clutter: bool, above: frozenset[str] = frozenset()) -> Iterator[os.DirEntry]:
    """Give every file below a folder, at any depth."""
    real_path = os.path.realpath(folder)
    if real_path in above:  # A symlink leads back up.
        return
    for entry, is_folder in _contents(folder, clutter):
        if is_folder:
            yield from _walk(entry.path, clutter, above | {real_path})
        else:
            yield entry


def _images(folder: Path, clutter: bool) -> list[str]:
    """Give the images below a folder, in order, and refuse a dead link to one."""
    paths = []
    for entry in _walk(str(folder), clutter):
        if is_image(entry.name):
            if entry.is_symlink() and not os.path.exists(entry.path):
                raise UserError(f"{entry.path} is a link to nothing. Restore or remove it.")
            paths.append(entry.path)
    return sorted(paths, key=normal)


def files_under(folder: Path) -> list[str]:
    """Give all but clutter, dead links too."""
    return sorted((entry.path for entry in _walk(str(folder), clutter=False)), key=normal)


@dataclass(frozen=True)
class Listing:
    """The image files of a dataset."""

    root: Path
    """Its folder, or its manifest."""
    images: dict[str, dict[str, list[str]]]
    """domain -> class -> paths, each in order."""
    is_from_a_table: bool = False

    @property
    def classes(self) -> list[str]:
        """The classes of all domains together, in order."""
        return sorted(set().union(*self.images.values()), key=normal)

    def counts(self) -> dict[str, int]:
        """Give the number of images in each domain."""
        return {name: sum(map(len, domain.values())) for name, domain in self.images.items()}

    def class_counts(self) -> dict[str, dict[str, int]]:
        """Give the number of images of each class in each domain."""
        counts = {}
        for domain, classes in self.images.items():
            counts[domain] = {name: len(paths) for name, paths in classes.items()}
        return counts

    def _paths_by_class(self) -> Iterator[list[str]]:
        for classes in self.images.values():
            yield from classes.values()

    def paths(self) -> list[str]:
        """Give every image, domain by domain and class by class."""
        return list(chain.from_iterable(self._paths_by_class()))

    def samples(self) -> list[str]:
        """Give the first image of each class in each domain."""
        return [paths[0] for paths in self._paths_by_class() if paths]

    def fingerprint(self) -> str:
        """Hash all names and a sample of the files: enough to tell a copy from other data."""
        file_names = [list(map(os.path.basename, paths)) for paths in self._paths_by_class()]
        digests = [file_digest(Path(path)) for path in self.samples()]
        return json_digest([[self.class_counts(), file_names], digests])


def list_images(root: Path, *, clutter: bool = False) -> Listing:
    """List a dataset. With `clutter`, see it as DomainBed's own datasets do: hidden files too."""
    images: dict[str, dict[str, list[str]]] = {}
    for domain in subfolders(root, clutter=clutter):
        classes = subfolders(root / domain, clutter=clutter)
        images[domain] = {name: _images(root / domain / name, clutter) for name in classes}
    return Listing(root, images)


# DomainBed's names for the domains of its image datasets, and the folders that they stand for.
_FOLDERS_OF_DOMAINBED = {
    ("A", "C", "P", "S"): ("art_painting", "cartoon", "photo", "sketch"),
    ("C", "L", "S", "V"): ("Caltech101", "LabelMe", "SUN09", "VOC2007"),
    ("A", "C", "P", "R"): ("Art", "Clipart", "Product", "Real World"),
    ("L100", "L38", "L43", "L46"): ("location_100", "location_38", "location_43", "location_46"),
    ("clip", "info", "paint", "quick", "real", "sketch"): (
        "clipart",
        "infograph",
        "painting",
        "quickdraw",
        "real",
        "sketch",
    ),
}


def _folder_key(name: str) -> str:
    """Copies of a dataset differ in case and separators: Real World, Real_World, RealWorld."""
    return re.sub(r"[ _-]", "", name).casefold()


def same_domains(short: Sequence[str], full: Sequence[str]) -> bool:
    """Say whether the names are equal, or are DomainBed's own and those of its own folders."""
    if tuple(short) == tuple(full):
        return True
    folders = _FOLDERS_OF_DOMAINBED.get(tuple(short))
    return folders is not None and list(map(_folder_key, folders)) == list(map(_folder_key, full))


def misplaced_folders(short: Sequence[str], found: Sequence[str]) -> list[str]:
    """Give the folders that DomainBed would print under one name, though they begin as another."""
    misplaced = []
    for name, folder in zip(short, found, strict=True):
        meant = [other for other in short if folder.casefold().startswith(other.casefold())]
        if meant and name not in meant:
            misplaced.append(folder)
    return misplaced
