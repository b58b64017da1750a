"""The user's modules that register heads and algorithms.

A job imports its plugins in a new process. So that a call of a public function sees the same code
as the jobs that it starts, each call runs its plugins afresh, and forgets them when it ends.
"""

import functools
import importlib
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any, TypeVar

from dare_domainbed.errors import UserError
from dare_domainbed.patching import swapped
from dare_domainbed.user_code.modules import is_install_folder, is_the_users, package_of

VARIABLE = "DARE_DOMAINBED_PLUGINS"
# A launch gives its jobs the folders of its copy of the plugins here, to be searched first.
COPY_VARIABLE = "DARE_DOMAINBED_PLUGIN_COPY"
_INTERACTIVE = "__main__"
Result = TypeVar("Result")


@dataclass(eq=False)
class _Call:
    """What one call of a public function has declared and imported."""

    modules: list[str] = field(default_factory=list)
    folders: list[str] = field(default_factory=list)
    added_paths: list[str] = field(default_factory=list)
    """The entries of `sys.path` that it or its plugins have added."""
    faults: dict[str, str] = field(default_factory=dict)
    """For each plugin that it has run, why that failed. It is empty for one that did not."""
    importing: str = ""
    """The plugin that is running now."""
    replaced: dict[str, ModuleType | None] = field(default_factory=dict)
    """For each module of the user's that it has run, the one that had that name before."""
    registrations: list[tuple[str, Callable[[], None]]] = field(default_factory=list)
    """The module that made each, and a function that takes it back."""
    cache: dict[Any, Any] = field(default_factory=dict)


_calls = [_Call()]  # The first stands for the process, outside any call.


def _declared_modules() -> list[str]:
    return [module for call in _calls for module in call.modules]


def names() -> list[str]:
    """Give the modules that the variable names, and those of the running call."""
    listed = os.environ.get(VARIABLE, "").replace(",", " ").split()
    return list(dict.fromkeys([*listed, *_declared_modules()]))


def declared_folders() -> list[str]:
    """Give the folders in which those modules are looked for first, in that order."""
    declared = [folder for call in _calls for folder in call.folders]
    return list(dict.fromkeys(reversed(declared)))


def _file_of(module: str, folders: list[str]) -> Path | None:
    """Find a module in these folders, without running it or the packages above it."""
    spec = None
    for name in module.split("."):
        spec = PathFinder.find_spec(name, folders)
        if spec is None:
            return None
        folders = list(spec.submodule_search_locations or ())
    return Path(spec.origin) if spec and spec.origin else None


def _refuse_second_meaning(module: str, folders: list[str]) -> None:
    """Refuse a name that the running call already uses for other code."""
    if module not in _calls[-1].modules:
        return
    before, now = _file_of(module, declared_folders()), _file_of(module, folders)
    if before and now and before.read_bytes() != now.read_bytes():
        raise UserError(
            f"The plugin {module!r} is both {before} and {now}, which differ. Give one sweep at a "
            "time, or move away the file that is out of date."
        )


def declare(modules: Iterable[str], folders: Iterable[str]) -> None:
    """Add modules, and the folders that they may lie in, until the running call ends."""
    call = _calls[-1]
    own_folders = [folder for folder in folders if not is_install_folder(folder)]
    importlib.invalidate_caches()
    for module in modules:
        _refuse_second_meaning(module, own_folders)
        call.modules.append(module)
    for folder in own_folders:
        call.folders.append(folder)
        call.added_paths.append(folder)
        sys.path.insert(0, folder)


def declare_in_place_of_loaded(modules: Iterable[str], folders: Iterable[str]) -> None:
    """Declare a stored copy of modules. If the running call has run others of their names, run it.

    The last of the `folders` is searched first.
    """
    call = _calls[-1]
    wanted = list(dict.fromkeys(modules))
    before = {module: _file_of(module, sys.path) for module in wanted}
    declare([], folders)
    call.modules += wanted
    moved = [module for module in wanted if _file_of(module, sys.path) != before[module]]
    if len(_calls) == 1 or call.faults.keys().isdisjoint(moved):
        return
    replaced = call.replaced
    call.replaced = {}
    for module in moved:
        call.faults.pop(module, None)
    try:
        load()
    finally:
        call.replaced.update(replaced)


@contextmanager
def declarations_undone() -> Iterator[None]:
    """Forget afterwards the plugins that the block declares or runs, and what they register."""
    call = _Call()
    _calls.append(call)
    try:
        yield
    finally:
        _calls.remove(call)
        for module, take_back in reversed(call.registrations):
            if module in call.replaced:
                take_back()
        for name, earlier in call.replaced.items():
            sys.modules.pop(name, None)
            if earlier:
                sys.modules[name] = earlier
        for folder in call.added_paths:
            with suppress(ValueError):  # A plugin may have changed the path.
                sys.path.remove(folder)


def cached_in_call(function: Callable[..., Result]) -> Callable[..., Result]:
    """Cache a function of the user's files or variables, which may change before the next call."""

    @functools.wraps(function)
    def cached(*arguments: Any) -> Result:
        cache, key = _calls[-1].cache, (function, *arguments)
        if key not in cache:
            cache[key] = function(*arguments)
        return cache[key]

    return cached


def _is_being_imported(spec: ModuleSpec | None) -> bool:
    return getattr(spec, "_initializing", False)


def _source_folders(plugin: str) -> list[str]:
    """Give the folders whose modules are run afresh with a plugin: its own, and PYTHONPATH."""
    found = [folder for call in _calls for folder in call.added_paths]
    found += filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    for folder in sys.path:
        if PathFinder.find_spec(package_of(plugin), [folder]):
            found.append(folder)
            break
    return [folder for folder in found if not is_install_folder(folder)]


def _modules_to_run_afresh(plugin: str) -> dict[str, ModuleType]:
    """Give the imported modules of the user's that those folders hold, or hold another of."""
    folders = _source_folders(plugin)
    packages = set()
    for name in list(sys.modules):
        is_own_package = "." not in name and name != _INTERACTIVE and is_the_users(name)
        if is_own_package and PathFinder.find_spec(name, folders):
            packages.add(name)
    found = {}
    for name, module in list(sys.modules.items()):
        if package_of(name) not in packages or name in _calls[-1].replaced:
            continue
        attributes = getattr(module, "__dict__", {})
        is_source = (attributes.get("__file__") or ".py").endswith(".py")
        if is_source and not _is_being_imported(attributes.get("__spec__")):
            found[name] = module
    return found


@contextmanager
def _run_afresh(plugin: str) -> Iterator[None]:
    """Hide the user's imported modules from the block, and note those that it imports."""
    call = _calls[-1]
    importlib.invalidate_caches()
    hidden = _modules_to_run_afresh(plugin)
    for name in hidden:
        del sys.modules[name]
    names_before, path_before = set(sys.modules), list(sys.path)
    try:
        yield
    finally:
        call.added_paths += [folder for folder in sys.path if folder not in path_before]
        for name in _modules_to_run_afresh(plugin).keys() - names_before:
            call.replaced[name] = hidden.get(name)
        for module, _ in call.registrations:
            if module not in sys.modules:  # It has failed half way.
                call.replaced[module] = hidden.get(module)
        for name, module_before in hidden.items():
            if package_of(name) not in call.replaced:
                sys.modules.setdefault(name, module_before)
            else:
                call.replaced.setdefault(name, module_before)


def _put_the_copy_first() -> None:
    """In a launched job, look in the launch's copy before all else, the working folder too."""
    copied = filter(None, os.environ.get(COPY_VARIABLE, "").split(os.pathsep))
    sys.path[:0] = [folder for folder in copied if folder not in sys.path]


def import_afresh(module: str) -> ModuleType:
    """Import a module of the user's as its files are now. Within one call, it runs only once."""
    _put_the_copy_first()
    # Python would take its cached copy for the file, after an edit within the same second.
    with swapped(sys, "dont_write_bytecode", True):
        if len(_calls) == 1 or module in _calls[-1].replaced:
            return importlib.import_module(module)
        with _run_afresh(module):
            return importlib.import_module(module)


def _advice_on_finding(plugin: str) -> str:
    if plugin.endswith(".py") and os.sep not in plugin:
        return f"Give the module's name, {plugin.removesuffix('.py')!r}, with no .py."
    return "Give a module's name, and put its file beside the spec or its folder on PYTHONPATH."


def _import(plugin: str) -> str:
    """Run a plugin, and give what went wrong, if anything."""
    call = _calls[-1]
    call.importing = plugin
    try:
        import_afresh(plugin)
    except Exception as error:  # A user's module may raise anything.
        fault = f"The plugin {plugin!r} cannot be imported: {type(error).__name__}: {error}"
        if isinstance(error, ModuleNotFoundError) and plugin.startswith(error.name or ""):
            fault += f". {_advice_on_finding(plugin)}"
        return fault
    finally:
        call.importing = ""
    return ""


def load() -> None:
    """Run each plugin that the running call has not yet run, and refuse one that fails."""
    if any(call.importing for call in _calls):  # A plugin has imported DomainBed, which asks too.
        return
    faults = _calls[-1].faults
    for plugin in names():
        if plugin not in faults:
            faults[plugin] = _import(plugin)
        if faults[plugin]:
            raise UserError(faults[plugin])


def modules_run() -> list[ModuleType]:
    """Give the plugins, and the modules of the user's that have been imported along with them."""
    load()
    imported = [*names(), *_calls[-1].replaced]
    return [sys.modules[name] for name in dict.fromkeys(imported) if is_the_users(name)]


def folders() -> list[str]:
    """Give the entries of the path in which the modules were found."""
    load()
    found = set()
    for name in names():
        package = vars(sys.modules[package_of(name)])
        for place in package.get("__path__") or [package["__file__"]]:
            found.add(os.path.dirname(os.path.abspath(place)))
    return sorted(found)


@dataclass(frozen=True)
class Origin:
    """The code that has registered a head or an algorithm."""

    module: str = _INTERACTIVE
    run: ModuleSpec | None = None
    """Stands for one import of that module. It is None for a call that is made at another time."""

    @classmethod
    def of_caller(cls, caller: FrameType) -> "Origin":
        """Give the module that is being imported, or else the caller's."""
        frame: FrameType | None = caller
        while frame and frame.f_code.co_name != "<module>":
            frame = frame.f_back
        spec = frame.f_globals.get("__spec__") if frame else None
        if spec and _is_being_imported(spec):
            return cls(spec.name, spec)
        return cls(caller.f_globals.get("__name__", _INTERACTIVE))

    @property
    def is_interactive(self) -> bool:
        """Whether it is a notebook or a script, whose variables may change at any time."""
        return self.module == _INTERACTIVE

    def may_replace(self, earlier: "Origin") -> bool:
        """Say whether this is the same code run again, or a spec's plugin over a notebook's."""
        if self.module == earlier.module:
            return self.run is None or self.run is not earlier.run
        return earlier.is_interactive and _calls[-1].importing in _declared_modules()

    def when_forgotten(self, take_back: Callable[[], None]) -> None:
        """Have a registration taken back if its module is forgotten as the running call ends."""
        if _calls[-1].importing:
            _calls[-1].registrations.append((self.module, take_back))
