"""Filling a table's empty cells and encoding its categories, by what its training rows hold."""

from collections.abc import Sequence

import msgspec
import numpy as np
from sklearn.preprocessing import OneHotEncoder

from dare_domainbed.data.features import Features

_NUMBERS_FOR_MEDIANS = 20_000_000
# A stored summary averages at least this many rows, so that a model holds no row's own cell.
GROUP_SIZE = 5


def grouped_median(column: np.ndarray) -> float:
    """Give the mean of the middle five or six numbers of a column, or 0 if it has fewer."""
    values = np.sort(column[~np.isnan(column)])
    if len(values) < GROUP_SIZE:
        return 0.0
    outer = (len(values) - GROUP_SIZE) // 2
    return float(values[outer : len(values) - outer].mean(dtype=np.float64))


def _split(rows: Features) -> tuple[np.ndarray, list[np.ndarray]]:
    """Give the columns of numbers, and the cells of each column of text."""
    named = rows.categories or {}
    codes = np.nan_to_num(rows.X[:, list(named)], nan=-1).astype(int).T
    texts = [np.array([*names, ""])[at] for names, at in zip(named.values(), codes, strict=True)]
    return np.delete(rows.X, list(named), axis=1) if named else rows.X, texts


class Encoding(msgspec.Struct, frozen=True):
    """What scikit-learn's imputer and encoder have learnt, as plain data.

    A head gets the columns of numbers; then a mark of the empty cells for each of them that had
    any; then a column for each category.
    """

    numbers: list[str]
    medians: list[float]
    marked: list[int]
    texts: list[str]
    categories: list[list[str]]
    n_unnamed: int = 0
    """The width of the array that the rows came from, with ignored columns; 0 for a table."""

    @classmethod
    def fitted(cls, rows: Features) -> "Encoding":
        (X, texts), named = _split(rows), rows.categories or {}
        sample = X[:: X.size // _NUMBERS_FOR_MEDIANS + 1]
        medians = [grouped_median(column) for column in sample.T]
        names = rows.column_names or list(map(str, range(rows.X.shape[1])))
        return cls(
            [name for at, name in enumerate(names) if at not in named],
            medians,
            np.flatnonzero(np.isnan(X).any(0)).tolist(),
            [names[at] for at in named],
            [OneHotEncoder().fit(cells[:, None]).categories_[0].tolist() for cells in texts],
        )

    @property
    def columns(self) -> list[str]:
        return [*self.numbers, *self.texts]

    def apply(self, X: np.ndarray, texts: Sequence[Sequence[str] | np.ndarray]) -> np.ndarray:
        """A category that no training row had is zero in all of its column's places."""
        if not (empty := np.isnan(X)).any() and not self.marked and not self.texts:
            return np.ascontiguousarray(X, np.float32)
        parts = [np.where(empty, np.array(self.medians, np.float32), X), empty[:, self.marked]]
        for cells, known in zip(texts, self.categories, strict=True):
            encoder = OneHotEncoder(categories=[known], handle_unknown="ignore")
            parts.append(encoder.fit_transform(np.array(cells, object)[:, None]).toarray())
        return np.hstack(parts, dtype=np.float32)

    def encode(self, rows: Features) -> Features:
        X = self.apply(*_split(rows))
        return Features(X, rows.y, rows.domain, rows.class_names, rows.domain_names, rows.row_names)
