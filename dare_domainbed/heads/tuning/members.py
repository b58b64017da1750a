"""The members of the ensemble, each of which is linear in one part of the mapped features."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dare_domainbed.heads.classifiers import DAREClassifier, LinearProbe
from dare_domainbed.heads.feature_map import NORMALIZED, RANKS, FeatureMap, radial
from dare_domainbed.heads.linalg import dependable, lower_gram, product
from dare_domainbed.heads.training_set import TrainingSet

PROBE, DARE, LDA, KERNEL_LDA = "probe", "DARE", "LDA", "kernel LDA"
# Each method's l2, or DARE's shrinkage, for features of mean variance 1.
SETTINGS = {
    PROBE: (0.3, 0.03, 0.003),
    DARE: (0.9, 0.5),
    LDA: (0.1, 0.01),
    KERNEL_LDA: (1e-3, 1e-4, 1e-5, 1e-6),
}
_DARE_L2, _LEAST_L2_OF_A_TABLE = 0.03, 3e-4
# LDA holds a covariance.
_WIDEST_LDA = 4_096
# Added to the kernel of the centres, so that the members' weights stay small enough for float32.
_JITTER = 1e-3


@dataclass(frozen=True)
class Member:
    """A method with one setting, on one view of the columns."""

    view: str
    method: str
    setting: float

    def __str__(self) -> str:
        name = "shrinkage" if self.method == DARE else "l2"
        return f"{self.method} ({name}={self.setting:g}) on {self.view}"


def members_for(feature_map: FeatureMap) -> list[Member]:
    members = []
    for at, view in enumerate(feature_map.views):
        settings = dict(SETTINGS)
        if RANKS in feature_map.views:
            settings[PROBE] += (_LEAST_L2_OF_A_TABLE,)
        if view != NORMALIZED:  # DARE has no intercept, and needs columns that are not centred.
            settings[DARE] = ()
        if at >= len(feature_map.centres):
            settings[LDA] = settings[KERNEL_LDA] = ()
        if len(feature_map.mean) > _WIDEST_LDA:
            settings[LDA] = ()
        members += [Member(view, method, one) for method in settings for one in settings[method]]
    return members


@dataclass(frozen=True)
class Evidence:
    """A fitted member's logits, less the log of the class shares. They are zero for a new class."""

    place: slice
    weight: Tensor
    bias: Tensor

    def scores(self, mapped: Tensor) -> Tensor:
        return mapped[:, self.place] @ self.weight.T + self.bias


def _discriminants(
    rows: Tensor, codes: Tensor, weights: Tensor, l2s: Sequence[float]
) -> Iterator[tuple[Tensor, Tensor]]:
    """Give the weight and bias of a linear discriminant for each l2. `rows` is overwritten."""
    rows = rows.to(dependable(rows.dtype, rows.device))
    weights = weights.to(rows)
    rows -= (middle := weights @ rows)
    shares = torch.bincount(codes, weights)
    means = product((codes == torch.arange(len(shares))[:, None]) * weights, rows) / shares[:, None]
    rows.sub_(means[codes]).mul_(weights.sqrt()[:, None])
    within = lower_gram(rows).double()
    variances = within.diagonal().clone()
    for l2 in l2s:
        within.diagonal().copy_(variances + l2)
        root = torch.linalg.cholesky(within)
        weight = torch.cholesky_solve(means.T.double(), root).T.to(means)
        yield weight, -(weight * means).sum(1) / 2 - weight @ middle


class MemberFitter:
    """Fits members on some or all rows of a sample. `columns` are its rows in all views."""

    def __init__(self, feature_map: FeatureMap, data: TrainingSet, columns: np.ndarray) -> None:
        self.data, self._views = data, feature_map.views
        on_all_cores = replace(feature_map, centres=torch.from_numpy(feature_map.centres))
        self.mapped = on_all_cores.expanded(torch.from_numpy(columns), torch)
        self.heads: list[Any] = []
        """The probes and DARE heads of the latest fit, which know how their solver ended."""
        self._kernels, start = {}, columns.shape[1]
        for view, centres in zip(self._views, feature_map.centres, strict=False):
            place, exact = slice(start, start := start + len(centres)), centres.astype(float)
            identity = torch.eye(len(exact), dtype=torch.float64)
            root = torch.linalg.cholesky(torch.tensor(radial(exact, exact)) + _JITTER * identity)
            # Nystroem's basis, in which an l2 penalty is the kernel's own norm.
            basis = torch.linalg.solve_triangular(root, identity, upper=False).to(self.mapped)
            self._kernels[view] = place, basis, product(self.mapped[:, place], basis.T)

    def _solved(
        self, method: str, settings: Sequence[float], data: TrainingSet, **solver: Any
    ) -> Iterator[tuple[Tensor, Tensor]]:
        heads: list[Any] = [
            LinearProbe(one, **solver)
            if method == PROBE
            else DAREClassifier(one, l2=_DARE_L2, **solver)
            for one in settings
        ]
        heads[0]._fit_batch(heads, data)
        self.heads += heads
        for head in heads:
            weight, bias = head._layer()
            if method == PROBE or head.prior_ == "training":
                bias = bias - np.log(data.class_shares())
            yield torch.tensor(weight).to(self.mapped), torch.tensor(bias).to(self.mapped)

    def fit(
        self,
        members: Sequence[Member],
        kept: np.ndarray,
        whole: TrainingSet | None = None,
        **solver: Any,
    ) -> list[Evidence]:
        """Fit on the `kept` rows. Probes and DARE learn from the columns of `whole`, if given.

        Each member's scores get a spread of 1 on those rows, so that a temperature carries over.
        """
        part, self.heads, found = self.data.reweighted(kept.astype(float)), [], []
        seen, codes = map(torch.from_numpy, np.unique(self.data.codes[kept], return_inverse=True))
        weights = torch.tensor(part.row_weights()[kept]).to(self.mapped)
        data, columns = (whole, whole.domains.X) if whole else (part, self.mapped.numpy())
        for (view, method), group in groupby(members, lambda one: (one.view, one.method)):
            place, settings = self._views[view], [member.setting for member in group]
            if method == KERNEL_LDA:
                place, basis, features = self._kernels[view]
                in_basis = _discriminants(features[kept], codes, weights, settings)
                layers = [(weight.to(basis) @ basis, bias) for weight, bias in in_basis]
            elif method == LDA:
                layers = list(_discriminants(self.mapped[kept, place], codes, weights, settings))
            else:
                in_view = data.with_domains(data.domains.with_rows(columns[:, place]))
                layers = list(self._solved(method, settings, in_view, **solver))
            stacked = torch.stack([torch.column_stack(layer) for layer in layers]).to(self.mapped)
            stacked -= stacked.mean(1, keepdim=True)
            scores = stacked[:, :, :-1] @ self.mapped[:, place].T + stacked[:, :, -1:]
            spreads = (scores.square().sum(1)[:, kept] @ weights / (len(seen) - 1)).sqrt()
            for own, spread in zip(stacked, spreads.tolist(), strict=True):
                layer = own.new_zeros(len(self.data.classes), own.shape[1])
                layer[seen] = own / (spread or 1.0)
                found.append(Evidence(place, layer[:, :-1], layer[:, -1]))
        return found
