"""Our own features file, which says what it came from and can prove itself whole."""

import hashlib
import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors

from dare_domainbed.data.array_files import save_arrays
from dare_domainbed.data.features import ARRAYS, Features
from dare_domainbed.errors import UserError
from dare_domainbed.files import check_version

FORMAT = 1
Origin = Mapping[str, object]


class Damaged(UserError):
    """A features file is cut short, or does not match its checksums."""


@dataclass(frozen=True)
class StoredFeatures:
    """What one of our features files holds."""

    features: Features
    origin: Origin
    seen_domains: list[int] | None
    """The domains that its network was trained on, or None if the file does not say."""


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def save_stored(
    path: Path, features: Features, origin: Origin, seen_domains: Collection[int] = ()
) -> None:
    """Write features with their origin and their checksums."""
    arrays = {name: getattr(features, name) for name in ARRAYS}
    row_names = b""
    if features.row_names is not None:  # They are too long for the metadata.
        row_names = json.dumps(features.row_names.tolist()).encode()
        arrays["row_names"] = np.frombuffer(row_names, np.uint8)
    metadata = {
        "format": str(FORMAT),
        "origin": json.dumps(origin, sort_keys=True),
        "sha256": features.checksum(),
        "row_names_sha256": _digest(row_names),
        "class_names": json.dumps(list(features.class_names)),
        "domain_names": json.dumps(list(features.domain_names)),
        "seen_domains": json.dumps(sorted(seen_domains)),
    }
    save_arrays(path, arrays, metadata)


def _read_checked(path: Path) -> StoredFeatures:
    """Read a file, and compare it with its checksums."""
    with safetensors.safe_open(path, "np") as file:
        metadata = file.metadata()
        check_version(path, int(metadata.get("format", FORMAT)), FORMAT)
        X, y, domain = map(file.get_tensor, ARRAYS)
        array_names = file.keys()
        row_names = bytes(file.get_tensor("row_names")) if "row_names" in array_names else b""
    features = Features(
        X,
        y,
        domain,
        class_names=json.loads(metadata.get("class_names", "[]")),
        domain_names=json.loads(metadata.get("domain_names", "[]")),
        row_names=np.array(json.loads(row_names), object) if row_names else None,
    )
    names_match = _digest(row_names) == metadata.get("row_names_sha256", _digest(b""))
    if not names_match or features.checksum() != metadata["sha256"]:
        raise Damaged(f"{path} is damaged: its arrays do not match their checksum.")
    seen_domains = json.loads(metadata.get("seen_domains", "null"))
    return StoredFeatures(features, json.loads(metadata["origin"]), seen_domains)


def read_stored(path: Path) -> StoredFeatures:
    """Read a file as it is: classes keep their numbers, also if one of them has no row."""
    try:
        return _read_checked(path)
    except UserError:
        raise
    except (safetensors.SafetensorError, AttributeError, KeyError, TypeError, ValueError) as error:
        raise Damaged(f"{path} is damaged.") from error


def origin_of(path: Path) -> Origin | None:
    """Give the origin that a file states, or None if it is not one of ours."""
    try:
        with safetensors.safe_open(path, "np") as file:
            return dict(json.loads(file.metadata()["origin"]))
    except (safetensors.SafetensorError, OSError, KeyError, TypeError, ValueError):
        return None
