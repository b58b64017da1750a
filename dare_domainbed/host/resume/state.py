"""Where a job's state may lie: in its variables, its algorithm's classes, and random generators."""

import inspect
import random
import sys
from collections.abc import Collection, Iterator, MutableMapping
from types import CodeType
from typing import Any

import numpy as np
import torch

from dare_domainbed.host.resume.graph import Inventory, Snapshot

_LIBRARIES = ("builtins", "abc", "typing", "torch")
_RANDOM = "random state"


def _names_used(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        yield from _names_used(inner) if isinstance(inner, CodeType) else ()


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
        lineage = type(variables["algorithm"]).__mro__
        classes = [one for one in lineage if one.__module__.partition(".")[0] not in _LIBRARIES]
        self._owners: dict[str, Any] = {}
        self._globals: dict[str, set[str]] = {}
        for kind in classes:
            self._owners[f"{kind.__module__}.{kind.__qualname__}"] = kind
            for method in filter(inspect.isfunction, map(inspect.unwrap, vars(kind).values())):
                if module := sys.modules.get(method.__module__):
                    self._owners[module.__name__] = module
                    used = self._globals.setdefault(module.__name__, set())
                    used.update(_names_used(method.__code__))
        packages = {"dare_domainbed", *(kind.__module__.partition(".")[0] for kind in classes)}
        self._inventory = Inventory(self._roots(), packages)
        self.layout = self._inventory.layout

    def _roots(self) -> dict[str, Any]:
        roots = {name: self._variables[name] for name in self._names if name in self._variables}
        for label, owner in self._owners.items():
            for name in sorted(vars(owner).keys() & self._globals.get(label, vars(owner).keys())):
                if _is_data(name, value := vars(owner)[name]) and name != "derived_state":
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
