"""Any timm model as a featurizer for DomainBed's algorithms, with a user's weights checked."""

import string
from collections.abc import Sequence
from typing import Any

import timm
import torch
from torch import Tensor, nn

from dare_domainbed.errors import UserError
from dare_domainbed.networks.weights import TimmSource
from dare_domainbed.patching import swapped

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
# Of a config's arguments, these are ours to set, or would make timm read further files.
_NOT_FROM_A_CONFIG = ("pretrained", "checkpoint_path", "cache_dir", "features_only", "img_size")


def _is_of_the_backbone(network: Any, key: str) -> bool:
    """Tell a larger network's layers from a classifier or a projection head, which may go."""
    root = key.split(".")[0]
    classifiers = network.pretrained_cfg.get("classifier") or ()
    if isinstance(classifiers, str):
        classifiers = [classifiers]
    if root in [name.split(".")[0] for name in classifiers]:
        return False
    if "token" in root and "mask" not in root:
        return True
    families = {name.rstrip(string.digits) for name, _ in network.named_children()}
    return root.rstrip(string.digits) in families


def _check_loaded(network: nn.Module, report: Any) -> None:
    """Raise if `load_state_dict`'s report shows that the weights are of another network."""
    missing, unexpected = report.missing_keys, report.unexpected_keys
    if missing:
        reason = f"it lacks {len(missing)} tensor(s), such as {missing[0]}."
        if unexpected:
            reason += f" It has {unexpected[0]} instead; is there a prefix to remove?"
        raise ValueError(reason)
    for key in unexpected:
        if _is_of_the_backbone(network, key):
            raise ValueError(f"it is of a larger or deeper network, which has {key}.")


def _options(source: TimmSource, channels: int, size: int, pretrained: bool) -> dict[str, Any]:
    """Give the arguments of `timm.create_model` for this network without its classifier."""
    options = {}
    for name, value in source.arguments.items():
        if not name.startswith(_NOT_FROM_A_CONFIG):
            options[name] = value
    overlay = dict(source.statistics)
    if pretrained and source.file:
        # timm must take these weights, and not those that its configuration says where to fetch.
        overlay.update(state_dict=source.state_dict(), hf_hub_id=None, url=None, custom_load=False)
    options.update(
        num_classes=0, in_chans=channels, pretrained=pretrained, pretrained_cfg_overlay=overlay
    )
    config = timm.models.get_pretrained_cfg(source.architecture)
    if config is not None and config.fixed_input_size:
        options["img_size"] = size
    return options


def _create_network(source: TimmSource, channels: int, size: int, pretrained: bool) -> Any:
    """Build timm's network, and refuse weights that do not fit it."""
    options = _options(source, channels, size, pretrained)
    # timm drops the classifier by loading leniently, and keeps its report to itself.
    reports = []
    load = nn.Module.load_state_dict

    def load_and_report(*args: Any, **kwargs: Any) -> Any:
        reports.append(load(*args, **kwargs))
        return reports[-1]

    try:
        with swapped(nn.Module, "load_state_dict", load_and_report):
            network = timm.create_model(source.architecture, **options)
        # timm answers for its own weights. A file or a repository can be anyone's.
        if (pretrained and source.file) or (reports and source.repository):
            _check_loaded(network, reports[-1])
    except Exception as error:  # The hub's clients raise errors of many classes.
        reason = " ".join(str(error).split())[:300]
        if source.file:
            message = f"{source.file} does not fit {source.architecture}: {reason}"
            raise UserError(message) from error
        raise UserError(
            f"The weights of {source.architecture} could not be loaded: {reason} On an offline "
            "node, first run `dare-domainbed doctor --fetch_weights` where there is a network."
        ) from error
    return network


def _renormalization(network: Any, input_shape: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Give each channel's scale and shift, from DomainBed's inputs to what the weights expect.

    DomainBed normalises large colour images for ImageNet, and leaves others as they are.
    """
    channels = input_shape[0]
    mean = torch.tensor(network.pretrained_cfg["mean"])
    std = torch.tensor(network.pretrained_cfg["std"])
    scale = torch.ones(channels)
    shift = torch.zeros(channels)
    if channels >= 3 and tuple(input_shape[1:]) == (224, 224) and len(mean) == 3:
        scale[:3] = torch.tensor(IMAGENET_STD) / std  # ARM adds a fourth channel of its own.
        shift[:3] = (torch.tensor(IMAGENET_MEAN) - mean) / std
    return scale, shift


def resize(images: Tensor, size: int | None) -> Tensor:
    """Make a batch of images square, with `size` pixels a side. None leaves them as they are."""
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
        """Build the network for inputs of `input_shape`, which are resized to any `input_size`."""
        super().__init__()
        if len(input_shape) != 3:
            raise UserError(f"timm_backbone needs images, but inputs have the shape {input_shape}.")
        channels = input_shape[0]
        size = input_size or input_shape[1]
        self.source = source
        self.input_size = input_size
        self.freeze_bn = freeze_bn
        self.network = _create_network(source, channels, size, pretrained)
        self.dropout = nn.Dropout(dropout)
        self.activation: nn.Module = nn.Identity()  # DomainBed's URM replaces this.

        scale, shift = _renormalization(self.network, input_shape)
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
        # A ViT's class token is a view, which would keep all of its tokens alive.
        features = self.network(images).clone()
        return self.activation(self.dropout(features))

    def train(self, mode: bool = True) -> "TimmFeaturizer":
        """Set the mode. With `freeze_bn`, batch norm stays in eval mode."""
        super().train(mode)
        if self.freeze_bn:
            for module in self.network.modules():
                if isinstance(module, nn.modules.batchnorm._BatchNorm):
                    module.eval()
        return self
