"""Registers the plugin whenever DomainBed is imported. dare_domainbed.pth loads this file.

It runs at the start of every Python process, so it imports nothing that is not loaded already.
Annotations are strings, since even `__future__` and `typing` cost time.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

EXTENDED = ("algorithms", "command_launchers", "datasets", "hparams_registry", "networks")
_CHECK_FOR_UPDATES = ("wilds.version", "ogb.version")
found_by_variable: "set[str]" = set()  # The checkouts that Python would not have found by itself.


def configured_checkout() -> str:
    return os.path.abspath(os.path.expanduser(os.environ.get("DOMAINBED_DIR") or "~/DomainBed"))


class _ExtendingLoader:
    """Loads one of DomainBed's modules, and then patches it."""

    def __init__(self, loader: "Any") -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> "Any":
        return getattr(self.__dict__["_loader"], name)

    def exec_module(self, module: "ModuleType") -> None:
        self._loader.exec_module(module)
        try:
            from dare_domainbed.host.registration import extend

            extend(module)
        except Exception as error:  # Half patched, DomainBed would ignore our hparams in silence.
            raise RuntimeError(
                f"dare-domainbed could not extend {module.__name__}: {error!r}. Install it again, "
                "or set DARE_DOMAINBED_AUTOLOAD=0 to run DomainBed without it."
            ) from error


class _Finder:
    """Finds the checkout if Python cannot, and wraps the loaders of the modules that we patch."""

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "ModuleSpec | None":
        if name == "outdated" and any(map(_is_being_imported, _CHECK_FOR_UPDATES)):
            # They do without it. With it, they start threads that can hang on an offline node.
            raise ModuleNotFoundError("dare-domainbed turns this check for updates off.", name=name)
        package, _, child = name.partition(".")
        if package != "domainbed" or (child and child not in EXTENDED):
            return None
        spec = self._find_as_python_would(name, path, target)
        if not child and (spec is None or not _has_code(spec)):
            from importlib.machinery import PathFinder

            found_by_variable.add(configured_checkout())
            return PathFinder.find_spec(name, [configured_checkout()]) or spec
        if child and spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _ExtendingLoader(spec.loader)  # type: ignore[assignment]
        return spec

    def _find_as_python_would(self, name: str, path: "Any", target: "Any") -> "ModuleSpec | None":
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec:
                return spec
        return None


def _is_being_imported(name: str) -> bool:
    return name in sys.modules and not hasattr(sys.modules[name], "check_outdated")


def _has_code(spec: "ModuleSpec") -> bool:
    """Tell a package from a mere folder that is named domainbed, such as one of results."""
    folders = spec.submodule_search_locations or []
    return spec.origin is not None or any(os.path.isdir(os.path.join(f, "lib")) for f in folders)


def install() -> None:
    """Have the plugin registered whenever DomainBed is imported."""
    if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder())


def start() -> None:
    """Install the hook, unless the user has turned the plugin off."""
    if os.environ.get("DARE_DOMAINBED_AUTOLOAD", "").lower() not in ("0", "false", "no", "off"):
        install()
