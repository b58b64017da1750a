"""Which modules the user wrote, and which of those a piece of code imports."""

import ast
import sys
from collections.abc import Iterable
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, resolve_name
from pathlib import Path
from types import ModuleType

# These are never the user's, even where they are installed in editable form.
LIBRARIES = {"builtins", "abc", "typing", "torch", "dare_domainbed"}
_INSTALL_FOLDERS = {"site-packages", "dist-packages"}


def package_of(module: str) -> str:
    return module.partition(".")[0]


def is_install_folder(place: str) -> bool:
    """Say whether a file or a folder lies among the installed libraries."""
    return not _INSTALL_FOLDERS.isdisjoint(Path(place).parts)


def _is_not_installed(module: str, places: Iterable[str]) -> bool:
    """Say whether a module lies outside Python, DomainBed and the installed libraries."""
    package = package_of(module)
    if package in LIBRARIES or package == "domainbed" or package in sys.stdlib_module_names:
        return False
    return not all(map(is_install_folder, places))


def is_the_users(module: str) -> bool:
    """Say whether the imported module of this name was read from a file of the user's."""
    attributes = getattr(sys.modules.get(module), "__dict__", {})
    if attributes.get("__file__"):
        return _is_not_installed(module, [attributes["__file__"]])
    return _is_not_installed(module, attributes.get("__path__", ()))


def _find(name: str) -> list[ModuleSpec]:
    """Find a module of the user's and the packages above it, without running any of them."""
    package, *children = name.split(".")
    found = []
    spec = find_spec(package)
    while spec:
        folders = spec.submodule_search_locations
        if not _is_not_installed(spec.name, folders or [spec.origin or ""]):
            break
        found.append(spec)
        if not children or not folders:
            break
        spec = PathFinder.find_spec(f"{spec.name}.{children.pop(0)}", list(folders))
    return found


def _module_names(statement: ast.Import | ast.ImportFrom) -> list[str]:
    """Give the modules that a statement may import. In `from a import b`, `b` may be one."""
    names = [alias.name for alias in statement.names]
    if isinstance(statement, ast.Import):
        return names
    module = "." * statement.level + (statement.module or "")
    prefix = f"{module}." if statement.module else module
    return [module] + [prefix + name for name in names]


def import_statements(tree: ast.AST) -> list[ast.Import | ast.ImportFrom]:
    return [node for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)]


def files_behind(
    statements: Iterable[ast.Import | ast.ImportFrom], package: str | None
) -> list[str]:
    """Give the user's files that these statements import, and those that they import in turn.

    `package` is the one that relative imports start from. Stored digests depend on the order.
    """
    files: list[str] = []
    waiting = [(statement, package) for statement in statements]
    for statement, its_package in waiting:  # The list grows as it is read.
        specs = []
        for name in _module_names(statement):
            with suppress(ImportError, ValueError):  # The import is optional, or is never reached.
                specs += _find(resolve_name(name, its_package))
        for spec in specs:
            if not spec.has_location or not spec.origin or spec.origin in files:
                continue
            files.append(spec.origin)
            for inner in imports_of_file(spec.origin):
                waiting.append((inner, spec.parent))
    return files


def imports_of_file(file: str) -> list[ast.Import | ast.ImportFrom]:
    """Give a file's import statements. A compiled module shows none."""
    if not file.endswith(".py"):
        return []
    return import_statements(ast.parse(Path(file).read_bytes()))


def files_imported(module: ModuleType) -> list[str]:
    """Give the user's files that a module imports, directly or through others."""
    file = getattr(module, "__file__", None) or ""
    return files_behind(imports_of_file(file), module.__package__)
