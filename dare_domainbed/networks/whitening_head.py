"""The exported form of a head that whitens the domain which it is given."""

import copy

import torch
from torch import Tensor, nn

from dare_domainbed.errors import UserError


class WhiteningHead(nn.Linear):
    """Until `adapt`, it whitens as the training domains were whitened, on average."""

    whitened_weight: Tensor

    def __init__(self, n_features: int, n_classes: int, shrinkage: tuple[float, str]) -> None:
        super().__init__(n_features, n_classes)
        self.shrinkage = shrinkage
        self.register_buffer("whitened_weight", torch.zeros_like(self.weight))

    @torch.no_grad()
    def adapt(self, features: Tensor) -> "WhiteningHead":
        """Give a copy that whitens with the covariance of these unlabelled rows."""
        # These import scikit-learn, which takes seconds.
        from dare_domainbed.heads.adjustment import adapted_weights
        from dare_domainbed.heads.whitening import Shrinkage

        if len(features) < 2:
            raise UserError("This head adapts to its inputs, so it needs at least two.")
        whitened, X = self.whitened_weight.cpu().numpy(), features.detach().cpu().numpy()
        [weight] = adapted_weights([whitened], [Shrinkage(*self.shrinkage)], X)
        adapted = copy.deepcopy(self)
        adapted.weight.copy_(torch.from_numpy(weight))
        return adapted
