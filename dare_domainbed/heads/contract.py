"""What a head is. Ours and a user's have the same powers, and only `adapter` asks which they use.

A head has `fit(X, y, sample_domain=None, sample_weight=None)`, of which it may leave out the last
two arguments. It then has `predict`, or else `classes_`, `coef_` and `intercept_`. It may add:

    predict_proba(X), decision_function(X)    for the metrics that need scores
    adapt(X) -> head                          called if it was registered with adapts=True
    to_layer() -> Layer | None                stands for predict; a row for each of classes_
    fit_info_: FitInfo                        how the fit went
    check_params()                            raises ValueError, before a sweep is launched
    fit_batch(heads, data: TrainingData)      a class method that stands for fit, and is quicker
    adapt_batch(heads, X) -> heads            the same for adapt

A method that stands for another is not used in a subclass that overrides that other one alone.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class FitInfo:
    """What a head reports of its fit. The leaderboard repeats it."""

    converged: bool = True
    candidates: int = 0
    """How many it fitted and chose among, on its training rows."""
    choice: str = ""
    """What it chose, in words."""


@dataclass(frozen=True)
class TrainingData:
    """The arguments of `fit`. Several heads get the same arrays, so none may change them."""

    X: Any
    y: Any
    sample_domain: Any = None
    sample_weight: Any = None
    shared: dict[Hashable, Any] = field(default_factory=dict)
    """Work on these rows that a later batch may use again, such as a decomposition."""
