"""A backbone and its head in one file, and the plain torch module that it loads as."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import msgspec
import safetensors.torch
import torch
from PIL import Image
from torch import Tensor, nn
from torchvision.transforms import functional

from dare_domainbed.data.array_files import save_arrays
from dare_domainbed.data.images import as_rgb, open_rgb
from dare_domainbed.data.tabular.encoding import Encoding
from dare_domainbed.errors import UserError
from dare_domainbed.files import check_version
from dare_domainbed.heads.layer import Layer, LayerConfig
from dare_domainbed.model.exported_heads import (
    Shapes,
    build_head,
    has_feature_map,
    head_of,
    state_of,
)
from dare_domainbed.model.new_rows import read_new_rows
from dare_domainbed.networks import transformers_models
from dare_domainbed.networks.custom import CustomNetwork, from_function
from dare_domainbed.networks.small import DigitsNetwork, MnistNetwork
from dare_domainbed.networks.timm_network import IMAGENET_MEAN, IMAGENET_STD, TimmFeaturizer
from dare_domainbed.networks.weights import TimmSource

FORMAT = 5
_IN_FORMAT_1 = ("timm", "digits", "mnist")
_OF_HF = "featurizer.model."


class Description(msgspec.Struct):
    """All that is needed to build the module again, before its weights are loaded."""

    kind: Literal["timm", "digits", "mnist", "hf", "function", "rows"]
    architecture: str
    input_shape: tuple[int, int, int]
    input_size: int | None
    classes: list[str]
    arguments: dict[str, Any] = {}
    form: LayerConfig = LayerConfig()
    state: Shapes = {}
    """The head's feature map, and what it needs to adapt."""
    encoding: Encoding | None = None
    """Only a model of rows has one. It stands in the place of a network."""

    def oldest_format(self) -> int:
        """The file states this, so that every release which can read it does."""
        if self.encoding or has_feature_map(self.state):
            return 5
        if self.kind == "hf":
            return 4
        return 3 if self.form != LayerConfig() else 1 if self.kind in _IN_FORMAT_1 else 2


@dataclass(frozen=True)
class Preprocessing:
    """It holds no weights, since each of a loader's workers may be sent a copy."""

    description: Description
    transform: Callable[[Image.Image], Tensor] | None

    def __call__(self, image: Image.Image | str | os.PathLike) -> Tensor:
        """Turn a PIL image, or an image file, into one input as the test domain's were made."""
        picture = as_rgb(image) if isinstance(image, Image.Image) else open_rgb(os.fspath(image))
        if self.transform:
            return self.transform(picture)
        channels, size, _ = self.description.input_shape
        if channels == 1:
            return functional.to_tensor(functional.resize(picture.convert("L"), [size, size]))
        if (channels, size) != (3, 224):
            raise UserError(f"This model takes tensors of shape {self.description.input_shape}.")
        size = self.description.input_size or size
        pixels = functional.to_tensor(functional.resize(picture, [size, size]))
        return functional.normalize(pixels, IMAGENET_MEAN, IMAGENET_STD)


def _rows_in(encoding: Encoding, path: str | os.PathLike) -> Tensor:
    return torch.from_numpy(read_new_rows(Path(path).expanduser(), encoding)[0])


class ExportedModel(nn.Module):
    """Maps a batch of images or rows to logits, which `classes` names.

    `preprocess` makes one input of an image, or a batch of them of a file of rows.

    `head` maps `features(images)` to logits. If it has `adapt`, that takes the features of
    unlabelled images, and gives a new head for their domain.
    """

    def __init__(self, description: Description, own: CustomNetwork | None = None) -> None:
        super().__init__()
        self.description, self.classes = description, description.classes
        shape = description.input_shape
        self.featurizer: Any
        self.preprocess: Any = Preprocessing(description, own.transform if own else None)
        if own:
            self.featurizer = own.module
        elif description.encoding:
            self.featurizer, self.preprocess = (
                nn.Identity(),
                partial(_rows_in, description.encoding),
            )
        elif description.kind == "function":
            raise UserError(
                f"This model's network is built by {description.architecture}. A file may not name "
                "code to run, so name it yourself: in load_model(path, backbone=function), or "
                "after predict's --backbone."
            )
        elif description.kind == "timm":
            source = TimmSource(description.architecture, arguments=description.arguments)
            size = description.input_size
            self.featurizer = TimmFeaturizer(source, shape, input_size=size, pretrained=False)
        else:
            self.featurizer = (DigitsNetwork if description.kind == "digits" else MnistNetwork)(
                shape[0]
            )
        width = description.arguments.get("n_outputs") or self.featurizer.n_outputs
        self.head: Any = build_head(width, len(self.classes), description.form, description.state)
        self.eval()

    def set_head(self, layer: Layer) -> None:
        self.description.form, self.description.state = layer.config, state_of(layer)
        self.head = head_of(layer)

    def layer(self) -> Layer:
        arrays = {name: one.cpu().numpy() for name, one in self.head.state_dict().items()}
        return Layer.stored(self.description.form, arrays)

    def features(self, images: Tensor) -> Tensor:
        return self.featurizer(images).flatten(1)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.features(images))


def row_model(encoding: Encoding, head: Layer, classes: list[str]) -> ExportedModel:
    arguments = {"n_outputs": head.n_features}
    description = Description("rows", "", (0, 0, 0), None, classes, arguments, encoding=encoding)
    model = ExportedModel(description)
    model.set_head(head)
    return model


def save_model(model: ExportedModel, path: Path) -> None:
    version = model.description.oldest_format()
    metadata = {"format": str(version), "model": msgspec.json.encode(model.description).decode()}
    tensors = model.state_dict()
    if model.description.kind == "hf":
        tensors = {name: one for name, one in tensors.items() if not name.startswith(_OF_HF)}
        tensors |= {_OF_HF + name: one for name, one in model.featurizer.saved().items()}
    save_arrays(path, {name: one.cpu().numpy() for name, one in tensors.items()}, metadata)


def load_model(path: str | os.PathLike, backbone: Callable[[], Any] | None = None) -> ExportedModel:
    """Load what `fit` or `export` wrote, in eval mode. It needs no DomainBed or download.

    For a head on `my_module:function`, pass that function as `backbone`.
    """
    path = Path(path).expanduser()
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
        check_version(path, version := int(metadata["format"]), FORMAT)
        description = msgspec.json.decode(metadata["model"], type=Description)
        tensors, own = safetensors.torch.load_file(path), None
        with torch.random.fork_rng([]):
            if description.kind == "function" and backbone:
                own = from_function(backbone, description.architecture)
            elif description.kind == "hf":
                names = [name for name in tensors if name.startswith(_OF_HF)]
                stored = {name.removeprefix(_OF_HF): tensors.pop(name) for name in names}
                network = transformers_models.rebuild(description.arguments, stored, version >= 4)
                own = CustomNetwork(network, network.preprocess)
                tensors |= network.state_dict(prefix="featurizer.")
            model = ExportedModel(description, own)
        model.load_state_dict(tensors)
    except (safetensors.SafetensorError, msgspec.DecodeError, KeyError, RuntimeError) as error:
        raise UserError(f"{path} is damaged, or is no exported model: {error}") from error
    return model
