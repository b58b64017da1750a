"""Copying a network and its head into a model that needs no DomainBed."""

from typing import Any

import torch

from dare_domainbed.errors import UserError
from dare_domainbed.heads.layer import Layer
from dare_domainbed.host.backbones.tracing import UpToTheHead
from dare_domainbed.host.backbones.trained import Trained
from dare_domainbed.model.model_file import Description, ExportedModel
from dare_domainbed.networks.custom import CustomNetwork
from dare_domainbed.networks.small import DigitsNetwork
from dare_domainbed.networks.timm_network import TimmFeaturizer
from dare_domainbed.networks.transformers_models import TransformersFeaturizer
from dare_domainbed.sources.custom import CustomSource
from dare_domainbed.sources.network import NetworkSource

# How far the copy's features may be from the original's, relative to the largest.
_ROUNDING = 1e-3


def _family_and_architecture(featurizer: Any) -> tuple[Any, str]:
    """Give the kind of network that a model file names, and timm's name for it if it has one."""
    if isinstance(featurizer, TimmFeaturizer):
        return "timm", featurizer.network.pretrained_cfg["architecture"]
    if isinstance(featurizer, DigitsNetwork):
        return "digits", ""
    if type(featurizer).__name__ == "MNIST_CNN":
        return "mnist", ""
    if type(featurizer).__name__ == "ResNet":  # timm's ResNets take torchvision's weights.
        return "timm", "resnet18" if featurizer.n_outputs == 512 else "resnet50"
    if isinstance(featurizer, UpToTheHead):
        raise UserError(
            f"{type(featurizer.algorithm).__name__} cannot be exported: its predict does more "
            "than apply a linear layer to DomainBed's featurizer."
        )
    raise UserError(f"A network of the class {type(featurizer).__name__} cannot be exported.")


@torch.no_grad()
def portable(trained: Trained, input_size: int | None, classes: list[str]) -> ExportedModel:
    """Copy the networks into a module that needs no DomainBed, and prove the copy."""
    original: Any = trained.featurizer.cpu()
    original.eval()
    shape: Any = trained.input_shape
    family, architecture = _family_and_architecture(original)
    arguments = original.source.arguments if isinstance(original, TimmFeaturizer) else {}
    model = ExportedModel(Description(family, architecture, shape, input_size, classes, arguments))
    model.featurizer.load_state_dict(original.state_dict(), strict=False)
    model.set_head(trained.head)
    probe = torch.randn(2, *shape, generator=torch.Generator().manual_seed(0))
    expected = original(probe)
    error = (model.featurizer(probe) - expected).abs().max()
    if not error <= _ROUNDING * expected.abs().max():  # NaN fails too.
        raise UserError("This backbone cannot be exported: its copy gives other features.")
    return model


@torch.no_grad()
def custom_model(
    network: CustomNetwork, name: str, shape: Any, head: Layer, classes: list[str]
) -> ExportedModel:
    """Put a head on an `hf:` network or on a user's own, which bring their preprocessing."""
    arguments: dict[str, Any] = {"n_outputs": head.n_features}
    if isinstance(network.module, TransformersFeaturizer):
        arguments.update(network.module.described())
        description = Description("hf", name, shape, None, classes, arguments)
    else:
        description = Description("function", name, shape, None, classes, arguments)
    model = ExportedModel(description, network)
    model.set_head(head)
    return model


def model_of_source(source: NetworkSource, head: Layer, classes: list[str]) -> ExportedModel:
    """Copy a source's network, with `head` on it."""
    shape = tuple(source.dataset.input_shape)
    if isinstance(source, CustomSource):
        return custom_model(source.network, source.description, shape, head, classes)
    trained = Trained(source.featurizer, head, shape)
    return portable(trained, source.hparams.get("timm_input_size"), classes)
