"""What a `timm_backbone` value names, and reading weight files without running their code."""

import argparse
import json
import pickle
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import timm
import torch

from dare_domainbed.errors import UserError

_WEIGHT_SUFFIXES = (".safetensors", ".pth", ".pt", ".bin", ".tar")
# What DataParallel and torch.compile put before every name.
_WRAPPERS = re.compile(r"^(module\.|_orig_mod\.)+")


def load_checkpoint(path: Path) -> Any:
    """Read tensors and plain data. That includes what DomainBed's and timm's scripts save."""
    scalar = np.float64(0).__reduce__()[0]
    allowed: list[Any] = [
        argparse.Namespace,
        np.dtype,
        *(type(np.dtype(code)) for code in "?bhilqBHILQefdU"),
        *((scalar, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")),
    ]
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        with torch.serialization.safe_globals(allowed):
            return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise UserError(
            f"{path} is damaged, or holds objects other than tensors and plain data, which are "
            "not loaded because they could run code."
        ) from error
    except Exception as error:  # A damaged archive or pickle can raise almost anything.
        raise UserError(f"{path} cannot be read as a checkpoint: {error}") from error


@dataclass(frozen=True)
class TimmSource:
    """An architecture, and the file of its weights unless they come from the hub."""

    architecture: str
    file: Path | None = None
    statistics: dict[str, Any] = field(default_factory=dict)
    """The input mean and std from a local config.json."""
    arguments: dict[str, Any] = field(default_factory=dict)
    """Its `model_args`, such as another pooling."""

    @property
    def repository(self) -> str:
        """`owner/name` or `owner/name@revision`, for a model named by its place on the hub."""
        return self.architecture.partition(":")[2]

    def state_dict(self) -> dict[str, torch.Tensor]:
        assert self.file is not None
        state = load_checkpoint(self.file)
        if isinstance(state, dict) and "args" in state and state.get("state_dict_ema"):
            state = state["state_dict_ema"]  # As timm loads its own training checkpoints.
        for wrapper in ("state_dict", "model"):
            if isinstance(state, dict) and isinstance(state.get(wrapper), dict):
                state = state[wrapper]
        if not isinstance(state, dict) or not all(map(torch.is_tensor, state.values())):
            raise UserError(f"{self.file} does not hold a model's state dict.")
        return {_WRAPPERS.sub("", name): tensor for name, tensor in state.items()}


def _check_architecture(name: str) -> str:
    if name.startswith(("hf-hub:", "hf_hub:")):
        return name
    name = timm.models.get_deprecated_models().get(name) or name
    family = name.split(".")[0]
    if name.startswith("hf:") or re.fullmatch(r"[\w.]+:\w+", name):
        raise UserError(
            f"{name} cannot be fine-tuned. Use fit-heads --pretrained, or fine_tune = false. "
            "timm's networks do fine-tune, and its DINOv2 is vit_small_patch14_dinov2.lvd142m."
        )
    if not timm.is_model(family):
        raise UserError(
            f"timm_backbone={name!r} is neither a timm model nor a file or folder that exists. "
            "Give a name such as 'resnet18.a1_in1k', a folder saved by timm, or 'NAME=FILE'."
        )
    tagged = timm.list_pretrained(f"{family}.*")
    if name != family and name not in tagged:
        raise UserError(f"timm has no weights named {name!r}. It has: {', '.join(tagged)}.")
    return name


def timm_source(value: str) -> TimmSource:
    """Parse a timm name, `NAME=FILE`, or a path to weights with timm's config.json beside them."""
    name, _, rest = value.partition("=")
    if rest and timm.is_model(name):
        return TimmSource(_check_architecture(name), Path(rest).expanduser())
    path = Path(value).expanduser()
    if timm.is_model(value) and path.suffix not in _WEIGHT_SUFFIXES:
        return TimmSource(_check_architecture(value))
    if path.is_dir():
        files = [file for suffix in _WEIGHT_SUFFIXES for file in sorted(path.glob(f"*{suffix}"))]
        if not files or [file.suffix for file in files].count(files[0].suffix) > 1:
            raise UserError(f"{path} must hold exactly one weight file; name the file instead.")
        path = files[0]
    if not path.is_file():
        if path.suffix in _WEIGHT_SUFFIXES:
            raise UserError(f"timm_backbone: the file {path} does not exist.")
        return TimmSource(_check_architecture(value))
    config_path = path.with_name("config.json")
    if config_path.is_file():
        try:
            config = json.loads(config_path.read_bytes())
            known = config.get("pretrained_cfg", {})
            statistics = {key: known[key] for key in ("mean", "std") if key in known}
            architecture = _check_architecture(config["architecture"])
            return TimmSource(architecture, path, statistics, {**(config.get("model_args") or {})})
        except (json.JSONDecodeError, KeyError, AttributeError, TypeError) as error:
            raise UserError(f"{config_path} is not timm's: it names no architecture.") from error
    if not timm.is_model(path.stem):
        saved = load_checkpoint(path)
        if isinstance(saved, dict) and isinstance(saved.get("arch"), str):  # As timm saves it.
            return TimmSource(_check_architecture(saved["arch"]), path)
        raise UserError(f"The architecture of {path} is unknown. Write it as 'resnet18={value}'.")
    tagged = path.stem in timm.list_pretrained(f"{path.stem}*")
    return TimmSource(path.stem if tagged else path.stem.split(".")[0], path)
