"""The stored feature map of the self-tuned heads. It is arrays alone, for NumPy or for torch."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from dare_domainbed.heads.normalizing import Normalizer

NORMALIZED, RANKS, STANDARDISED = "normalized rows", "ranks", "standardised columns"
# A map's arrays are stored beside a layer's own, under names that start so.
PREFIX = "map_"
# A column that hardly varied in training must not outvote the rest in a new domain.
_MOST_DEVIATIONS = 10
_NUMBERS_PER_BLOCK, _FEWEST_ROWS = 2**17, 256


def radial(rows: Any, centres: Any) -> Any:
    """Give a rational quadratic kernel, which mixes Gaussians of all widths and needs no tuning."""
    middle = centres.mean(0)
    rows, centres = rows - middle, centres - middle
    squares = (rows * rows).sum(1)[:, None] + (centres * centres).sum(1) - 2 * (rows @ centres.T)
    return 1 / (1 + squares.clip(min=0) / (2 * rows.shape[1]))


def blocks_of(X: np.ndarray) -> Iterator[slice]:
    step = max(_NUMBERS_PER_BLOCK // X.shape[1], _FEWEST_ROWS)
    return (slice(start, start + step) for start in range(0, len(X), step))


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
    """(views, rows, columns): some training rows, in each view that has radial basis features."""
    origin: Any = None
    unit: Any = None
    """Before rows are normalized, these bring outlying columns to the size of the others."""
    rooted: Any = None
    knots: Any = None
    rises: Any = None
    """A column's rank is linear between its `knots`, and rises by so much from one to the next."""

    @classmethod
    def stored(cls, arrays: Mapping[str, Any]) -> "FeatureMap | None":
        own = {k.removeprefix(PREFIX): v for k, v in arrays.items() if k.startswith(PREFIX)}
        return cls(**own) if own else None

    @property
    def arrays(self) -> dict[str, Any]:
        return {PREFIX + name: one for name, one in vars(self).items() if one is not None}

    def astype(self, dtype: Any) -> "FeatureMap":
        own = {name: one for name, one in vars(self).items() if one is not None}
        return FeatureMap(**{name: one.astype(dtype, copy=False) for name, one in own.items()})

    @property
    def views(self) -> dict[str, slice]:
        """Each view's place among the mapped features."""
        parts = {NORMALIZED: self.unit, RANKS: self.knots, STANDARDISED: self.mean}
        names, width = [name for name, part in parts.items() if part is not None], len(self.mean)
        return {name: slice(at * width, (at + 1) * width) for at, name in enumerate(names)}

    def _view(self, name: str, rows: Any, library: Any) -> Any:
        if name == NORMALIZED:
            return Normalizer(bool(self.rooted), 1.0)((rows - self.origin) * self.unit, library)
        if name == RANKS:
            widths = self.knots[1:] - self.knots[:-1]
            ramps = zip(self.knots[:-1], widths + (widths == 0), self.rises, strict=True)
            return sum(((rows - knot) / width).clip(0, 1) * rise for knot, width, rise in ramps)
        return ((rows - self.mean) * self.precision).clip(-_MOST_DEVIATIONS, _MOST_DEVIATIONS)

    def columns(self, rows: Any, library: Any = np) -> Any:
        views = [self._view(name, rows, library) for name in self.views]
        return library.hstack(views) * self.stretch + self.shift

    def expanded(self, columns: Any, library: Any = np) -> Any:
        pairs = zip(self.views.values(), self.centres, strict=False)
        return library.hstack([columns, *(radial(columns[:, at], rows) for at, rows in pairs)])

    def __call__(self, rows: Any, library: Any = np) -> Any:
        """Map an array, or a tensor if `library` is torch and the map holds tensors."""
        return self.expanded(self.columns(rows, library), library)

    def array(self, X: np.ndarray, *, with_radial: bool = True) -> np.ndarray:
        """Map a block at a time, which is quicker and takes less memory."""
        transform = self if with_radial else self.columns
        result = np.empty((len(X), transform(X[:0]).shape[1]), np.result_type(X, self.mean))
        with np.errstate(invalid="ignore", over="ignore"):  # A diverged backbone's rows stay NaN.
            for block in blocks_of(X):
                result[block] = transform(X[block])
        return result

    def scores(self, X: np.ndarray, weight: np.ndarray, bias: np.ndarray) -> np.ndarray:
        return np.concatenate([self.array(X[block]) @ weight.T + bias for block in blocks_of(X)])
