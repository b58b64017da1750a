"""Every head that a sweep can name: its estimator, its search space, and hparams -> head.

Both routes read this table, so they cannot drift apart.
"""

import inspect
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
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
from dare_domainbed.user_code import sources_behind

Draw = Callable[[np.random.RandomState], Any]
ALIASES = {"ERMProbe": "ERM-probe"}
PREFIXES = ("dare_", "head_")
_DRAWS_HASHED, _DRAWS_CHECKED = 20, 5


@dataclass(frozen=True)
class Searched:
    """Something with a search space."""

    space: Mapping[str, tuple[Any, Draw | None]]
    """hparam -> (default, random draw)."""

    def defaults(self) -> Mapping[str, Any]:
        return {name: default for name, (default, _) in self.space.items() if default is not ...}

    def of_draw(self, hparams_seed: int, trial: int) -> Mapping[str, Any]:
        """Give the hparams that DomainBed's training script gets for these two seeds."""
        return self.random(seed_hash(hparams_seed, trial)) if hparams_seed else self.defaults()

    def random(self, seed: int) -> Mapping[str, Any]:
        """Draw each hparam from its own stream, as DomainBed does."""
        drawn = {
            name: draw(np.random.RandomState(seed_hash(seed, name))) if draw else default
            for name, (default, draw) in self.space.items()
            if default is not ...
        }
        # NumPy's scalars would break DomainBed's JSON dump.
        return {k: v.item() if isinstance(v, np.generic) else v for k, v in drawn.items()}

    def check_space(self, name: str) -> None:
        for key, entry in self.space.items():
            if not (isinstance(entry, tuple | list) and len(entry) == 2):
                raise UserError(f"The hparam {key} of {name} must be (default, function or None).")
        if any(
            repr(self.random(seed)) != repr(self.random(seed)) for seed in range(_DRAWS_CHECKED)
        ):
            raise UserError(
                f"The search space of {name} gives other values each time. Draw only from the "
                "RandomState that each function is given."
            )

    def first_draws(self) -> list[Mapping[str, Any]]:
        """These stand for the space in a digest."""
        return [self.of_draw(draw, trial=0) for draw in range(_DRAWS_HASHED)]


@dataclass(frozen=True)
class HeadSpec(Searched):
    """How a sweep makes a head. Less its prefix, an hparam is an argument of the estimator."""

    estimator: Callable[..., Any]
    adapts: bool = False
    """Whether the head sees unlabelled inputs of the test domain."""
    version: str | None = None

    @cached_property
    def revision(self) -> str:
        """It changes when the head's results would, and is part of each one's folder name."""
        if self.version is not None:
            return self.version
        return json_digest([sources_behind(self.estimator), self.first_draws(), self.adapts])[:6]

    def own(self, hparams: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in hparams.items() if name in self.space}

    def build(self, hparams: Mapping[str, Any], device: Any = None, seed: int = 0) -> Any:
        """Make the unfitted head, or refuse hparams that it could not be fitted with."""
        values = {**self.defaults(), **self.own(hparams)}
        # JSON has no infinity.
        arguments = {_argument(k): math.inf if v == "inf" else v for k, v in values.items()}
        try:
            head = self.estimator(**arguments)
            adapter.configure(head, device, seed)
            adapter.check_params(head)
        except SettingError as error:
            name = next((key for key in values if _argument(key) == error.argument), error.argument)
            raise UserError(f"The hparam {name} {error.problem}") from error
        except ValueError as error:
            raise UserError(f"The head refuses its hparams: {error}") from error
        return head


_SPECS: dict[str, HeadSpec] = {}


def _argument(hparam: str) -> str:
    return hparam.split("_", 1)[1]


def check_row_name(name: str) -> None:
    if not re.fullmatch(r"[A-Za-z][\w.+-]*", name):
        raise UserError(f"The name {name!r} must be a letter, then letters, digits or _.+-")


def register_head(
    name: str,
    estimator: Callable[..., Any],
    search_space: Mapping[str, tuple[Any, Draw | None]],
    *,
    adapts: bool = False,
    version: str | int | None = None,
) -> None:
    """Make a classifier available to sweeps as the algorithm `name`.

    `search_space` maps each hparam, named `head_` plus an argument of `estimator`, to its default
    and a function that draws it from a `numpy.random.RandomState` (None keeps the default). With
    the default `...`, the argument is passed only if a user sets the hparam.

    A head that `adapts` gets the unlabelled inputs of each domain, and is ranked apart. Heads are
    fitted anew when their code is edited, or else, if a `version` is given, when that changes.
    """
    check_row_name(name)
    if name in _SPECS or name in ALIASES:
        raise UserError(f"A head named {name!r} is already registered.")
    for hparam in search_space:
        if not hparam.startswith(PREFIXES):
            raise UserError(f"The hparam {hparam!r} of {name} must start with 'head_'.")
    try:
        inspect.signature(estimator).bind(**dict.fromkeys(map(_argument, search_space)))
    except TypeError as error:
        raise UserError(
            f"The hparams of {name}, less 'head_', must be the arguments of its class: {error}."
        ) from error
    except ValueError:
        pass  # A compiled class may show no signature.
    spec = HeadSpec(
        dict(search_space), estimator, adapts, None if version is None else str(version)
    )
    if version != "":  # Our own need no check at every start.
        spec.check_space(name)
    _SPECS[name] = spec


def _log_uniform(low: float, high: float) -> Draw:
    return lambda random: 10 ** random.uniform(math.log10(low), math.log10(high))


_L2 = _log_uniform(1e-4, 1)
_SOLVER = {
    "head_tol": (1e-4, None),
    "head_max_iter": (2000, None),
    "head_class_weight": (..., None),
}
_PROBE = {"head_l2": (1e-3, _L2), "head_normalize": (..., None), **_SOLVER}
_WEIGHTED = {**_PROBE, "head_domain_weighting": ("equal", None)}
_WHITENED = {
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

# A version is part of the names of stored heads. Give one a new version if its numbers change.
_ours = partial(register_head, version="")
_ours("DARE", DAREClassifier, {**_WHITENED, "dare_penalty": (10.0, _log_uniform(1, 100))})
_ours("ERM-probe", LinearProbe, _WEIGHTED)
_ours("IRM-probe", IRMProbe, {**_PROBE, "head_strength": (10.0, _log_uniform(0.1, 1000))})
_ours("GroupDRO-probe", GroupDROProbe, {**_PROBE, "head_strength": (10.0, _log_uniform(0.1, 100))})
_ours("DARE-JIT", partial(DAREClassifier, penalty=0.0), _WHITENED, adapts=True)
_ours("Ensemble-probe", EnsembleProbe, _SELF_TUNED, version=2)
_ours("Adaptive-probe", AdaptiveProbe, _SELF_TUNED, adapts=True, version=2)
_ours("T3A-probe", T3AProbe, _T3A, adapts=True)


def head_specs() -> Mapping[str, HeadSpec]:
    plugins.load()
    return _SPECS


def is_head(name: str) -> bool:
    return name in ALIASES or name in head_specs()


def head_spec(name: str) -> HeadSpec:
    if not is_head(name):
        hint = f"For a head of your own, name its module in {plugins.VARIABLE}."
        raise UserError(f"{unknown_name('head', name, head_specs())} {hint}")
    for spec in _SPECS.values():
        _ = spec.revision  # By now its whole module has run, and no fit has changed what it holds.
    return _SPECS[ALIASES.get(name, name)]
