"""The folder of a head of the shared route, which DomainBed takes for an ordinary job."""

import shutil
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import safetensors.numpy

from dare_domainbed.errors import UserError
from dare_domainbed.files import STATE_FOLDER, atomic_path, set_aside, write_text
from dare_domainbed.notices import warn
from dare_domainbed.store.records import DONE, RESULTS, Record, read_result

FORMAT = 1
HEAD_FILE = "head.safetensors"
WeightAndBias = tuple[np.ndarray, np.ndarray]


def is_current(folder: Path, origin: str) -> bool:
    try:
        result = read_result(folder)
    except FileNotFoundError:
        return False
    return result.finished and getattr(result.last.source, "origin", None) == origin


def write(folder: Path, record: Record, layer: WeightAndBias | None) -> None:
    """Build the folder out of sight, and move it in whole."""
    draft = folder.parent / STATE_FOLDER / "drafts" / folder.name
    shutil.rmtree(draft, ignore_errors=True)
    write_text(draft / RESULTS, record.as_line(folder))
    if layer:
        with atomic_path(draft / HEAD_FILE) as temporary:
            arrays = {"weight": layer[0], "bias": layer[1]}
            safetensors.numpy.save_file(arrays, temporary, {"format": str(FORMAT)})
    (draft / DONE).write_text("done")
    draft.rename(folder)


def read_layer(folder: Path) -> WeightAndBias:
    try:
        arrays = safetensors.numpy.load_file(folder / HEAD_FILE)
        return arrays["weight"], arrays["bias"]
    except (safetensors.SafetensorError, KeyError) as error:
        raise UserError(f"{folder / HEAD_FILE} is damaged: {error}") from error


def retire(folders: Sequence[Path]) -> None:
    for folder in folders:
        kept = folder.parent / STATE_FOLDER / "replaced" / folder.name
        kept.parent.mkdir(parents=True, exist_ok=True)
        set_aside(kept)
        folder.rename(kept)
    if folders:
        warn(
            f"{len(folders)} head(s) were damaged, or came from other weights or data. They are "
            f"fitted again; the old folders are in {kept.parent}."
        )
