"""The feature file, which says what it came from and can prove itself whole; and their cache."""

import hashlib
import json
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import safetensors.numpy

from dare_domainbed.data.array_files import save_arrays
from dare_domainbed.data.columns import Columns
from dare_domainbed.data.feature_files import read_features
from dare_domainbed.data.features import ARRAYS, Features
from dare_domainbed.errors import UserError
from dare_domainbed.files import STATE_FOLDER, check_version, json_digest, remove_partials
from dare_domainbed.locks import locked
from dare_domainbed.notices import warn

FORMAT = 1
_NAMES = ("class_names", "domain_names")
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


class Damaged(UserError):
    """A feature file is cut short, or does not match its checksums."""


def read(path: Path) -> tuple[Features, Origin]:
    """Give the file as it is: classes keep their numbers, also if one of them has no row."""
    try:
        with safetensors.safe_open(path, "np") as file:
            metadata = file.metadata()
            check_version(path, int(metadata["format"]), FORMAT)
            X, y, domain = map(file.get_tensor, ARRAYS)
            rows = bytes(file.get_tensor("row_names")) if "row_names" in list(file.keys()) else b""
        classes, domains = (json.loads(metadata.get(key, "[]")) for key in _NAMES)
        names = np.array(json.loads(rows), object) if rows else None
        features = Features(X, y, domain, classes, domains, names)
        named = _digest(rows) == metadata.get("row_names_sha256", _digest(b""))
        if named and features.checksum() == metadata["sha256"]:
            return features, json.loads(metadata["origin"])
    except UserError:
        raise
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError):
        pass
    raise Damaged(f"{path} is damaged.")


def load(path: Path, origin: Origin) -> Features | None:
    """Give the file's arrays only if it is whole, and came from `origin`."""
    if not path.exists():
        return None
    try:
        found, stated = read(path)
    except Damaged:
        warn(f"{path} is damaged, so it is not used.")
        return None
    if stated != origin:
        warn(f"{path} is stale, so it is not used.")
        return None
    return Features(found.X, found.y, found.domain)


def load_features(
    path: str | os.PathLike,
    *,
    ignore_columns: Sequence[str] = (),
    feature_columns: Sequence[str] = (),
) -> Features:
    """Give `X`, `y` and `domain`, with `class_names`, `domain_names` and `row_names`.

    `path` is a file from a sweep's `_dare/features`, or any form that `--features` takes.
    """
    path = Path(path).expanduser()
    is_ours = _origin(path) is not None
    columns = Columns(tuple(ignore_columns), tuple(feature_columns))
    return (read(path)[0] if is_ours else read_features(path, columns).features).with_names()


def _origin(path: Path) -> Origin | None:
    try:
        with safetensors.safe_open(path, "np") as file:
            return dict(json.loads(file.metadata()["origin"]))
    except (safetensors.SafetensorError, OSError, KeyError, TypeError, ValueError):
        return None


def origin_digest(origin: Origin, class_balanced: bool) -> str:
    """What a head's record keeps of its features' origin."""
    # Some stored heads ignored class_balanced, so those must not pass for current.
    return json_digest([origin, "class_balanced"] if class_balanced else origin)


def origins_in(sweep: Path) -> dict[Path, Origin]:
    """Give the origin of each unaugmented feature file, less its pass."""
    return {
        path: {key: value for key, value in origin.items() if key != "augmented_pass"}
        for path in sorted(_path(sweep, "").parent.glob("*-0.safetensors"))
        if (origin := _origin(path))
    }


def rows_path(sweep: Path, digest: str) -> Path:
    """A feature file with no features: the labels and names that stored predictions refer to."""
    return sweep / STATE_FOLDER / "rows" / f"{digest}.safetensors"


def _path(sweep: Path, name: str) -> Path:
    return sweep / STATE_FOLDER / "features" / f"{name}.safetensors"


@dataclass(frozen=True)
class FeatureCache:
    """The sweep that keeps new feature files, if any, and those that may have them already."""

    sweep: Path | None = None
    also_in: Sequence[Path] = ()
    _made: set[str] = field(default_factory=set, compare=False)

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
        with locked(path.with_suffix(".lock")):
            if not (found := load(path, origin)):
                remove_partials(path)
                save(path, found := extract(), origin, seen)
                self._made.add(name)
        return found

    def discard(self, name: str) -> None:
        """A file that was there before stays, since earlier heads get their metrics from it."""
        if self.sweep and (path := _path(self.sweep, name)).exists():
            if name in self._made:
                path.unlink()
            else:
                warn(f"Earlier files in {path.parent} are kept, for the metrics of earlier heads.")
