"""The feature file: one safetensors file that says what it came from, and can prove it whole."""

import hashlib
import json
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from dare_domainbed.errors import UserError
from dare_domainbed.files import atomic_path

FORMAT = 1
_ARRAYS = ("X", "y", "domain")


@dataclass(frozen=True)
class Features:
    X: np.ndarray
    y: np.ndarray
    domain: np.ndarray

    def rows(self, rows: np.ndarray) -> "Features":
        return Features(self.X[rows], self.y[rows], self.domain[rows])

    @classmethod
    def joined(cls, parts: "list[Features]") -> "Features":
        if len(parts) == 1:
            return parts[0]
        return cls(*(np.concatenate([getattr(part, name) for part in parts]) for name in _ARRAYS))


def _checksum(arrays: Mapping[str, np.ndarray]) -> str:
    digest = hashlib.sha256()
    for name in _ARRAYS:
        digest.update(f"{name} {arrays[name].dtype} {arrays[name].shape}".encode())
        digest.update(arrays[name].data)
    return digest.hexdigest()


def save(path: Path, features: Features, origin: Mapping[str, Any]) -> None:
    arrays = {name: np.ascontiguousarray(getattr(features, name)) for name in _ARRAYS}
    metadata = {
        "format": str(FORMAT),
        "origin": json.dumps(origin, sort_keys=True),
        "sha256": _checksum(arrays),
    }
    with atomic_path(path) as temporary:
        safetensors.numpy.save_file(arrays, temporary, metadata)


def load(path: Path, origin: Mapping[str, Any]) -> Features | None:
    """Give the file's features only if it is whole, and came from `origin`."""
    if not path.exists():
        return None
    try:
        with safetensors.safe_open(path, "np") as file:
            metadata = file.metadata()
            if int(metadata["format"]) > FORMAT:
                raise UserError(f"{path} is from a newer dare-domainbed. Upgrade to read it.")
            if json.loads(metadata["origin"]) != origin:
                warnings.warn(f"{path} is stale, so it is not used.", stacklevel=2)
                return None
            arrays = {name: file.get_tensor(name) for name in _ARRAYS}
        if _checksum(arrays) == metadata["sha256"]:
            return Features(**arrays)
    except UserError:
        raise
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError):
        pass
    warnings.warn(f"{path} is damaged, so it is not used.", stacklevel=2)
    return None
