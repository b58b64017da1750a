"""The folder of a head of the shared route, which DomainBed takes for an ordinary job."""

import shutil
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import safetensors.numpy

from dare_domainbed.errors import UserError
from dare_domainbed.files import STATE_FOLDER, set_aside, write_text
from dare_domainbed.notices import warn
from dare_domainbed.store.records import DONE, RESULTS, Record
from dare_domainbed.store.results import read_finished
from dare_domainbed.store.tensor_files import save_arrays

FORMAT = 1
HEAD_FILE = "head.safetensors"
WeightAndBias = tuple[np.ndarray, np.ndarray]


def is_current(folder: Path, origin: str) -> bool:
    result = read_finished(folder)
    return bool(result and result.last.source and result.last.source.origin == origin)


def write(folder: Path, record: Record, layer: WeightAndBias | None) -> None:
    """Build the folder out of sight, and move it in whole."""
    draft = folder.parent / STATE_FOLDER / "drafts" / folder.name
    shutil.rmtree(draft, ignore_errors=True)
    write_text(draft / RESULTS, record.as_line(folder))
    if layer:
        save_arrays(
            draft / HEAD_FILE, {"weight": layer[0], "bias": layer[1]}, {"format": str(FORMAT)}
        )
    (draft / DONE).write_text("done")
    draft.rename(folder)


def read_layer(folder: Path) -> WeightAndBias:
    if not (folder / HEAD_FILE).exists():
        raise UserError(f"{folder} has no {HEAD_FILE}. Only a head that is a linear layer has one.")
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
