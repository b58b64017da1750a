"""Class labels of any type, as numbers."""

from contextlib import suppress
from numbers import Real
from typing import Any

import numpy as np
from sklearn.utils.multiclass import check_classification_targets

from dare_domainbed.heads.inputs import to_numpy


def as_labels(y: Any) -> Any:
    """Refuse a mixture of types, and give numbers that came as objects a type of their own."""
    y = to_numpy(y)
    # NumPy would turn a NaN in a list of words into the word "nan".
    words = isinstance(y, list | tuple) and any(isinstance(label, str | bytes) for label in y)
    if y is None or not (array := np.asarray(y, object if words else None)).dtype.hasobject:
        return y
    labels = array.ravel().tolist()
    for kind in (Real, np.bool_, str, bytes):
        if all(isinstance(label, kind) for label in labels):
            return array if kind is str and not words else np.array(array.tolist())
    if len(set(map(type, labels))) > 1:
        raise ValueError("y mixes labels of several types, or has missing ones.")
    return array


def are_usual(labels: np.ndarray) -> bool:
    """Say whether scikit-learn takes these labels: it knows numbers and text only."""
    return labels.dtype.kind in "biufU" or all(isinstance(label, str) for label in labels.flat)


def encode(y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Give the classes, sorted if they can be, and each row's place among them."""
    if are_usual(y):
        check_classification_targets(y)
    elif y.dtype.kind in "mM" and np.isnat(y).any():
        raise ValueError("y has missing labels.")
    with suppress(TypeError):
        return np.unique(y, return_inverse=True)
    places = {label: place for place, label in enumerate(dict.fromkeys(y))}
    return np.fromiter(places, object), np.array([places[label] for label in y])
