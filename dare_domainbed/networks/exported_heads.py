"""The heads of exported models that are more than a linear layer."""

import torch
from torch import Tensor, nn

from dare_domainbed.errors import UserError
from dare_domainbed.heads.forms import Form

Shapes = dict[str, tuple[int, ...]]


class FormedHead(nn.Module):
    """A linear layer on normalized rows. It is no `nn.Linear`, lest its weights be taken alone."""

    weight: Tensor
    bias: Tensor

    def __init__(self, n_features: int, n_classes: int, form: Form) -> None:
        super().__init__()
        self.form, self.in_features, self.out_features = form, n_features, n_classes
        self.weight = nn.Parameter(torch.zeros(n_classes, n_features))
        self.bias = nn.Parameter(torch.zeros(n_classes))

    def forward(self, features: Tensor) -> Tensor:
        if self.form.normalizer:
            features = self.form.normalizer(features, torch)
        return nn.functional.linear(features, self.weight, self.bias)


class AdaptingHead(FormedHead):
    """Until `adapt`, it is the layer that the training domains gave."""

    def __init__(self, n_features: int, n_classes: int, form: Form, state: Shapes) -> None:
        super().__init__(n_features, n_classes, form)
        for name, shape in state.items():
            self.register_buffer(name, torch.zeros(shape))

    @torch.no_grad()
    def adapt(self, features: Tensor) -> FormedHead:
        """Give a head for the domain of these unlabelled rows."""
        from dare_domainbed.heads.adapters import adapted_layer  # It imports scikit-learn.

        if not len(features) or not features.isfinite().all():
            raise UserError("This head cannot adapt: it got no features, or some are NaN.")
        arrays = {name: one.float().cpu().numpy() for name, one in self.state_dict().items()}
        layer = adapted_layer(self.form, arrays, features.detach().float().cpu().numpy())
        adapted = FormedHead(self.in_features, self.out_features, Form(self.form.normalizer))
        adapted.load_state_dict({name: torch.from_numpy(one) for name, one in layer.items()})
        return adapted.to(self.weight)


def build_head(n_features: int, n_classes: int, form: Form, state: Shapes) -> nn.Module:
    if form.adapter:
        return AdaptingHead(n_features, n_classes, form, state)
    if form.normalizer:
        return FormedHead(n_features, n_classes, form)
    return nn.Linear(n_features, n_classes)
