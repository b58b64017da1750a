"""The model for rows of features, and loading a model of either rows or images."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
import safetensors.numpy
import torch
from torch import Tensor, nn

from dare_domainbed.data.tabular.encoding import Encoding
from dare_domainbed.data.tabular.new_rows import read_new_rows
from dare_domainbed.errors import UserError
from dare_domainbed.files import check_version
from dare_domainbed.heads.layer import Arrays, Layer, LayerConfig
from dare_domainbed.networks import export
from dare_domainbed.networks.exported_heads import build_head
from dare_domainbed.store.tensor_files import save_arrays

FORMAT = 5  # Past those of image models, so that a release which reads only these says so.


class RowDescription(msgspec.Struct):
    """All of a model for rows but its head's arrays."""

    classes: list[str]
    encoding: Encoding
    n_unnamed: int
    """The width of the array that it learnt from, or 0 if that was a table."""
    form: LayerConfig


class RowModel(nn.Module):
    """Maps a batch of encoded rows to logits. It has the members of a model for images."""

    def __init__(self, description: RowDescription, arrays: Arrays) -> None:
        super().__init__()
        self.description, self.classes = description, description.classes
        self.columns = description.encoding.columns
        state = {name: one.shape for name, one in arrays.items() if name not in ("weight", "bias")}
        width = description.encoding.width
        self.head: Any = build_head(width, len(self.classes), description.form, state)
        self.head.load_state_dict({name: torch.from_numpy(one) for name, one in arrays.items()})
        self.eval()

    def preprocess(self, path: str | os.PathLike) -> Tensor:
        """Give every row of a file, read and encoded as `predict` does."""
        known = self.description
        X, _ = read_new_rows(Path(path).expanduser(), known.encoding, known.n_unnamed)
        return torch.from_numpy(X)

    def features(self, rows: Tensor) -> Tensor:
        return rows

    def forward(self, rows: Tensor) -> Tensor:
        return self.head(rows)


Model = RowModel | export.ExportedModel


def layer_of(model: Model) -> Layer:
    arrays = {name: one.cpu().numpy() for name, one in model.head.state_dict().items()}
    return Layer.stored(model.description.form, arrays)


def save_model(model: Model, path: Path) -> None:
    if not isinstance(model, RowModel):
        return export.save_model(model, path)
    metadata = {"format": str(FORMAT), "rows": msgspec.json.encode(model.description).decode()}
    save_arrays(path, layer_of(model).arrays, metadata)


def load_model(path: str | os.PathLike, backbone: Callable[[], Any] | None = None) -> Any:
    """Load what `fit` or `export` wrote, in eval mode. It needs no DomainBed or download.

    For a head on `my_module:function`, pass that function as `backbone`.
    """
    path = Path(path).expanduser()
    try:
        with safetensors.safe_open(path, "np") as file:
            metadata = file.metadata() or {}
        if "rows" in metadata:
            check_version(path, int(metadata["format"]), FORMAT)
            description = msgspec.json.decode(metadata["rows"], type=RowDescription)
            with torch.random.fork_rng([]):
                return RowModel(description, safetensors.numpy.load_file(path))
    except (safetensors.SafetensorError, msgspec.DecodeError, KeyError, RuntimeError) as error:
        raise UserError(f"{path} is damaged, or is no exported model: {error}") from error
    return export.load_model(path, backbone)
