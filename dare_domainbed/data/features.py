"""Features in memory."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

ARRAYS = ("X", "y", "domain")


@dataclass(frozen=True)
class Features:
    """A row for each example. `y` and `domain` count from 0, and point into the names if known."""

    X: np.ndarray
    y: np.ndarray
    domain: np.ndarray
    class_names: Sequence[str] = ()
    domain_names: Sequence[str] = ()
    row_names: np.ndarray | None = None

    @property
    def n_classes(self) -> int:
        return len(self.class_names) or int(self.y.max()) + 1

    def have_diverged(self) -> bool:
        return not -1e15 < float(self.X.min()) <= float(self.X.max()) < 1e15

    def have_collapsed(self) -> bool:
        return bool((self.X.min(0) == self.X.max(0)).all())

    def with_row_names(self) -> "Features":
        """A row that has no name gets its number."""
        names = np.arange(len(self.y)).astype(str) if self.row_names is None else self.row_names
        return replace(self, row_names=names)

    def take(self, rows: np.ndarray) -> "Features":
        names = None if self.row_names is None else self.row_names[rows]
        return replace(
            self, X=self.X[rows], y=self.y[rows], domain=self.domain[rows], row_names=names
        )

    @staticmethod
    def joined(parts: "Sequence[Features]") -> "Features":
        if len(parts) == 1:
            return parts[0]
        X, y, domain = (np.concatenate([getattr(part, name) for part in parts]) for name in ARRAYS)
        return Features(X, y, domain, parts[0].class_names, parts[0].domain_names)

    def checksum(self) -> str:
        digest = hashlib.sha256()
        for name in ARRAYS:
            array = np.ascontiguousarray(getattr(self, name))
            digest.update(f"{name} {array.dtype} {array.shape}".encode())
            digest.update(array.data)
        return digest.hexdigest()
