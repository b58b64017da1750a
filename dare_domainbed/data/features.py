"""Features in memory."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from dare_domainbed.files import json_digest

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
    column_names: Sequence[str] = ()
    categories: Mapping[int, Sequence[str]] | None = None
    """Only a table with text or empty cells has these. `X` then has NaN for each empty cell, and in
    each of these columns the places of its categories. Heads take it after an `Encoding`."""

    @property
    def n_classes(self) -> int:
        return len(self.class_names) or int(self.y.max()) + 1

    def have_diverged(self) -> bool:
        return not -1e15 < float(self.X.min()) <= float(self.X.max()) < 1e15

    def have_collapsed(self) -> bool:
        return bool((self.X.min(0) == self.X.max(0)).all())

    def with_names(self) -> "Features":
        """A class, domain or row that has no name gets its number."""
        return replace(
            self,
            class_names=list(self.class_names or map(str, range(self.n_classes))),
            domain_names=list(self.domain_names or map(str, range(self.domain.max() + 1))),
            row_names=np.arange(len(self.y)).astype(str)
            if self.row_names is None
            else self.row_names,
        )

    def without_X(self) -> "Features":
        return replace(self, X=self.X[:, :0])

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

    def digest(self) -> str:
        """What a head's record keeps of features that came from no network."""
        texts = [list(self.categories.items())] if self.categories else []
        return json_digest([self.checksum(), list(self.domain_names), *texts])

    def checksum(self) -> str:
        digest = hashlib.sha256()
        for name in ARRAYS:
            array = np.ascontiguousarray(getattr(self, name))
            digest.update(f"{name} {array.dtype} {array.shape}".encode())
            digest.update(array.data)
        return digest.hexdigest()


@dataclass
class FileContents:
    """What a features file holds, before its classes and domains are numbered."""

    X: np.ndarray
    y: np.ndarray
    domain: np.ndarray
    columns: list[str]
    all_columns: list[str]
    """Those that the user may choose among, which include the ignored ones."""
    text_columns: set[str] | None = None
    """Only a table has these. In its `X`, NaN is an empty cell."""
    class_names: np.ndarray | None = None
    domain_names: np.ndarray | None = None
    row_names: np.ndarray | None = None
    is_ours: bool = False
    seen_domains: Sequence[int] | None = ()
