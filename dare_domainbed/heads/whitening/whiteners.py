"""The training domains' whiteners for a batch of heads, and the constraint on their means."""

from collections.abc import Sequence

import torch
from torch import Tensor

from dare_domainbed.heads.linalg import product
from dare_domainbed.heads.validation import Domains
from dare_domainbed.heads.whitening.covariance import Shrinkage, Spectrum

_BULK_RANK = 48


def _forbidden(means: Tensor, deviations: Tensor) -> Tensor:
    """Give orthonormal rows that span the (domains, d) `means`, less their rounding noise.

    Centred data must not have a random direction taken from it. Noise is judged column by
    column, or one in large units would hide the means of the others.
    """
    noise = 1e-6 * deviations + 1e-14 * (means.norm() + deviations.norm()) + 1e-150
    mixes, lengths, _ = torch.linalg.svd(means / noise, full_matrices=False)
    real = mixes[:, lengths > len(noise) ** 0.5]
    if real.shape[1] >= len(noise):
        raise ValueError(
            f"The domain means span all {len(noise)} feature(s), so the exact constraint leaves "
            "only a constant prediction. Use a finite penalty."
        )
    return torch.linalg.qr(means.T @ real).Q.T


class Whiteners:
    """Each head's W_e, in float64. An infinite penalty is the exact constraint."""

    def __init__(
        self,
        domains: Domains,
        spectra: Sequence[Spectrum],
        shrinkages: Sequence[Shrinkage],
        penalties: Tensor,
    ) -> None:
        self.spectra, every = spectra, range(len(domains))
        self.members = [every] if len(spectra) == 1 else [every[e : e + 1] for e in every]
        """The domains of each spectrum. There is one spectrum for all, or one for each."""
        self.gains = [torch.stack([one.gains(s) for s in shrinkages]).double() for one in spectra]
        means = [
            self.apply(at, domains.means[None, members.start : members.stop], slice(None))
            for at, members in enumerate(self.members)
        ]
        self.means = torch.cat(means, 1)  # (heads, domains, d)
        variances = [g**2 * one.variances for g, one in zip(self.gains, spectra, strict=True)]
        bulk = torch.stack([v[:, -_BULK_RANK:].sum(1) for v in variances]).mean(0)
        self.bulk = bulk / min(_BULK_RANK, domains.n_features)
        exact = penalties.isinf()
        self.penalties = penalties.masked_fill(exact, 0)
        self.forbidden: Tensor | None = None
        """(heads, domains, d): orthonormal rows that weights must avoid, then rows of zeros."""
        if exact.any():
            self.forbidden = torch.zeros_like(self.means)
            pairs = zip(variances, spectra, strict=True)
            by_column = torch.stack([v @ one.basis.double().square().T for v, one in pairs]).mean(0)
            for head in exact.nonzero()[:, 0].tolist():
                rows = _forbidden(self.means[head], by_column[head].sqrt())
                self.forbidden[head, : len(rows)] = rows

    def apply(self, at: int, vectors: Tensor, heads: Tensor | slice) -> Tensor:
        """Multiply (heads, m, d) `vectors` by the W of spectrum `at`, within its basis."""
        basis = self.spectra[at].basis
        basis = basis.to(torch.promote_types(basis.dtype, vectors.dtype))
        inside = product(vectors.to(basis), basis) * self.gains[at][heads, None, :].to(basis)
        return product(inside, basis.T).to(vectors)

    def forbidden_rows(self, head: int) -> Tensor:
        rows = self.means[head, :0] if self.forbidden is None else self.forbidden[head]
        return rows[rows.any(1)]

    def constrain(self, weights: Tensor, heads: Tensor) -> Tensor:
        if self.forbidden is None:
            return weights
        directions = self.forbidden[heads].to(weights.dtype)
        return weights - weights @ directions.mT @ directions
