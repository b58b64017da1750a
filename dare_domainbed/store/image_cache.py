"""The features of single images, kept between commands in a folder of bounded size.

Each file is written once and whole, under a new name, so that processes need no lock.
"""

import re
import uuid
from collections.abc import Container, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from dare_domainbed.files import atomic_path, cache_folder

MAX_BYTES = 2 * 10**9
_ROUNDING = 1e-3
# The user may have put the cache among other files.
_OURS = re.compile(r"[0-9a-f]{32}/\.?[0-9a-f]{32}\.npz(\.[0-9a-f]{32}\.partial)?")


def _evict(root: Path) -> None:
    """Remove the files that were used longest ago, and in time what killed writers left."""
    ours = (one for one in root.glob("*/*") if _OURS.fullmatch(one.relative_to(root).as_posix()))
    files, total = {path: path.stat() for path in ours}, 0
    for path in sorted(files, key=lambda path: -files[path].st_mtime_ns):
        if (total := total + files[path].st_size) > MAX_BYTES:
            path.unlink(missing_ok=True)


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
        with path.open("rb") as raw, np.load(raw) as file:
            digests, probe = file["digests"].astype(str).tolist(), file["probe"]
            if not any(digest in wanted for digest in digests):
                return {}
            if not abs(probe - self.probe).max() <= _ROUNDING * abs(probe).max():
                return {}
            rows = zip(digests, file["X"], strict=True)
        with suppress(OSError):
            path.touch()
        return {digest: row for digest, row in rows if digest in wanted}

    def find(self, wanted: Container[str]) -> Iterator[tuple[str, np.ndarray]]:
        for path in self._folder.glob("*.npz"):
            found = {}
            with suppress(Exception):  # It is gone or fails its checksum, so its images go again.
                found = self._read(path, wanted)
            yield from found.items()

    def add(self, rows: Mapping[str, np.ndarray]) -> None:
        path, digests = self._folder / f"{uuid.uuid4().hex}.npz", np.array(list(rows), "S")
        with suppress(OSError):  # A node's home may be read-only.
            with atomic_path(path) as temporary, temporary.open("wb") as file:
                np.savez(file, digests=digests, X=list(rows.values()), probe=self.probe)
            _evict(self._folder.parent)
