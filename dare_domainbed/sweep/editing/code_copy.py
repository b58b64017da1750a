"""The copy of the user's plugins that a launch stores, and that its jobs run.

It mirrors the user's folders, so that a path from `__file__` still leads somewhere. Modules, and
the small files that they name, are copied. What else they may read beside them is a link.
"""

import ast
import hashlib
import os
import re
import shutil
import sys
import uuid
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from dare_domainbed import plugins
from dare_domainbed.files import STATE_FOLDER, json_digest
from dare_domainbed.user_code.modules import files_imported, is_install_folder

_LARGEST_DATA_FILE = 5 << 20  # Bytes. A larger one is weights or data, and gets a link.
_MOST_MODULES_OF_A_PACKAGE = 2_000  # A larger one is a library that is installed in editable form.
_MOST_LINKS_IN_A_FOLDER = 500  # In a fuller folder, only what the code names gets a link.
_MOST_LEVELS = 3  # How far a path from `__file__` is followed, up or down.
_FINDS_ITS_FOLDER = re.compile(rb"__file__|__path__|resources|pkgutil")
_GOES_UP = re.compile(rb"""parent\.parent|parents\[|dirname\(.*dirname\(|['"/]\.\.['"/]|pardir""")


@dataclass
class CodeCopy:
    """What the copy holds, by paths from its top."""

    files: dict[str, bytes] = field(default_factory=dict)
    links: dict[str, str] = field(default_factory=dict)
    folders: list[str] = field(default_factory=list)
    """Those from which modules are imported, in the order in which they are searched."""

    @property
    def place(self) -> str:
        """Where a sweep keeps it. Launches of the same code share one copy."""
        contents = {name: hashlib.sha256(data).hexdigest() for name, data in self.files.items()}
        return f"{STATE_FOLDER}/code/{json_digest([contents, self.links, self.folders])}"

    def write(self, sweep: Path) -> list[Path]:
        """Store the copy whole or not at all, and give the folders to import from."""
        top = sweep.absolute() / self.place
        if not top.exists():
            draft = top.with_name(f".{uuid.uuid4().hex}.partial")
            try:
                self._fill(draft)
                draft.rename(top)
            finally:
                shutil.rmtree(draft, ignore_errors=True)
        return [top / folder for folder in self.folders]

    def _fill(self, top: Path) -> None:
        for name, data in self.files.items():
            (top / name).parent.mkdir(parents=True, exist_ok=True)
            (top / name).write_bytes(data)
        for name, target in self.links.items():
            (top / name).symlink_to(target)


def _top_package(file: Path) -> Path | None:
    """Give the folder of the outermost package that a module lies in."""
    top = None
    for folder in file.parents:
        if not (folder / "__init__.py").is_file():
            break
        top = folder
    return top


def _modules_of_package(package: Path) -> list[Path]:
    """Give the modules of a package and of the packages inside it."""
    found = sorted(package.glob("*.py"))
    for marker in sorted(package.glob("*/__init__.py")):
        found += _modules_of_package(marker.parent)
    return found


def _import_folder(file: Path) -> Path:
    """Give the folder from which a module was imported."""
    on_the_path = {Path(os.path.abspath(entry)) for entry in sys.path}
    package = _top_package(file)
    for folder in file.parents:
        if folder in on_the_path:
            return folder
        if package and folder == package.parent and package.name in sys.modules:
            return folder
    return (package or file).parent


def _users_modules() -> dict[Path, Path]:
    """Give each file of the plugins and of what they import, with the folder that it came from."""
    reached = []
    for module in plugins.modules_run():
        reached += [getattr(module, "__file__", None) or "", *files_imported(module)]
    modules: dict[Path, Path] = {}
    packages: dict[Path, list[Path]] = {}
    for name in dict.fromkeys(reached):
        if not name.endswith(".py") or is_install_folder(name):
            continue
        file = Path(os.path.abspath(name))
        folder = _import_folder(file)
        top = folder / file.relative_to(folder).parts[0]
        if top not in packages:
            packages[top] = _modules_of_package(top) if (top / "__init__.py").is_file() else []
        if len(packages[top]) <= _MOST_MODULES_OF_A_PACKAGE:
            modules.update(dict.fromkeys([file, *packages[top]], folder))
    return modules


def _names_in(sources: Iterable[bytes]) -> set[str]:
    """Give the parts of every string in this code, among which are the files that it names."""
    names = set()
    for source in sources:
        try:
            tree = ast.parse(source)
        except (SyntaxError, ValueError):  # A package may hold a module that is never imported.
            continue
        for node in ast.walk(tree):
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                names.update(node.value.split("/"))
    return names


def _entries(folder: Path, sweep: Path) -> list[Path]:
    """Give what a folder holds that a job could need. No sweep is among that."""
    if not os.access(folder, os.R_OK):
        return []
    entries = []
    for entry in sorted(folder.iterdir()):
        is_a_sweep = sweep.is_relative_to(entry) or os.path.isdir(entry / STATE_FOLDER)
        if entry.name not in ("__pycache__", "domainbed", ".git") and not is_a_sweep:
            entries.append(entry)
    return entries


def _named_files(folder: Path, names: set[str], sweep: Path, levels: int) -> list[Path]:
    """Give the small files that the code names in a folder, or in the folders that it names."""
    found = []
    for entry in _entries(folder, sweep):
        if entry.name not in names or not os.access(entry, os.R_OK):
            continue
        if entry.is_file() and entry.stat().st_size <= _LARGEST_DATA_FILE:
            found.append(entry)
        elif entry.is_dir() and levels:
            found += _named_files(entry, names, sweep, levels - 1)
    return found


def _to_link(folders: Iterable[Path], whole: set[Path], names: set[str], sweep: Path) -> set[Path]:
    """Give all entries of the folders that are `whole`, and of the others those that are named."""
    found = set()
    for folder in folders:
        entries = _entries(folder, sweep)
        if folder in whole and len(entries) <= _MOST_LINKS_IN_A_FOLDER:
            found.update(entries)
        else:
            found.update(entry for entry in entries if entry.name in names)
    return found


def take_copy(sweep: Path) -> CodeCopy | None:
    """Read the running call's plugins as they are now. There is no copy of installed ones."""
    modules = _users_modules()
    if not modules:
        return None
    sweep = Path(os.path.abspath(sweep))
    contents = {file: file.read_bytes() for file in modules}
    readers = [file for file in modules if _FINDS_ITS_FOLDER.search(contents[file])]
    names = _names_in(contents.values()) if readers else set()

    searched = {file.parent for file in readers}
    for file in readers:
        if _GOES_UP.search(contents[file]):
            searched.update(file.parents[:_MOST_LEVELS])
    data_files = []
    for folder in searched:
        data_files += _named_files(folder, names, sweep, _MOST_LEVELS)
    for file in data_files:
        contents.setdefault(file, file.read_bytes())

    top = Path(os.path.commonpath([*modules.values(), *searched]))
    mirrored = {
        folder for file in contents for folder in file.parents if folder.is_relative_to(top)
    }
    packages = {file.parent for file in modules if file.name == "__init__.py"}
    whole = packages | {file.parent for file in [*readers, *data_files]}
    linked = _to_link(mirrored, whole, names, sweep) - mirrored - contents.keys()

    order = [Path(os.path.abspath(entry)) for entry in sys.path] + list(modules.values())
    folders = sorted(set(modules.values()), key=order.index)
    return CodeCopy(
        files={str(file.relative_to(top)): data for file, data in contents.items()},
        links={str(entry.relative_to(top)): str(entry) for entry in linked},
        folders=[str(folder.relative_to(top)) for folder in folders],
    )
