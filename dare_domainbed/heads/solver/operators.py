"""The linear maps from heads' weights to their logits, and what is known of their curvature.

Weights are (heads, outputs, width), and are stacked so that all heads share one wide matrix
product per domain. A single head of a few classes would be bound by memory traffic instead.
"""

import math
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import Protocol

import torch
from torch import Tensor

from dare_domainbed.heads.linalg import product
from dare_domainbed.heads.solver.preconditioners import (
    ClassBlocks,
    Damping,
    InverseHessian,
    LeadingParts,
    Point,
)
from dare_domainbed.heads.validation import Domains
from dare_domainbed.heads.whitening.covariance import Spectrum
from dare_domainbed.heads.whitening.whiteners import Whiteners, served

_PRECONDITIONER_ROWS = 1_024
_LEAST_RANK = 24


class Operator(Protocol):
    """A linear map from weights to logits."""

    domain_sizes: list[int]
    penalised: Tensor
    """(width,): 1 for the weights that l2 applies to, else 0."""

    def forward(self, weights: Tensor, heads: Tensor) -> list[Tensor]:
        """Give each domain's (heads, outputs, rows) products."""

    def backward(self, gradients: Sequence[Tensor], heads: Tensor) -> Tensor:
        """Apply the transpose of `forward`."""

    def constrain(self, weights: Tensor, heads: Tensor) -> Tensor:
        """Project onto the feasible subspace."""


class FastOperator(Operator, Protocol):
    """A operator in the working dtype, with a cheap guess at its curvature."""

    def inverse_hessian(self, point: Point) -> InverseHessian: ...


class RotatedRows:
    """Each domain's rows in its whitener's eigenbasis, where every shrinkage is diagonal."""

    def __init__(self, domains: Domains, spectra: Sequence[Spectrum], dtype: torch.dtype) -> None:
        self.bases = [spectrum.basis.to(dtype) for spectrum in spectra]
        self.rows = []
        for spectrum, members in zip(spectra, served(spectra, domains), strict=True):
            basis = spectrum.basis
            for e in members:
                rotated = basis.new_empty(domains.sizes[e], basis.shape[1], dtype=dtype)
                start = 0
                for block in domains.blocks(e, basis.dtype):
                    rotated[start : start + len(block)] = product(block, basis)
                    start += len(block)
                self.rows.append(rotated)


class WhitenedOperator:
    """B' W_e x, with each head's own shrinkage."""

    def __init__(self, data: RotatedRows, whiteners: Whiteners) -> None:
        self.rows, self.whiteners = data.rows, whiteners
        self.domain_sizes = [len(rows) for rows in data.rows]
        self.penalised = torch.ones_like(data.bases[0][:, 0])
        gains = [gain.to(self.penalised) for gain in whiteners.gains]
        self.groups = list(zip(data.bases, gains, whiteners.members, strict=True))
        _, lengths, directions = torch.linalg.svd(whiteners.means, full_matrices=False)
        self.directions = directions.to(self.penalised)
        self.mean_energy = lengths**2 / len(data.rows)

    def forward(self, weights: Tensor, heads: Tensor) -> list[Tensor]:
        logits = []
        for basis, gains, members in self.groups:
            rotated = product(weights, basis).mul_(gains[heads, None, :])
            logits += [product(rotated, self.rows[e].T) for e in members]
        return logits

    def backward(self, gradients: Sequence[Tensor], heads: Tensor) -> Tensor:
        total = self.penalised.new_zeros(*gradients[0].shape[:2], len(self.penalised))
        for basis, gains, members in self.groups:
            rotated = reduce(Tensor.add_, (product(gradients[e], self.rows[e]) for e in members))
            total += product(rotated.mul_(gains[heads, None, :]), basis.T)
        return total

    def constrain(self, weights: Tensor, heads: Tensor) -> Tensor:
        return self.whiteners.constrain(weights, heads)

    def inverse_hessian(self, point: Point) -> InverseHessian:
        # Whitening evens out everything but the domain means, which the penalty makes stiff.
        heads, n_classes = point.heads, point.contrasts.shape[1]
        curvature = point.value.clamp(1e-8, 1) / n_classes
        soft = (curvature * self.whiteners.bulk[heads] + point.l2)[:, None]
        at_mean = curvature + self.whiteners.penalties[heads] / n_classes
        stiff = at_mean[:, None] * self.mean_energy[heads]
        return Damping(self.directions[heads], (stiff / (soft + stiff)).nan_to_num(0.0))


class CentredOperator:
    """B' (x - centre) + b, with b as the last column. Centring uncouples b from B."""

    def __init__(self, domains: Domains, dtype: torch.dtype) -> None:
        self.domain_sizes = domains.sizes
        self.centre = domains.means.mean(0).to(dtype)
        self.rows = []
        for e, size in enumerate(domains.sizes):
            centred, start = self.centre.new_empty(size, domains.n_features), 0
            for block in domains.blocks(e, dtype, small=True):
                torch.sub(block, self.centre, out=centred[start : start + len(block)])
                start += len(block)
            self.rows.append(centred)
        self.penalised = torch.cat([torch.ones_like(self.centre), self.centre.new_zeros(1)])
        self.leading = LeadingParts(self.rows, *self._principal_components(domains))

    def _principal_components(self, domains: Domains) -> tuple[Tensor, Tensor]:
        """Estimate the few directions that hold most variance, from a sample of the rows."""
        each = max(_PRECONDITIONER_ROWS // len(self.rows), 1)
        strides = [max(len(rows) // each, 1) for rows in self.rows]
        sample = torch.cat([rows[::step] for rows, step in zip(self.rows, strides, strict=True)])
        parts = zip(domains.shares, domains.totals, strides, strict=True)
        weights = torch.cat([shares[::step] * total for shares, total, step in parts])
        sample *= (weights / weights.sum()).sqrt().to(sample)[:, None]
        if not sample.square().sum().isfinite():
            raise ValueError("X is so large that its variance overflows. Scale the features down.")
        # A block of this rank costs about as much as a class's weights do.
        rank = min(max(math.isqrt(2 * sample.shape[1]), _LEAST_RANK), *sample.shape)
        # A generator of our own leaves the caller's random stream alone.
        seeded = torch.Generator().manual_seed(0)
        basis = torch.randn(sample.shape[1], rank, generator=seeded, device="cpu").to(sample)
        for _ in range(2):
            basis = torch.linalg.qr(product(product(basis.T, sample.T), sample).T).Q
        _, lengths, turn = torch.linalg.svd(product(sample, basis), full_matrices=False)
        variances = lengths.double() ** 2
        return turn @ basis.T, variances.clamp(min=max(1e-8 * float(variances[0]), 1e-30))

    def forward(self, weights: Tensor, heads: Tensor) -> list[Tensor]:
        slopes = weights[:, :, :-1].contiguous()
        return [product(slopes, rows.T).add_(weights[:, :, -1:]) for rows in self.rows]

    def backward(self, gradients: Sequence[Tensor], heads: Tensor) -> Tensor:
        total = self.centre.new_zeros(*gradients[0].shape[:2], len(self.penalised))
        for gradient, rows in zip(gradients, self.rows, strict=True):
            total[:, :, :-1] += product(gradient, rows)
            total[:, :, -1] += gradient.sum(2)
        return total

    def constrain(self, weights: Tensor, heads: Tensor) -> Tensor:
        return weights

    def inverse_hessian(self, point: Point) -> InverseHessian:
        return ClassBlocks(self.leading, point)


class ExactOperator:
    """B' W_e x if given whiteners, and B' (x - centre) + b if given a centre."""

    def __init__(self, domains: Domains, given: Whiteners | Tensor) -> None:
        self.domains, self.domain_sizes = domains, domains.sizes
        self.whiteners = given if isinstance(given, Whiteners) else None
        self.centre = None if isinstance(given, Whiteners) else given.double()
        self.penalised = domains.means.new_ones(domains.n_features + (self.centre is not None))
        self.penalised[domains.n_features :] = 0
        self._members = self.whiteners.members if self.whiteners else [range(len(domains))]
        self._held: list[Tensor] = []

    def held(self) -> "ExactOperator":
        """Keep the rows on the device from now on. One pass does not pay for that memory."""
        self._held = self._held or [
            torch.cat(list(self._rows(e))) for e in range(len(self.domains))
        ]
        return self

    def _rows(self, e: int) -> Iterator[Tensor]:
        if self._held:
            yield self._held[e]
            return
        for block in self.domains.blocks(e, torch.float64, small=True):
            yield block if self.centre is None else block.sub_(self.centre)

    def _whiten(self, at: int, vectors: Tensor, heads: Tensor) -> Tensor:
        return self.whiteners.apply(at, vectors, heads) if self.whiteners else vectors

    def forward(self, weights: Tensor, heads: Tensor) -> list[Tensor]:
        logits, width = [], self.domains.n_features
        for at, members in enumerate(self._members):
            slopes = self._whiten(at, weights[:, :, :width].contiguous(), heads)
            logits += [torch.cat([slopes @ rows.T for rows in self._rows(e)], 2) for e in members]
        return logits if self.centre is None else [z.add_(weights[:, :, -1:]) for z in logits]

    def backward(self, gradients: Sequence[Tensor], heads: Tensor) -> Tensor:
        total = self.penalised.new_zeros(*gradients[0].shape[:2], self.domains.n_features)
        for at, members in enumerate(self._members):
            raw = torch.zeros_like(total).flatten(0, 1)
            for e in members:
                flat, start = gradients[e].flatten(0, 1), 0
                for rows in self._rows(e):
                    raw.addmm_(flat[:, start : start + len(rows)], rows)
                    start += len(rows)
            total += self._whiten(at, raw.view_as(total), heads)
        if self.centre is None:
            return total
        return torch.cat([total, torch.stack([g.sum(2) for g in gradients]).sum(0)[..., None]], 2)

    def constrain(self, weights: Tensor, heads: Tensor) -> Tensor:
        return self.whiteners.constrain(weights, heads) if self.whiteners else weights

    def scaled_rows(self, weights: Sequence[Tensor], head: Tensor) -> Iterator[Tensor]:
        """Yield the rows as one head's weights meet them, each times the root of its weight."""
        for at, members in enumerate(self._members):
            for e in members:
                for rows, scales in zip(
                    self._held[e].split(4_096), weights[e].sqrt().split(4_096), strict=True
                ):
                    scaled = self._whiten(at, rows[None], head)[0] * scales[:, None]
                    yield scaled if self.centre is None else torch.cat([scaled, scales[:, None]], 1)
