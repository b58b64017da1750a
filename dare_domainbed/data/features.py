"""Features in memory."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from dare_domainbed.data.doubts import Doubt
from dare_domainbed.files import json_digest

ARRAYS = ("X", "y", "domain")
# The squares of larger features would overflow float32 in a sum.
LARGEST_VALUE = 1e15
# What messages say in the place of a path.
DATAFRAME = "the DataFrame"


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
        """Say whether a feature is NaN, infinite or huge."""
        return not -LARGEST_VALUE < float(self.X.min()) <= float(self.X.max()) < LARGEST_VALUE

    def have_collapsed(self) -> bool:
        """Say whether all rows are the same."""
        return bool((self.X.min(0) == self.X.max(0)).all())

    def with_names(self) -> "Features":
        """Give the same features, where a class, domain or row with no name has its number."""
        row_names = self.row_names
        if row_names is None:
            row_names = np.arange(len(self.y)).astype(str)
        return replace(
            self,
            class_names=list(self.class_names or map(str, range(self.n_classes))),
            domain_names=list(self.domain_names or map(str, range(self.domain.max() + 1))),
            row_names=row_names,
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
        """Put the rows of several parts below each other."""
        if len(parts) == 1:
            return parts[0]
        return Features(
            np.concatenate([part.X for part in parts]),
            np.concatenate([part.y for part in parts]),
            np.concatenate([part.domain for part in parts]),
            parts[0].class_names,
            parts[0].domain_names,
        )

    def digest(self) -> str:
        """Give the hash that a head's record keeps of features that came from no network."""
        hashed: list[object] = [self.checksum(), list(self.domain_names)]
        if self.categories:
            hashed.append(list(self.categories.items()))
        return json_digest(hashed)

    def checksum(self) -> str:
        """Hash the three arrays."""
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
    class_names: np.ndarray | None = None
    domain_names: np.ndarray | None = None
    row_names: np.ndarray | None = None
    is_ours: bool = False
    seen_domains: Sequence[int] | None = ()

    is_table: bool = False
    """Only a table has what follows. In its `X`, NaN is an empty cell."""
    categories: dict[int, list[str]] = field(default_factory=dict)
    """The categories of each column of text, by its place in `X`."""
    missing_codes: dict[str, list[float]] = field(default_factory=dict)
    """The numbers that stood for a missing value, by column."""
    ids: dict[str, np.ndarray] = field(default_factory=dict)
    """For each column of ids that was left out, a number for each row's id."""
    unused: dict[str, np.ndarray] = field(default_factory=dict)
    """The same for each column that is ignored or doubted, and may hold ids too."""
    doubts: list[Doubt] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """What was left out, to be said once the file is accepted."""
