"""The user's modules that register heads and algorithms."""

import importlib
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache

from dare_domainbed.errors import UserError

VARIABLE = "DARE_DOMAINBED_PLUGINS"
_declared_modules: list[str] = []
_declared_folders: list[str] = []


def names() -> list[str]:
    """Give the modules that the variable names, and those of the running call."""
    listed = os.environ.get(VARIABLE, "").replace(",", " ").split()
    return list(dict.fromkeys([*listed, *_declared_modules]))


def declared_folders() -> list[str]:
    """Give the folders that a child process needs on its path to find those modules."""
    return list(dict.fromkeys(_declared_folders))


def declare(modules: Iterable[str], folders: Iterable[str]) -> None:
    """Add modules, and the folders that they may lie in, until the running call ends."""
    _declared_modules.extend(modules)
    for folder in folders:
        _declared_folders.append(folder)
        sys.path.append(folder)


@contextmanager
def declarations_undone() -> Iterator[None]:
    """Forget afterwards what the block declares. What it has imported stays."""
    n_modules, n_folders = len(_declared_modules), len(_declared_folders)
    try:
        yield
    finally:
        for folder in _declared_folders[n_folders:]:
            with suppress(ValueError):  # A plugin may have changed the path.
                sys.path.remove(folder)
        del _declared_modules[n_modules:], _declared_folders[n_folders:]


@cache
def _fault(module: str) -> str:
    """A module that has failed is not run again, since it may have registered some names."""
    try:
        importlib.import_module(module)
    except Exception as error:  # A user's module may raise anything.
        absent = isinstance(error, ModuleNotFoundError) and module.startswith(error.name or "")
        hint = " Give a module's name, and put its folder on PYTHONPATH." if absent else ""
        return f"The plugin {module!r} cannot be imported: {type(error).__name__}: {error}{hint}"
    return ""


def load() -> None:
    for module in names():
        if fault := _fault(module):
            raise UserError(fault)


def folders() -> list[str]:
    """Give the entries of the path in which the modules were found."""
    load()
    modules = [vars(sys.modules[name.partition(".")[0]]) for name in names()]
    places = [place for one in modules for place in one.get("__path__") or [one["__file__"]]]
    return sorted({os.path.dirname(os.path.abspath(place)) for place in places})
