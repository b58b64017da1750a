"""Fitted heads, as functions from features to logits over all of a dataset's classes."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import torch

from dare_domainbed.errors import UserError
from dare_domainbed.heads.base import LinearClassifier
from dare_domainbed.heads.forms import NEVER, Arrays, Form
from dare_domainbed.heads.normalizing import normalized

_ROWS_COMPARED = 2_000


class Predictor(Protocol):
    """Anything that can be scored."""

    def logits(self, X: np.ndarray) -> np.ndarray:
        """Give (rows, classes) scores, of which the largest is the prediction."""

    @property
    def layer(self) -> "Layer | None":
        """The linear layer that predicts the same, if there is one."""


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
    """A predictor that ends in one linear layer, and so can be stored and exported."""

    weight: np.ndarray  # (classes, features)
    bias: np.ndarray  # (classes,)
    form: Form = field(default_factory=Form)
    state: Arrays = field(default_factory=dict)
    """What the form's adapter needs, with a row for each class."""

    @classmethod
    def of(cls, head: Any, n_classes: int, adapts: bool = False) -> "Layer":
        """Spread a head over `n_classes` rows. A class that it never saw is never predicted."""
        _check_fitted(head)
        coef = np.atleast_2d(head.coef_)
        weight = np.zeros((n_classes, coef.shape[1]), np.float32)
        bias = np.full(n_classes, NEVER, np.float32)
        bias[head.classes_] = 0
        rows = head.classes_[1:] if len(coef) == 1 else head.classes_
        weight[rows], bias[rows] = coef, head.intercept_
        if not isinstance(head, LinearClassifier):
            return cls(weight, bias)
        form, of_seen = head._adapter() if adapts else (Form(head.normalizer_), {})
        state = {k: np.zeros((n_classes, *v.shape[1:]), np.float32) for k, v in of_seen.items()}
        for name, array in state.items():
            array[head.classes_] = of_seen[name]
        return cls(weight, bias, form, state)

    @classmethod
    def stored(cls, form: Form, arrays: Arrays) -> "Layer":
        state = dict(arrays)
        return cls(state.pop("weight"), state.pop("bias"), form, state)

    @property
    def arrays(self) -> Arrays:
        return {"weight": self.weight, "bias": self.bias, **self.state}

    @property
    def layer(self) -> "Layer":
        return self

    def logits(self, X: np.ndarray) -> np.ndarray:
        # In torch, since NumPy's threads would spin against those that the solver uses.
        X = normalized(X, self.form.normalizer)
        rows, weight, bias = map(torch.from_numpy, (X, self.weight, self.bias))
        return torch.addmm(bias, rows.float(), weight.T).numpy()


@dataclass(frozen=True)
class OwnPredictions:
    """A user's estimator, scored by its `predict`. An SVM's `coef_`, say, is not that layer."""

    head: Any
    n_classes: int
    trained_on: np.ndarray

    @property
    def has_probabilities(self) -> bool:
        return hasattr(self.head, "predict_proba")

    def _scores(self, X: np.ndarray) -> np.ndarray | None:
        if self.has_probabilities:
            return np.log(np.clip(self.head.predict_proba(X.copy()), 1e-30, None))
        if hasattr(self.head, "decision_function"):
            scores = np.asarray(self.head.decision_function(X.copy()))
            return np.stack([0 * scores, scores], 1) if scores.ndim == 1 else scores
        return None

    def logits(self, X: np.ndarray) -> np.ndarray:
        logits = np.full((len(X), self.n_classes), NEVER, np.float32)
        usable = np.flatnonzero(np.isfinite(X).all(1))
        if not len(usable):
            return logits
        rows, classes = X[usable], getattr(self.head, "classes_", ())
        labels = np.asarray(self.head.predict(rows.copy())).ravel()
        if len(labels) != len(rows) or not np.isin(labels, range(self.n_classes)).all():
            raise UserError(
                f"{type(self.head).__name__}.predict must give a label of y for each row."
            )
        if (scores := self._scores(rows)) is not None and scores.shape == (len(rows), len(classes)):
            logits[np.ix_(usable, classes)] = np.nan_to_num(scores, nan=NEVER)
        overruled = logits[usable].argmax(1) != labels
        above = np.nextafter(logits[usable[overruled]].max(1).clip(0), np.float32(np.inf))
        logits[usable[overruled], labels[overruled].astype(int)] = above
        return logits

    @cached_property
    def layer(self) -> Layer | None:
        try:
            layer = Layer.of(self.head, self.n_classes)
            rows = self.trained_on[:: len(self.trained_on) // _ROWS_COMPARED + 1]
            # Easy rows would agree under a wrong layer too, so try blends of two rows as well.
            rows = np.concatenate([rows, (rows + np.roll(rows, len(rows) // 3 + 1, 0)) / 2])
            agreed = layer.logits(rows).argmax(1) == self.logits(rows).argmax(1)
        except (ValueError, RuntimeError):
            return None
        return layer if agreed.mean() > 0.999 else None


def predictor_of(
    head: Any, n_classes: int, trained_on: np.ndarray, adapts: bool = False
) -> Predictor:
    if isinstance(head, LinearClassifier) or not hasattr(head, "predict"):
        return Layer.of(head, n_classes, adapts)
    return OwnPredictions(head, n_classes, trained_on)
