"""Where a job's state may lie: in its variables, its algorithm's code, and random generators."""

import enum
import inspect
import random
import sys
from collections import defaultdict
from collections.abc import Collection, Iterator, MutableMapping
from types import CodeType
from typing import Any

import numpy as np
import torch

from dare_domainbed.host.resume.graph import Inventory, Snapshot

_LIBRARIES = {"builtins", "abc", "typing", "torch", "dare_domainbed"}
_RANDOM = "random state"


def _names_used(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        yield from _names_used(inner) if isinstance(inner, CodeType) else ()


def _package(module: str) -> str:
    return module.partition(".")[0]


def _named_in_code(algorithm: type, packages: Collection[str]) -> dict[Any, set[str] | None]:
    """Follow the algorithm's code through `packages`, to the classes and modules that it names.

    A module comes with the names that the code may use in it. Of a class, every name counts.
    """
    classes: list[type] = []
    modules: dict[Any, set[str]] = defaultdict(set)
    reached: list[Any] = [algorithm]
    for thing in reached:  # The list grows as it is read.
        inner: list[Any] = list(getattr(thing, "__bases__", ()))
        own = _package(thing.__module__ or "") in packages
        if own and inspect.isclass(thing) and not issubclass(thing, enum.Enum):
            classes.append(thing)
            inner += vars(thing).values()
        elif own and inspect.isfunction(thing) and thing.__module__ in sys.modules:
            names, scopes = set(_names_used(thing.__code__)), [sys.modules[thing.__module__]]
            for scope in scopes:
                modules[scope] |= names
                inner += (values := [vars(scope)[name] for name in names & vars(scope).keys()])
                named = (one for one in values if inspect.ismodule(one) and one not in scopes)
                scopes += [one for one in named if _package(one.__name__) in packages]
        for one in (inspect.unwrap(one) if inspect.isroutine(one) else one for one in inner):
            if (inspect.isclass(one) or inspect.isfunction(one)) and one not in reached:
                reached.append(one)
    return {**dict.fromkeys(classes), **modules}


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
        packages = {_package(kind.__module__) for kind in algorithm.__mro__} - _LIBRARIES
        self._used = _named_in_code(algorithm, packages)
        self._owners = {_label(owner): owner for owner in sorted(self._used, key=_label)}
        self._left_out = set(getattr(algorithm, "derived_state", ()))
        self._inventory = Inventory(self._roots(), {"dare_domainbed", *packages})
        self.layout = self._inventory.layout

    def _roots(self) -> dict[str, Any]:
        roots = {name: self._variables[name] for name in self._names if name in self._variables}
        for label, owner in self._owners.items():
            used = self._used[owner]
            for name, value in sorted(vars(owner).items()):
                wanted = (used is None or name in used) and name not in self._left_out
                if wanted and _is_data(name, value):
                    roots[f"{label}.{name}"] = value
        return roots

    def capture(self) -> Snapshot:
        return self._inventory.capture({**self._roots(), _RANDOM: _random_state()})

    def restore(self, snapshot: Snapshot) -> None:
        roots = self._inventory.restore(snapshot)
        _set_random_state(*roots.pop(_RANDOM))
        for place, value in roots.items():
            label, _, name = place.rpartition(".")
            if label:
                setattr(self._owners[label], name, value)
            else:
                self._variables[name] = value
