"""The linear maps from heads' weights to their logits.

Weights are (heads, outputs, width), and are stacked so that all heads share one wide matrix
product per domain. A single head of a few classes would be bound by memory traffic instead.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import reduce

import torch
from torch import Tensor

from dare_domainbed.heads.linalg import product
from dare_domainbed.heads.validation import Domains
from dare_domainbed.heads.whitening.whiteners import Whiteners

_LARGEST_COPY_BYTES = 2**30
_ROWS_TO_FACTORISE = 4_096


def is_worth_copying(domains: Domains, dtype: torch.dtype) -> bool:
    """A CPU reads the user's array nearly as fast as a copy, so a large one is not doubled."""
    size = sum(domains.sizes) * domains.n_features * dtype.itemsize
    return domains.device.type != "cpu" or size <= _LARGEST_COPY_BYTES


def _joined(blocks: Iterable[Tensor], length: int, dim: int) -> Tensor:
    """Concatenate without holding every block beside the result."""
    result, start = None, 0
    for block in blocks:
        if (size := block.shape[dim]) == length:
            return block
        if result is None:
            result = block.new_empty(*block.shape[:dim], length, *block.shape[dim + 1 :])
        result.narrow(dim, start, size).copy_(block)
        start += size
    assert result is not None
    return result


class Operator:
    """B' W_e x if given whiteners. Given a centre, B' (x - centre) + b with b as the last column.

    Centring uncouples b from B.
    """

    def __init__(
        self, domains: Domains, given: Whiteners | Tensor, dtype: torch.dtype = torch.float64
    ) -> None:
        self.domains, self.dtype = domains, dtype
        self.whiteners = given if isinstance(given, Whiteners) else None
        self.centre = None if isinstance(given, Whiteners) else given.to(dtype)
        width = domains.n_features + (self.centre is not None)
        self.penalised = torch.ones(width, dtype=dtype, device=domains.device)
        """1 for the weights that l2 applies to, else 0."""
        self.penalised[domains.n_features :] = 0
        self._members = self.whiteners.members if self.whiteners else [range(len(domains))]
        self._held: list[Tensor] = []

    def held(self) -> "Operator":
        """Keep the rows on the device from now on, for many passes over them."""
        if not self._held and is_worth_copying(self.domains, self.dtype):
            self._held = [_joined(self.rows(e), n, 0) for e, n in enumerate(self.domains.sizes)]
        return self

    def rows(self, e: int) -> Iterator[Tensor]:
        """Yield a domain's rows in blocks, centred but not whitened."""
        if self._held:
            yield self._held[e]
            return
        for block in self.domains.blocks(e, self.dtype, small=True):
            yield block if self.centre is None else block.sub_(self.centre)

    def _whiten(self, at: int, vectors: Tensor, heads: Tensor) -> Tensor:
        return self.whiteners.apply(at, vectors, heads) if self.whiteners else vectors

    def _whiten_transposed(self, at: int, vectors: Tensor, heads: Tensor) -> Tensor:
        return self._whiten(at, vectors, heads)

    def forward(self, weights: Tensor, heads: Tensor) -> list[Tensor]:
        """Give each domain's (heads, outputs, rows) products."""
        logits, width = [], self.domains.n_features
        for at, members in enumerate(self._members):
            slopes = self._whiten(at, weights[:, :, :width].contiguous(), heads)
            for e in members:
                blocks = (product(slopes, rows.T) for rows in self.rows(e))
                logits.append(_joined(blocks, self.domains.sizes[e], 2))
        return logits if self.centre is None else [z.add_(weights[:, :, -1:]) for z in logits]

    def _times_rows(self, gradients: Sequence[Tensor], members: range) -> Iterator[Tensor]:
        for e in members:
            start = 0
            for rows in self.rows(e):
                yield product(gradients[e][:, :, start : start + len(rows)], rows)
                start += len(rows)

    def backward(self, gradients: Sequence[Tensor], heads: Tensor) -> Tensor:
        """Apply the transpose of `forward`."""
        total = self.penalised.new_zeros(*gradients[0].shape[:2], len(self.penalised))
        for at, members in enumerate(self._members):
            raw = reduce(Tensor.add_, self._times_rows(gradients, members))
            total[:, :, : self.domains.n_features] += self._whiten_transposed(at, raw, heads)
        if self.centre is not None:
            total[:, :, -1] = sum(gradient.sum(2) for gradient in gradients)
        return total

    def constrain(self, weights: Tensor, heads: Tensor) -> Tensor:
        """Project onto the feasible subspace."""
        return self.whiteners.constrain(weights, heads) if self.whiteners else weights

    def scaled_rows(self, weights: Tensor, head: Tensor) -> Iterator[Tensor]:
        """Yield the rows that have weight, as one head meets them and times the root of it."""
        start = 0
        for at, members in enumerate(self._members):
            blocks = (block for e in members for block in self.rows(e))
            for rows in (part for block in blocks for part in block.split(_ROWS_TO_FACTORISE)):
                own = weights[start : (start := start + len(rows))]
                scales = own[own > 0, None].sqrt()
                scaled = self._whiten(at, rows[own > 0][None], head)[0].mul_(scales)
                yield scaled if self.centre is None else torch.cat([scaled, scales], 1)


class RotatedOperator(Operator):
    """Holds each domain's rows in its whitener's eigenbasis, where every shrinkage is diagonal."""

    def __init__(self, domains: Domains, whiteners: Whiteners, dtype: torch.dtype) -> None:
        super().__init__(domains, whiteners, dtype)
        self._bases = [spectrum.basis.to(dtype) for spectrum in whiteners.spectra]
        self._gains = [gains.to(dtype) for gains in whiteners.gains]
        for spectrum, members in zip(whiteners.spectra, whiteners.members, strict=True):
            basis = spectrum.basis
            for e in members:
                blocks = (product(x, basis).to(dtype) for x in domains.blocks(e, basis.dtype))
                self._held.append(_joined(blocks, domains.sizes[e], 0))

    def _whiten(self, at: int, vectors: Tensor, heads: Tensor) -> Tensor:
        return product(vectors, self._bases[at]).mul_(self._gains[at][heads, None, :])

    def _whiten_transposed(self, at: int, vectors: Tensor, heads: Tensor) -> Tensor:
        return product(vectors.mul_(self._gains[at][heads, None, :]), self._bases[at].T)
