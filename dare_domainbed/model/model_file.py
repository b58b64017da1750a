"""A backbone and its head in one file, and the plain torch module that it loads as."""

import os
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import msgspec
import numpy as np
import pandas as pd
import safetensors.numpy
import torch
from PIL import Image
from torch import Tensor, nn
from torchvision.transforms import functional

from dare_domainbed.data.array_files import save_arrays
from dare_domainbed.data.columns import Columns, Names
from dare_domainbed.data.images import as_rgb, open_rgb
from dare_domainbed.data.tabular.encoding import Encoding
from dare_domainbed.errors import UserError
from dare_domainbed.files import check_version, require_new_file
from dare_domainbed.heads.layer import Layer, LayerConfig
from dare_domainbed.model import legacy
from dare_domainbed.model.column_summaries import ColumnSummary
from dare_domainbed.model.exported_heads import (
    Shapes,
    build_head,
    head_of,
    state_of,
)
from dare_domainbed.model.inputs import as_data
from dare_domainbed.model.new_rows import RowReader
from dare_domainbed.model.report import FitReport, report_frame
from dare_domainbed.networks import transformers_models
from dare_domainbed.networks.custom import CustomNetwork, from_function
from dare_domainbed.networks.small import DigitsNetwork, MnistNetwork
from dare_domainbed.networks.timm_network import IMAGENET_MEAN, IMAGENET_STD, TimmFeaturizer
from dare_domainbed.networks.weights import TimmSource
from dare_domainbed.store import checksums

FORMAT = 6
TRAINING_ROWS = "training-rows"  # The code of `export --allow` for a head that holds rows.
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
    summaries: dict[str, ColumnSummary] = {}
    """What the training rows showed of each column. A column that has none goes unchecked."""
    label_column: str = "label"
    domain_column: str = "domain"
    allowed: tuple[str, ...] = ()
    """The codes of the findings that the user accepted for the training data."""
    report: FitReport | None = None
    """Only `fit` makes one."""


@dataclass(frozen=True)
class Preprocessing:
    """Makes a network's input of an image. It holds no weights, since workers get a copy."""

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


def _rows_in(
    description: Description, data: str | os.PathLike | pd.DataFrame, allow: Names = ()
) -> Tensor:
    """Give the rows of a table or an array as one batch, after the checks that `predict` makes."""
    assert description.encoding is not None
    codes = Columns.from_options(allow=allow).allow
    reader = RowReader(
        description.encoding, description.summaries, description.domain_column, codes
    )
    return torch.from_numpy(reader.read(as_data(data)).X)


def _build_network(description: Description) -> nn.Module:
    """Build a network of one of the kinds that need no code of the user's, with any weights."""
    shape = description.input_shape
    if description.kind == "function":
        raise UserError(
            f"This model's network is built by {description.architecture}. A file may not name "
            "code to run, so name it yourself: in load_model(path, backbone=function), or "
            "after predict's --backbone."
        )
    if description.kind == "timm":
        source = TimmSource(description.architecture, arguments=description.arguments)
        return TimmFeaturizer(source, shape, input_size=description.input_size, pretrained=False)
    if description.kind == "digits":
        return DigitsNetwork(shape[0])
    return MnistNetwork(shape[0])


class ExportedModel(nn.Module):
    """Maps a batch of images or rows to logits, which `classes` names.

    `preprocess` makes one input of an image, or a batch of them of a file of rows.

    `head` maps `features(images)` to logits. If it has `adapt`, that takes the features of
    unlabelled images, and gives a new head for their domain.
    """

    def __init__(self, description: Description, own: CustomNetwork | None = None) -> None:
        super().__init__()
        self.description = description
        self.classes = description.classes
        self.featurizer: Any
        self.preprocess: Any
        if description.encoding:
            self.featurizer = nn.Identity()
            self.preprocess = partial(_rows_in, description)
        elif own:
            self.featurizer = own.module
            self.preprocess = Preprocessing(description, own.transform)
        else:
            self.featurizer = _build_network(description)
            self.preprocess = Preprocessing(description, None)
        width = description.arguments.get("n_outputs") or self.featurizer.n_outputs
        self.head: Any = build_head(width, len(self.classes), description.form, description.state)
        self.eval()

    @property
    def report(self) -> pd.DataFrame:
        """The scores, in percent, on each domain when `fit` held it out, and their mean.

        `attrs["verdicts"]` says in words what speaks against the model. There are no rows if no
        domain could be held out, or if the model is not from `fit`.
        """
        return report_frame(self.description.report)

    def set_head(self, layer: Layer) -> None:
        """Put a fitted head on the network."""
        self.description.form = layer.config
        self.description.state = state_of(layer)
        self.head = head_of(layer)

    def layer(self) -> Layer:
        """Give the head as plain arrays."""
        arrays = {name: tensor.cpu().numpy() for name, tensor in self.head.state_dict().items()}
        return Layer.stored(self.description.form, arrays)

    def save(self, path: str | os.PathLike) -> None:
        """Write the model to a new file, which `load_model` and `predict` read.

        A file that exists is never replaced.
        """
        save_model(self, Path(path).expanduser())

    def features(self, images: Tensor) -> Tensor:
        """Give the rows that the head takes for a batch of inputs."""
        return self.featurizer(images).flatten(1)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.features(images))


def row_model(encoding: Encoding, head: Layer, classes: list[str]) -> ExportedModel:
    """Give a model of rows, which has an encoding in the place of a network."""
    arguments = {"n_outputs": head.n_features}
    description = Description("rows", "", (0, 0, 0), None, classes, arguments, encoding=encoding)
    model = ExportedModel(description)
    model.set_head(head)
    return model


def _arrays_to_store(model: ExportedModel) -> dict[str, np.ndarray]:
    """Give the model's tensors by name. Those of an `hf:` network are named as it saves them."""
    is_hf = model.description.kind == "hf"
    tensors = {}
    for name, tensor in model.state_dict().items():
        if not (is_hf and name.startswith(_OF_HF)):
            tensors[name] = tensor
    if is_hf:
        for name, tensor in model.featurizer.saved().items():
            tensors[_OF_HF + name] = tensor
    return {name: tensor.cpu().numpy() for name, tensor in tensors.items()}


def save_model(model: ExportedModel, path: Path, allow: Collection[str] = ()) -> None:
    """Write a model with its checksum. A taken name is refused, also if it is taken meanwhile."""
    require_new_file(path)
    feature_map = model.layer().feature_map
    if feature_map and feature_map.holds_rows and TRAINING_ROWS not in allow:
        raise UserError(
            f"{path} would hold training rows, since an earlier version fitted its head. Fit the "
            "head again. To keep the rows, copy a model's own file, or give `export` this flag:\n"
            f"--allow {TRAINING_ROWS}"
        )
    arrays = _arrays_to_store(model)
    metadata = {"format": str(FORMAT), "model": msgspec.json.encode(model.description).decode()}
    metadata[checksums.KEY] = checksums.checksum(arrays, metadata)
    save_arrays(path, arrays, metadata, overwrite=False)


def _rebuild_hf(
    description: Description, tensors: dict[str, Tensor], named_as_saved: bool
) -> CustomNetwork:
    """Build an `hf:` network, and give its tensors in `tensors` the names that it has in memory."""
    stored = {}
    for name in list(tensors):
        if name.startswith(_OF_HF):
            stored[name.removeprefix(_OF_HF)] = tensors.pop(name)
    network = transformers_models.rebuild(description.arguments, stored, named_as_saved)
    tensors.update(network.state_dict(prefix="featurizer."))
    return CustomNetwork(network, network.preprocess)


def _read_model(path: Path, backbone: Callable[[], Any] | None) -> ExportedModel:
    """Check a model's file, build its module, and load the weights."""
    with safetensors.safe_open(path, "np") as file:
        metadata = file.metadata() or {}
    check_version(path, int(metadata["format"]), FORMAT)
    facts = legacy.facts_of(metadata)
    arrays = safetensors.numpy.load_file(path)
    if facts.has_checksum:
        checksums.require_whole(path, arrays, metadata)
    description = msgspec.json.decode(metadata["model"], type=Description)
    tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
    with torch.random.fork_rng([]):  # Building a network draws its first weights.
        network = None
        if description.kind == "function" and backbone:
            network = from_function(backbone, description.architecture)
        elif description.kind == "hf":
            network = _rebuild_hf(description, tensors, facts.hf_tensors_named_as_saved)
        model = ExportedModel(description, network)
    model.load_state_dict(tensors)
    return model


def load_model(path: str | os.PathLike, backbone: Callable[[], Any] | None = None) -> ExportedModel:
    """Load what `fit` or `export` wrote, in eval mode. It needs no DomainBed or download.

    For a head on `my_module:function`, pass that function as `backbone`.
    """
    path = Path(path).expanduser()
    try:
        return _read_model(path, backbone)
    except UserError:
        raise
    except (
        safetensors.SafetensorError,
        msgspec.DecodeError,
        KeyError,
        RuntimeError,
        TypeError,
        ValueError,
    ) as error:
        raise UserError(f"{path} is damaged, or is no exported model: {error}") from error
