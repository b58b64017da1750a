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
    """Say whether to keep a copy of the rows. A CPU reads a large array nearly as fast in place."""
    size = sum(domains.sizes) * domains.n_features * dtype.itemsize
    return domains.device.type != "cpu" or size <= _LARGEST_COPY_BYTES


def _joined(blocks: Iterable[Tensor], length: int, dim: int) -> Tensor:
    """Concatenate without holding every block beside the result."""
    result = None
    start = 0
    for block in blocks:
        size = block.shape[dim]
        if size == length:
            return block
        if result is None:
            shape = list(block.shape)
            shape[dim] = length
            result = block.new_empty(shape)
        result.narrow(dim, start, size).copy_(block)
        start += size
    assert result is not None
    return result


class Operator:
    """Maps weights B to logits, for DARE if it is given whiteners and for a probe if a centre.

    DARE's logits are B' W_e x. A probe's are B' (x - centre) + b, with b as the last column of the
    weights. Centring uncouples b from B.
    """

    def __init__(
        self, domains: Domains, given: Whiteners | Tensor, dtype: torch.dtype = torch.float64
    ) -> None:
        self.domains = domains
        self.dtype = dtype
        self.whiteners = given if isinstance(given, Whiteners) else None
        self.centre = None if isinstance(given, Whiteners) else given.to(dtype)
        width = domains.n_features if self.centre is None else domains.n_features + 1
        self.penalised = torch.ones(width, dtype=dtype, device=domains.device)
        """1 for the weights that l2 applies to, else 0."""
        self.penalised[domains.n_features :] = 0
        self._members = self.whiteners.members if self.whiteners else [range(len(domains))]
        self._held: list[Tensor] = []

    def held(self) -> "Operator":
        """Keep the rows on the device from now on, for many passes over them."""
        if not self._held and is_worth_copying(self.domains, self.dtype):
            sizes = enumerate(self.domains.sizes)
            self._held = [_joined(self.rows(domain), size, 0) for domain, size in sizes]
        return self

    def rows(self, domain: int) -> Iterator[Tensor]:
        """Yield a domain's rows in blocks, centred but not whitened."""
        if self._held:
            yield self._held[domain]
            return
        for block in self.domains.blocks(domain, self.dtype, small=True):
            yield block if self.centre is None else block.sub_(self.centre)

    def _whiten(self, spectrum: int, vectors: Tensor, heads: Tensor) -> Tensor:
        return self.whiteners.apply(spectrum, vectors, heads) if self.whiteners else vectors

    def _whiten_transposed(self, spectrum: int, vectors: Tensor, heads: Tensor) -> Tensor:
        return self._whiten(spectrum, vectors, heads)

    def forward(self, weights: Tensor, heads: Tensor) -> list[Tensor]:
        """Give each domain's (heads, outputs, rows) products."""
        width = self.domains.n_features
        logits = []
        for spectrum, members in enumerate(self._members):
            slopes = self._whiten(spectrum, weights[:, :, :width].contiguous(), heads)
            for domain in members:
                blocks = (product(slopes, rows.T) for rows in self.rows(domain))
                logits.append(_joined(blocks, self.domains.sizes[domain], 2))
        if self.centre is not None:
            for part in logits:
                part.add_(weights[:, :, -1:])
        return logits

    def _times_rows(self, gradients: Sequence[Tensor], members: range) -> Iterator[Tensor]:
        """Yield the products of these domains' gradients with their rows, a block at a time."""
        for domain in members:
            start = 0
            for rows in self.rows(domain):
                yield product(gradients[domain][:, :, start : start + len(rows)], rows)
                start += len(rows)

    def backward(self, gradients: Sequence[Tensor], heads: Tensor) -> Tensor:
        """Apply the transpose of `forward`."""
        total = self.penalised.new_zeros(*gradients[0].shape[:2], len(self.penalised))
        for spectrum, members in enumerate(self._members):
            raw = reduce(Tensor.add_, self._times_rows(gradients, members))
            total[:, :, : self.domains.n_features] += self._whiten_transposed(spectrum, raw, heads)
        if self.centre is not None:
            total[:, :, -1] = sum(gradient.sum(2) for gradient in gradients)
        return total

    def constrain(self, weights: Tensor, heads: Tensor) -> Tensor:
        """Project onto the feasible subspace."""
        return self.whiteners.constrain(weights, heads) if self.whiteners else weights

    def _small_blocks(self, members: range) -> Iterator[Tensor]:
        """Yield the rows of these domains, in blocks that are small enough to factorise."""
        for domain in members:
            for block in self.rows(domain):
                yield from block.split(_ROWS_TO_FACTORISE)

    def scaled_rows(self, weights: Tensor, head: Tensor) -> Iterator[Tensor]:
        """Yield the rows that have weight, as one head meets them and times the root of it."""
        start = 0
        for spectrum, members in enumerate(self._members):
            for rows in self._small_blocks(members):
                row_weights = weights[start : start + len(rows)]
                start += len(rows)
                has_weight = row_weights > 0
                scales = row_weights[has_weight, None].sqrt()
                scaled = self._whiten(spectrum, rows[has_weight][None], head)[0].mul_(scales)
                yield scaled if self.centre is None else torch.cat([scaled, scales], 1)


class RotatedOperator(Operator):
    """Holds each domain's rows in its whitener's eigenbasis, where every shrinkage is diagonal."""

    def __init__(self, domains: Domains, whiteners: Whiteners, dtype: torch.dtype) -> None:
        super().__init__(domains, whiteners, dtype)
        self._bases = [spectrum.basis.to(dtype) for spectrum in whiteners.spectra]
        self._gains = [gains.to(dtype) for gains in whiteners.gains]
        for spectrum, members in zip(whiteners.spectra, whiteners.members, strict=True):
            basis = spectrum.basis
            for domain in members:
                blocks = domains.blocks(domain, basis.dtype)
                rotated = (product(block, basis).to(dtype) for block in blocks)
                self._held.append(_joined(rotated, domains.sizes[domain], 0))

    def _whiten(self, spectrum: int, vectors: Tensor, heads: Tensor) -> Tensor:
        return product(vectors, self._bases[spectrum]).mul_(self._gains[spectrum][heads, None, :])

    def _whiten_transposed(self, spectrum: int, vectors: Tensor, heads: Tensor) -> Tensor:
        return product(vectors.mul_(self._gains[spectrum][heads, None, :]), self._bases[spectrum].T)
