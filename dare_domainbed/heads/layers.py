"""A fitted head as one linear layer over all of a dataset's classes."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dare_domainbed.heads.base import fit_many

# Finite, so that a softmax over the logits stays free of NaN.
_NEVER = -1e30


@dataclass(frozen=True)
class Layer:
    weight: np.ndarray  # (classes, features)
    bias: np.ndarray  # (classes,)
    head: Any = None

    @classmethod
    def of(cls, head: Any, n_classes: int) -> "Layer":
        """Spread a head over `n_classes` rows. A class that it never saw is never predicted."""
        coef = np.atleast_2d(head.coef_)
        weight = np.zeros((n_classes, coef.shape[1]), np.float32)
        bias = np.full(n_classes, _NEVER, np.float32)
        bias[head.classes_] = 0
        rows = head.classes_[1:] if len(coef) == 1 else head.classes_
        weight[rows], bias[rows] = coef, head.intercept_
        return cls(weight, bias, head)

    def adapt(self, X: np.ndarray) -> "Layer":
        usable = self.head is not None and np.isfinite(X).all()
        return Layer.of(self.head.adapt(X), len(self.bias)) if usable else self

    def accuracy(self, X: np.ndarray, y: np.ndarray) -> float:
        with np.errstate(invalid="ignore", over="ignore"):
            return float(np.mean((X @ self.weight.T + self.bias).argmax(1) == y))


def fit_layers(
    heads: Sequence[Any], X: np.ndarray, y: np.ndarray, domain: np.ndarray, n_classes: int
) -> list[Layer]:
    """Fit heads inside a sweep, where a bad draw must score badly rather than stop the job."""
    diverged = not (-1e15 < X.min() <= X.max() < 1e15)
    if diverged:
        warnings.warn("The backbone has diverged, so the head predicts one class.", stacklevel=2)
    if diverged or len(np.unique(y)) < 2:
        bias = np.zeros(n_classes, np.float32)
        bias[np.bincount(y).argmax()] = 1
        return [Layer(np.zeros((n_classes, X.shape[1]), np.float32), bias)] * len(heads)
    if np.bincount(domain)[domain].min() < 2:
        # Doubling every row changes no mean, covariance or loss.
        X, y, domain = (np.repeat(array, 2, axis=0) for array in (X, y, domain))
    return [Layer.of(head, n_classes) for head in fit_many(heads, X, y, sample_domain=domain)]
