"""The user's own code behind a class or a function, and a digest that changes when it is edited."""

import enum
import hashlib
import inspect
import re
import sys
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

LIBRARIES = {"builtins", "abc", "typing", "torch", "dare_domainbed"}


def _names_used(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        yield from _names_used(inner) if isinstance(inner, CodeType) else ()


def package_of(module: str) -> str:
    return module.partition(".")[0]


def _is_the_users(module: str) -> bool:
    """Say whether it lies outside Python and what is installed, as a helper beside a fork does."""
    if package_of(module) in {*LIBRARIES, *sys.stdlib_module_names} or module not in sys.modules:
        return False
    known = vars(sys.modules[module])
    places = [known["__file__"]] if known.get("__file__") else list(known.get("__path__", ()))
    return any(not {"site-packages", "dist-packages"} & {*Path(one).parts} for one in places)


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


def _parts(value: Any) -> Iterator[Any]:
    """Give the classes and functions in a value, and its other parts as text."""
    if isinstance(value, partial):
        value = [value.func, *value.args, *sorted(value.keywords.items())]
    if isinstance(value, dict | set | frozenset):
        value = sorted(value.items() if isinstance(value, dict) else value, key=repr)
    if isinstance(value, list | tuple):
        for item in value:
            yield from _parts(item)
    elif inspect.isfunction(value):
        yield value
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        yield from _parts(
            [one for one in (*cells, *(value.__defaults__ or ())) if is_data("", one)]
        )
    elif hasattr(value, "get_params") and not inspect.isclass(value):
        yield from _parts([type(value), value.get_params(deep=False)])
    elif hasattr(value, "tobytes") and not inspect.isclass(value):
        yield hashlib.sha256(value.tobytes()).hexdigest()
    else:
        yield value if inspect.isclass(value) else re.sub(r" at 0x\w+", "", repr(value))


def source_of(thing: Any) -> str:
    with suppress(OSError, TypeError):  # It was typed at a prompt, or is no class or function.
        return inspect.getsource(thing)
    return ""


def sources_behind(*values: Any) -> list[str]:
    """Give all that the user wrote and that these depend on: code, constants and arguments."""
    parts = list(_parts(values))
    code = Code(parts)
    constants = [
        (name, vars(module)[name])
        for module, names in code.modules.items()
        for name in sorted(names & vars(module).keys())
        if is_data(name, vars(module)[name])
    ]
    parts += _parts(constants)
    named = [part if isinstance(part, str) else part.__qualname__ for part in parts]
    methods = {id(_code_in(one)) for cls in code.classes for one in vars(cls).values()}
    functions = [one for one in code.functions if id(one) not in methods]
    return [*named, *map(source_of, [*code.classes, *functions])]
