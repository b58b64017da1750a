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
from dare_domainbed.heads.normalizing import normalized
from dare_domainbed.heads.validation import ROWS_PER_BLOCK, check_count, check_features


def adapted_layer(
    X: np.ndarray, weight: np.ndarray, bias: np.ndarray, supports: int | None
) -> tuple[np.ndarray, np.ndarray]:
    """Keep the `supports` rows of least entropy for each guessed class; all of them if None.

    The layer's own rows stand among the target's, so that a class is rarely left with none.
    """
    own, offsets = torch.tensor(weight - weight.mean(0)), torch.tensor(bias)
    blocks = [own, *torch.from_numpy(np.require(X, weight.dtype, ["C", "W"])).split(ROWS_PER_BLOCK)]
    guesses, entropies = [], []
    for block in blocks:
        probabilities = (product(block, own.T) + offsets).double().softmax(1)
        guesses.append(probabilities.argmax(1))
        entropies.append(torch.special.entr(probabilities).sum(1))
    guessed = torch.cat(guesses).numpy()
    order = np.lexsort([torch.cat(entropies).numpy(), guessed])
    kept = torch.zeros(len(order), dtype=own.dtype)
    ranks = np.arange(len(order)) - np.searchsorted(guessed[order], guessed[order])
    kept[order[ranks < (supports or math.inf)]] = 1
    sums = torch.zeros_like(own)
    for block, labels, keep in zip(blocks, guesses, kept.split([*map(len, blocks)]), strict=True):
        sums.index_add_(0, labels[keep > 0], of_unit_length(block[keep > 0]))
    return of_unit_length(sums).numpy(), np.zeros_like(bias)


@dataclass(repr=False, eq=False)
class T3AProbe(LinearProbe):
    """A `LinearProbe` until `adapt`, which swaps its layer for the target's templates."""

    supports: float = field(default=100, kw_only=True)

    def check_params(self) -> None:
        super().check_params()
        if self.supports != math.inf:
            check_count("supports", self.supports)

    @classmethod
    def _fit_batch(cls, heads: Sequence[Any], data: Any) -> None:
        super()._fit_batch(heads, data)
        for head in heads:
            head.unadapted_ = head._layer()

    def to_layer(self) -> Layer:
        supports = None if self.supports == math.inf else int(self.supports)
        config = LayerConfig(self.normalizer_, "templates", {"supports": supports})
        return Layer(*self._layer(), config)

    def adapt(self, X: Any) -> "T3AProbe":
        """Give a copy of this head for the domain of the unlabelled rows `X`."""
        check_is_fitted(self)
        X, adapted = normalized(check_features(self, X), self.normalizer_), copy.deepcopy(self)
        adapted._set_layer(*adapted_layer(X, *self.unadapted_, **self.to_layer().config.settings))
        return adapted
