"""Cheap guesses at the inverse Hessians of a batch of heads."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from dare_domainbed.heads.linalg import product
from dare_domainbed.heads.solver.losses import CrossEntropy
from dare_domainbed.heads.solver.operators import Operator
from dare_domainbed.heads.whitening.whiteners import Whiteners

# The rows that make up a class's block, and all blocks together.
_FEWEST_ROWS = 128
_MOST_ROWS = 2_048
_FEWEST_IN_ALL = 4_096
# The rows that carry the curvature are longer than most in the directions that are left over.
_STIFFER_REST = 2
# Those directions get at least this share of the largest curvature.
_SOFTEST = 1e-5
# The leading directions are estimated from a sample.
_SAMPLED_ROWS = 1_024
_LEAST_RANK = 24


@dataclass(frozen=True)
class Iterate:
    """Where a batch of heads stands."""

    heads: Tensor
    l2: Tensor
    value: Tensor
    logits: Sequence[Tensor]
    loss: CrossEntropy
    contrasts: Tensor


class InverseHessian(Protocol):
    """A guess at each head's inverse Hessian, up to a factor."""

    def __call__(self, vectors: Tensor) -> Tensor: ...

    def keep(self, kept: Tensor) -> None:
        """Forget every head but those at these places."""


@dataclass
class Damping:
    """Takes off `shares` (heads, r) of the parts along orthonormal `directions` (heads, r, d)."""

    directions: Tensor
    shares: Tensor

    def __call__(self, vectors: Tensor) -> Tensor:
        directions = self.directions.to(vectors)
        shares = self.shares.to(vectors)
        return vectors - (vectors @ directions.mT * shares[:, None, :]) @ directions

    def keep(self, kept: Tensor) -> None:
        self.directions = self.directions[kept]
        self.shares = self.shares[kept]


class WhitenedMeans:
    """DARE's preconditioner. Whitening evens out all directions but those of the domains' means."""

    def __init__(self, whiteners: Whiteners) -> None:
        self._whiteners = whiteners
        _, lengths, self._directions = torch.linalg.svd(whiteners.means, full_matrices=False)
        self._energies = lengths**2 / whiteners.means.shape[1]

    def inverse_hessian(self, point: Iterate) -> InverseHessian:
        """Damp the directions of the means, by how much stiffer the penalty makes them."""
        heads = point.heads
        n_classes = point.contrasts.shape[1]
        curvature = point.value.clamp(1e-8, 1) / n_classes
        soft = (curvature * self._whiteners.bulk[heads] + point.l2)[:, None]
        at_mean = curvature + self._whiteners.penalties[heads] / n_classes
        stiff = at_mean[:, None] * self._energies[heads]
        directions = self._directions[heads].to(point.contrasts)
        return Damping(directions, (stiff / (soft + stiff)).nan_to_num(0.0))


def _weighted_sample(operator: Operator) -> Tensor:
    """Give evenly spaced rows of each domain, whose Gram matrix estimates the covariance."""
    domains = operator.domains
    per_domain = max(_SAMPLED_ROWS // len(domains), 1)
    chosen = np.concatenate([rows[:: max(len(rows) // per_domain, 1)] for rows in domains.rows])
    weights = torch.from_numpy(domains.weights[chosen])
    assert operator.centre is not None
    sample = torch.from_numpy(domains.X[chosen]).to(operator.penalised) - operator.centre
    sample *= (weights / weights.sum()).sqrt().to(sample)[:, None]
    if not sample.square().sum().isfinite():
        raise ValueError("X is so large that its variance overflows. Scale the features down.")
    return sample


def _principal_components(sample: Tensor) -> tuple[Tensor, Tensor]:
    """Estimate the few directions that hold most variance, and those variances."""
    # A block of this rank costs about as much as a class's weights do.
    rank = min(max(math.isqrt(2 * sample.shape[1]), _LEAST_RANK), *sample.shape)
    # A generator of our own leaves the caller's random stream alone.
    seeded = torch.Generator().manual_seed(0)
    basis = torch.randn(sample.shape[1], rank, generator=seeded, device="cpu").to(sample)
    for _ in range(2):
        basis = torch.linalg.qr(product(product(basis.T, sample.T), sample).T).Q
    _, lengths, rotation = torch.linalg.svd(product(sample, basis), full_matrices=False)
    variances = lengths.double() ** 2
    return rotation @ basis.T, variances.clamp(min=max(1e-8 * float(variances[0]), 1e-30))


class LeadingParts:
    """A probe's rows in their leading `directions` (rank, width), in units of their deviations."""

    def __init__(self, operator: Operator) -> None:
        self.directions, variances = _principal_components(_weighted_sample(operator))
        parts = []
        for domain in range(len(operator.domains)):
            for block in operator.rows(domain):
                parts.append(product(block, self.directions.T))
        along = torch.cat(parts)
        # The last column is the intercept's.
        self.rows = pad(along * variances.rsqrt().to(along), (0, 1), value=1)
        self.variances = pad(variances, (0, 1), value=1)

    def inverse_hessian(self, point: Iterate) -> InverseHessian:
        return ClassBlocks(self, point)


class ClassBlocks:
    """A probe's Hessian as one block for each class, in the features' leading directions.

    Near the minimum, a class's curvature comes from the few rows near its boundary, so no one
    matrix serves all classes.
    """

    def __init__(self, parts: LeadingParts, point: Iterate) -> None:
        """Build and factor one block for each head and class, from its most curved rows."""
        curvatures = point.loss.curvatures(point.logits)  # (heads, classes, rows)
        variances = parts.variances
        self._directions = parts.directions.to(curvatures)
        self._contrasts = point.contrasts
        _, n_classes, n_rows = curvatures.shape
        wanted = max(2 * n_rows, _FEWEST_IN_ALL) // n_classes
        count = min(max(wanted, _FEWEST_ROWS), _MOST_ROWS, n_rows)
        weights, chosen = curvatures.topk(count, sorted=False)
        total = curvatures.sum(2, True).double().clamp(min=1e-12)
        l2 = point.l2[:, None, None]
        # The other rows are taken to spread as all rows do.
        others = (total - weights.sum(2, True)).maximum(total / 100)
        ridge = pad(l2 / variances[:-1], (0, 1))
        # Each block is scaled to a diagonal near 1, so that float32 can invert it.
        units = (total + ridge).rsqrt()
        # `rows` is (heads, classes, count, directions), and a block is square in the directions.
        rows = parts.rows[chosen].to(weights).mul_(weights.sqrt()[..., None])
        blocks = (rows.mT @ rows).mul_(units[..., None].to(rows)).mul_(units[:, :, None].to(rows))
        blocks.diagonal(dim1=2, dim2=3).add_(((others + ridge) * units**2).to(rows))
        scales = (units * variances.rsqrt()).to(rows).diag_embed()
        lower = torch.linalg.cholesky_ex(blocks).L
        self._halves = torch.linalg.solve_triangular(lower, scales, upper=False).contiguous()
        typical = total.mean(1, True)
        rest = _STIFFER_REST * typical * variances[-2] + l2
        self._rest = rest.maximum(_SOFTEST * typical * variances[0]).to(rows)

    def keep(self, kept: Tensor) -> None:
        self._halves = self._halves[kept]
        self._rest = self._rest[kept]

    def __call__(self, vectors: Tensor) -> Tensor:
        """Solve with each class's block in the leading directions, and scale the others."""
        vectors = self._contrasts.T @ vectors
        along = vectors[:, :, :-1] @ self._directions.T
        leading = torch.cat([along, vectors[:, :, -1:]], 2)
        halfway = (self._halves * leading[:, :, None]).sum(3)
        leading = (halfway[:, :, None] @ self._halves)[:, :, 0]
        vectors /= self._rest
        vectors[:, :, :-1] += (leading[:, :, :-1] - along / self._rest) @ self._directions
        vectors[:, :, -1] = leading[:, :, -1]
        return self._contrasts @ vectors
