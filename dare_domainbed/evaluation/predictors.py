"""Fitted heads, as functions from features to logits over all of a dataset's classes."""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch

from dare_domainbed.errors import UserError

# Finite, so that a softmax over the logits stays free of NaN.
_NEVER = -1e30


class Predictor(Protocol):
    """Anything that can be scored."""

    def logits(self, X: np.ndarray) -> np.ndarray:
        """Give (rows, classes) scores, of which the largest is the prediction."""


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
    """A predictor that is one linear layer, and so can be stored and exported."""

    weight: np.ndarray  # (classes, features)
    bias: np.ndarray  # (classes,)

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
        return cls(weight, bias)

    def logits(self, X: np.ndarray) -> np.ndarray:
        # In torch, since NumPy's threads would spin against those that the solver uses.
        rows, weight, bias = map(torch.from_numpy, (X, self.weight, self.bias))
        return torch.addmm(bias, rows.float(), weight.T).numpy()
