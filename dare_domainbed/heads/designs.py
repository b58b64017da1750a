"""The linear maps from heads' weights to their logits, and what is known of their curvature.

Weights are (heads, outputs, width), and are stacked so that all heads share one wide matrix
product per domain. A single head of a few classes would be bound by memory traffic instead.
"""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from dare_domainbed.heads.inputs import Domains
from dare_domainbed.heads.products import product
from dare_domainbed.heads.whitening import Shrinkage, Spectrum

_PRECONDITIONER_RANK = 48
_PRECONDITIONER_ROWS = 1_024


class Design(Protocol):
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

    def precondition(self, vectors: Tensor, heads: Tensor, curvature: Tensor, l2: Tensor) -> Tensor:
        """Apply a guess at the inverse Hessian, up to a factor per head.

        `curvature` (heads,) is the loss's typical second derivative in one logit.
        """


def _damp(vectors: Tensor, directions: Tensor, kept: Tensor) -> Tensor:
    """Scale the parts of `vectors` along orthonormal `directions` (..., r, d) by `kept` (h, r)."""
    along = vectors @ directions.mT
    return vectors - (along * (1 - kept).to(vectors.dtype)[:, None, :]) @ directions


def mean_directions(whitened_means: Tensor, row_norm: Tensor) -> tuple[Tensor, Tensor]:
    """Give orthonormal directions that span (..., domains, d) means, and their lengths.

    A length that is rounding noise beside `row_norm` counts as zero: centred data must not have
    a random direction taken from it.
    """
    _, lengths, directions = torch.linalg.svd(whitened_means.double(), full_matrices=False)
    return directions, lengths * (lengths > 1e-6 * row_norm[..., None])


def check_room(lengths: Tensor, n_features: int) -> None:
    if (lengths.count_nonzero(-1) >= n_features).any():
        raise ValueError(
            f"The domain means span all {n_features} feature(s), so the exact constraint leaves "
            "only a constant prediction. Use a finite penalty."
        )


class RotatedRows:
    """Each domain's rows in its own eigenbasis, where any whitener is diagonal."""

    def __init__(self, domains: Domains, spectra: Sequence[Spectrum]) -> None:
        self.spectra = spectra
        self.bases = [spectrum.basis.to(domains.dtype) for spectrum in spectra]
        self.rows = []
        for e, basis in enumerate(self.bases):
            rotated, start = basis.new_empty(domains.sizes[e], basis.shape[1]), 0
            for block in domains.blocks(e, spectra[e].basis.dtype):
                rotated[start : start + len(block)] = product(block, spectra[e].basis)
                start += len(block)
            self.rows.append(rotated)
        self.means = [rows.mean(0) for rows in self.rows]


class WhitenedDesign:
    """B' W_e x, with each head's own shrinkage. An infinite penalty is the exact constraint."""

    def __init__(self, data: RotatedRows, shrinkages: Sequence[Shrinkage], penalties: Tensor):
        self.data = data
        self.domain_sizes = [len(rows) for rows in data.rows]
        self.penalised = torch.ones_like(data.bases[0][:, 0])
        self.gains = [
            torch.stack([spectrum.gains(s) for s in shrinkages]).to(self.penalised)
            for spectrum in data.spectra
        ]
        means = torch.stack(
            [(g * m) @ b.T for g, m, b in zip(self.gains, data.means, data.bases, strict=True)], 1
        )
        variances = [g**2 * s.variances for g, s in zip(self.gains, data.spectra, strict=True)]
        spread = torch.stack([v.sum(1) for v in variances]).mean(0)
        self.bulk = torch.stack([v[:, -_PRECONDITIONER_RANK:].mean(1) for v in variances]).mean(0)
        directions, lengths = mean_directions(
            means, (spread + means.square().sum(2).mean(1)).sqrt()
        )
        self.directions = directions.to(self.penalised)
        self.mean_energy = lengths**2 / len(data.rows)
        exact = penalties.isinf()
        check_room(lengths[exact], len(self.penalised))
        self.forbidden = exact[:, None] & (lengths > 0)
        self.penalties = penalties.masked_fill(exact, 0)

    def forward(self, weights: Tensor, heads: Tensor) -> list[Tensor]:
        return [
            product(product(weights, basis).mul_(gains[heads, None, :]), rows.T)
            for rows, basis, gains in zip(self.data.rows, self.data.bases, self.gains, strict=True)
        ]

    def backward(self, gradients: Sequence[Tensor], heads: Tensor) -> Tensor:
        parts = zip(gradients, self.data.rows, self.data.bases, self.gains, strict=True)
        total = self.penalised.new_zeros(*gradients[0].shape[:2], len(self.penalised))
        for gradient, rows, basis, gains in parts:
            total += product(product(gradient, rows).mul_(gains[heads, None, :]), basis.T)
        return total

    def constrain(self, weights: Tensor, heads: Tensor) -> Tensor:
        if not self.forbidden.any():
            return weights
        return _damp(weights, self.directions[heads], (~self.forbidden[heads]).double())

    def precondition(self, vectors: Tensor, heads: Tensor, curvature: Tensor, l2: Tensor) -> Tensor:
        # Whitening evens out everything but the domain means, which the penalty makes stiff.
        soft = (curvature * self.bulk[heads] + l2)[:, None]
        at_mean = curvature + self.penalties[heads] / (vectors.shape[1] + 1)
        stiff = at_mean[:, None] * self.mean_energy[heads]
        return _damp(vectors, self.directions[heads], (soft / (soft + stiff)).nan_to_num(1.0))


class CentredDesign:
    """B' (x - centre) + b, with b as the last column. Centring uncouples b from B."""

    def __init__(self, domains: Domains) -> None:
        self.domain_sizes = domains.sizes
        self.centre = domains.means.mean(0).to(domains.dtype)
        self.rows = []
        for e, size in enumerate(domains.sizes):
            centred, start = self.centre.new_empty(size, domains.n_features), 0
            for block in domains.blocks(e):
                torch.sub(block, self.centre, out=centred[start : start + len(block)])
                start += len(block)
            self.rows.append(centred)
        self.penalised = torch.cat([torch.ones_like(self.centre), self.centre.new_zeros(1)])
        self.directions, self.variances = self._principal_components()

    def _principal_components(self) -> tuple[Tensor, Tensor]:
        """Estimate the few directions that hold most variance, from a sample of the rows."""
        share = max(_PRECONDITIONER_ROWS // len(self.rows), 1)
        sample = torch.cat([rows[:: max(len(rows) // share, 1)] for rows in self.rows])
        if not sample.square().sum().isfinite():
            raise ValueError("X is so large that its variance overflows. Scale the features down.")
        rank = min(_PRECONDITIONER_RANK, *sample.shape)
        # A generator of our own leaves the caller's random stream alone.
        seeded = torch.Generator().manual_seed(0)
        basis = torch.randn(sample.shape[1], rank, generator=seeded).to(sample)
        for _ in range(2):
            basis = torch.linalg.qr(product(product(basis.T, sample.T), sample).T).Q
        _, lengths, turn = torch.linalg.svd(product(sample, basis), full_matrices=False)
        variances = lengths.double() ** 2 / len(sample)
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

    def precondition(self, vectors: Tensor, heads: Tensor, curvature: Tensor, l2: Tensor) -> Tensor:
        along = curvature[:, None] * self.variances + l2[:, None]
        soft = along[:, -1:]
        slopes = _damp(vectors[:, :, :-1], self.directions, (soft / along).clamp(min=1e-5))
        intercepts = vectors[:, :, -1:] * (soft / curvature[:, None]).to(vectors.dtype)[:, :, None]
        return torch.cat([slopes, intercepts], 2)
