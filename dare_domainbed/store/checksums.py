"""The checksum that a stored head or model carries in its metadata."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from dare_domainbed.errors import UserError

KEY = "checksum"


def checksum(arrays: Mapping[str, np.ndarray], metadata: Mapping[str, str]) -> str:
    """Hash every array with its name, type and shape, and the rest of the metadata."""
    described = {key: value for key, value in metadata.items() if key != KEY}
    digest = hashlib.sha256(json.dumps(described, sort_keys=True).encode())
    for name in sorted(arrays):
        array = arrays[name]
        digest.update(json.dumps([name, array.dtype.str, array.shape]).encode())
        digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def require_whole(
    path: Path, arrays: Mapping[str, np.ndarray], metadata: Mapping[str, str]
) -> None:
    """Refuse a file whose content does not give the checksum that it states."""
    if metadata.get(KEY) != checksum(arrays, metadata):
        raise UserError(f"{path} is damaged: its content does not match its checksum.")
