"""A backbone and its head in one file, and the plain torch module that it loads as."""

import os
from pathlib import Path
from typing import Any, Literal

import msgspec
import safetensors.torch
import torch
from PIL import Image
from torch import Tensor, nn
from torchvision.transforms import functional

from dare_domainbed.data.images import as_rgb, open_rgb
from dare_domainbed.errors import UserError
from dare_domainbed.files import check_version
from dare_domainbed.networks.small import DigitsNetwork, MnistNetwork
from dare_domainbed.networks.timm_network import IMAGENET_MEAN, IMAGENET_STD, TimmFeaturizer
from dare_domainbed.networks.weights import TimmSource
from dare_domainbed.store.tensor_files import save_arrays

FORMAT = 1


class Description(msgspec.Struct):
    """All that is needed to build the module again, before its weights are loaded."""

    kind: Literal["timm", "digits", "mnist"]
    architecture: str
    input_shape: tuple[int, int, int]
    input_size: int | None
    classes: list[str]
    arguments: dict[str, Any] = {}


class ExportedModel(nn.Module):
    """Maps a batch of images to logits. `classes` names them, and `preprocess` makes an input."""

    def __init__(self, description: Description) -> None:
        super().__init__()
        self.description, self.classes = description, description.classes
        shape = description.input_shape
        self.featurizer: Any
        if description.kind == "timm":
            source = TimmSource(description.architecture, arguments=description.arguments)
            size = description.input_size
            self.featurizer = TimmFeaturizer(source, shape, input_size=size, pretrained=False)
        else:
            self.featurizer = (DigitsNetwork if description.kind == "digits" else MnistNetwork)(
                shape[0]
            )
        self.head = nn.Linear(self.featurizer.n_outputs, len(self.classes))
        self.eval()

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.featurizer(images))

    def preprocess(self, image: Image.Image | str | os.PathLike) -> Tensor:
        """Turn a PIL image, or an image file, into one input as the test domain's were made."""
        picture = as_rgb(image) if isinstance(image, Image.Image) else open_rgb(os.fspath(image))
        channels, size, _ = self.description.input_shape
        if channels == 1:
            return functional.to_tensor(functional.resize(picture.convert("L"), [size, size]))
        if (channels, size) != (3, 224):
            raise ValueError(f"This model takes tensors of shape {self.description.input_shape}.")
        size = self.description.input_size or size
        pixels = functional.to_tensor(functional.resize(picture, [size, size]))
        return functional.normalize(pixels, IMAGENET_MEAN, IMAGENET_STD)


def save_model(model: ExportedModel, path: Path) -> None:
    metadata = {"format": str(FORMAT), "model": msgspec.json.encode(model.description).decode()}
    save_arrays(
        path, {name: one.cpu().numpy() for name, one in model.state_dict().items()}, metadata
    )


def load_model(path: str | os.PathLike) -> ExportedModel:
    """Load what `dare-domainbed export` wrote, in eval mode. It needs no DomainBed or download."""
    path = Path(path).expanduser()
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
        check_version(path, int(metadata["format"]), FORMAT)
        description = msgspec.json.decode(metadata["model"], type=Description)
        with torch.random.fork_rng([]):
            model = ExportedModel(description)
        model.load_state_dict(safetensors.torch.load_file(path))
    except (safetensors.SafetensorError, msgspec.DecodeError, KeyError, RuntimeError) as error:
        raise UserError(f"{path} is damaged, or is no exported model: {error}") from error
    return model
