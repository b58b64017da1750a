"""The pretrained weights that a job's network asks for, and whether they are on this machine."""

from pathlib import Path
from typing import Any

import timm
import torch
from huggingface_hub import try_to_load_from_cache

from dare_domainbed.data.digits import SMALL_IMAGES
from dare_domainbed.errors import UserError
from dare_domainbed.host import modules
from dare_domainbed.networks.weights import TimmSource, timm_source
from dare_domainbed.store.job import Hparams


def has_pretrained_backbone(dataset: str, hparams: Hparams) -> bool:
    """Say whether a job's network starts from pretrained weights. Those of digits do not."""
    return bool(hparams.get("timm_backbone")) or dataset not in SMALL_IMAGES


def _in_torch_cache(pattern: str) -> bool:
    return any(Path(torch.hub.get_dir(), "checkpoints").glob(pattern))


def has_weights(source: TimmSource) -> bool:
    """Say whether there are pretrained weights for this network, here or to download."""
    if source.file or source.repository:
        return True
    config = timm.models.get_pretrained_cfg(source.architecture)
    return bool(config and config.has_weights)


def _in_hub_cache(place: str) -> bool:
    """Say whether the weights of `owner/name` or `owner/name@revision` have been downloaded."""
    repository, _, revision = place.partition("@")
    for file in ("model.safetensors", "pytorch_model.bin"):
        if isinstance(try_to_load_from_cache(repository, file, revision=revision or None), str):
            return True
    return False


def _timm_is_cached(source: TimmSource) -> bool:
    """Say whether timm has its weights here. It takes them from the hub if it can, or by URL."""
    if source.repository:
        return _in_hub_cache(source.repository)
    config = timm.models.get_pretrained_cfg(source.architecture)
    if config is None:
        return False
    if config.hf_hub_id and _in_hub_cache(config.hf_hub_id):
        return True
    return bool(config.url) and _in_torch_cache(Path(str(config.url)).name)


def needed(hparams: Hparams) -> dict[str, bool]:
    """Give each set of weights that building the network asks for, and whether it is here."""
    name = hparams.get("timm_backbone")
    if name:
        source = timm_source(name)
        return {name: source.file.is_file() if source.file else _timm_is_cached(source)}
    if hparams.get("vit"):
        return {"DINOv2": _in_torch_cache("dinov2_vitb14*")}
    # DomainBed builds torchvision's ResNet even where timm's then replaces it.
    resnet = "resnet18-f37072fd" if hparams.get("resnet18") else "resnet50-0676ba61"
    is_here = {f"torchvision's {resnet[:8]}": _in_torch_cache(f"{resnet}.pth")}
    if hparams.get("resnet50_augmix"):
        is_here["resnet50.ram_in1k"] = _timm_is_cached(TimmSource("resnet50.ram_in1k"))
    return is_here


def pretrained_featurizer(input_shape: tuple[int, ...], hparams: Hparams) -> Any:
    """Build DomainBed's featurizer for these hparams, which may download its weights."""
    try:
        return modules.load("networks").Featurizer(input_shape, hparams)
    except UserError:
        raise
    except Exception as error:  # The download clients raise errors of many classes.
        raise UserError(
            f"The weights of {' and '.join(needed(hparams))} could not be fetched ({error}). "
            "Try where there is a network, or choose a timm backbone."
        ) from error
