"""A fitted head as one linear layer over all of a dataset's classes."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from dare_domainbed.errors import UserError
from dare_domainbed.heads.adjustment import adapt_many
from dare_domainbed.heads.base import Fitter

# Finite, so that a softmax over the logits stays free of NaN.
_NEVER = -1e30


def _check_fitted(head: Any) -> None:
    name = type(head).__name__
    if missing := [one for one in ("classes_", "coef_", "intercept_") if not hasattr(head, one)]:
        raise UserError(f"{name}.fit must set {' and '.join(missing)}.")
    n_classes, n_rows = len(head.classes_), len(np.atleast_2d(head.coef_))
    if n_rows != n_classes and (n_classes, n_rows) != (2, 1):
        raise UserError(f"{name}.coef_ has {n_rows} rows. It needs one for each of its classes.")
    if not (np.isfinite(head.coef_).all() and np.isfinite(head.intercept_).all()):
        raise UserError(f"{name}.fit left NaN or infinity in coef_ or intercept_.")


@dataclass(frozen=True)
class Layer:
    weight: np.ndarray  # (classes, features)
    bias: np.ndarray  # (classes,)
    head: Any = None

    @classmethod
    def of(cls, head: Any, n_classes: int) -> "Layer":
        """Spread a head over `n_classes` rows. A class that it never saw is never predicted."""
        _check_fitted(head)
        coef = np.atleast_2d(head.coef_)
        weight = np.zeros((n_classes, coef.shape[1]), np.float32)
        bias = np.full(n_classes, _NEVER, np.float32)
        bias[head.classes_] = 0
        rows = head.classes_[1:] if len(coef) == 1 else head.classes_
        weight[rows], bias[rows] = coef, head.intercept_
        return cls(weight, bias, head)

    def accuracy(self, X: np.ndarray, y: np.ndarray) -> float:
        return accuracies([self], X, y)[0]


def accuracies(layers: Sequence[Layer], X: np.ndarray, y: np.ndarray) -> list[float]:
    # In torch, since NumPy's threads would spin against those that the solver uses.
    rows, labels = torch.from_numpy(X).float(), torch.from_numpy(y)
    scores = (
        torch.addmm(torch.from_numpy(layer.bias), rows, torch.from_numpy(layer.weight).T)
        for layer in layers
    )
    return [int((logits.argmax(1) == labels).sum()) / len(y) for logits in scores]


def adapt_layers(layers: Sequence[Layer], X: np.ndarray) -> Sequence[Layer]:
    if layers[0].head is None or len(X) < 2 or not np.isfinite(X).all():
        return layers
    heads = adapt_many([layer.head for layer in layers], X)
    return [Layer.of(head, len(layers[0].bias)) for head in heads]


class LayerFitter:
    """Fits heads inside a sweep, where a bad backbone must score badly rather than stop the job."""

    def __init__(self, X: np.ndarray, y: np.ndarray, domain: np.ndarray, n_classes: int) -> None:
        self._n_classes = n_classes
        self._constant: Layer | None = None
        diverged = not (-1e15 < float(X.min()) <= float(X.max()) < 1e15)
        if diverged:
            warnings.warn("The backbone has diverged, so heads predict one class.", stacklevel=2)
        if diverged or len(np.unique(y)) < 2:
            bias = np.zeros(n_classes, np.float32)
            bias[np.bincount(y).argmax()] = 1
            self._constant = Layer(np.zeros((n_classes, X.shape[1]), np.float32), bias)
        if np.bincount(domain)[domain].min() < 2:
            # Doubling every row changes no mean, covariance or loss.
            X, y, domain = (np.repeat(array, 2, axis=0) for array in (X, y, domain))
        self._fitter = Fitter(X, y, domain)

    def fit(self, heads: Sequence[Any]) -> list[Layer]:
        if self._constant:
            return [self._constant] * len(heads)
        return [Layer.of(head, self._n_classes) for head in self._fitter.fit(heads)]
