"""The opt-in backbones behind DomainBed's `Featurizer`."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import timm
import torch
import torchvision

from dare_domainbed.errors import UserError
from dare_domainbed.host.hparams import DIGITS_NETWORK, check_hparams
from dare_domainbed.host.registration import wrapping
from dare_domainbed.networks.small import DigitsNetwork
from dare_domainbed.networks.timm_network import TimmFeaturizer, resize
from dare_domainbed.networks.weights import timm_source
from dare_domainbed.patching import swapped
from dare_domainbed.store.job import Hparams

_pretrained = ContextVar("pretrained", default=True)


def _untrained(build: Any, *args: Any, **kwargs: Any) -> Any:
    kwargs.pop("pretrained", None)
    kwargs.pop("weights", None)
    return build(*args, **kwargs)


@contextmanager
def without_downloads() -> Iterator[None]:
    """Build featurizers with random weights, for a checkpoint that is about to replace them."""
    with ExitStack() as stack:
        stack.callback(_pretrained.reset, _pretrained.set(False))
        for owner, name in (
            (torchvision.models, "resnet18"),
            (torchvision.models, "resnet50"),
            (timm, "create_model"),
        ):
            stack.enter_context(swapped(owner, name, partial(_untrained, getattr(owner, name))))
        stack.enter_context(swapped(torch.hub, "load", partial(torch.hub.load, pretrained=False)))
        yield


def _resize_input(size: int, module: Any, inputs: tuple[torch.Tensor]) -> torch.Tensor:
    return resize(inputs[0], size)


@contextmanager
def _refusals_reach_stderr() -> Iterator[None]:
    """Print a refusal to the real stderr too, since train.py sends its own to stdout."""
    try:
        yield
    except UserError as error:
        if type(sys.stderr).__name__ == "Tee":
            print(f"error: {error}", file=sys.__stderr__)
        raise


def add_backbones(networks: Any) -> None:
    """Make `Featurizer` obey our hparams, so that every algorithm can train any timm model."""

    @wrapping(networks, "Featurizer")
    @_refusals_reach_stderr()
    def featurizer(
        original: Any, input_shape: Sequence[int], hparams: Hparams, *args: Any, **kwargs: Any
    ) -> Any:
        check_hparams(hparams)
        size = hparams.get("timm_input_size")
        if hparams.get("timm_backbone"):
            return TimmFeaturizer(
                timm_source(hparams["timm_backbone"]),
                input_shape,
                input_size=size,
                # Checkouts from before this hparam existed always froze batch norm.
                freeze_bn=hparams.get("freeze_bn", True),
                dropout=float(hparams.get("resnet_dropout", 0)),
                pretrained=_pretrained.get(),
            )
        if size and tuple(input_shape[1:]) != (224, 224):
            raise UserError("On small inputs, timm_input_size needs timm_backbone too.")
        if hparams.get(DIGITS_NETWORK):
            return DigitsNetwork(input_shape[0])
        network = original(input_shape, hparams, *args, **kwargs)
        if size:
            network.register_forward_pre_hook(partial(_resize_input, size))
        return network


PATCHES = {add_backbones: "Featurizer"}
