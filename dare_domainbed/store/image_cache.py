"""The features of single images, kept between commands in a folder of bounded size.

Each file is written once and whole, under a new name, so that processes need no lock. A cache that
cannot be read or written costs time, and never fails a command.
"""

import os
import re
import uuid
from collections.abc import Container, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from dare_domainbed.files import atomic_path, cache_folder

MAX_BYTES = 2 * 10**9
# How far another device's features may be from these, relative to the largest.
_ROUNDING = 1e-3
# The user may have put the cache among other files.
_OURS = re.compile(r"[0-9a-f]{32}/\.?[0-9a-f]{32}\.npz(\.[0-9a-f]{32}\.partial)?")


def _evict(root: Path) -> None:
    """Remove the files that were used longest ago, and in time what killed writers left."""
    statuses: dict[Path, os.stat_result] = {}
    for path in root.glob("*/*"):
        if _OURS.fullmatch(path.relative_to(root).as_posix()):
            with suppress(OSError):  # Another process may be removing it.
                statuses[path] = path.stat()
    total_bytes = 0
    for path in sorted(statuses, key=lambda path: -statuses[path].st_mtime_ns):
        total_bytes += statuses[path].st_size
        if total_bytes > MAX_BYTES:
            with suppress(OSError):  # In a shared cache, it may be another user's.
                path.unlink()


@dataclass(frozen=True)
class ImageCache:
    """The features of one network, by the digest of each image's file."""

    key: str
    """A digest of the weights and of the preprocessing."""
    probe: np.ndarray
    """The features of one fixed picture. They tell apart networks that have the same weights."""

    @property
    def _folder(self) -> Path:
        return cache_folder() / "features" / self.key

    def _read(self, path: Path, wanted: Container[str]) -> dict[str, np.ndarray]:
        """Give the wanted rows of one file, if this network made it."""
        with path.open("rb") as raw, np.load(raw) as file:
            digests = file["digests"].astype(str).tolist()
            if not any(digest in wanted for digest in digests):
                return {}
            probe = file["probe"]
            if not abs(probe - self.probe).max() <= _ROUNDING * abs(probe).max():
                return {}
            rows = zip(digests, file["X"], strict=True)
        with suppress(OSError):
            os.utime(path)  # It is then the last to be evicted.
        return {digest: row for digest, row in rows if digest in wanted}

    def find(self, wanted: Container[str]) -> Iterator[tuple[str, np.ndarray]]:
        """Yield the digest and the features of each wanted image that the cache holds."""
        try:
            paths = list(self._folder.glob("*.npz"))
        except OSError:
            return
        for path in paths:
            try:
                found = self._read(path, wanted)
            except Exception:  # It is gone or fails its checksum, so its images go again.
                continue
            yield from found.items()

    def add(self, rows: Mapping[str, np.ndarray]) -> None:
        """Keep these features, by their images' digests, if the cache can be written."""
        digests = np.array(list(rows), "S")
        with suppress(OSError):
            path = self._folder / f"{uuid.uuid4().hex}.npz"
            with atomic_path(path) as temporary, temporary.open("wb") as file:
                np.savez(file, digests=digests, X=list(rows.values()), probe=self.probe)
            _evict(self._folder.parent)
