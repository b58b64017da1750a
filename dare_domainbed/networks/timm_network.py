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
    root, classifiers = key.split(".")[0], network.pretrained_cfg.get("classifier") or ()
    classifiers = [classifiers] if isinstance(classifiers, str) else classifiers
    if root in (name.split(".")[0] for name in classifiers):
        return False
    families = {name.rstrip(string.digits) for name, _ in network.named_children()}
    return root.rstrip(string.digits) in families or ("token" in root and "mask" not in root)


def _check_loaded(network: nn.Module, report: Any) -> None:
    if missing := report.missing_keys:
        spare = report.unexpected_keys
        hint = f" It has {spare[0]} instead; is there a prefix to remove?" if spare else ""
        raise ValueError(f"it lacks {len(missing)} tensor(s), such as {missing[0]}.{hint}")
    if further := [key for key in report.unexpected_keys if _is_of_the_backbone(network, key)]:
        raise ValueError(f"it is of a larger or deeper network, which has {further[0]}.")


def _create_network(source: TimmSource, channels: int, size: int, pretrained: bool) -> Any:
    options = {k: v for k, v in source.arguments.items() if not k.startswith(_NOT_FROM_A_CONFIG)}
    options.update(num_classes=0, in_chans=channels, pretrained=pretrained)
    overlay, from_file = dict(source.statistics), pretrained and source.file
    if from_file:
        overlay.update(state_dict=source.state_dict(), hf_hub_id=None, url=None, custom_load=False)
    config = timm.models.get_pretrained_cfg(source.architecture)
    if config is not None and config.fixed_input_size:
        options["img_size"] = size
    # timm drops the classifier by loading leniently, and keeps its report to itself.
    reports, load = [], nn.Module.load_state_dict

    def load_and_report(*args: Any, **kwargs: Any) -> Any:
        reports.append(load(*args, **kwargs))
        return reports[-1]

    try:
        with swapped(nn.Module, "load_state_dict", load_and_report):
            network = timm.create_model(
                source.architecture, pretrained_cfg_overlay=overlay, **options
            )
        # timm answers for its own weights. A file or a repository can be anyone's.
        if from_file or (reports and source.repository):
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
        self.network = _create_network(source, channels, size, pretrained)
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
