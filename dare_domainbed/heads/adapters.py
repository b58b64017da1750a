"""Adapting a stored layer, with no estimator around it."""

from collections.abc import Callable

import numpy as np

from dare_domainbed.heads import adjustment, self_training, templates
from dare_domainbed.heads.forms import NEVER, Arrays, Form
from dare_domainbed.heads.normalizing import normalized

_ADAPTERS: dict[str | None, Callable[..., tuple[np.ndarray, np.ndarray]]] = {
    "whitening": adjustment.adapted_layer,
    "self_training": self_training.adapted_layer,
    "templates": templates.adapted_layer,
}


def adapted_layer(form: Form, arrays: Arrays, X: np.ndarray) -> Arrays:
    """Give the `weight` and `bias` for the domain of `X`. Each array has a row for each class."""
    weight, bias = arrays["weight"].copy(), arrays["bias"].copy()
    seen = bias > NEVER / 2
    weight[seen], bias[seen] = _ADAPTERS[form.adapter](
        normalized(X, form.normalizer), **{k: v[seen] for k, v in arrays.items()}, **form.settings
    )
    return {"weight": weight, "bias": bias}
