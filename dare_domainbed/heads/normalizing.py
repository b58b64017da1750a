"""Rows of one length, so that a shrinkage or an l2 means the same on every backbone."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from dare_domainbed.heads.inputs import ROWS_PER_BLOCK, Domains


@dataclass(frozen=True)
class Normalizer:
    """Takes each feature's root if `rooted`, and then gives each row this `length`."""

    rooted: bool
    length: float

    @classmethod
    def of(cls, domains: Domains) -> "Normalizer":
        """Take roots if no training feature is negative, and reach a mean variance of 1."""
        blocks = (block for e in range(len(domains)) for block in domains.blocks(e))
        rooted = not any(bool(block.min() < 0) for block in blocks)
        variance = domains.with_rows(cls(rooted, 1.0).array(domains.X)).mean_variance()
        # Below this, the rows all point one way and differ by their rounding.
        return cls(rooted, variance**-0.5 if variance > 1e-12 / domains.n_features else 1.0)

    def __call__(self, rows: Tensor) -> Tensor:
        if self.rooted:  # A new domain may have negative features after all.
            rows = rows.abs().sqrt().copysign(rows)
        # Dividing by the largest first keeps the squares from overflowing.
        largest = rows.abs().amax(1, keepdim=True)
        rows = rows / largest.masked_fill(largest == 0, 1)
        return rows * (self.length / rows.norm(dim=1, keepdim=True).clamp(min=1))

    def array(self, X: np.ndarray) -> np.ndarray:
        result = np.empty(X.shape, np.promote_types(X.dtype, np.float32))
        for start in range(0, len(X), ROWS_PER_BLOCK):
            block = result[start : start + ROWS_PER_BLOCK]
            block[:] = X[start : start + ROWS_PER_BLOCK]
            block[:] = self(torch.from_numpy(block)).numpy()
        return result


def normalized(X: np.ndarray, normalizer: Normalizer | None) -> np.ndarray:
    return normalizer.array(X) if normalizer else X
