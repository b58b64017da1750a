"""The folder of a head of the shared route, which DomainBed takes for an ordinary job."""

import json
import shutil
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

import msgspec
import safetensors.numpy

from dare_domainbed.data.array_files import save_arrays
from dare_domainbed.errors import UserError
from dare_domainbed.files import STATE_FOLDER, check_version, set_aside, write_text
from dare_domainbed.heads.layer import Arrays, Layer, LayerConfig
from dare_domainbed.notices import warn
from dare_domainbed.store import checksums
from dare_domainbed.store.records import DONE, RESULTS, Record
from dare_domainbed.store.results import read_finished

FORMAT = 4
_FIRST_FORMAT_WITH_CHECKSUM = 4
HEAD_FILE = "head.safetensors"
PREDICTIONS_FILE = "predictions.safetensors"
# DomainNet's logits would take 270 MB a head. Those of Office-Home take under 3.
_MAX_LOGIT_BYTES = 16 << 20
_BYTES_PER_LOGIT = 4
_BYTES_WITHOUT_LOGITS = 12


def keeps_logits(n_rows: int, n_classes: int) -> bool:
    """Say whether stored predictions have a number for each class, or only three a row."""
    limit = max(_MAX_LOGIT_BYTES, _BYTES_WITHOUT_LOGITS * n_rows)
    return _BYTES_PER_LOGIT * n_rows * n_classes <= limit


def is_current(folder: Path, origin: str) -> bool:
    """Say whether `folder` holds a finished head on the features whose hash is `origin`."""
    result = read_finished(folder)
    if result is None or result.last.source is None:
        return False
    return result.last.source.origin == origin


def _save(path: Path, arrays: Arrays, config: LayerConfig | None = None) -> None:
    """Write a layer or predictions, with the checksum of what is written."""
    metadata = {"format": str(FORMAT)}
    if config is not None:
        metadata["form"] = msgspec.json.encode(config).decode()
    metadata[checksums.KEY] = checksums.checksum(arrays, metadata)
    save_arrays(path, arrays, metadata)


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
        _save(draft / HEAD_FILE, layer.arrays, layer.config)
    if predictions:
        _save(draft / PREDICTIONS_FILE, predictions)
    (draft / DONE).write_text("done")
    draft.rename(folder)


def _read(path: Path, needed: Collection[str] = ()) -> tuple[LayerConfig, Arrays]:
    """Give a head's file, or refuse it if it is damaged or lacks one of the `needed` arrays."""
    remedy = "Move its folder away, and fit the head again."
    try:
        with safetensors.safe_open(path, "np") as file:
            metadata = file.metadata()
            version = int(metadata["format"])
            arrays = {name: file.get_tensor(name) for name in {*file.keys(), *needed}}
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
        raise UserError(f"{path} is damaged ({error}). {remedy}") from error
    check_version(path, version, FORMAT)
    try:
        if version >= _FIRST_FORMAT_WITH_CHECKSUM or checksums.KEY in metadata:
            checksums.require_whole(path, arrays, metadata)
        config = msgspec.json.decode(metadata.get("form", "{}"), type=LayerConfig)
    except UserError as error:
        raise UserError(f"{error} {remedy}") from error
    except msgspec.DecodeError as error:
        raise UserError(f"{path} is damaged ({error}). {remedy}") from error
    return config, arrays


def read_predictions(folder: Path) -> Arrays:
    _, arrays = _read(folder / PREDICTIONS_FILE)
    return arrays


def read_layer(folder: Path) -> Layer:
    """Give the layer of the head in `folder`, or say why it has none."""
    if not (folder / HEAD_FILE).exists():
        raise UserError(
            f"{folder} has no {HEAD_FILE}. Only a linear head has one. A head that adapts has one "
            "if it is DARE-JIT, T3A-probe or Adaptive-probe; if yours is, fit it again."
        )
    config, arrays = _read(folder / HEAD_FILE, needed=("weight", "bias"))
    return Layer.stored(config, arrays)


def retire(folders: Sequence[Path]) -> None:
    """Move heads that no longer count to their sweep's `_dare/replaced`, and say so."""
    if not folders:
        return
    for folder in folders:
        kept = folder.parent / STATE_FOLDER / "replaced" / folder.name
        kept.parent.mkdir(parents=True, exist_ok=True)
        set_aside(kept)
        folder.rename(kept)
    warn(
        f"{len(folders)} head(s) were damaged, came from other weights or data, or were fitted by "
        f"an earlier form of their method. They are now in {kept.parent}, and those asked for are "
        "fitted again."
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
    """Give the failures that a sweep has noted, by the file of each."""
    found = {}
    for path in sorted(_failures_folder(sweep).glob("[!.]*.json")):
        with suppress(OSError, ValueError):  # Its cell is still empty, and says so.
            found[path] = msgspec.json.decode(path.read_bytes(), type=Failure)
    return found
