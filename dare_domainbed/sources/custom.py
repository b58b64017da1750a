"""A pretrained network with its own preprocessing: `hf:NAME`, or `my_module:function`."""

import copy
import hashlib
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, Dataset
from torchvision.transforms import functional

from dare_domainbed.data.stored_features import Origin
from dare_domainbed.errors import UserError
from dare_domainbed.networks.custom import CustomNetwork, load_custom
from dare_domainbed.sources.pretrained import PretrainedSource

Transform = Callable[[Image.Image], torch.Tensor]


class _Pictures(Dataset):
    """A domain that DomainBed holds as tensors, as pictures for a transform."""

    def __init__(self, env: Any, transform: Transform) -> None:
        self.env = env
        self.transform = transform

    def __len__(self) -> int:
        return len(self.env)

    def __getitem__(self, row: int) -> tuple[torch.Tensor, Any]:
        pixels, label = self.env[row]
        if len(pixels) == 2:  # ColoredMNIST has no blue.
            pixels = torch.cat([pixels, 0 * pixels[:1]])
        picture = functional.to_pil_image(pixels.clamp(0, 1)).convert("RGB")
        return self.transform(picture), label


def _with_transform(env: Any, transform: Transform) -> Any:
    """Give a domain whose images go through `transform` in place of DomainBed's."""
    if isinstance(env, ConcatDataset):
        return ConcatDataset([_with_transform(part, transform) for part in env.datasets])
    if not hasattr(env, "transform"):
        return _Pictures(env, transform)
    env = copy.copy(env)
    env.transform = transform
    return env


class CustomSource(PretrainedSource):
    """DomainBed lists the images and deals out the splits. The network prepares its inputs."""

    @cached_property
    def network(self) -> CustomNetwork:
        return load_custom(self.description)

    @cached_property
    def featurizer(self) -> Any:
        return self.network.module

    def _transform_digest(self) -> str:
        """Hash what the transform makes of one picture, since it has no description to go by."""
        transform = self.network.transform
        if not transform:
            return hashlib.sha256(b"").hexdigest()
        noise = np.random.RandomState(0).randint(256, size=(48, 64, 3), dtype=np.uint8)
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)
            made = transform(Image.fromarray(noise))
        if not isinstance(made, torch.Tensor):
            raise UserError(
                f"The transform of {self.description} must turn a picture into a tensor."
            )
        return hashlib.sha256(np.asarray(made, np.float16).tobytes()).hexdigest()

    @cached_property
    def origin(self) -> Origin:
        return {"transform": self._transform_digest(), "code": self.network.code, **super().origin}

    def inputs(self, augmented: bool) -> Mapping[int, Any]:
        transform = self.network.transform
        if not transform:
            return super().inputs(augmented)
        if augmented:
            raise UserError(
                f"{self.description} has its own preprocessing, and so no augmented passes."
            )
        return {env: _with_transform(rows, transform) for env, rows in enumerate(self.dataset)}
