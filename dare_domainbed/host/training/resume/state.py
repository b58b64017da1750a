"""Where a job's state may lie: in its variables, its algorithm's code, and random generators."""

import inspect
import random
from collections.abc import Collection, MutableMapping
from typing import Any

import numpy as np
import torch

from dare_domainbed.host.training.resume.graph import Inventory, Snapshot
from dare_domainbed.user_code.modules import LIBRARIES, package_of
from dare_domainbed.user_code.reach import Code, is_data

_RANDOM = "random state"
_FUNCTIONS = "functions"


def _label(owner: Any) -> str:
    return f"{owner.__module__}.{owner.__qualname__}" if inspect.isclass(owner) else owner.__name__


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
        self._variables = variables
        self._names = sorted(names)
        algorithm = type(variables["algorithm"])
        packages = {package_of(cls.__module__) for cls in algorithm.__mro__} - LIBRARIES
        self._code = Code([algorithm], packages)
        self._owners = {}
        for owner in (*self._code.classes, *self._code.modules):
            self._owners[_label(owner)] = owner
        self._left_out = set(getattr(algorithm, "derived_state", ()))
        self._inventory = Inventory(self._roots(), {"dare_domainbed", *self._code.packages})
        self.layout = self._inventory.layout

    def _roots(self) -> dict[str, Any]:
        """Give the variables, and the class attributes and globals that the algorithm names."""
        roots = {name: self._variables[name] for name in self._names if name in self._variables}
        for label, owner in self._owners.items():
            used = self._code.modules.get(owner)  # Of a class, every name counts.
            for name, value in sorted(vars(owner).items()):
                wanted = (used is None or name in used) and name not in self._left_out
                if wanted and is_data(name, value):
                    roots[f"{label}.{name}"] = value
        # A function may keep state in its attributes, its defaults or its closure.
        return {**roots, _FUNCTIONS: tuple(self._code.functions)}

    def capture(self) -> Snapshot:
        return self._inventory.capture({**self._roots(), _RANDOM: _random_state()})

    def restore(self, snapshot: Snapshot) -> None:
        """Put every root, and the random generators, back as they were."""
        roots = self._inventory.restore(snapshot)
        _set_random_state(*roots.pop(_RANDOM))
        del roots[_FUNCTIONS]
        for place, value in roots.items():
            label, _, name = place.rpartition(".")
            if label:
                setattr(self._owners[label], name, value)
            else:
                self._variables[name] = value
