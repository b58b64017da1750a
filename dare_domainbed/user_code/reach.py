"""The classes, functions and modules that some code leads to.

A job's save lists these functions by their order here, so neither the set nor its order may change.
"""

import enum
import inspect
import sys
from collections import defaultdict
from collections.abc import Collection
from types import CodeType, FunctionType, ModuleType
from typing import Any

from dare_domainbed.user_code.modules import is_the_users, package_of


def is_code(value: Any) -> bool:
    return inspect.isclass(value) or inspect.isfunction(value)


def is_data(name: str, value: Any) -> bool:
    """Say whether an attribute of a class or a module holds a value, and not code or machinery."""
    if inspect.isroutine(value) or inspect.isclass(value) or inspect.ismodule(value):
        return False
    return not inspect.isdatadescriptor(value) and not name.startswith(("__", "_abc_"))


def unwrapped(value: Any) -> Any:
    """Give the function inside a property or a decorator. Any other value is given back."""
    if isinstance(value, property):
        return value.fget
    return inspect.unwrap(value) if inspect.isroutine(value) else value


def _names_used(code: CodeType) -> set[str]:
    """Give the globals and attributes that a function names, in its inner functions too."""
    names = set(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names |= _names_used(constant)
    return names


class Code:
    """The classes, functions and modules that `roots` lead to. Of libraries, only `packages`."""

    def __init__(self, roots: Collection[Any], packages: Collection[str] = ()) -> None:
        self.packages = set(packages)
        self.classes: list[type] = []
        self.functions: list[FunctionType] = []
        self.modules: dict[Any, set[str]] = defaultdict(set)
        """With the names that the code may use in each."""
        reached = list(filter(is_code, map(unwrapped, roots)))
        for definition in reached:  # The list grows as it is read.
            bases = getattr(definition, "__bases__", ())
            for value in map(unwrapped, [*bases, *self._enter(definition)]):
                if is_code(value) and value not in reached:
                    reached.append(value)

    def _follows(self, module: str) -> bool:
        """Say whether a module's code counts. A package of the user's does from then on."""
        if package_of(module) not in self.packages and is_the_users(module):
            self.packages.add(package_of(module))
        return package_of(module) in self.packages

    def _enter(self, definition: Any) -> list[Any]:
        """Note a class or a function, and give what it names, in the same order in any process."""
        if not self._follows(definition.__module__ or ""):
            return []
        if inspect.isclass(definition):
            if not issubclass(definition, enum.Enum):
                self.classes.append(definition)
            return list(vars(definition).values())
        self.functions.append(definition)
        if definition.__module__ not in sys.modules:
            return []
        return self._look_up(_names_used(definition.__code__), sys.modules[definition.__module__])

    def _look_up(self, names: set[str], home: ModuleType) -> list[Any]:
        """Give the values of these names in a module, and in the user's modules among them."""
        values = []
        modules = [home]
        for module in modules:  # The list grows as it is read.
            self.modules[module] |= names
            visited = list(modules)
            for name in sorted(names & vars(module).keys()):
                value = vars(module)[name]
                values.append(value)
                is_new_module = inspect.ismodule(value) and value not in visited
                if is_new_module and self._follows(value.__name__):
                    modules.append(value)
        return values
