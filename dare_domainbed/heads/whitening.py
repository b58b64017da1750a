"""Whiteners, W = ((1 - shrinkage) S + shrinkage T)^(-1/2), kept as eigendecompositions of S.

One decomposition serves every shrinkage, and W itself is never formed.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from dare_domainbed.heads.inputs import Domains, check_choice, check_number
from dare_domainbed.heads.products import product

# Beyond this ratio of largest to smallest shrunk variance, float32 gets W wrong in the 3rd digit.
_FLOAT32_CONDITION = 1e4
_SINGULAR_CONDITION = 1e13
# With fewer rows than this share of the features, a QR and a smaller eigh beat the full eigh.
_THIN = 0.75


@dataclass(frozen=True)
class Shrinkage:
    """How far a covariance is pulled, and to what."""

    amount: float
    target: str

    def check(self) -> None:
        check_number("shrinkage", self.amount, 0, 1)
        check_choice("shrinkage_target", self.target, ["identity", "mean_variance"])


@dataclass(frozen=True)
class Spectrum:
    """S = basis @ diag(variances) @ basis.T.

    `basis` (d, r) is orthonormal and spans every row that S came from, uncentred. `variances`
    (r,) ascend. Outside the basis the variance is zero.
    """

    basis: Tensor
    variances: Tensor

    def _floor(self, shrinkage: Shrinkage) -> float:
        mean_variance = float(self.variances.sum()) / len(self.basis)
        return shrinkage.amount * (1.0 if shrinkage.target == "identity" else mean_variance)

    def _shrunk(self, shrinkage: Shrinkage) -> Tensor:
        return (1 - shrinkage.amount) * self.variances + self._floor(shrinkage)

    def condition(self, shrinkage: Shrinkage) -> float:
        shrunk = self._shrunk(shrinkage)
        return float(shrunk[-1] / shrunk[0]) if shrunk[0] > 0 else torch.inf

    def gains(self, shrinkage: Shrinkage) -> Tensor:
        """The eigenvalues of W along the basis, (r,)."""
        return self._shrunk(shrinkage).rsqrt()

    def whiten(self, vectors: Tensor, shrinkage: Shrinkage) -> Tensor:
        """Multiply each row of `vectors` (m, d) by W."""
        n_features, rank = self.basis.shape
        outside = self._floor(shrinkage) ** -0.5 if rank < n_features else 0.0
        inside = product(vectors.to(self.basis), self.basis) * (self.gains(shrinkage) - outside)
        return product(inside, self.basis.T).to(vectors) + outside * vectors


def _decompose(
    domains: Domains, members: Sequence[int], centres: Tensor, dtype: torch.dtype
) -> Spectrum:
    """Decompose the mean, over `members`, of each domain's scatter about its centre."""
    width = domains.n_features
    span = None
    if sum(domains.sizes[e] for e in members) < _THIN * width:
        rows = torch.cat([block for e in members for block in domains.blocks(e, dtype)])
        span = torch.linalg.qr(rows.T).Q
        width = span.shape[1]
    covariance = torch.zeros(width, width, dtype=dtype, device=domains.device)
    for e, centre in zip(members, centres.to(dtype), strict=True):
        for block in domains.blocks(e, dtype):
            centred = block.sub_(centre) if span is None else product(block.sub_(centre), span)
            weight = 1 / (domains.sizes[e] * len(members))
            covariance.add_(product(centred.T, centred), alpha=weight)
    if not covariance.isfinite().all():
        raise ValueError("X is so large that its covariance overflows. Scale the features down.")
    variances, basis = torch.linalg.eigh(covariance)
    return Spectrum(basis if span is None else product(span, basis), variances.clamp_(min=0))


class Spectra:
    """The decompositions that heads on one training set need, each computed once."""

    def __init__(self, domains: Domains) -> None:
        self.domains = domains
        self._known: dict[tuple[str, torch.dtype], Spectrum] = {}

    def of_domain(self, e: int, shrinkages: Sequence[Shrinkage]) -> Spectrum:
        name = f"domain {self.domains.names[e]!r}" if len(self.domains) > 1 else "X"
        return self._get(name, [e], self.domains.means[e : e + 1], shrinkages)

    def mean_covariance(self, shrinkages: Sequence[Shrinkage]) -> Spectrum:
        every = range(len(self.domains))
        return self._get("the mean domain", every, self.domains.means, shrinkages)

    def pooled(self, shrinkages: Sequence[Shrinkage]) -> Spectrum:
        """The covariance of all rows about one mean, with domains weighing equally."""
        centres = self.domains.means.mean(0).expand_as(self.domains.means)
        return self._get("the pooled domains", range(len(self.domains)), centres, shrinkages)

    def _get(
        self, name: str, members: Sequence[int], centres: Tensor, shrinkages: Sequence[Shrinkage]
    ) -> Spectrum:
        for dtype in (self.domains.dtype, torch.float64):
            if (name, dtype) not in self._known:
                self._known[name, dtype] = _decompose(self.domains, members, centres, dtype)
            spectrum = self._known[name, dtype]
            worst = max(shrinkages, key=spectrum.condition)
            limit = _SINGULAR_CONDITION if dtype == torch.float64 else _FLOAT32_CONDITION
            if spectrum.condition(worst) < limit:
                return spectrum
        raise ValueError(
            f"The covariance of {name} is singular at shrinkage={worst.amount:g}: it has constant "
            "or collinear features, or fewer rows than features. Raise shrinkage, or scale the "
            "features down."
        )
