"""Every head that a sweep can name: its estimator, its search space, and hparams -> head.

Both routes read this table, so they cannot drift apart.
"""

import importlib
import inspect
import math
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np

from dare_domainbed.data.splits import seed_hash
from dare_domainbed.errors import UserError, unknown_name
from dare_domainbed.files import json_digest
from dare_domainbed.heads.adaptive import AdaptiveProbe
from dare_domainbed.heads.base import LinearClassifier
from dare_domainbed.heads.classifiers import DAREClassifier, GroupDROProbe, IRMProbe, LinearProbe
from dare_domainbed.heads.ensemble import EnsembleProbe
from dare_domainbed.heads.inputs import SettingError
from dare_domainbed.heads.templates import T3AProbe

Draw = Callable[[np.random.RandomState], Any]
ALIASES = {"ERMProbe": "ERM-probe"}
PREFIXES = ("dare_", "head_")
_DRAWS_HASHED = 20


@dataclass(frozen=True)
class Recipe:
    """How a sweep makes one kind of head."""

    estimator: Callable[..., Any]
    space: Mapping[str, tuple[Any, Draw | None]]
    """hparam -> (default, random draw). Less its prefix, an hparam is the estimator's argument."""
    adapts: bool = False
    """Whether the head sees unlabelled inputs of the test domain."""
    options: Sequence[str] = ()
    """Further hparams, which are in no draw and no record unless a user sets them."""
    revision: str = ""
    """For a user's head, a hash that changes with its code or its search space."""

    @property
    def hparams(self) -> list[str]:
        return [*self.space, *self.options]

    def defaults(self) -> Mapping[str, Any]:
        return {name: default for name, (default, _) in self.space.items()}

    def of_draw(self, hparams_seed: int, trial: int) -> Mapping[str, Any]:
        """Give the hparams that DomainBed's training script gets for these two seeds."""
        return self.random(seed_hash(hparams_seed, trial)) if hparams_seed else self.defaults()

    def random(self, seed: int) -> Mapping[str, Any]:
        """Draw each hparam from its own stream, as DomainBed does."""
        drawn = {
            name: draw(np.random.RandomState(seed_hash(seed, name))) if draw else default
            for name, (default, draw) in self.space.items()
        }
        # NumPy's scalars would break DomainBed's JSON dump.
        return {k: v.item() if isinstance(v, np.generic) else v for k, v in drawn.items()}

    def build(self, hparams: Mapping[str, Any], device: Any = None) -> Any:
        """Make the unfitted head, or refuse hparams that it could not be fitted with."""
        values = {name: hparams.get(name, default) for name, default in self.defaults().items()}
        values.update({name: hparams[name] for name in self.options if name in hparams})
        # JSON has no infinity.
        arguments = {k.split("_", 1)[1]: math.inf if v == "inf" else v for k, v in values.items()}
        head = self.estimator(**arguments)
        if isinstance(head, LinearClassifier):
            head.set_params(device=device)
            try:
                head._check_settings()
            except SettingError as error:
                name = next((k for k in values if k.split("_", 1)[1] == error.argument), None)
                raise UserError(f"The hparam {name or error.argument} {error.problem}") from error
        return head


def _log_uniform(low: float, high: float) -> Draw:
    return lambda random: 10 ** random.uniform(math.log10(low), math.log10(high))


_L2 = _log_uniform(1e-4, 1)
_SOLVER = {"head_tol": (1e-4, None), "head_max_iter": (2000, None)}
_PROBE = {"head_l2": (1e-3, _L2), **_SOLVER}
_WHITENED = {
    "dare_shrinkage": (0.1, lambda random: random.uniform(0.03, 0.95)),
    "dare_shrinkage_target": ("identity", None),
    "dare_test_whitener": ("mean_whitener", None),
    "dare_whitening": ("per_domain", None),
    "head_l2": (1e-2, _L2),
    **_SOLVER,
}
_WEIGHTED = {**_PROBE, "head_domain_weighting": ("equal", None)}
# The paper's choices.
_SUPPORTS = (1, 5, 20, 50, 100, "inf")
_SELF_TUNED = {**_SOLVER, "head_tol": (2e-4, None)}
_ours = partial(Recipe, options=("head_normalize", "head_class_weight"))
_dare = partial(Recipe, options=("head_normalize", "head_class_weight", "dare_prior"))
_RECIPES = {
    "DARE": _dare(DAREClassifier, {**_WHITENED, "dare_penalty": (10.0, _log_uniform(1, 100))}),
    "ERM-probe": _ours(LinearProbe, _WEIGHTED),
    "IRM-probe": _ours(IRMProbe, {**_PROBE, "head_strength": (10.0, _log_uniform(0.1, 1000))}),
    "GroupDRO-probe": _ours(
        GroupDROProbe, {**_PROBE, "head_strength": (10.0, _log_uniform(0.1, 100))}
    ),
    "DARE-JIT": _dare(partial(DAREClassifier, penalty=0.0), _WHITENED, adapts=True),
    "Ensemble-probe": Recipe(EnsembleProbe, _SELF_TUNED, options=["head_class_weight"]),
    "Adaptive-probe": Recipe(AdaptiveProbe, _SELF_TUNED, True, options=["head_class_weight"]),
    "T3A-probe": _ours(
        T3AProbe,
        {**_WEIGHTED, "head_supports": (100, lambda r: _SUPPORTS[r.randint(len(_SUPPORTS))])},
        adapts=True,
    ),
}


def check_row_name(name: str) -> None:
    if not re.fullmatch(r"[A-Za-z][\w.+-]*", name):
        raise UserError(f"The head name {name!r} must be a letter, then letters, digits or _.+-")


def register_head(
    name: str, estimator: Callable[..., Any], search_space: Mapping[str, tuple[Any, Draw | None]]
) -> None:
    """Make a linear classifier available to sweeps as the algorithm `name`.

    `search_space` maps each hparam, named `head_` plus an argument of `estimator`, to its default
    and a function that draws it from a `numpy.random.RandomState` (None keeps the default).
    """
    check_row_name(name)
    if name in _RECIPES or name in ALIASES:
        raise UserError(f"A head named {name!r} is already registered.")
    for hparam in search_space:
        if not hparam.startswith("head_"):
            raise UserError(f"The hparam {hparam!r} of {name} must start with 'head_'.")
    try:
        inspect.signature(estimator).bind(**{key.removeprefix("head_"): 0 for key in search_space})
    except TypeError as error:
        raise UserError(
            f"The hparams of {name}, less 'head_', must be the arguments of its class: {error}."
        ) from error
    except ValueError:
        pass  # A compiled class may show no signature.
    added = Recipe(estimator, dict(search_space))
    try:
        code = inspect.getsource(estimator)
    except (OSError, TypeError):  # It was typed at a prompt, or is no class or function.
        code = ""
    draws = [added.of_draw(draw, trial=0) for draw in range(_DRAWS_HASHED)]
    _RECIPES[name] = replace(added, revision=json_digest([code, draws])[:6])


@cache
def _import_user_heads() -> None:
    for module in os.environ.get("DARE_DOMAINBED_HEADS", "").replace(",", " ").split():
        try:
            importlib.import_module(module)
        except ImportError as error:
            raise UserError(
                f"DARE_DOMAINBED_HEADS names {module!r}, which cannot be imported: {error}. "
                "Give a module's name, and put its folder on PYTHONPATH."
            ) from error


def recipes() -> Mapping[str, Recipe]:
    _import_user_heads()
    return _RECIPES


def is_head(name: str) -> bool:
    return name in ALIASES or name in recipes()


def recipe(name: str) -> Recipe:
    if not is_head(name):
        raise unknown_name("head", name, recipes())
    return recipes()[ALIASES.get(name, name)]
