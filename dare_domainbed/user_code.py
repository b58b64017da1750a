"""The user's own code behind a class or a function, and a digest that changes when it is edited."""

import ast
import enum
import hashlib
import inspect
import re
import sys
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from functools import partial
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, resolve_name
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

LIBRARIES = {"builtins", "abc", "typing", "torch", "dare_domainbed"}
_WHOLE_FILE = range(sys.maxsize)
# Such constants differ between a login node and a job's, and say where to compute but not what.
_OF_THE_MACHINE = re.compile(r"cuda|gpu|device|n_jobs|workers|threads", re.IGNORECASE)
_A_DEVICE = re.compile(r"(device\(type=)?'(cpu|cuda|mps)\b.*")


def _names_used(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        yield from _names_used(inner) if isinstance(inner, CodeType) else ()


def package_of(module: str) -> str:
    return module.partition(".")[0]


def _lies_outside(module: str, places: Iterable[str]) -> bool:
    """Say whether it lies outside Python and what is installed, as a helper beside a fork does."""
    if package_of(module) in {*LIBRARIES, "domainbed", *sys.stdlib_module_names}:
        return False
    return any(not {"site-packages", "dist-packages"} & {*Path(one).parts} for one in places)


def _is_the_users(module: str) -> bool:
    known = vars(sys.modules[module]) if module in sys.modules else {}
    places = [known["__file__"]] if known.get("__file__") else known.get("__path__", ())
    return _lies_outside(module, places)


def _is_code(value: Any) -> bool:
    return inspect.isclass(value) or inspect.isfunction(value)


def _code_in(value: Any) -> Any:
    if isinstance(value, property):
        return value.fget
    return inspect.unwrap(value) if inspect.isroutine(value) else value


class Code:
    """The classes, functions and modules that `roots` lead to. Of libraries, only `packages`."""

    def __init__(self, roots: Collection[Any], packages: Collection[str] = ()) -> None:
        self.packages = set(packages)
        self.classes: list[type] = []
        self.functions: list[FunctionType] = []
        self.modules: dict[Any, set[str]] = defaultdict(set)
        """With the names that the code may use in each."""
        reached = [one for one in map(_code_in, roots) if _is_code(one)]
        for thing in reached:  # The list grows as it is read.
            for one in map(_code_in, [*getattr(thing, "__bases__", ()), *self._enter(thing)]):
                if _is_code(one) and one not in reached:
                    reached.append(one)

    def _follows(self, module: str) -> bool:
        if package_of(module) not in self.packages and _is_the_users(module):
            self.packages.add(package_of(module))
        return package_of(module) in self.packages

    def _enter(self, thing: Any) -> list[Any]:
        """Note a class or a function, and give what it names, in the same order in any process."""
        if not self._follows(thing.__module__ or ""):
            return []
        if inspect.isclass(thing):
            self.classes += [] if issubclass(thing, enum.Enum) else [thing]
            return list(vars(thing).values())
        self.functions.append(thing)
        names, values = set(_names_used(thing.__code__)), []
        scopes = [sys.modules[thing.__module__]] if thing.__module__ in sys.modules else []
        for scope in scopes:
            self.modules[scope] |= names
            values += (here := [vars(scope)[name] for name in sorted(names & vars(scope).keys())])
            named = (one for one in here if inspect.ismodule(one) and one not in scopes)
            scopes += [one for one in named if self._follows(one.__name__)]
        return values


def is_data(name: str, value: Any) -> bool:
    code = inspect.isroutine(value) or inspect.isclass(value) or inspect.ismodule(value)
    return not (code or inspect.isdatadescriptor(value) or name.startswith(("__", "_abc_")))


def _parts(value: Any, inside: tuple[int, ...] = ()) -> Iterator[Any]:
    """Give the classes and functions in a value, and its other parts as text."""
    if id(value) in inside:
        return
    inside = (*inside, id(value))
    if _is_code(value := _code_in(value)):
        yield value
        return
    if isinstance(value, partial):
        value = [value.func, *value.args, value.keywords]
    elif hasattr(value, "get_params"):
        value = [type(value), value.get_params(deep=False)]
    elif _is_the_users(type(value).__module__) and not isinstance(value, enum.Enum | Collection):
        value = [type(value), getattr(value, "__dict__", None) or repr(value)]
    if isinstance(value, dict | set | frozenset):
        value = sorted(value.items() if isinstance(value, dict) else value, key=repr)
    if isinstance(value, list | tuple):
        for item in value:
            yield from _parts(item, inside)
    elif hasattr(value, "tobytes"):
        yield hashlib.sha256(value.tobytes()).hexdigest()
    elif not _A_DEVICE.fullmatch(text := repr(value)):
        yield re.sub(r" at 0x\w+", "", text)


def _values_held(code: Code) -> Iterator[Any]:
    """Give the constants, class attributes, defaults and closures that the code can read."""
    scopes = [(one, vars(one).keys()) for one in code.classes]
    for owner, names in [*scopes, *code.modules.items()]:
        kept = (name for name in names & vars(owner).keys() if not _OF_THE_MACHINE.search(name))
        used = {name: vars(owner)[name] for name in kept}
        yield {name: value for name, value in used.items() if is_data(name, value)}
    for function in code.functions:
        yield function.__defaults__, function.__kwdefaults__
        with suppress(ValueError):  # A cell may be empty.
            held = [cell.cell_contents for cell in function.__closure__ or ()]
            yield [one for one in held if not inspect.ismodule(one)]


def _found(name: str) -> Iterator[ModuleSpec]:
    """Find a module of the user's and the packages above it, and run none of them."""
    spec, (_, *rest) = find_spec(package_of(name)), name.split(".")
    while spec and _lies_outside(spec.name, spec.submodule_search_locations or [spec.origin or ""]):
        yield spec
        if not (rest and (folders := spec.submodule_search_locations)):
            return
        spec = PathFinder.find_spec(f"{spec.name}.{rest.pop(0)}", list(folders))


def _imported(file: str, package: str | None, lines: range) -> Iterator[ModuleSpec]:
    """Find the user's modules that these lines of a file import."""
    for node in ast.walk(ast.parse(Path(file).read_bytes())):
        if not isinstance(node, ast.Import | ast.ImportFrom) or node.lineno not in lines:
            continue
        names = [alias.name for alias in node.names]
        if isinstance(node, ast.ImportFrom):
            module = "." * node.level + (node.module or "")
            names = [module, *(f"{module}{'.' * bool(node.module)}{name}" for name in names)]
        for name in names:
            with suppress(ImportError, ValueError):  # The import is optional, or is never reached.
                yield from _found(resolve_name(name, package))


def files_imported(module: ModuleType, lines: range = _WHOLE_FILE) -> list[str]:
    """Give the user's files that a module, or some lines of it, imports, and so on from those."""
    files: list[str] = []
    waiting = [(getattr(module, "__file__", None) or "", module.__package__, lines)]
    for file, package, part in waiting:  # The list grows as it is read.
        for found in _imported(file, package, part) if file.endswith(".py") else ():
            if found.has_location and found.origin and found.origin not in files:
                files.append(found.origin)
                waiting.append((found.origin, found.parent, _WHOLE_FILE))
    return files


def _imported_inside(thing: Any) -> list[str]:
    """What a function imports when it runs is no global, so those files count whole."""
    text, first = inspect.getsourcelines(thing)
    files = files_imported(sys.modules[thing.__module__], range(first, first + len(text)))
    return [hashlib.sha256(Path(file).read_bytes()).hexdigest() for file in files]


def sources_behind(*values: Any, packages: Collection[str] = ()) -> list[str]:
    """Give all that the user wrote and that these depend on: code, constants and arguments."""
    roots: list[Any] = []
    parts = list(_parts(values))
    while found := [one for one in parts if _is_code(one) and one not in roots]:
        roots += found
        parts = list(_parts([values, *_values_held(Code(roots, packages))]))
    code = Code(roots, packages)
    texts = [part if isinstance(part, str) else part.__qualname__ for part in parts]
    things: list[Any] = [*code.classes, *code.functions]
    for thing in things:
        with suppress(OSError, TypeError, KeyError):  # It was typed at a prompt.
            texts += [source := inspect.getsource(thing)]
            texts += _imported_inside(thing) if "import " in source else []
    return texts
