"""Rows of one length, so that a shrinkage or an l2 means the same on every backbone."""

from dataclasses import dataclass
from typing import Any

import numpy as np

_NUMBERS_IN_CACHE = 2**17


@dataclass(frozen=True)
class Normalizer:
    """Takes each feature's root if `rooted`, and then gives each row this `length`."""

    rooted: bool
    length: float

    def __call__(self, rows: Any, library: Any = np) -> Any:
        """Normalize an array, or a tensor if `library` is torch."""
        if self.rooted:  # A new domain may have negative features after all.
            rows = library.copysign(library.sqrt(abs(rows)), rows)
        # Dividing by the largest first keeps the squares from overflowing.
        largest = library.amax(abs(rows), 1)[:, None]
        rows = rows / (largest + (largest == 0))
        return rows * (self.length / library.sqrt((rows * rows).sum(1).clip(min=1)))[:, None]

    def array(self, X: np.ndarray) -> np.ndarray:
        """Normalize a block at a time, in float32 or wider."""
        result = np.empty(X.shape, np.promote_types(X.dtype, np.float32))
        step = _NUMBERS_IN_CACHE // X.shape[1] + 1
        with np.errstate(invalid="ignore"):  # A diverged backbone's rows stay NaN.
            for start in range(0, len(X), step):
                result[start : start + step] = self(X[start : start + step].astype(result.dtype))
        return result


def normalized(X: np.ndarray, normalizer: Any) -> np.ndarray:
    """Give the rows after `normalizer`, which is a `Normalizer`, a `FeatureMap` or None."""
    return normalizer.array(X) if normalizer else X


def scaled(X: np.ndarray, scale: float) -> np.ndarray:
    """Multiply the rows by `scale`, in float32 or wider. A scale of 1 makes no copy."""
    if scale == 1:
        return X
    return np.multiply(X, scale, dtype=np.promote_types(X.dtype, np.float32))
