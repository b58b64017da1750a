"""Any timm model as a featurizer of the kind that DomainBed's algorithms expect."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from dare_domainbed.errors import UserError
from dare_domainbed.networks.loading import create_network
from dare_domainbed.networks.weights import TimmSource

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


def resize(images: Tensor, size: int | None) -> Tensor:
    if size is None or images.shape[-2:] == (size, size):
        return images
    return nn.functional.interpolate(images, (size, size), mode="bilinear", antialias=True)


class TimmFeaturizer(nn.Module):
    """Takes DomainBed's inputs, and resizes and normalises them as its weights expect."""

    input_scale: Tensor
    input_shift: Tensor

    def __init__(
        self,
        source: TimmSource,
        input_shape: Sequence[int],
        *,
        input_size: int | None = None,
        freeze_bn: bool = False,
        dropout: float = 0.0,
        pretrained: bool = True,
    ) -> None:
        super().__init__()
        if len(input_shape) != 3:
            raise UserError(f"timm_backbone needs images, but inputs have the shape {input_shape}.")
        channels, size = input_shape[0], input_size or input_shape[1]
        self.source, self.input_size, self.freeze_bn = source, input_size, freeze_bn
        self.network = create_network(source, channels, size, pretrained)
        self.dropout = nn.Dropout(dropout)
        self.activation: nn.Module = nn.Identity()  # DomainBed's URM replaces this.

        # DomainBed normalises large colour images for ImageNet; some weights expect otherwise.
        config = self.network.pretrained_cfg
        mean, std = torch.tensor(config["mean"]), torch.tensor(config["std"])
        scale, shift = torch.ones(channels), torch.zeros(channels)
        if channels >= 3 and tuple(input_shape[1:]) == (224, 224) and len(mean) == 3:
            scale[:3] = torch.tensor(IMAGENET_STD) / std  # ARM adds a fourth channel of its own.
            shift[:3] = (torch.tensor(IMAGENET_MEAN) - mean) / std
        self.register_buffer("input_scale", scale[:, None, None])
        self.register_buffer("input_shift", shift[:, None, None])

        # `num_features` is wrong for models with a hidden layer after pooling, so measure it.
        try:
            with torch.no_grad():
                self.n_outputs = self.network.eval()(torch.zeros(1, channels, size, size)).shape[1]
        except (RuntimeError, AssertionError) as error:
            raise UserError(
                f"{source.architecture} cannot take images of {size} pixels, so set another "
                f"timm_input_size. {error}"
            ) from error
        self.train()

    def forward(self, images: Tensor) -> Tensor:
        images = resize(images, self.input_size) * self.input_scale + self.input_shift
        images = images.contiguous(memory_format=torch.channels_last)
        return self.activation(self.dropout(self.network(images)))

    def train(self, mode: bool = True) -> "TimmFeaturizer":
        super().train(mode)
        if self.freeze_bn:
            for module in self.network.modules():
                if isinstance(module, nn.modules.batchnorm._BatchNorm):
                    module.eval()
        return self
