"""The folder of a head of the shared route, which DomainBed takes for an ordinary job."""

import json
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import msgspec
import safetensors.numpy

from dare_domainbed.data.array_files import save_arrays
from dare_domainbed.errors import UserError
from dare_domainbed.files import STATE_FOLDER, check_version, set_aside, write_text
from dare_domainbed.heads.layer import Arrays, Layer, LayerConfig
from dare_domainbed.notices import warn
from dare_domainbed.store.records import DONE, RESULTS, Record
from dare_domainbed.store.results import read_finished

FORMAT = 3  # A file states the oldest version that can hold it.
HEAD_FILE = "head.safetensors"
PREDICTIONS_FILE = "predictions.safetensors"
# DomainNet's logits would take 270 MB a head. Those of Office-Home take under 3.
_MAX_LOGIT_BYTES = 16 << 20
_BYTES_WITHOUT_LOGITS = 12


def keeps_logits(n_rows: int, n_classes: int) -> bool:
    """Past the limit, stored predictions have three numbers a row, and not one for each class."""
    return 4 * n_rows * n_classes <= max(_MAX_LOGIT_BYTES, _BYTES_WITHOUT_LOGITS * n_rows)


def prediction_bytes(n_rows: int, n_classes: int) -> int:
    return n_rows * (4 * n_classes if keeps_logits(n_rows, n_classes) else _BYTES_WITHOUT_LOGITS)


def is_current(folder: Path, origin: str) -> bool:
    result = read_finished(folder)
    return bool(result and result.last.source and result.last.source.origin == origin)


def _metadata(layer: Layer) -> dict[str, str]:
    if layer.config == LayerConfig() and not layer.feature_map:
        return {"format": "1"}
    config = msgspec.json.encode(layer.config).decode()
    return {"format": "3" if layer.feature_map else "2", "form": config}


def write(
    folder: Path, record: Record, layer: Layer | None, predictions: Arrays, twin: Path | None = None
) -> None:
    """Build the folder out of sight, and move it in whole. The folder `twin` has the same layer."""
    draft = folder.parent / STATE_FOLDER / "drafts" / folder.name
    shutil.rmtree(draft, ignore_errors=True)
    write_text(draft / RESULTS, record.as_line(folder))
    if layer and layer.feature_map and twin:  # A feature map takes megabytes.
        with suppress(OSError):  # Some file systems have no hard links.
            (draft / HEAD_FILE).hardlink_to(twin / HEAD_FILE)
    if layer and not (draft / HEAD_FILE).exists():
        save_arrays(draft / HEAD_FILE, layer.arrays, _metadata(layer))
    if predictions:
        save_arrays(draft / PREDICTIONS_FILE, predictions, {"format": "1"})
    (draft / DONE).write_text("done")
    draft.rename(folder)


def _read(path: Path, *needed: str) -> tuple[LayerConfig, Arrays]:
    try:
        with safetensors.safe_open(path, "np") as file:
            check_version(path, int(file.metadata()["format"]), FORMAT)
            config = msgspec.json.decode(file.metadata().get("form", "{}"), type=LayerConfig)
            return config, {name: file.get_tensor(name) for name in {*file.keys(), *needed}}
    except (safetensors.SafetensorError, msgspec.DecodeError, KeyError, TypeError) as error:
        raise UserError(f"{path} is damaged: {error}") from error


def read_predictions(folder: Path) -> Arrays:
    return _read(folder / PREDICTIONS_FILE)[1]


def read_layer(folder: Path) -> Layer:
    if not (folder / HEAD_FILE).exists():
        raise UserError(
            f"{folder} has no {HEAD_FILE}. Only a linear head has one. A head that adapts has one "
            "if it is DARE-JIT, T3A-probe or Adaptive-probe; if yours is, fit it again."
        )
    return Layer.stored(*_read(folder / HEAD_FILE, "weight", "bias"))


def retire(folders: Sequence[Path]) -> None:
    for folder in folders:
        kept = folder.parent / STATE_FOLDER / "replaced" / folder.name
        kept.parent.mkdir(parents=True, exist_ok=True)
        set_aside(kept)
        folder.rename(kept)
    if folders:
        warn(
            f"{len(folders)} head(s) were damaged, came from other weights or data, or lacked "
            f"DARE's prior. They are now in {kept.parent}, and those asked for are fitted again."
        )


class Failure(msgspec.Struct):
    """Why a row has no heads for one trial and held-out set. It is kept until it has them."""

    dataset: str
    algorithm: str
    test_envs: list[int]
    reason: str
    format: int = 1


def _failures_folder(sweep: Path) -> Path:
    return sweep / STATE_FOLDER / "failures"


def record_outcome(head_folder: Path, failure: Failure | None) -> None:
    """Note the outcome under the name of the row's first head. None is a success."""
    path = _failures_folder(head_folder.parent) / f"{head_folder.name}.json"
    if failure:
        write_text(path, json.dumps(msgspec.to_builtins(failure)))
    else:
        path.unlink(missing_ok=True)


def failures_in(sweep: Path) -> dict[Path, Failure]:
    found = {}
    for path in sorted(_failures_folder(sweep).glob("[!.]*.json")):
        with suppress(OSError, ValueError):  # Its cell is still empty, and says so.
            found[path] = msgspec.json.decode(path.read_bytes(), type=Failure)
    return found
