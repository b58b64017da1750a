"""Training algorithms that are added to DomainBed from outside."""

import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from dare_domainbed import plugins
from dare_domainbed.errors import UserError
from dare_domainbed.files import json_digest
from dare_domainbed.heads import registry
from dare_domainbed.heads.registry import CodeDigests, Searched, Space
from dare_domainbed.host import checkout_code, declarations, legacy, modules
from dare_domainbed.user_code.arguments import Argument, arguments_of_call
from dare_domainbed.user_code.digest import CodeDescription
from dare_domainbed.user_code.legacy import algorithm_digest
from dare_domainbed.user_code.modules import package_of

BUILT_IN = plugins.Origin(__name__)


@dataclass(frozen=True, eq=False)
class AlgorithmSpec(Searched):
    """One added algorithm. Its `space` is what its own registration gave."""

    name: str
    algorithm: type
    parent: str
    """Its nearest base among DomainBed's algorithms and the heads, whose hparams it starts with."""
    parent_in_release3: str
    version: str | None
    origin: plugins.Origin
    arguments: Mapping[str, Argument]
    """Those of `register_algorithm`, with their expressions."""

    def lineage(self) -> list["AlgorithmSpec"]:
        """Give the added algorithms whose hparams it inherits, the furthest first, and itself."""
        found = [self]
        for base in self.algorithm.__mro__:
            specs = _SPECS_OF_CLASS.get(base, {})
            if base.__name__ in specs and base.__name__ != self.name:
                found.append(specs[base.__name__])
            elif specs and base is not self.algorithm:
                found.append(next(iter(specs.values())))
        return found[::-1]

    @property
    def search(self) -> Searched:
        """All that is laid over the parent's hparams."""
        space: dict[str, Any] = {}
        for spec in self.lineage():
            space.update(spec.space)
        return Searched(space)

    @property
    def base(self) -> str:
        """The checkout's algorithm that it is built on. A head is built on ERM."""
        return self.parent if self.parent in declarations.builtin_algorithms() else "ERM"

    @property
    def _packages(self) -> set[str]:
        """The algorithm's own package counts as the user's code, also where it is installed."""
        others = {"domainbed", "dare_domainbed", *sys.stdlib_module_names}
        return {package_of(self.algorithm.__module__)} - others

    def description(self) -> CodeDescription:
        """Describe its code, and the search spaces that it has or inherits."""
        arguments = [self.arguments.get("algorithm", Argument(self.algorithm))]
        for spec in self.lineage():
            arguments.append(spec.drawn_argument(spec.arguments.get("search_space", Argument({}))))
        return CodeDescription(arguments, self._packages)

    def _compute_digests(self) -> CodeDigests:
        """Hash its code and search space, or else its version, as we do and as release 3 did."""
        if self.version is None:
            parts = [self.parent, self.description().text]
            if not checkout_code.is_upstreams(self.base):  # It changes with a fork's class.
                parts.append(checkout_code.digest(self.base))
            current = json_digest(parts)
        else:
            current = json_digest(["version", self.version])
        if self.version is not None and self.origin is not BUILT_IN:
            return CodeDigests(current)
        draws = legacy.search_of(self.name, self.space).first_draws()
        packages = {package_of(self.algorithm.__module__)} - {"domainbed", "dare_domainbed"}
        earlier = algorithm_digest(self.algorithm, packages, self.parent_in_release3, draws)
        return CodeDigests(current, earlier)

    _first_digests = cached_property(_compute_digests)
    _digests_in_call = plugins.cached_in_call(_compute_digests)

    @property
    def digests(self) -> CodeDigests:
        """They are kept, since training may change what the code holds. A notebook may too."""
        return self._digests_in_call() if self.origin.is_interactive else self._first_digests


_SPECS: dict[str, AlgorithmSpec] = {}
# A class stays here when a notebook replaces it, since its subclasses still inherit from it.
_SPECS_OF_CLASS: dict[type, dict[str, AlgorithmSpec]] = {}


def _put(algorithms: Any, name: str, spec: AlgorithmSpec | None) -> None:
    """Make `name` stand for this algorithm in DomainBed's module, or for none."""
    _SPECS.pop(name, None)
    vars(algorithms).pop(name, None)
    if name in algorithms.ALGORITHMS:
        algorithms.ALGORITHMS.remove(name)
    if spec:
        _SPECS[name] = spec
        setattr(algorithms, name, spec.algorithm)
        algorithms.ALGORITHMS.append(name)


def _is_taken(algorithms: Any, name: str, origin: plugins.Origin) -> bool:
    if registry.is_head(name):
        return True
    held = getattr(algorithms, name, None)
    if name in _SPECS and held is _SPECS[name].algorithm:
        return not origin.may_replace(_SPECS[name].origin)
    is_forgotten_head = getattr(held, "head_name", None) == name
    return hasattr(algorithms, name) and not is_forgotten_head


def _stock_base(algorithms: Any, algorithm: type) -> type | None:
    """Give the nearest class that DomainBed lists, and that was not added as an algorithm."""
    for base in algorithm.__mro__:
        name = base.__name__
        is_listed = vars(algorithms).get(name) is base and name in algorithms.ALGORITHMS
        if is_listed and name not in _SPECS:
            return base
    return None


def _check_recordable(spec: AlgorithmSpec) -> None:
    try:
        json_digest(spec.first_draws())
    except TypeError as error:
        raise UserError(
            f"The hparams of {spec.name} must be numbers, text, or lists or dicts of those, since "
            f"each job records them: {error}."
        ) from error


def add_to(
    algorithms: Any,
    name: str,
    algorithm: type,
    space: Space,
    version: str | None,
    origin: plugins.Origin,
    arguments: Mapping[str, Argument],
) -> None:
    """Add an algorithm to DomainBed's module `algorithms`, or refuse it."""
    registry.check_row_name(name)
    if _is_taken(algorithms, name, origin):
        raise UserError(f"The name {name!r} is taken. Register your algorithm under another.")
    if not isinstance(algorithm, type) or not issubclass(algorithm, algorithms.Algorithm):
        raise UserError(f"{name} must be a subclass of domainbed.algorithms.Algorithm.")
    stock_base = _stock_base(algorithms, algorithm)
    spec = AlgorithmSpec(
        space=dict(space),
        name=name,
        algorithm=algorithm,
        parent=stock_base.__name__ if stock_base else "ERM",
        parent_in_release3=legacy.parent_of(algorithms, algorithm),
        version=version,
        origin=origin,
        arguments=arguments,
    )
    spec.check_space(name)
    _check_recordable(spec)
    origin.when_forgotten(partial(_put, algorithms, name, _SPECS.get(name)))
    _put(algorithms, name, spec)
    is_domainbeds = algorithm.__module__ == algorithms.__name__ and origin is not BUILT_IN
    if not is_domainbeds:  # `ERM` under a second name must not change what `ERM` hands down.
        _SPECS_OF_CLASS.setdefault(algorithm, {})[name] = spec


def register_algorithm(
    name: str, algorithm: type, search_space: Space, *, version: str | int | None = None
) -> None:
    """Make a subclass of DomainBed's `Algorithm` available to scripts and specs as `name`.

    Running the same code again, as in a notebook's cell, replaces the algorithm. A name that
    DomainBed, this package or another module has taken is refused.

    Parameters
    ----------
    name : str
        The algorithm's name in specs, commands and leaderboards.
    algorithm : class
        It inherits the hparams of each algorithm that it is a subclass of, or else ERM's.
    search_space : dict
        It maps each further or replaced hparam to its default and a function that draws it from a
        `numpy.random.RandomState`. None in place of the function keeps the default.
    version : str or int, optional
        Finished jobs are out of date when this changes. Without it, they are when the code does.

    Examples
    --------
    >>> from domainbed.algorithms import ERM
    >>> from domainbed.hparams_registry import default_hparams
    >>> from dare_domainbed import register_algorithm
    >>> slow = {"lr": (1e-5, lambda random: 10 ** random.uniform(-6, -4.5))}
    >>> register_algorithm("Example-slow", ERM, slow)
    >>> default_hparams("Example-slow", "PACS")["lr"]
    1e-05
    """
    caller = sys._getframe(1)
    add_to(
        modules.load("algorithms"),
        name,
        algorithm,
        search_space,
        None if version is None else str(version),
        plugins.Origin.of_caller(caller),
        arguments_of_call(
            caller, register_algorithm, algorithm=algorithm, search_space=search_space
        ),
    )


def added(name: str) -> AlgorithmSpec | None:
    """Give the added algorithm of this name, as far as DomainBed has been imported."""
    return _SPECS.get(name)


def spec_of(name: str) -> AlgorithmSpec | None:
    """Give the added algorithm of this name. Import DomainBed, which is slow, if need be."""
    if name not in declarations.builtin_algorithms() and not registry.is_head(name):
        modules.load("algorithms")
    return _SPECS.get(name)


def known_algorithms(wanted: Iterable[str]) -> list[str]:
    """Give DomainBed's algorithms and the added ones, which include any among `wanted`."""
    plugins.load()
    for name in wanted:
        spec_of(name)
    return [*declarations.builtin_algorithms(), *_SPECS]


def hparams_read(name: str) -> set[str]:
    """Give the hparams that a job of this algorithm may read."""
    spec = spec_of(name)
    if spec is None:
        return declarations.hparams_read(name)
    return {*spec.search.space, *spec.description().strings, *hparams_read(spec.parent)}
