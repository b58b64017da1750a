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
# NumPy's codes of booleans, integers, floats and text. Drawn hparams have these types.
_NUMPY_SCALARS = "?bhilqBHILQefdU"


def load_checkpoint(path: Path) -> Any:
    """Read tensors and plain data. That includes what DomainBed's and timm's scripts save."""
    allowed: list[Any] = [argparse.Namespace, np.dtype]
    for code in _NUMPY_SCALARS:
        allowed.append(type(np.dtype(code)))
    make_scalar = np.float64(0).__reduce__()[0]
    for package in ("core", "_core"):  # NumPy 2 renamed it.
        allowed.append((make_scalar, f"numpy.{package}.multiarray.scalar"))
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
        """Read the file's tensors, by the names that the bare network has for them."""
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
    """Give timm's current name for a model, or refuse a name that it does not know."""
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


def _weight_file_in(folder: Path) -> Path:
    """Give a folder's one file of weights, in the first of the formats that it has."""
    for suffix in _WEIGHT_SUFFIXES:
        files = list(folder.glob(f"*{suffix}"))
        if len(files) == 1:
            return files[0]
        if files:
            break
    raise UserError(f"{folder} must hold exactly one weight file; name the file instead.")


def _described_by(config_path: Path, weights: Path) -> TimmSource:
    """Read the config.json that timm saves beside its weights."""
    try:
        config = json.loads(config_path.read_bytes())
        known = config.get("pretrained_cfg", {})
        statistics = {key: known[key] for key in ("mean", "std") if key in known}
        architecture = _check_architecture(config["architecture"])
        return TimmSource(architecture, weights, statistics, {**(config.get("model_args") or {})})
    except (json.JSONDecodeError, KeyError, AttributeError, TypeError) as error:
        raise UserError(f"{config_path} is not timm's: it names no architecture.") from error


def _of_file(weights: Path, value: str) -> TimmSource:
    """Find a file's architecture: in a config.json beside it, in its name, or inside it."""
    config_path = weights.with_name("config.json")
    if config_path.is_file():
        return _described_by(config_path, weights)
    name = weights.stem
    if timm.is_model(name):
        is_tagged = name in timm.list_pretrained(f"{name}*")
        return TimmSource(name if is_tagged else name.split(".")[0], weights)
    saved = load_checkpoint(weights)
    if isinstance(saved, dict) and isinstance(saved.get("arch"), str):  # As timm saves it.
        return TimmSource(_check_architecture(saved["arch"]), weights)
    raise UserError(f"The architecture of {weights} is unknown. Write it as 'resnet18={value}'.")


def timm_source(value: str) -> TimmSource:
    """Parse a timm name, `NAME=FILE`, or a path to weights with timm's config.json beside them."""
    name, _, file = value.partition("=")
    if file and timm.is_model(name):
        return TimmSource(_check_architecture(name), Path(file).expanduser())
    path = Path(value).expanduser()
    if timm.is_model(value) and path.suffix not in _WEIGHT_SUFFIXES:
        return TimmSource(_check_architecture(value))
    if path.is_dir():
        path = _weight_file_in(path)
    if path.is_file():
        return _of_file(path, value)
    if path.suffix in _WEIGHT_SUFFIXES:
        raise UserError(f"timm_backbone: the file {path} does not exist.")
    return TimmSource(_check_architecture(value))
