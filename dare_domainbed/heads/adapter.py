"""Fitting, adapting and scoring any head of the `contract`. All duck typing is here."""

import copy
import inspect
import random
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from sklearn.utils.metadata_routing import MetadataRouter, get_routing_for_object
from sklearn.utils.validation import has_fit_parameter

from dare_domainbed.devices import random_state_kept
from dare_domainbed.errors import UserError
from dare_domainbed.heads.contract import FitInfo, TrainingData
from dare_domainbed.heads.layer import NEVER, Layer

_PREDICTING = ("predict", "predict_proba", "decision_function")
_ROWS_COMPARED = 2_000
_ONE_KEPT_ROW_IN = 4
_ROUNDING = 1e-3


def _stands_for(head: Any, shortcut: str, *methods: str) -> bool:
    """Say whether the head has `shortcut`, and no subclass has overridden `methods` since."""
    for scope in (getattr(head, "__dict__", {}), *map(vars, type(head).__mro__)):
        if shortcut in scope or any(name in scope for name in methods):
            return shortcut in scope
    return False


@contextmanager
def _seeded(seed: int | None) -> Iterator[None]:
    with random_state_kept() if seed is not None else nullcontext():
        if seed is not None:
            random.seed(seed)
            np.random.seed(seed)
            torch.default_generator.manual_seed(seed)
            if torch.cuda.is_initialized():
                torch.cuda.manual_seed(seed)
        yield


def configure(head: Any, device: Any, seed: int) -> None:
    """Fill in a device and a seed, where the head has such an argument and left it open."""
    for name, value in (("device", device and str(device)), ("random_state", seed)):
        if getattr(head, name, "") is None:
            setattr(head, name, value)


def check_params(head: Any) -> None:
    if hasattr(head, "check_params"):
        head.check_params()


def _takes(head: Any, keyword: str) -> bool:
    """Say whether `head.fit` takes `keyword`, by name or among others as a `Pipeline` may."""
    if has_fit_parameter(head, keyword):
        return True
    parameters = inspect.signature(head.fit).parameters.values()
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        return False
    inner = head.get_params().values() if hasattr(head, "get_params") else ()
    if not any(hasattr(one, "fit") for one in inner):
        # It wraps no estimator, so its keywords go to its parent, if that is scikit-learn's.
        parents = [one for one in type(head).__mro__ if one.__module__.startswith("sklearn.")]
        return not any(
            hasattr(one, "fit") and not has_fit_parameter(one, keyword) for one in parents
        )
    routing = get_routing_for_object(head)
    return not isinstance(routing, MetadataRouter) or bool(routing.consumes("fit", [keyword]))


def _fit_alone(head: Any, data: TrainingData) -> None:
    # On a copy: a head that standardises X in place would spoil every head after it.
    X, y, domains, weights = copy.deepcopy((data.X, data.y, data.sample_domain, data.sample_weight))
    keywords = {} if weights is None else {"sample_weight": weights}
    routed = domains is not None and _takes(head, "sample_domain")
    if routed or has_fit_parameter(head, "sample_domain"):
        keywords["sample_domain"] = domains
    head.fit(X, y, **keywords)


def fit_all(heads: Sequence[Any], data: TrainingData, seed: int | None = None) -> None:
    for head in heads if data.sample_weight is not None else ():
        if not _takes(head, "sample_weight"):
            raise ValueError(f"{type(head).__name__}.fit does not take sample_weight.")
    batches = defaultdict(list)
    for head in heads:
        if _stands_for(head, "fit_batch", "fit"):
            batches[inspect.getattr_static(head, "fit_batch")].append(head)
        else:
            with _seeded(seed):
                _fit_alone(head, data)
    for batch in batches.values():
        with _seeded(seed):
            batch[0].fit_batch(batch, data)


def fit_many(
    heads: Iterable[Any], X: Any, y: Any, sample_domain: Any = None, sample_weight: Any = None
) -> list[Any]:
    """Fit every head on the same data, and return them in order.

    The result is that of calling `fit` on each, within `tol`, but the classifiers of this package
    share their decompositions and matrix products. Other estimators are fitted one by one.
    """
    fit_all(heads := list(heads), TrainingData(X, y, sample_domain, sample_weight))
    return heads


def adapt_all(heads: Sequence[Any], X: np.ndarray, seed: int) -> list[Any]:
    """The heads are draws of one class. One with no `adapt` may adapt inside its `predict`."""
    in_one_batch = _stands_for(heads[0], "adapt_batch", "adapt")
    if not (in_one_batch and heads[0].adapt_batch.__module__.startswith(__package__)):
        # On copies, so that a head which adapts in place takes nothing along to the next domain.
        # Our own batches are known to change nothing, and may be large.
        heads, X = copy.deepcopy((heads, X))
    with _seeded(seed):
        if in_one_batch:
            return heads[0].adapt_batch(heads, X)
        adapted = [head.adapt(X.copy()) if hasattr(head, "adapt") else None for head in heads]
    return [head if new is None else new for head, new in zip(heads, adapted, strict=True)]


def fit_info(head: Any) -> FitInfo:
    return getattr(head, "fit_info_", None) or FitInfo(bool(getattr(head, "converged_", True)))


def _layer_of_attributes(head: Any) -> Layer:
    if missing := [one for one in ("classes_", "coef_", "intercept_") if not hasattr(head, one)]:
        raise UserError(f"{type(head).__name__}.fit must set {' and '.join(missing)}.")
    weight = np.atleast_2d(head.coef_)
    return Layer(weight, np.broadcast_to(head.intercept_, len(weight)))


def layer_of(head: Any, n_classes: int) -> Layer:
    """Give the layer that the head states, with a row for each of a dataset's classes."""
    layer = (hasattr(head, "to_layer") and head.to_layer()) or _layer_of_attributes(head)
    name = type(head).__name__
    if (len(head.classes_), len(layer.weight)) == (2, 1):
        layer = Layer.of_coefficients(layer.weight, np.ravel(layer.bias))
    if len(layer.weight) != len(head.classes_):
        raise UserError(
            f"{name}.coef_ has {len(layer.weight)} rows. It needs one for each of its classes."
        )
    if not (np.isfinite(layer.weight).all() and np.isfinite(layer.bias).all()):
        raise UserError(f"{name}.fit left NaN or infinity in coef_ or intercept_.")
    return layer.spread(head.classes_, n_classes)


def _on_top(scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Give the scores, with each row's label raised above the rest."""
    logits, overruled = scores.copy(), scores.argmax(1) != labels
    above = np.nextafter(scores[overruled].max(1).clip(0), np.float32(np.inf))
    logits[overruled, labels[overruled]] = above
    return logits


@dataclass(frozen=True)
class Predictor:
    """A fitted head, as a function from features to logits over all of a dataset's classes."""

    head: Any
    n_classes: int
    trained_on: np.ndarray
    adapts: bool = False
    seed: int = 0

    @cached_property
    def is_layer(self) -> bool:
        """Otherwise the head answers for itself. An SVM's `coef_`, say, is not its prediction."""
        if _stands_for(self.head, "to_layer", *_PREDICTING):
            return self.head.to_layer() is not None
        return not hasattr(self.head, "predict")

    @property
    def has_probabilities(self) -> bool:
        return self.is_layer or hasattr(self.head, "predict_proba")

    @cached_property
    def _stated(self) -> Layer:
        return layer_of(self.head, self.n_classes)

    def _agrees_with_its_layer(self) -> bool:
        rows = self.trained_on[:: len(self.trained_on) // _ROWS_COMPARED + 1]
        # Easy rows would agree under a wrong layer too, so try blends of two rows as well.
        rows = np.concatenate([rows, (rows + np.roll(rows, len(rows) // 3 + 1, 0)) / 2])
        try:
            return np.mean(self._stated.logits(rows).argmax(1) == self._ask(rows)[1]) > 0.999
        except (ValueError, RuntimeError):
            return False

    @cached_property
    def layer(self) -> Layer | None:
        """The layer that predicts the same, and that adapts the same if the head adapts."""
        if not self.is_layer and not self._agrees_with_its_layer():
            return None
        if not self.adapts:
            return self._stated.frozen()
        adapts_alike = self._stated.config.adapter and _stands_for(self.head, "to_layer", "adapt")
        return self._stated if adapts_alike else None

    def _scores(self, X: np.ndarray) -> np.ndarray | None:
        if hasattr(self.head, "predict_proba"):
            return np.log(np.clip(self.head.predict_proba(X.copy()), 1e-30, None))
        if hasattr(self.head, "decision_function"):
            scores = np.asarray(self.head.decision_function(X.copy()))
            return np.stack([0 * scores, scores], 1) if scores.ndim == 1 else scores
        return None

    def _ask(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        name = type(self.head).__name__
        with _seeded(self.seed):
            labels, scores = np.asarray(self.head.predict(rows.copy())).ravel(), self._scores(rows)
        if len(labels) != len(rows) or not np.isin(labels, range(self.n_classes)).all():
            raise UserError(f"{name}.predict must give a label of y for each row.")
        logits = np.full((len(rows), self.n_classes), NEVER, np.float32)
        classes, labels = getattr(self.head, "classes_", range(self.n_classes)), labels.astype(int)
        if scores is not None and scores.shape == (len(rows), len(classes)):
            logits[:, classes] = np.nan_to_num(scores, nan=NEVER)
        elif self.has_probabilities:
            raise UserError(f"{name}.predict_proba needs a column for each of the head's classes_.")
        return logits if self.has_probabilities else _on_top(logits, labels), labels

    def _check_rows_are_independent(self, rows: np.ndarray, logits: np.ndarray) -> None:
        """Ask again with most rows swapped for one other. The rest must get the same answers."""
        kept = np.arange(len(rows)) % _ONE_KEPT_ROW_IN == 0
        farthest = rows[np.abs(rows - rows.mean(0)).sum(1).argmax()]
        again = _on_top(*self._ask(np.where(kept[:, None], rows, farthest)))
        if not np.allclose(again[kept], logits[kept], rtol=_ROUNDING, atol=_ROUNDING):
            raise UserError(
                f"{type(self.head).__name__}'s answer for a row depends on the other rows that it "
                "is given, so it would use the test domain's inputs. Register it with adapts=True, "
                "or score each row by itself."
            )

    def answers(self, X: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Give scores and labels. A head with a threshold may not name its likeliest class."""
        if self.is_layer:
            return (scores := self._stated.logits(X)), scores.argmax(1)
        scores, labels = np.full((len(X), self.n_classes), NEVER, np.float32), np.zeros(len(X), int)
        if (usable := np.isfinite(X).all(1)).any():  # A backbone may have diverged.
            scores[usable], labels[usable] = found = self._ask(X[usable])
            if not self.adapts:
                self._check_rows_are_independent(X[usable], _on_top(*found))
        return scores, labels

    def logits(self, X: np.ndarray) -> np.ndarray:
        return _on_top(*self.answers(X))
