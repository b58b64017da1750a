"""The feature file, which says what it came from and can prove itself whole; and their cache."""

import hashlib
import json
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors.numpy

from dare_domainbed.claims import claimed
from dare_domainbed.data.features import ARRAYS, Features
from dare_domainbed.errors import UserError
from dare_domainbed.files import STATE_FOLDER, check_version, remove_partials
from dare_domainbed.notices import warn
from dare_domainbed.store.tensor_files import save_arrays

FORMAT = 1
Origin = Mapping[str, object]


def _digest(content: np.ndarray | bytes) -> str:
    return hashlib.sha256(bytes(content)).hexdigest()


def save(
    path: Path, features: Features, origin: Origin, seen_domains: Collection[int] = ()
) -> None:
    arrays = {name: getattr(features, name) for name in ARRAYS}
    if features.row_names is not None:  # Too long for the metadata.
        text = json.dumps(features.row_names.tolist())
        arrays["row_names"] = np.frombuffer(text.encode(), np.uint8)
    metadata = {
        "format": str(FORMAT),
        "origin": json.dumps(origin, sort_keys=True),
        "sha256": features.checksum(),
        "row_names_sha256": _digest(arrays.get("row_names", b"")),
        "class_names": json.dumps(list(features.class_names)),
        "domain_names": json.dumps(list(features.domain_names)),
        "seen_domains": json.dumps(sorted(seen_domains)),
    }
    save_arrays(path, arrays, metadata)


def load(path: Path, origin: Origin) -> Features | None:
    """Give the file's features only if it is whole, and came from `origin`."""
    if not path.exists():
        return None
    try:
        with safetensors.safe_open(path, "np") as file:
            metadata = file.metadata()
            check_version(path, int(metadata["format"]), FORMAT)
            if json.loads(metadata["origin"]) != origin:
                warn(f"{path} is stale, so it is not used.")
                return None
            features = Features(*map(file.get_tensor, ARRAYS))
            names = file.get_tensor("row_names") if "row_names" in list(file.keys()) else b""
        named = _digest(names) == metadata.get("row_names_sha256", _digest(b""))
        if named and features.checksum() == metadata["sha256"]:
            return features
    except UserError:
        raise
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError):
        pass
    warn(f"{path} is damaged, so it is not used.")
    return None


def _path(sweep: Path, name: str) -> Path:
    return sweep / STATE_FOLDER / "features" / f"{name}.safetensors"


@dataclass(frozen=True)
class FeatureCache:
    """The sweep that keeps new feature files, if any, and those that may have them already."""

    sweep: Path | None = None
    also_in: Sequence[Path] = ()

    def get(
        self, name: str, origin: Origin, extract: Callable[[], Features], seen: Collection[int]
    ) -> Features:
        for other in self.also_in:
            if other != self.sweep and (found := load(_path(other, name), origin)):
                return found
        if self.sweep is None:
            return extract()
        path = _path(self.sweep, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        with claimed(path.with_suffix(".lock")):
            if not (found := load(path, origin)):
                remove_partials(path)
                save(path, found := extract(), origin, seen)
        return found

    def discard(self, name: str) -> None:
        if self.sweep:
            _path(self.sweep, name).unlink(missing_ok=True)
