"""Filling a table's empty cells and encoding its categories, by what its training rows hold."""

from collections.abc import Sequence

import msgspec
import numpy as np

from dare_domainbed.data.features import Features
from dare_domainbed.data.tabular.cells import missing_marks

_NUMBERS_FOR_MEDIANS = 20_000_000
# A stored summary averages at least this many rows, so that a model holds no row's own cell.
GROUP_SIZE = 5


def grouped_median(column: np.ndarray) -> float:
    """Give the mean of the middle five or six numbers of a column, or 0 if it has fewer."""
    values = np.sort(column[~np.isnan(column)])
    if len(values) < GROUP_SIZE:
        return 0.0
    outer = (len(values) - GROUP_SIZE) // 2
    middle = values[outer : len(values) - outer]
    # Beside a value that many rows share, such as 0, the mean would give one row's own away.
    for value in sorted(middle, key=lambda value: abs(value - middle[2])):
        if np.searchsorted(values, value, "right") - np.searchsorted(values, value) >= GROUP_SIZE:
            return float(value)
    return float(middle.mean(dtype=np.float64))


def numbers_and_texts(rows: Features) -> tuple[np.ndarray, list[np.ndarray]]:
    """Give the columns of numbers, and the cells of each column of text, with "" for missing."""
    if not rows.categories:
        return rows.X, []
    texts = []
    for place, categories in rows.categories.items():
        marks = missing_marks(categories)
        names = ["" if name in marks else name for name in categories]
        codes = np.nan_to_num(rows.X[:, place], nan=len(names)).astype(int)
        texts.append(np.array([*names, ""], object)[codes])
    return np.delete(rows.X, list(rows.categories), axis=1), texts


def _one_hot(cells: np.ndarray, categories: Sequence[str]) -> np.ndarray:
    """Give a column for each category. An unknown cell is zero in all of them."""
    places = {name: place for place, name in enumerate(categories)}
    codes = np.array([places.get(cell, -1) for cell in cells], int)
    return codes[:, None] == np.arange(len(categories))


class Encoding(msgspec.Struct, frozen=True):
    """The way from a table's columns to a head's features, as plain data.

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
        """Learn the medians and the categories of these training rows."""
        X, texts = numbers_and_texts(rows)
        text_places = rows.categories or {}
        names = rows.column_names or list(map(str, range(rows.X.shape[1])))
        sample = X[:: X.size // _NUMBERS_FOR_MEDIANS + 1]
        return cls(
            numbers=[name for place, name in enumerate(names) if place not in text_places],
            medians=[grouped_median(column) for column in sample.T],
            marked=np.flatnonzero(np.isnan(X).any(0)).tolist(),
            texts=[names[place] for place in text_places],
            categories=[sorted(set(cells)) for cells in texts],
        )

    @property
    def columns(self) -> list[str]:
        return [*self.numbers, *self.texts]

    def apply(self, X: np.ndarray, texts: Sequence[np.ndarray]) -> np.ndarray:
        """Give a head's features for columns of numbers and columns of text."""
        empty = np.isnan(X)
        if not (empty.any() or self.marked or self.texts):
            return np.ascontiguousarray(X, np.float32)
        parts = [np.where(empty, np.array(self.medians, np.float32), X), empty[:, self.marked]]
        for cells, categories in zip(texts, self.categories, strict=True):
            parts.append(_one_hot(cells, categories))
        return np.ascontiguousarray(np.hstack(parts, dtype=np.float32))

    def encode(self, rows: Features) -> Features:
        """Give the same rows with a head's features in place of the table's columns."""
        X = self.apply(*numbers_and_texts(rows))
        return Features(X, rows.y, rows.domain, rows.class_names, rows.domain_names, rows.row_names)
