"""Weights of classes, as scikit-learn means them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from dare_domainbed.heads.inputs import SettingError, check_number


def check_class_weight(class_weight: Any) -> None:
    if isinstance(class_weight, Mapping):
        for weight in class_weight.values():
            check_number("class_weight", weight, 0, 1e30)
    elif class_weight is not None and not (
        isinstance(class_weight, str) and class_weight == "balanced"
    ):
        raise SettingError(
            "class_weight", f"must be 'balanced' or a weight for each class, not {class_weight!r}."
        )


def weights_of_classes(class_weight: Any, classes: np.ndarray, totals: np.ndarray) -> np.ndarray:
    """Give a factor for each class, whose rows weigh `totals` so far."""
    if not isinstance(class_weight, Mapping):
        return 1 / totals
    labels = classes.tolist()
    # JSON and TOML have only text for keys.
    weights = [class_weight.get(label, class_weight.get(str(label))) for label in labels]
    strays = class_weight.keys() - {*labels, *map(str, labels)}
    if strays and None in weights:
        raise ValueError(
            f"class_weight names {sorted(map(repr, strays))[0]}, which is not in y, and leaves out "
            f"{labels[weights.index(None)]!r}."
        )
    return np.array([1.0 if weight is None else float(weight) for weight in weights])
