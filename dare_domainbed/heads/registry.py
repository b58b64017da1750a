"""Every head that a sweep can name: its estimator, its search space, and hparams -> head.

Both routes read this table, so they cannot drift apart.
"""

import inspect
import math
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from dare_domainbed import plugins
from dare_domainbed.data.splits import seed_hash
from dare_domainbed.errors import UserError, unknown_name
from dare_domainbed.files import json_digest
from dare_domainbed.heads import adapter
from dare_domainbed.heads.adaptive import AdaptiveProbe
from dare_domainbed.heads.classifiers import DAREClassifier, GroupDROProbe, IRMProbe, LinearProbe
from dare_domainbed.heads.ensemble import EnsembleProbe
from dare_domainbed.heads.t3a import T3AProbe
from dare_domainbed.heads.validation import SettingError
from dare_domainbed.user_code import legacy
from dare_domainbed.user_code.arguments import Argument, arguments_of_call
from dare_domainbed.user_code.digest import CodeDescription

Draw = Callable[[np.random.RandomState], Any]
Space = Mapping[str, tuple[Any, Draw | None]]  # hparam -> (default, random draw)
ALIASES = {"ERMProbe": "ERM-probe"}
PREFIXES = ("dare_", "head_")
_DRAWS_HASHED = 20  # Stored digests depend on this.
_DRAWS_CHECKED = 5
_REVISION_LENGTH = 6


def _without_numpy(value: Any) -> Any:
    """Turn NumPy's numbers and arrays into Python's, at any depth, since records are JSON."""
    if isinstance(value, np.generic | np.ndarray):
        return _without_numpy(value.tolist())
    if type(value) in (list, tuple):
        return type(value)(map(_without_numpy, value))
    if isinstance(value, dict):
        return {_without_numpy(key): _without_numpy(item) for key, item in value.items()}
    return value


@dataclass(frozen=True)
class CodeDigests:
    """What names the code of a head or an algorithm, as it is now."""

    current: str
    of_release3: str = ""
    """What release 3 would have stored for it. It is empty if no stored result can have that."""


@dataclass(frozen=True, eq=False)
class Searched:
    """Something with a search space."""

    space: Space

    def _values(self, choose: Callable[[str, Any, Draw | None], Any]) -> Mapping[str, Any]:
        values = {}
        for name, (default, draw) in self.space.items():
            if default is not ...:
                values[name] = _without_numpy(choose(name, default, draw))
        return values

    def defaults(self) -> Mapping[str, Any]:
        return self._values(lambda name, default, draw: default)

    def random(self, seed: int) -> Mapping[str, Any]:
        """Draw each hparam from its own stream, as DomainBed does."""

        def choose(name: str, default: Any, draw: Draw | None) -> Any:
            return draw(np.random.RandomState(seed_hash(seed, name))) if draw else default

        return self._values(choose)

    def of_draw(self, hparams_seed: int, trial: int) -> Mapping[str, Any]:
        """Give the hparams that DomainBed's training script gets for these two seeds."""
        return self.random(seed_hash(hparams_seed, trial)) if hparams_seed else self.defaults()

    def check_space(self, name: str) -> None:
        """Refuse a space that is malformed, or whose draws could not be made again or recorded."""
        for key, entry in self.space.items():
            if not isinstance(entry, tuple | list) or len(entry) != 2:
                raise UserError(f"The hparam {key} of {name} must be (default, function or None).")
        for seed in range(_DRAWS_CHECKED):
            if repr(self.random(seed)) != repr(self.random(seed)):
                raise UserError(
                    f"The search space of {name} gives other values each time. Draw only from the "
                    "RandomState that each function is given."
                )

    def first_draws(self) -> list[Mapping[str, Any]]:
        """Give the draws that stand for the space in a digest."""
        return [self.of_draw(draw, trial=0) for draw in range(_DRAWS_HASHED)]

    def drawn_argument(self, given: Argument) -> Argument:
        """Put each hparam's first draws in the place of the search space that was `given`."""
        draws = self.first_draws()
        return replace(given, value={name: [draw[name] for draw in draws] for name in draws[0]})


@dataclass(frozen=True, eq=False)
class HeadSpec(Searched):
    """How a sweep makes a head. Less its prefix, an hparam is an argument of the estimator."""

    estimator: Callable[..., Any]
    adapts: bool = False
    """Whether the head sees unlabelled inputs of the test domain."""
    version: str | None = None
    origin: plugins.Origin = field(default_factory=plugins.Origin)
    arguments: Mapping[str, Argument] = field(default_factory=dict)
    """Those of `register_head`, with their expressions."""

    def _compute_digests(self) -> CodeDigests:
        """Hash its code and search space, or else its version, as we do and as release 3 did."""
        if self.version is not None:
            return CodeDigests(self.version)
        estimator = self.arguments.get("estimator", Argument(self.estimator))
        space = self.drawn_argument(self.arguments.get("search_space", Argument(self.space)))
        current = json_digest([CodeDescription([estimator, space]).text, self.adapts])
        earlier = legacy.head_digest(self.estimator, self.first_draws(), self.adapts)
        return CodeDigests(current[:_REVISION_LENGTH], earlier[:_REVISION_LENGTH])

    _first_digests = cached_property(_compute_digests)
    _digests_in_call = plugins.cached_in_call(_compute_digests)

    @property
    def digests(self) -> CodeDigests:
        """They are kept, since a fit may change what the code holds. A notebook may too."""
        return self._digests_in_call() if self.origin.is_interactive else self._first_digests

    @property
    def is_built_in(self) -> bool:
        return self.origin.module == __name__

    @property
    def revision(self) -> str:
        """It changes when the head's results would, and is part of each one's folder name."""
        return self.digests.current

    def own(self, hparams: Mapping[str, Any]) -> dict[str, Any]:
        """Give those of `hparams` that this head has."""
        return {name: value for name, value in hparams.items() if name in self.space}

    def build(self, hparams: Mapping[str, Any], device: Any = None, seed: int = 0) -> Any:
        """Make the unfitted head, or refuse hparams that it could not be fitted with."""
        arguments, hparam_of = {}, {}
        for hparam, value in {**self.defaults(), **self.own(hparams)}.items():
            arguments[_argument(hparam)] = math.inf if value == "inf" else value  # JSON has none.
            hparam_of[_argument(hparam)] = hparam
        try:
            head = self.estimator(**arguments)
            adapter.configure(head, device, seed)
            adapter.check_params(head)
        except SettingError as error:
            hparam = hparam_of.get(error.argument, error.argument)
            raise UserError(f"The hparam {hparam} {error.problem}") from error
        except ValueError as error:
            raise UserError(f"The head refuses its hparams: {error}") from error
        return head


_SPECS: dict[str, HeadSpec] = {}


def _argument(hparam: str) -> str:
    return hparam.split("_", 1)[1]


def check_row_name(name: str) -> None:
    if not re.fullmatch(r"[A-Za-z][\w.+-]*", name):
        raise UserError(f"The name {name!r} must be a letter, then letters, digits or _.+-")


def _check_arguments(name: str, estimator: Callable[..., Any], space: Space) -> None:
    """Refuse hparams that are not the estimator's arguments."""
    for hparam in space:
        if not hparam.startswith(PREFIXES):
            raise UserError(f"The hparam {hparam!r} of {name} must start with 'head_'.")
    try:
        inspect.signature(estimator).bind(**dict.fromkeys(map(_argument, space)))
    except TypeError as error:
        raise UserError(
            f"The hparams of {name}, less 'head_', must be the arguments of its class: {error}."
        ) from error
    except ValueError:
        pass  # A compiled class may show no signature.


def _put(name: str, spec: HeadSpec | None) -> None:
    if spec:
        _SPECS[name] = spec
    else:
        _SPECS.pop(name, None)


@contextmanager
def heads_kept() -> Iterator[None]:
    """Let the block run an older copy of a plugin, and keep the heads that are registered now."""
    registered = dict(_SPECS)
    for spec in registered.values():
        _ = spec.digests  # They are read from its modules, which the block replaces.
    try:
        yield
    finally:
        _SPECS.update(registered)


def register_head(
    name: str,
    estimator: Callable[..., Any],
    search_space: Space,
    *,
    adapts: bool = False,
    version: str | int | None = None,
) -> None:
    """Make a classifier available to sweeps as the algorithm `name`.

    Running the same code again, as in a notebook's cell, replaces the head. The name of a built-in
    head, or of one that another module has registered, is refused.

    Parameters
    ----------
    name : str
        The head's name in specs, commands and leaderboards.
    estimator : class or function
        It gives an unfitted head, which has `fit(X, y)` and `predict(X)`.
    search_space : dict
        It maps each hparam, named `head_` plus an argument of `estimator`, to its default and a
        function that draws it from a `numpy.random.RandomState`. None in place of the function
        keeps the default. With the default `...`, the argument is passed only if a user sets it.
    adapts : bool, default=False
        Whether the head gets the unlabelled inputs of each domain. It is then ranked apart.
    version : str or int, optional
        Stored heads are fitted anew when this changes. Without it, they are when the code does.

    Examples
    --------
    >>> from sklearn.neighbors import KNeighborsClassifier
    >>> from dare_domainbed import register_head
    >>> space = {"head_n_neighbors": (5, lambda random: random.randint(1, 50))}
    >>> register_head("Example-kNN", KNeighborsClassifier, space)
    """
    check_row_name(name)
    caller = sys._getframe(1)
    origin, earlier = plugins.Origin.of_caller(caller), _SPECS.get(ALIASES.get(name, name))
    if earlier and not origin.may_replace(earlier.origin):
        raise UserError(
            f"A head named {name!r} is already registered, by {earlier.origin.module}. Register "
            "yours under another name."
        )
    _check_arguments(name, estimator, search_space)
    spec = HeadSpec(
        dict(search_space),
        estimator,
        adapts,
        None if version is None else str(version),
        origin,
        arguments_of_call(caller, register_head, estimator=estimator, search_space=search_space),
    )
    spec.check_space(name)
    _put(name, spec)
    origin.when_forgotten(partial(_put, name, earlier))


def _log_uniform(low: float, high: float) -> Draw:
    return lambda random: 10 ** random.uniform(math.log10(low), math.log10(high))


_L2 = _log_uniform(1e-4, 1)
_SOLVER: Space = {
    "head_tol": (1e-4, None),
    "head_max_iter": (2000, None),
    "head_class_weight": (..., None),
}
_PROBE: Space = {"head_l2": (1e-3, _L2), "head_normalize": (..., None), **_SOLVER}
_WEIGHTED = {**_PROBE, "head_domain_weighting": ("equal", None)}
_WHITENED: Space = {
    **_PROBE,
    "head_l2": (1e-2, _L2),
    "dare_shrinkage": (0.1, lambda random: random.uniform(0.03, 0.95)),
    "dare_shrinkage_target": ("identity", None),
    "dare_test_whitener": ("mean_whitener", None),
    "dare_whitening": ("per_domain", None),
    "dare_prior": (..., None),
}
_SUPPORTS = (1, 5, 20, 50, 100, "inf")  # T3A's authors search these.
_T3A = {**_WEIGHTED, "head_supports": (100, lambda random: _SUPPORTS[random.randint(6)])}
_SELF_TUNED = {**_SOLVER, "head_tol": (2e-4, None)}


def _ours(
    name: str, estimator: Callable[..., Any], space: Space, adapts: bool = False, version: str = ""
) -> None:
    """Add a built-in head. Its version is part of the names of its stored results."""
    _SPECS[name] = HeadSpec(space, estimator, adapts, version, plugins.Origin(__name__))


_ours("DARE", DAREClassifier, {**_WHITENED, "dare_penalty": (10.0, _log_uniform(1, 100))})
_ours("ERM-probe", LinearProbe, _WEIGHTED)
_ours("IRM-probe", IRMProbe, {**_PROBE, "head_strength": (10.0, _log_uniform(0.1, 1000))})
_ours("GroupDRO-probe", GroupDROProbe, {**_PROBE, "head_strength": (10.0, _log_uniform(0.1, 100))})
_ours("DARE-JIT", partial(DAREClassifier, penalty=0.0), _WHITENED, adapts=True)
_ours("Ensemble-probe", EnsembleProbe, _SELF_TUNED, version="2")
_ours("Adaptive-probe", AdaptiveProbe, _SELF_TUNED, adapts=True, version="2")
_ours("T3A-probe", T3AProbe, _T3A, adapts=True)


def head_specs() -> Mapping[str, HeadSpec]:
    """Give every head by name, those of the plugins too."""
    plugins.load()
    return _SPECS


def is_head(name: str) -> bool:
    return name in ALIASES or name in head_specs()


def head_spec(name: str) -> HeadSpec:
    """Give the head of this name, or refuse the name."""
    if not is_head(name):
        hint = f"For a head of your own, name its module in {plugins.VARIABLE}."
        raise UserError(f"{unknown_name('head', name, head_specs())} {hint}")
    for spec in _SPECS.values():
        _ = spec.digests  # By now its whole module has run, and no fit has changed what it holds.
    return _SPECS[ALIASES.get(name, name)]
