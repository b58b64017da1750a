"""The stored feature map of the self-tuned heads. It is arrays alone, for NumPy or for torch."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from dare_domainbed.heads.normalizing import Normalizer

NORMALIZED = "normalized rows"
RANKS = "ranks"
STANDARDISED = "standardised columns"
# A map's arrays are stored beside a layer's own, under names that start so.
PREFIX = "map_"
# A column that hardly varied in training must not outvote the rest in a new domain.
_MOST_DEVIATIONS = 10
_NUMBERS_PER_BLOCK = 2**17
_FEWEST_ROWS_PER_BLOCK = 256


def radial(rows: Any, centres: Any) -> Any:
    """Give a rational quadratic kernel, which mixes Gaussians of all widths and needs no tuning."""
    middle = centres.mean(0)
    rows = rows - middle
    centres = centres - middle
    squares = (rows * rows).sum(1)[:, None] + (centres * centres).sum(1) - 2 * (rows @ centres.T)
    return 1 / (1 + squares.clip(min=0) / (2 * rows.shape[1]))


def _blocks_of(X: np.ndarray) -> Iterator[slice]:
    """Yield slices of the rows that are small enough for a CPU's cache."""
    step = max(_NUMBERS_PER_BLOCK // X.shape[1], _FEWEST_ROWS_PER_BLOCK)
    for start in range(0, len(X), step):
        yield slice(start, start + step)


@dataclass(frozen=True, eq=False)
class FeatureMap:
    """Gives two or three views of the columns side by side, and then radial basis features."""

    mean: Any
    precision: Any
    """One over each column's deviation, or zero for a constant column."""
    stretch: Any
    shift: Any
    """The columns of all views are multiplied by `stretch`, and then moved by `shift`."""
    centres: Any
    """(views, centres, columns), for each view that has radial basis features."""
    origin: Any = None
    unit: Any = None
    """Before rows are normalized, these bring outlying columns to the size of the others."""
    rooted: Any = None
    knots: Any = None
    rises: Any = None
    """A column's rank is linear between its `knots`, and rises by so much from one to the next."""
    rows_per_centre: Any = None
    """How many training rows a centre averages, as an array of one number."""

    @classmethod
    def stored(cls, arrays: Mapping[str, Any]) -> "FeatureMap | None":
        """Give the map that is among a layer's stored arrays, if there is one."""
        fields = {}
        for name, array in arrays.items():
            if name.startswith(PREFIX):
                fields[name.removeprefix(PREFIX)] = array
        return cls(**fields) if fields else None

    @property
    def holds_rows(self) -> bool:
        """Whether the centres are single training rows, as in the maps of earlier releases."""
        return self.rows_per_centre is None

    def _fields(self) -> dict[str, Any]:
        return {name: array for name, array in vars(self).items() if array is not None}

    @property
    def arrays(self) -> dict[str, Any]:
        """The arrays, under the names with which they are stored."""
        return {PREFIX + name: array for name, array in self._fields().items()}

    def astype(self, dtype: Any) -> "FeatureMap":
        fields = {name: array.astype(dtype, copy=False) for name, array in self._fields().items()}
        return FeatureMap(**fields)

    @property
    def views(self) -> dict[str, slice]:
        """Each view's place among the mapped features."""
        names = []
        if self.unit is not None:
            names.append(NORMALIZED)
        if self.knots is not None:
            names.append(RANKS)
        names.append(STANDARDISED)
        width = len(self.mean)
        return {name: slice(n * width, (n + 1) * width) for n, name in enumerate(names)}

    def _ranks(self, rows: Any) -> Any:
        """Give each cell's rank, as a sum of ramps from one knot to the next."""
        widths = self.knots[1:] - self.knots[:-1]
        widths = widths + (widths == 0)  # Between equal knots the rise is zero, so any width does.
        ranks = 0
        for knot, width, rise in zip(self.knots[:-1], widths, self.rises, strict=True):
            ranks = ranks + ((rows - knot) / width).clip(0, 1) * rise
        return ranks

    def _view(self, name: str, rows: Any, library: Any) -> Any:
        if name == NORMALIZED:
            normalizer = Normalizer(bool(self.rooted), 1.0)
            return normalizer((rows - self.origin) * self.unit, library)
        if name == RANKS:
            return self._ranks(rows)
        return ((rows - self.mean) * self.precision).clip(-_MOST_DEVIATIONS, _MOST_DEVIATIONS)

    def columns(self, rows: Any, library: Any = np) -> Any:
        """Give the rows in all views, without the radial basis features."""
        views = [self._view(name, rows, library) for name in self.views]
        return library.hstack(views) * self.stretch + self.shift

    def expanded(self, columns: Any, library: Any = np) -> Any:
        """Append the radial basis features to the `columns` of all views."""
        parts = [columns]
        for place, centres in zip(self.views.values(), self.centres, strict=False):
            parts.append(radial(columns[:, place], centres))
        return library.hstack(parts)

    def __call__(self, rows: Any, library: Any = np) -> Any:
        """Map an array, or a tensor if `library` is torch and the map holds tensors."""
        return self.expanded(self.columns(rows, library), library)

    def array(self, X: np.ndarray, *, with_radial: bool = True) -> np.ndarray:
        """Map a block at a time, which is quicker and takes less memory."""
        transform = self if with_radial else self.columns
        width = transform(X[:0]).shape[1]
        result = np.empty((len(X), width), np.result_type(X, self.mean))
        with np.errstate(invalid="ignore", over="ignore"):  # A diverged backbone's rows stay NaN.
            for block in _blocks_of(X):
                result[block] = transform(X[block])
        return result

    def scores(self, X: np.ndarray, weight: np.ndarray, bias: np.ndarray) -> np.ndarray:
        """Give a linear layer's logits for the mapped rows, which are never all held at once."""
        return np.concatenate([self.array(X[block]) @ weight.T + bias for block in _blocks_of(X)])
