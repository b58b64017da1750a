"""What only the self-tuned heads of release 2 need. They have no feature map."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from dare_domainbed.heads.feature_map import FeatureMap
from dare_domainbed.heads.layer import Layer, LayerConfig
from dare_domainbed.heads.tuning.self_training import (
    SourceModel,
    TargetDomain,
    guessed_shares,
    sample_of,
)

# Guesses this far from the training shares are taken as a skew: not at all, and wholly.
_SKEW_RANGE = (0.4, 0.6)


def has_no_feature_map(head: Any) -> bool:
    """Say whether a fitted self-tuned head was pickled by release 2."""
    return not isinstance(head.normalizer_, FeatureMap)


def choice_of(head: Any) -> str:
    """Give what such a head chose for itself, in words."""
    return "normalized rows" if head.normalizer_ else "plain rows"


def adapting_layer_of(head: Any) -> Layer:
    """Give the layer of such an `AdaptiveProbe`'s training domains, with what it needs to adapt."""
    weight, bias = head.unadapted_
    config = LayerConfig(head.normalizer_, "self_training", {"way": head.way_})
    state = {"class_means": head.class_means_, "class_shares": head.class_shares_}
    return Layer(weight, bias, config, state)


class _TargetWithNoMap(TargetDomain):
    """These heads were cross-validated with another estimate of the shares, and so keep it."""

    def _shares(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        training_shares = self._source.class_shares
        guessed, distance = guessed_shares(scores, training_shares)
        skew = float(np.interp(distance, _SKEW_RANGE, [0, 1]))
        return guessed, training_shares.lerp(guessed, skew)


def adapted_layer(X: np.ndarray, way: str, **arrays: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Give the weight and the bias of such a head's stored layer for the domain of `X`."""
    source = SourceModel.of(**arrays)
    rows = torch.tensor(sample_of(X), dtype=source.weight.dtype)
    adapted = _TargetWithNoMap(source, rows, X.shape[1]).adapted(way)
    return adapted.weight.numpy(), adapted.bias.numpy()
