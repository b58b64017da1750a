"""The heads of exported models that are more than a linear layer."""

import torch
from torch import Tensor, nn

from dare_domainbed.errors import UserError
from dare_domainbed.heads.layer import Layer, LayerConfig

Shapes = dict[str, tuple[int, ...]]


class NormalizingHead(nn.Module):
    """A linear layer on normalized rows. It is no `nn.Linear`, lest its weights be taken alone."""

    weight: Tensor
    bias: Tensor

    def __init__(self, n_features: int, n_classes: int, config: LayerConfig) -> None:
        super().__init__()
        self.config, self.in_features, self.out_features = config, n_features, n_classes
        self.weight = nn.Parameter(torch.zeros(n_classes, n_features))
        self.bias = nn.Parameter(torch.zeros(n_classes))

    def forward(self, features: Tensor) -> Tensor:
        if self.config.normalizer:
            features = self.config.normalizer(features, torch)
        return nn.functional.linear(features, self.weight, self.bias)


class AdaptingHead(NormalizingHead):
    """Until `adapt`, it is the layer that the training domains gave."""

    def __init__(self, n_features: int, n_classes: int, config: LayerConfig, state: Shapes) -> None:
        super().__init__(n_features, n_classes, config)
        for name, shape in state.items():
            self.register_buffer(name, torch.zeros(shape))

    @torch.no_grad()
    def adapt(self, features: Tensor) -> NormalizingHead:
        """Give a head for the domain of these unlabelled rows."""
        if not len(features) or not features.isfinite().all():
            raise UserError("This head cannot adapt: it got no features, or some are NaN.")
        arrays = {name: one.float().cpu().numpy() for name, one in self.state_dict().items()}
        layer = Layer.stored(self.config, arrays).adapt(features.detach().float().cpu().numpy())
        adapted = NormalizingHead(self.in_features, self.out_features, layer.config)
        adapted.load_state_dict({name: torch.from_numpy(one) for name, one in layer.arrays.items()})
        return adapted.to(self.weight)


def build_head(n_features: int, n_classes: int, config: LayerConfig, state: Shapes) -> nn.Module:
    if config.adapter:
        return AdaptingHead(n_features, n_classes, config, state)
    if config.normalizer:
        return NormalizingHead(n_features, n_classes, config)
    return nn.Linear(n_features, n_classes)
