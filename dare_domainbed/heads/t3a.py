"""T3A (Iwasawa and Matsuo, NeurIPS 2021): each class's template is made of its surest rows."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from sklearn.utils.validation import check_is_fitted
from torch.nn.functional import normalize as of_unit_length

from dare_domainbed.heads.classifiers import LinearProbe
from dare_domainbed.heads.layer import Layer, LayerConfig
from dare_domainbed.heads.linalg import product
from dare_domainbed.heads.normalizing import normalized, scaled
from dare_domainbed.heads.training_set import TrainingSet
from dare_domainbed.heads.validation import ROWS_PER_BLOCK, check_count, check_features


def _surest_of_each_class(guesses: np.ndarray, entropies: np.ndarray, most: float) -> np.ndarray:
    """Mark the `most` rows of least entropy among those that are guessed to be of each class."""
    order = np.lexsort([entropies, guesses])
    ranks = np.arange(len(order)) - np.searchsorted(guesses[order], guesses[order])
    is_support = np.zeros(len(order), bool)
    is_support[order[ranks < most]] = True
    return is_support


def adapted_layer(
    X: np.ndarray,
    weight: np.ndarray,
    bias: np.ndarray,
    supports: int | None,
    feature_scale: float = 1.0,
) -> tuple[np.ndarray, np.ndarray]:
    """Give templates made of the `supports` surest rows of each guessed class; all if None.

    The layer's own rows stand among the target's, so that a class is rarely left with none.
    """
    own_rows = torch.tensor((weight - weight.mean(0)) / feature_scale)
    offsets = torch.tensor(bias)
    target = torch.from_numpy(np.require(scaled(X, feature_scale), weight.dtype, ["C", "W"]))
    blocks = [own_rows, *target.split(ROWS_PER_BLOCK)]
    guesses = []
    entropies = []
    for block in blocks:
        probabilities = (product(block, own_rows.T) + offsets).double().softmax(1)
        guesses.append(probabilities.argmax(1))
        entropies.append(torch.special.entr(probabilities).sum(1))

    is_support = _surest_of_each_class(
        torch.cat(guesses).numpy(), torch.cat(entropies).numpy(), supports or math.inf
    )
    kept_by_block = torch.from_numpy(is_support).split([len(block) for block in blocks])
    sums = torch.zeros_like(own_rows)
    for block, labels, kept in zip(blocks, guesses, kept_by_block, strict=True):
        sums.index_add_(0, labels[kept], of_unit_length(block[kept]))
    return of_unit_length(sums).numpy() * feature_scale, np.zeros_like(bias)


@dataclass(repr=False, eq=False)
class T3AProbe(LinearProbe):
    """A `LinearProbe` until `adapt`, which swaps its layer for the target's templates."""

    supports: float = field(default=100, kw_only=True)

    def check_params(self) -> None:
        super().check_params()
        if self.supports != math.inf:
            check_count("supports", self.supports)

    @classmethod
    def _fit_batch(cls, heads: Sequence[Any], data: TrainingSet) -> None:
        super()._fit_batch(heads, data)
        for head in heads:
            head.unadapted_ = head._layer()

    def to_layer(self) -> Layer:
        """Give this head as data alone, with what it needs to make templates."""
        settings: dict[str, Any] = {"supports": None}
        if self.supports != math.inf:
            settings["supports"] = int(self.supports)
        if self.feature_scale_ != 1:
            settings["feature_scale"] = self.feature_scale_
        weight, bias = self._layer()
        return Layer(weight, bias, LayerConfig(self.normalizer_, "templates", settings))

    def adapt(self, X: Any) -> "T3AProbe":
        """Give a copy of this head for the domain of the unlabelled rows `X`."""
        check_is_fitted(self)
        X = normalized(check_features(self, X), self.normalizer_)
        weight, bias = self.unadapted_
        weight, bias = adapted_layer(X, weight, bias, **self.to_layer().config.settings)
        adapted = copy.deepcopy(self)
        adapted._set_layer(weight, bias)
        return adapted
