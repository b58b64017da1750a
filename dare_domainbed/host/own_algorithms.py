"""Training algorithms that are added to DomainBed from outside."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from dare_domainbed import plugins
from dare_domainbed.errors import UserError
from dare_domainbed.files import json_digest
from dare_domainbed.heads import registry
from dare_domainbed.host import declarations, modules
from dare_domainbed.user_code import package_of, sources_behind


@dataclass(frozen=True)
class AlgorithmSpec(registry.Searched):
    """Its space is laid over that of `parent`, its nearest base among DomainBed's algorithms."""

    parent: str
    algorithm: type

    @cached_property
    def sources(self) -> list[str]:
        own = {package_of(self.algorithm.__module__)} - {"domainbed", "dare_domainbed"}
        return sources_behind(self.algorithm, packages=own)

    @property
    def digest(self) -> str:
        return json_digest([self.parent, self.sources, self.first_draws()])


_SPECS: dict[str, AlgorithmSpec] = {}


def add_to(
    algorithms: Any, name: str, algorithm: type, space: Mapping[str, tuple[Any, Any]]
) -> None:
    registry.check_row_name(name)
    if hasattr(algorithms, name) or registry.is_head(name):
        raise UserError(f"The name {name!r} is taken. Register your algorithm under another.")
    if not (isinstance(algorithm, type) and issubclass(algorithm, algorithms.Algorithm)):
        raise UserError(f"{name} must be a subclass of domainbed.algorithms.Algorithm.")
    bases = [one for one in algorithm.__mro__ if vars(algorithms).get(one.__name__) is one]
    parent = next((one.__name__ for one in bases if one.__name__ in algorithms.ALGORITHMS), "ERM")
    (spec := AlgorithmSpec(dict(space), parent, algorithm)).check_space(name)
    _SPECS[name] = spec
    setattr(algorithms, name, algorithm)
    algorithms.ALGORITHMS.append(name)


def register_algorithm(
    name: str, algorithm: type, search_space: Mapping[str, tuple[Any, registry.Draw | None]]
) -> None:
    """Make a subclass of DomainBed's `Algorithm` available to scripts and specs as `name`.

    `search_space` maps each hparam to its default and a function that draws it from a
    `numpy.random.RandomState` (None keeps the default). It adds to the hparams of the algorithm's
    base class, or replaces them.
    """
    add_to(modules.load("algorithms"), name, algorithm, search_space)


def added(name: str) -> AlgorithmSpec | None:
    return _SPECS.get(name)


def spec_of(name: str) -> AlgorithmSpec | None:
    """DomainBed's algorithms take seconds to import, so that waits for a name that needs it."""
    if name not in declarations.builtin_algorithms() and not registry.is_head(name):
        modules.load("algorithms")
    return added(name)


def known_algorithms(wanted: Iterable[str]) -> list[str]:
    """Give DomainBed's algorithms and the added ones, which include any among `wanted`."""
    plugins.load()
    for name in wanted:
        spec_of(name)
    return [*declarations.builtin_algorithms(), *_SPECS]


def hparams_read(name: str) -> set[str]:
    if not (spec := spec_of(name)):
        return declarations.hparams_read(name)
    named = re.findall(r"""['"](\w+)['"]""", " ".join(spec.sources))
    return {*spec.space, *named, *hparams_read(spec.parent)}
