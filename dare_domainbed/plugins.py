"""The user's modules that register heads and algorithms."""

import importlib
import os
import sys
from collections.abc import Iterable
from functools import cache

from dare_domainbed.errors import UserError

VARIABLE, _OF_HEADS = "DARE_DOMAINBED_PLUGINS", "DARE_DOMAINBED_HEADS"


def names() -> list[str]:
    listed = " ".join(os.environ.get(variable, "") for variable in (VARIABLE, _OF_HEADS))
    return list(dict.fromkeys(listed.replace(",", " ").split()))


def declare(modules: Iterable[str], folders: Iterable[str]) -> None:
    """Add modules, and the folders that they may lie in, for this process and its children."""
    os.environ[VARIABLE] = ",".join(dict.fromkeys([*names(), *modules]))
    for folder in folders:
        sys.path.append(folder)
        paths = filter(None, [*os.environ.get("PYTHONPATH", "").split(os.pathsep), folder])
        os.environ["PYTHONPATH"] = os.pathsep.join(dict.fromkeys(paths))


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
