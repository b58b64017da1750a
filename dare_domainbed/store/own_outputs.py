"""What gives a training job's own predictions again, with none of its algorithm's code.

For a checkpoint whose features are stored, that is its "layer": `weight` and `bias`. For another,
it is its "logits" on each split that the leaderboard scores.
"""

from pathlib import Path
from typing import Literal

import safetensors

from dare_domainbed.data.array_files import save_arrays
from dare_domainbed.errors import UserError
from dare_domainbed.files import STATE_FOLDER, check_version
from dare_domainbed.heads.layer import Arrays
from dare_domainbed.store import checksums
from dare_domainbed.store.records import Part

FORMAT = 1


def path_of(sweep: Path, checkpoint_digest: str, kind: Literal["layer", "logits"]) -> Path:
    return sweep / STATE_FOLDER / "outputs" / f"{checkpoint_digest}-{kind}.safetensors"


def split_key(part: Part) -> str:
    """Give the name of one split's logits, here and in a head's file of predictions."""
    env, split = part
    return f"env{env}_{split}"


def save(path: Path, arrays: Arrays) -> None:
    metadata = {"format": str(FORMAT)}
    metadata[checksums.KEY] = checksums.checksum(arrays, metadata)
    save_arrays(path, arrays, metadata)


def read(path: Path) -> Arrays:
    """Give the file's arrays, or refuse it if it is damaged."""
    try:
        with safetensors.safe_open(path, "np") as file:
            metadata = file.metadata()
            version = int(metadata["format"])
            arrays = {name: file.get_tensor(name) for name in list(file.keys())}
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
        raise UserError(f"{path} is damaged ({error}).") from error
    check_version(path, version, FORMAT)
    checksums.require_whole(path, arrays, metadata)
    return arrays


def is_whole(path: Path) -> bool:
    try:
        read(path)
    except (UserError, FileNotFoundError):
        return False
    return True
