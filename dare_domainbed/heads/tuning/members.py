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

PROBE = "probe"
DARE = "DARE"
LDA = "LDA"
KERNEL_LDA = "kernel LDA"
# Each method's l2, or DARE's shrinkage, for features of mean variance 1.
SETTINGS = {
    PROBE: (0.3, 0.03, 0.003),
    DARE: (0.9, 0.5),
    LDA: (0.1, 0.01),
    KERNEL_LDA: (1e-3, 1e-4, 1e-5, 1e-6),
}
_DARE_L2 = 0.03
# A table has few columns, so its probes also get this weaker l2.
_LEAST_L2_OF_A_TABLE = 3e-4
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
    """Give the members that suit the views of a map."""
    members = []
    for place, view in enumerate(feature_map.views):
        settings = dict(SETTINGS)
        if RANKS in feature_map.views:
            settings[PROBE] += (_LEAST_L2_OF_A_TABLE,)
        if view != NORMALIZED:  # DARE has no intercept, and needs columns that are not centred.
            settings[DARE] = ()
        if place >= len(feature_map.centres):
            settings[LDA] = settings[KERNEL_LDA] = ()
        if len(feature_map.mean) > _WIDEST_LDA:
            settings[LDA] = ()
        for method, values in settings.items():
            members += [Member(view, method, value) for value in values]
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
    """Yield the weight and bias of a linear discriminant for each l2. `rows` is overwritten."""
    rows = rows.to(dependable(rows.dtype, rows.device))
    weights = weights.to(rows)
    middle = weights @ rows
    rows -= middle
    shares = torch.bincount(codes, weights)
    is_of_class = codes == torch.arange(len(shares))[:, None]
    means = product(is_of_class * weights, rows) / shares[:, None]
    rows.sub_(means[codes]).mul_(weights.sqrt()[:, None])
    within = lower_gram(rows).double()
    variances = within.diagonal().clone()
    for l2 in l2s:
        within.diagonal().copy_(variances + l2)
        root = torch.linalg.cholesky(within)
        weight = torch.cholesky_solve(means.T.double(), root).T.to(means)
        yield weight, -(weight * means).sum(1) / 2 - weight @ middle


@dataclass(frozen=True)
class _Kernel:
    """One view's radial basis features in Nystroem's basis, where l2 is the kernel's own norm."""

    place: slice
    basis: Tensor
    features: Tensor

    @classmethod
    def of(cls, centres: np.ndarray, mapped: Tensor, place: slice) -> "_Kernel":
        """Take the features at `place` among the mapped ones, which are those of these centres."""
        exact = centres.astype(float)
        identity = torch.eye(len(exact), dtype=torch.float64)
        root = torch.linalg.cholesky(torch.tensor(radial(exact, exact)) + _JITTER * identity)
        basis = torch.linalg.solve_triangular(root, identity, upper=False).to(mapped)
        return cls(place, basis, product(mapped[:, place], basis.T))


@dataclass(frozen=True)
class _KeptRows:
    """The rows that members learn from in one fit."""

    mask: np.ndarray
    classes: Tensor
    """The codes of the classes that occur among them."""
    codes: Tensor
    """Each row's place among those classes."""
    weights: Tensor


class MemberFitter:
    """Fits members on some or all rows of a sample. `columns` are its rows in all views."""

    def __init__(
        self, feature_map: FeatureMap, data: TrainingSet, columns: np.ndarray, max_iter: int
    ) -> None:
        self.data = data
        self._views = feature_map.views
        self._max_iter = max_iter
        on_all_cores = replace(feature_map, centres=torch.from_numpy(feature_map.centres))
        self.mapped = on_all_cores.expanded(torch.from_numpy(columns), torch)
        self.heads: list[Any] = []
        """The probes and DARE heads of the latest fit, which know how their solver ended."""
        self._kernels: dict[str, _Kernel] = {}
        start = columns.shape[1]
        for view, centres in zip(self._views, feature_map.centres, strict=False):
            place = slice(start, start + len(centres))
            self._kernels[view] = _Kernel.of(centres, self.mapped, place)
            start = place.stop

    def _solved(
        self, method: str, settings: Sequence[float], data: TrainingSet, tol: float
    ) -> list[tuple[Tensor, Tensor]]:
        """Give the weight and bias of a probe or of DARE at each setting, less the class shares."""
        heads: list[Any] = []
        for setting in settings:
            if method == PROBE:
                heads.append(LinearProbe(setting, tol=tol, max_iter=self._max_iter))
            else:
                heads.append(DAREClassifier(setting, l2=_DARE_L2, tol=tol, max_iter=self._max_iter))
        heads[0]._fit_batch(heads, data)
        self.heads += heads
        layers = []
        for head in heads:
            weight, bias = head._layer()
            if method == PROBE or head.prior_ == "training":
                bias = bias - np.log(data.class_shares())
            layers.append(
                (torch.tensor(weight).to(self.mapped), torch.tensor(bias).to(self.mapped))
            )
        return layers

    def _as_evidence(
        self, layers: Sequence[tuple[Tensor, Tensor]], place: slice, kept: _KeptRows
    ) -> list[Evidence]:
        """Scale each layer's scores to a spread of 1, so that a calibrating factor carries over."""
        # (layers, classes, features + 1), with the bias last. `scores` is (layers, classes, rows).
        stacked = torch.stack([torch.column_stack(layer) for layer in layers]).to(self.mapped)
        stacked -= stacked.mean(1, keepdim=True)
        scores = stacked[:, :, :-1] @ self.mapped[:, place].T + stacked[:, :, -1:]
        variances = scores.square().sum(1)[:, kept.mask] @ kept.weights / (len(kept.classes) - 1)
        evidence = []
        for layer, spread in zip(stacked, variances.sqrt().tolist(), strict=True):
            of_all_classes = layer.new_zeros(len(self.data.classes), layer.shape[1])
            of_all_classes[kept.classes] = layer / (spread or 1.0)
            evidence.append(Evidence(place, of_all_classes[:, :-1], of_all_classes[:, -1]))
        return evidence

    def fit(
        self,
        members: Sequence[Member],
        mask: np.ndarray,
        tol: float,
        whole: TrainingSet | None = None,
    ) -> list[Evidence]:
        """Fit the members on the rows in `mask`. Probes and DARE learn from `whole`, if given."""
        data = self.data.reweighted(mask.astype(float))
        classes, codes = np.unique(self.data.codes[mask], return_inverse=True)
        weights = torch.tensor(data.row_weights()[mask]).to(self.mapped)
        kept = _KeptRows(mask, torch.from_numpy(classes), torch.from_numpy(codes), weights)
        columns = self.mapped.numpy()
        if whole:
            data = whole
            columns = whole.domains.X

        self.heads = []
        evidence = []
        for (view, method), group in groupby(members, lambda member: (member.view, member.method)):
            settings = [member.setting for member in group]
            place = self._views[view]
            if method == KERNEL_LDA:
                kernel = self._kernels[view]
                place = kernel.place
                in_basis = _discriminants(kernel.features[mask], kept.codes, weights, settings)
                layers = [(w.to(kernel.basis) @ kernel.basis, bias) for w, bias in in_basis]
            elif method == LDA:
                rows = self.mapped[mask, place]
                layers = list(_discriminants(rows, kept.codes, weights, settings))
            else:
                in_view = data.with_domains(data.domains.with_rows(columns[:, place]))
                layers = self._solved(method, settings, in_view, tol)
            evidence += self._as_evidence(layers, place, kept)
        return evidence
