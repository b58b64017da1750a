"""Fitting, adapting and scoring any head of the `contract`. All duck typing is here."""

import copy
import inspect
import random
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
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
# A head's stated layer must give its predictions on this share of about so many training rows.
_ROWS_COMPARED = 2_000
_LEAST_AGREEMENT = 0.999
# The check that a head scores each row by itself keeps one row in so many, and swaps the rest.
_STRIDE_OF_KEPT_ROWS = 4
_ROUNDING = 1e-3


def _stands_for(head: Any, shortcut: str, *methods: str) -> bool:
    """Say whether the head has `shortcut`, and no subclass has overridden `methods` since."""
    scopes = [getattr(head, "__dict__", {})]
    scopes += [vars(cls) for cls in type(head).__mro__]
    for scope in scopes:
        if shortcut in scope:
            return True
        if any(name in scope for name in methods):
            return False
    return False


@contextmanager
def _seeded(seed: int | None) -> Iterator[None]:
    """Seed every global random generator, and restore them after. None leaves them alone."""
    if seed is None:
        yield
        return
    with random_state_kept():
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        if torch.cuda.is_initialized():
            torch.cuda.manual_seed(seed)
        yield


def configure(head: Any, device: Any, seed: int) -> None:
    """Fill in a device and a seed, where the head has such an argument and left it open."""
    if device and hasattr(head, "device") and head.device is None:
        head.device = str(device)
    if hasattr(head, "random_state") and head.random_state is None:
        head.random_state = seed


def check_params(head: Any) -> None:
    """Let the head check its own arguments, if it can."""
    if hasattr(head, "check_params"):
        head.check_params()


def _takes(head: Any, keyword: str) -> bool:
    """Say whether `head.fit` takes `keyword`, by name or among others as a `Pipeline` may."""
    if has_fit_parameter(head, keyword):
        return True
    parameters = inspect.signature(head.fit).parameters.values()
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        return False
    arguments = head.get_params().values() if hasattr(head, "get_params") else ()
    if any(hasattr(argument, "fit") for argument in arguments):
        routing = get_routing_for_object(head)
        return not isinstance(routing, MetadataRouter) or bool(routing.consumes("fit", [keyword]))
    # It wraps no estimator, so its keywords go to its parent, if that is scikit-learn's.
    for parent in type(head).__mro__:
        is_estimator = parent.__module__.startswith("sklearn.") and hasattr(parent, "fit")
        if is_estimator and not has_fit_parameter(parent, keyword):
            return False
    return True


def _fit_alone(head: Any, data: TrainingData) -> None:
    """Call the head's own `fit`, with the keywords that it takes."""
    # On a copy: a head that standardises X in place would spoil every head after it.
    X, y, domains, weights = copy.deepcopy((data.X, data.y, data.sample_domain, data.sample_weight))
    keywords = {}
    if weights is not None:
        keywords["sample_weight"] = weights
    is_routed = domains is not None and _takes(head, "sample_domain")
    # A `fit` that names the parameter gets it even as None, since it may have no default.
    if is_routed or has_fit_parameter(head, "sample_domain"):
        keywords["sample_domain"] = domains
    head.fit(X, y, **keywords)


def fit_all(heads: Sequence[Any], data: TrainingData, seed: int | None = None) -> None:
    """Fit every head: those with the same `fit_batch` together, and the others one by one."""
    if data.sample_weight is not None:
        for head in heads:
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
    heads = list(heads)
    fit_all(heads, TrainingData(X, y, sample_domain, sample_weight))
    return heads


def adapt_all(heads: Sequence[Any], X: np.ndarray, seed: int) -> list[Any]:
    """Give each of the draws of one class, adapted to the rows `X`. The originals stay as they are.

    A head with no `adapt` is only copied, since it may adapt inside its `predict`.
    """
    in_one_batch = _stands_for(heads[0], "adapt_batch", "adapt")
    is_our_batch = in_one_batch and heads[0].adapt_batch.__module__.startswith(__package__)
    if not is_our_batch:
        # On copies, so that a head which adapts in place takes nothing along to the next domain.
        # Our own batches are known to change nothing, and may be large.
        heads, X = copy.deepcopy((heads, X))
    with _seeded(seed):
        if in_one_batch:
            return heads[0].adapt_batch(heads, X)
        adapted = []
        for head in heads:
            result = head.adapt(X.copy()) if hasattr(head, "adapt") else None
            adapted.append(head if result is None else result)
        return adapted


def fit_info(head: Any) -> FitInfo:
    """Give what the head reports of its fit. One that says nothing is taken to have converged."""
    return getattr(head, "fit_info_", None) or FitInfo(bool(getattr(head, "converged_", True)))


def _layer_of_attributes(head: Any) -> Layer:
    """Give the layer of a head's `coef_` and `intercept_`."""
    missing = [name for name in ("classes_", "coef_", "intercept_") if not hasattr(head, name)]
    if missing:
        raise UserError(f"{type(head).__name__}.fit must set {' and '.join(missing)}.")
    weight = np.atleast_2d(head.coef_)
    return Layer(weight, np.broadcast_to(head.intercept_, len(weight)))


def layer_of(head: Any, n_classes: int) -> Layer:
    """Give the layer that the head states, with a row for each of a dataset's classes."""
    layer = head.to_layer() if hasattr(head, "to_layer") else None
    if not layer:
        layer = _layer_of_attributes(head)
    name = type(head).__name__
    if len(head.classes_) == 2 and len(layer.weight) == 1:
        layer = Layer.of_coefficients(layer.weight, np.ravel(layer.bias))
    if len(layer.weight) != len(head.classes_):
        raise UserError(
            f"{name}.coef_ has {len(layer.weight)} rows. It needs one for each of its classes."
        )
    if not (np.isfinite(layer.weight).all() and np.isfinite(layer.bias).all()):
        raise UserError(f"{name}.fit left NaN or infinity in coef_ or intercept_.")
    return layer.spread(head.classes_, n_classes)


def _with_labels_on_top(scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Give the scores, with each row's label raised above the rest."""
    logits = scores.copy()
    overruled = scores.argmax(1) != labels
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
        """Whether its layer answers for the head. An SVM's `coef_`, say, is not its prediction."""
        if _stands_for(self.head, "to_layer", *_PREDICTING):
            return self.head.to_layer() is not None
        return not hasattr(self.head, "predict")

    @property
    def has_probabilities(self) -> bool:
        return self.is_layer or hasattr(self.head, "predict_proba")

    @cached_property
    def _stated_layer(self) -> Layer:
        return layer_of(self.head, self.n_classes)

    def _agrees_with_its_layer(self) -> bool:
        """Say whether the head has a layer that gives its own predictions on its training rows."""
        rows = self.trained_on[:: len(self.trained_on) // _ROWS_COMPARED + 1]
        # Easy rows would agree under a wrong layer too, so try blends of two rows as well.
        blends = (rows + np.roll(rows, len(rows) // 3 + 1, 0)) / 2
        rows = np.concatenate([rows, blends])
        try:
            by_layer = self._stated_layer.logits(rows).argmax(1)
            _, by_head = self._ask(rows)
        except (ValueError, RuntimeError):
            return False
        return np.mean(by_layer == by_head) > _LEAST_AGREEMENT

    @cached_property
    def layer(self) -> Layer | None:
        """The layer that predicts the same, and that adapts the same if the head adapts."""
        if not self.is_layer and not self._agrees_with_its_layer():
            return None
        if not self.adapts:
            return self._stated_layer.frozen()
        if self._stated_layer.config.adapter and _stands_for(self.head, "to_layer", "adapt"):
            return self._stated_layer
        return None

    def _scores(self, X: np.ndarray) -> np.ndarray | None:
        """Give the head's log-probabilities, or else its decision function, or else None."""
        if hasattr(self.head, "predict_proba"):
            return np.log(np.clip(self.head.predict_proba(X.copy()), 1e-30, None))
        if not hasattr(self.head, "decision_function"):
            return None
        scores = np.asarray(self.head.decision_function(X.copy()))
        if scores.ndim == 1:
            return np.stack([np.zeros_like(scores), scores], 1)
        return scores

    def _ask(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Give the head's own scores over all classes, and its labels. Refuse malformed answers."""
        name = type(self.head).__name__
        with _seeded(self.seed):
            labels = np.asarray(self.head.predict(rows.copy())).ravel()
            scores = self._scores(rows)
        if len(labels) != len(rows) or not np.isin(labels, range(self.n_classes)).all():
            raise UserError(f"{name}.predict must give a label of y for each row.")
        labels = labels.astype(int)
        classes = getattr(self.head, "classes_", range(self.n_classes))
        logits = np.full((len(rows), self.n_classes), NEVER, np.float32)
        if scores is not None and scores.shape == (len(rows), len(classes)):
            logits[:, classes] = np.nan_to_num(scores, nan=NEVER)
        elif self.has_probabilities:
            raise UserError(f"{name}.predict_proba needs a column for each of the head's classes_.")
        if not self.has_probabilities:
            logits = _with_labels_on_top(logits, labels)
        return logits, labels

    def _check_rows_are_independent(self, rows: np.ndarray, logits: np.ndarray) -> None:
        """Ask again with most rows swapped for one other. The rest must get the same answers."""
        kept = np.arange(len(rows)) % _STRIDE_OF_KEPT_ROWS == 0
        farthest = rows[np.abs(rows - rows.mean(0)).sum(1).argmax()]
        scores, labels = self._ask(np.where(kept[:, None], rows, farthest))
        again = _with_labels_on_top(scores, labels)
        if not np.allclose(again[kept], logits[kept], rtol=_ROUNDING, atol=_ROUNDING):
            raise UserError(
                f"{type(self.head).__name__}'s answer for a row depends on the other rows that it "
                "is given, so it would use the test domain's inputs. Register it with adapts=True, "
                "or score each row by itself."
            )

    def answers(self, X: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Give scores and labels. A head with a threshold may not name its likeliest class."""
        if self.is_layer:
            scores = self._stated_layer.logits(X)
            return scores, scores.argmax(1)
        scores = np.full((len(X), self.n_classes), NEVER, np.float32)
        labels = np.zeros(len(X), int)
        usable = np.isfinite(X).all(1)  # A backbone may have diverged.
        if usable.any():
            scores[usable], labels[usable] = self._ask(X[usable])
            if not self.adapts:
                logits = _with_labels_on_top(scores[usable], labels[usable])
                self._check_rows_are_independent(X[usable], logits)
        return scores, labels

    def logits(self, X: np.ndarray) -> np.ndarray:
        """Give (rows, classes) scores, of which the largest is the head's prediction."""
        scores, labels = self.answers(X)
        return _with_labels_on_top(scores, labels)
