"""Which form of its method a built-in head has. A record keeps it, so that no row mixes two.

Unlike a head's version, a recipe is no part of a folder's name. So a finished row stays finished
when its recipe changes, and is fitted again only if it needs further heads.
"""

from collections.abc import Mapping
from typing import Any

FIRST_RECIPE = 0
# Their centres and knots average several rows.
_SELF_TUNED = {"Ensemble-probe": 1, "Adaptive-probe": 1}
# The training rows decide their prior.
_WITH_AUTOMATIC_PRIOR = {"DARE": 1, "DARE-JIT": 1}


def recipe_of(head: str, hparams: Mapping[str, Any]) -> int:
    """Give the recipe by which the registered head `head` is fitted with these hparams."""
    if head in _WITH_AUTOMATIC_PRIOR and hparams.get("dare_prior", "auto") == "auto":
        return _WITH_AUTOMATIC_PRIOR[head]
    return _SELF_TUNED.get(head, FIRST_RECIPE)
