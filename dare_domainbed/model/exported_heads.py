"""The heads of exported models that are more than a linear layer."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dare_domainbed.errors import UserError
from dare_domainbed.heads.feature_map import PREFIX, FeatureMap
from dare_domainbed.heads.layer import Layer, LayerConfig

Shapes = dict[str, tuple[int, ...]]


class NormalizingHead(nn.Module):
    """A linear layer on mapped rows. It is no `nn.Linear`, lest its weights be taken alone."""

    weight: Tensor
    bias: Tensor

    def __init__(self, n_features: int, n_classes: int, config: LayerConfig, state: Shapes) -> None:
        super().__init__()
        self.config = config
        self.in_features = n_features
        self.out_features = n_classes
        for name, shape in state.items():
            self.register_buffer(name, torch.zeros(shape))
        width = self._mapped(torch.zeros(1, n_features)).shape[1]
        self.weight = nn.Parameter(torch.zeros(n_classes, width))
        self.bias = nn.Parameter(torch.zeros(n_classes))

    def _mapped(self, features: Tensor) -> Tensor:
        """Give the rows after the feature map or the normalizer, if there is one."""
        normalizer = FeatureMap.stored(dict(self.named_buffers())) or self.config.normalizer
        return normalizer(features, torch) if normalizer else features

    def forward(self, features: Tensor) -> Tensor:
        return nn.functional.linear(self._mapped(features), self.weight, self.bias)


class AdaptingHead(NormalizingHead):
    """Until `adapt`, it is the layer that the training domains gave."""

    def _layer(self) -> Layer:
        """Give this head as arrays on the CPU."""
        arrays = {name: tensor.float().cpu().numpy() for name, tensor in self.state_dict().items()}
        return Layer.stored(self.config, arrays)

    def suggest(self, features: Tensor, n: int) -> Tensor:
        """Give the numbers of the `n` rows that are most worth labelling, the best first."""
        return torch.from_numpy(self._layer().suggest(_checked(features), n))

    @torch.no_grad()
    def adapt(self, features: Tensor, labelled: tuple[Tensor, Any] | None = None) -> nn.Module:
        """Give a head for the domain of these unlabelled rows.

        `labelled` has the features of a few rows of that domain, and their classes' numbers.
        """
        rows_and_labels = None
        if labelled:
            rows, labels = labelled
            rows_and_labels = _checked(rows), torch.as_tensor(labels).cpu().numpy()
        layer = self._layer().adapt(_checked(features), rows_and_labels)
        return head_of(layer).to(self.weight)


def _checked(features: Tensor) -> np.ndarray:
    """Give the features as an array, or refuse those that a head cannot adapt to."""
    if not len(features) or not features.isfinite().all():
        raise UserError("This head cannot adapt: it got no features, or some are NaN.")
    return features.detach().float().cpu().numpy()


def has_feature_map(state: Shapes) -> bool:
    """Say whether the arrays of a feature map are among these."""
    return any(name.startswith(PREFIX) for name in state)


def state_of(layer: Layer) -> Shapes:
    """Give the shapes of a layer's arrays, other than its weight and bias."""
    shapes = {name: array.shape for name, array in layer.arrays.items()}
    del shapes["weight"], shapes["bias"]
    return shapes


def build_head(n_features: int, n_classes: int, config: LayerConfig, state: Shapes) -> nn.Module:
    """Give an empty module into which the arrays of such a layer can be loaded."""
    if config.adapter:
        return AdaptingHead(n_features, n_classes, config, state)
    if config.normalizer or has_feature_map(state):
        return NormalizingHead(n_features, n_classes, config, state)
    return nn.Linear(n_features, n_classes)


def head_of(layer: Layer) -> nn.Module:
    """Give the module that computes what the layer does."""
    with torch.random.fork_rng([]):  # An `nn.Linear` draws its first weights.
        head = build_head(layer.n_features, len(layer.bias), layer.config, state_of(layer))
    head.load_state_dict({name: torch.from_numpy(array) for name, array in layer.arrays.items()})
    return head.eval()
