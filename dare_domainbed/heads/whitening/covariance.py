"""Whiteners, W = ((1 - shrinkage) S + shrinkage T)^(-1/2), kept as eigendecompositions of S.

One decomposition serves every shrinkage, and W itself is never formed.
"""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import reduce

import torch
from torch import Tensor

from dare_domainbed.heads.linalg import (
    dependable,
    graded_svd,
    independent,
    lower_gram,
    product,
    triangular_root,
)
from dare_domainbed.heads.validation import Domains, check_choice, check_number

# With fewer rows than this share of the features, a QR and a smaller eigh beat the full eigh.
_THIN = 0.75


class _Method(Enum):
    """A way to decompose, and the condition number up to which it gets W right."""

    EIGH_32 = 1e4
    EIGH_64 = 1e10
    SVD_OF_ROWS = 1e22


@dataclass(frozen=True)
class Shrinkage:
    """How far a covariance is pulled, and to what."""

    amount: float
    target: str

    def check(self) -> None:
        """Refuse an amount or a target that is not allowed."""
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
    regular: bool = False
    """Whether S is known to be invertible, with every variance accurate however small."""

    def _floor(self, shrinkage: Shrinkage) -> float:
        """Give the variance that the shrinkage adds in every direction."""
        if shrinkage.target == "identity":
            return shrinkage.amount
        mean_variance = float(self.variances.sum()) / len(self.basis)
        return shrinkage.amount * mean_variance

    def _shrunk(self, shrinkage: Shrinkage) -> Tensor:
        return (1 - shrinkage.amount) * self.variances + self._floor(shrinkage)

    def condition(self, shrinkage: Shrinkage, offset: float = 0.0) -> float:
        """Give the ratio of the largest shrunk variance, plus `offset`, to the least."""
        shrunk = self._shrunk(shrinkage)
        return (float(shrunk[-1]) + offset) / float(shrunk[0]) if shrunk[0] > 0 else torch.inf

    def gains(self, shrinkage: Shrinkage) -> Tensor:
        """Give the eigenvalues of W along the basis, (r,)."""
        return self._shrunk(shrinkage).rsqrt()

    def whiten(self, vectors: Tensor, shrinkage: Shrinkage) -> Tensor:
        """Multiply each row of `vectors` (m, d) by W."""
        n_features, rank = self.basis.shape
        outside = self._floor(shrinkage) ** -0.5 if rank < n_features else 0.0
        rows = vectors.to(self.basis)
        inside = product(rows, self.basis) * (self.gains(shrinkage) - outside)
        return (product(inside, self.basis.T) + outside * rows).to(vectors)


def _span_of_few_rows(
    domains: Domains, members: Sequence[int], dtype: torch.dtype
) -> Tensor | None:
    """Give an orthonormal basis of the rows, or None if they are too many for that to pay."""
    if sum(domains.sizes[domain] for domain in members) >= _THIN * domains.n_features:
        return None
    blocks: list[Tensor] = []
    for domain in members:
        blocks.extend(domains.blocks(domain, dtype))
    return torch.linalg.qr(torch.cat(blocks).T).Q


def _eigh_of_gram(blocks: Iterator[Tensor]) -> tuple[Tensor, Tensor]:
    """Give the eigenvalues and eigenvectors of the Gram matrix of the blocks' rows together."""
    lower = reduce(Tensor.add_, map(lower_gram, blocks))
    if not lower.isfinite().all():
        raise ValueError("X is so large that its covariance overflows. Scale the features down.")
    variances, basis = torch.linalg.eigh(lower)
    if not (variances.isfinite().all() and basis.isfinite().all()):
        raise torch.linalg.LinAlgError("eigh gave NaN.")
    return variances, basis


def _decompose(
    domains: Domains, members: Sequence[int], centres: Tensor, method: _Method
) -> Spectrum:
    """Decompose the mean, over `members`, of each domain's scatter about its centre."""
    dtype = torch.float32 if method is _Method.EIGH_32 else torch.float64
    span = _span_of_few_rows(domains, members, dtype)

    def scatter() -> Iterator[Tensor]:
        for domain, centre in zip(members, centres.to(dtype), strict=True):
            for block in domains.weighted_blocks(domain, dtype, centre, 1 / len(members)):
                yield block if span is None else product(block, span)

    regular = False
    if method is _Method.SVD_OF_ROWS:
        root = triangular_root(scatter())
        width = root.shape[1]
        root = torch.cat([root, root.new_zeros(width - len(root), width)])
        if span is None:
            # A constant column is left with the rounding error of its mean.
            root *= root.norm(dim=0) > 1e-14 * centres.abs().amax(0)
            regular = independent(root)
        lengths, basis = graded_svd(root, regular)
        variances = lengths**2
    else:
        variances, basis = _eigh_of_gram(scatter())
    if span is not None:
        basis = product(span, basis)
    return Spectrum(basis, variances.clamp_(min=0), regular)


def _beyond_reach(
    spectrum: Spectrum, method: _Method, shrinkages: Sequence[Shrinkage], offset: float
) -> list[float]:
    """Give the amounts of shrinkage whose whiteners this method's spectrum does not get right."""
    if spectrum.regular:
        return []
    amounts = []
    for shrinkage in shrinkages:
        if method is _Method.SVD_OF_ROWS:
            is_right = shrinkage.amount > 0 and spectrum.condition(shrinkage) < method.value
        else:
            is_right = spectrum.condition(shrinkage, offset) < method.value
        if not is_right:
            amounts.append(shrinkage.amount)
    return amounts


class Spectra:
    """The decompositions that heads on one training set need, each computed once."""

    def __init__(self, domains: Domains) -> None:
        self.domains = domains
        self._dtype = domains.dtype
        self._known: dict[tuple[str, _Method], Spectrum] = {}

    def at_least(self, dtype: torch.dtype) -> "Spectra":
        """Give a view whose decompositions are no coarser than `dtype`."""
        view = copy.copy(self)
        view._dtype = torch.promote_types(self._dtype, dtype)
        return view

    def of_domain(self, domain: int, shrinkages: Sequence[Shrinkage]) -> Spectrum:
        """Decompose one domain's covariance."""
        name = f"domain {self.domains.names[domain]!r}" if len(self.domains) > 1 else "X"
        return self._get(name, [domain], self.domains.means[domain : domain + 1], shrinkages)

    def mean_covariance(self, shrinkages: Sequence[Shrinkage]) -> Spectrum:
        """Decompose the mean of the domains' covariances."""
        every = range(len(self.domains))
        return self._get("the mean domain", every, self.domains.means, shrinkages)

    def pooled(self, shrinkages: Sequence[Shrinkage]) -> Spectrum:
        """Decompose the covariance of all rows about one mean, with domains weighing equally."""
        centres = self.domains.means.mean(0).expand_as(self.domains.means)
        return self._get("the pooled domains", range(len(self.domains)), centres, shrinkages)

    def _get(
        self, name: str, members: Sequence[int], centres: Tensor, shrinkages: Sequence[Shrinkage]
    ) -> Spectrum:
        """Give the spectrum by the cheapest method that is exact enough for every shrinkage."""
        methods = list(_Method)
        if dependable(self._dtype, self.domains.device) != torch.float32:
            methods.remove(_Method.EIGH_32)
        # W applies to rows that are not centred, so a far mean magnifies its errors.
        offset = float(centres.square().sum(1).max()) / 10
        for method in methods:
            if (name, method) not in self._known:
                try:
                    self._known[name, method] = _decompose(self.domains, members, centres, method)
                except torch.linalg.LinAlgError:  # Many dead features can defeat eigh.
                    if method is methods[-1]:
                        raise
                    continue
            spectrum = self._known[name, method]
            too_weak = _beyond_reach(spectrum, method, shrinkages, offset)
            if not too_weak:
                return spectrum
        raise ValueError(
            f"The covariance of {name} is singular at shrinkage={min(too_weak):g}: it has "
            "constant or collinear features, or fewer rows than features. Raise shrinkage, or "
            "scale the features down."
        )
