"""Where a job's state may lie: in its variables, its algorithm's code, and random generators."""

import enum
import inspect
import random
import sys
from collections import defaultdict
from collections.abc import Collection, Iterator, MutableMapping
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

import numpy as np
import torch

from dare_domainbed.host.resume.graph import Inventory, Snapshot

_LIBRARIES = {"builtins", "abc", "typing", "torch", "dare_domainbed"}
_RANDOM, _FUNCTIONS = "random state", "functions"


def _names_used(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        yield from _names_used(inner) if isinstance(inner, CodeType) else ()


def _package(module: str) -> str:
    return module.partition(".")[0]


def _is_the_users(module: str) -> bool:
    """Say whether it lies outside Python and what is installed, as a helper beside a fork does."""
    if _package(module) in {*_LIBRARIES, *sys.stdlib_module_names} or module not in sys.modules:
        return False
    known = vars(sys.modules[module])
    places = [known["__file__"]] if known.get("__file__") else list(known.get("__path__", ()))
    return any(not {"site-packages", "dist-packages"} & {*Path(one).parts} for one in places)


def _code_in(value: Any) -> Any:
    if isinstance(value, property):
        return value.fget
    return inspect.unwrap(value) if inspect.isroutine(value) else value


class _Code:
    """The classes, functions and modules that an algorithm's code leads to, less libraries."""

    def __init__(self, algorithm: type) -> None:
        self.packages = {_package(kind.__module__) for kind in algorithm.__mro__} - _LIBRARIES
        self.classes: list[type] = []
        self.functions: list[FunctionType] = []
        self.modules: dict[Any, set[str]] = defaultdict(set)
        """With the names that the code may use in each."""
        reached: list[Any] = [algorithm]
        for thing in reached:  # The list grows as it is read.
            for one in map(_code_in, [*getattr(thing, "__bases__", ()), *self._enter(thing)]):
                if (inspect.isclass(one) or inspect.isfunction(one)) and one not in reached:
                    reached.append(one)

    def _follows(self, module: str) -> bool:
        if _package(module) not in self.packages and _is_the_users(module):
            self.packages.add(_package(module))
        return _package(module) in self.packages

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


def _label(owner: Any) -> str:
    return f"{owner.__module__}.{owner.__qualname__}" if inspect.isclass(owner) else owner.__name__


def _is_data(name: str, value: Any) -> bool:
    code = inspect.isroutine(value) or inspect.isclass(value) or inspect.ismodule(value)
    return not (code or inspect.isdatadescriptor(value) or name.startswith(("__", "_abc_")))


def _random_state() -> tuple[Any, ...]:
    on_gpu = torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None
    return random.getstate(), np.random.get_state(), torch.get_rng_state(), on_gpu


def _set_random_state(of_python: Any, of_numpy: Any, on_cpu: Any, on_gpu: Any) -> None:
    random.setstate(of_python)
    np.random.set_state(of_numpy)
    torch.set_rng_state(on_cpu)
    if on_gpu is not None:
        torch.cuda.set_rng_state(on_gpu)


class State:
    """The `names` among `variables`, one of which is `algorithm`. Make it before any training."""

    def __init__(self, variables: MutableMapping[str, Any], names: Collection[str]) -> None:
        self._variables, self._names = variables, sorted(names)
        algorithm = type(variables["algorithm"])
        self._code = _Code(algorithm)
        self._owners = {_label(one): one for one in (*self._code.classes, *self._code.modules)}
        self._left_out = set(getattr(algorithm, "derived_state", ()))
        self._inventory = Inventory(self._roots(), {"dare_domainbed", *self._code.packages})
        self.layout = self._inventory.layout

    def _roots(self) -> dict[str, Any]:
        roots = {name: self._variables[name] for name in self._names if name in self._variables}
        for label, owner in self._owners.items():
            used = self._code.modules.get(owner)  # Of a class, every name counts.
            for name, value in sorted(vars(owner).items()):
                wanted = (used is None or name in used) and name not in self._left_out
                if wanted and _is_data(name, value):
                    roots[f"{label}.{name}"] = value
        # A function may keep state in its attributes, its defaults or its closure.
        return {**roots, _FUNCTIONS: tuple(self._code.functions)}

    def capture(self) -> Snapshot:
        return self._inventory.capture({**self._roots(), _RANDOM: _random_state()})

    def restore(self, snapshot: Snapshot) -> None:
        roots = self._inventory.restore(snapshot)
        _set_random_state(*roots.pop(_RANDOM))
        del roots[_FUNCTIONS]
        for place, value in roots.items():
            label, _, name = place.rpartition(".")
            if label:
                setattr(self._owners[label], name, value)
            else:
                self._variables[name] = value
