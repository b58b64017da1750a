"""The training domains' whiteners for a batch of heads, and the constraint on their means."""

from collections.abc import Sequence

import torch
from torch import Tensor

from dare_domainbed.heads.linalg import product
from dare_domainbed.heads.validation import Domains
from dare_domainbed.heads.whitening.covariance import Shrinkage, Spectrum

# The preconditioner takes the mean of so many of the largest whitened variances as typical.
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
        """Work out, for one shrinkage and penalty of each head, what whitening does to the data."""
        self.spectra = spectra
        self.members = [range(len(domains))]
        """The domains of each spectrum. There is one spectrum for all, or one for each."""
        if len(spectra) > 1:
            self.members = [range(domain, domain + 1) for domain in range(len(domains))]
        self.gains: list[Tensor] = []
        """For each spectrum, the (heads, rank) eigenvalues of W."""
        means = []
        variances = []
        for place, (spectrum, members) in enumerate(zip(spectra, self.members, strict=True)):
            gains = torch.stack([spectrum.gains(shrinkage) for shrinkage in shrinkages]).double()
            self.gains.append(gains)
            raw_means = domains.means[None, members.start : members.stop]
            means.append(self.apply(place, raw_means, slice(None)))
            variances.append(gains**2 * spectrum.variances)
        self.means = torch.cat(means, 1)
        """The whitened means of the domains, as (heads, domains, d)."""
        largest = torch.stack([whitened[:, -_BULK_RANK:].sum(1) for whitened in variances])
        self.bulk = largest.mean(0) / min(_BULK_RANK, domains.n_features)
        """Each head's typical variance of the whitened features."""
        is_exact = penalties.isinf()
        self.penalties = penalties.masked_fill(is_exact, 0)
        self.forbidden = self._forbidden_of(is_exact, variances) if is_exact.any() else None
        """(heads, domains, d): orthonormal rows that weights must avoid, then rows of zeros."""

    def _forbidden_of(self, is_exact: Tensor, variances: Sequence[Tensor]) -> Tensor:
        """Give the directions that the exact constraint forbids, with zeros for the other heads."""
        by_column = []
        for whitened, spectrum in zip(variances, self.spectra, strict=True):
            by_column.append(whitened @ spectrum.basis.double().square().T)
        deviations = torch.stack(by_column).mean(0).sqrt()
        forbidden = torch.zeros_like(self.means)
        for head in is_exact.nonzero()[:, 0].tolist():
            rows = _forbidden(self.means[head], deviations[head])
            forbidden[head, : len(rows)] = rows
        return forbidden

    def apply(self, spectrum: int, vectors: Tensor, heads: Tensor | slice) -> Tensor:
        """Multiply (heads, m, d) `vectors` by the W of one spectrum, within its basis."""
        basis = self.spectra[spectrum].basis
        basis = basis.to(torch.promote_types(basis.dtype, vectors.dtype))
        gains = self.gains[spectrum][heads, None, :].to(basis)
        return product(product(vectors.to(basis), basis) * gains, basis.T).to(vectors)

    def forbidden_rows(self, head: int) -> Tensor:
        """Give the orthonormal rows that one head's weights must avoid. There may be none."""
        rows = self.means[head, :0] if self.forbidden is None else self.forbidden[head]
        return rows[rows.any(1)]

    def constrain(self, weights: Tensor, heads: Tensor) -> Tensor:
        """Take the forbidden directions out of the weights of `heads`."""
        if self.forbidden is None:
            return weights
        directions = self.forbidden[heads].to(weights.dtype)
        return weights - weights @ directions.mT @ directions
