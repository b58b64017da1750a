"""DARE's classifier, and the probes that it is compared with."""

from collections.abc import Hashable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
import torch

from dare_domainbed.heads.base import LinearClassifier
from dare_domainbed.heads.contract import FitInfo
from dare_domainbed.heads.layer import Layer, LayerConfig, for_each_class
from dare_domainbed.heads.solver import losses
from dare_domainbed.heads.solver.fit import Operators
from dare_domainbed.heads.solver.operators import Operator, RotatedOperator, is_worth_copying
from dare_domainbed.heads.solver.preconditioners import LeadingParts, WhitenedMeans
from dare_domainbed.heads.training_set import TrainingSet
from dare_domainbed.heads.validation import check_choice, check_number
from dare_domainbed.heads.whitening.mixin import DomainAdjusted
from dare_domainbed.heads.whitening.whiteners import Whiteners

# Terms of a logit that cancel from this size lose its fourth decimal in float32.
_LARGEST_FLOAT32_TERMS = 1e3
# The share of rows that would have to change class for balance. Two classes reach it at 75 to 25.
_FAR_FROM_BALANCED = 0.25


def is_far_from_balanced(totals: np.ndarray) -> bool:
    """`totals` has the weight of each class in each domain."""
    shares = totals / totals.sum(1, keepdims=True)
    return bool(np.abs(shares - 1 / totals.shape[1]).sum(1).mean() / 2 >= _FAR_FROM_BALANCED)


@dataclass(repr=False, eq=False, kw_only=True)
class _Convex(LinearClassifier):
    """The arguments of every head that minimises one objective."""

    normalize: bool = False
    class_weight: Any = None
    tol: float = 1e-4
    max_iter: int = 2000
    device: Any = None
    check_labels: bool = True

    def check_params(self) -> None:
        check_number("l2", self.l2, 0, 1e30)
        super().check_params()


@dataclass(repr=False, eq=False)
class DAREClassifier(_Convex, DomainAdjusted):
    """Domain-adjusted logistic regression: whiten each domain, then fit one shared head.

    Parameters
    ----------
    shrinkage : from 0 to 1. How far each covariance is pulled to the target; 1 is no whitening.
    penalty : weight of the pull to uniform predictions at each domain's mean. 0 turns it off,
        and ``float("inf")`` makes it an exact constraint.
    l2 : weight of ``|B|^2 / 2``.
    shrinkage_target : "identity", or "mean_variance" for the identity times the mean variance.
    test_whitener : for unseen domains, the "mean_whitener" or the root of the "mean_covariance".
    whitening : "per_domain", or "pooled" for one whitener of all rows.
    prior : "uniform" is the paper's form, which suits classes of like size. "training" adds the
        log of the training classes' shares to the logits. "auto" takes that for unequal classes.
    normalize : give rows one length, after a square root if no training feature is negative, and
        scale them to a mean variance of 1.
    class_weight : "balanced", or a weight for each class. It multiplies `sample_weight`.
    tol : how far the objective may lie above its minimum.
    max_iter : the solver warns if it cannot prove that within so many iterations.
    device : where to fit. By default, where `X` is.
    check_labels : refuse a domain that seems to label its classes in another way.

    Attributes
    ----------
    coef_, intercept_ : the layer that scores unseen domains. The intercept is the prior's.
    prior_ : "uniform" or "training".
    whitened_coef_ : B', which applies to whitened features.
    normalizer_ : what rows go through before that layer, or None.
    classes_, objective_, n_iter_, converged_
    """

    shrinkage: float = 0.1
    penalty: float = 10.0
    l2: float = 1e-2
    _: KW_ONLY
    shrinkage_target: str = "identity"
    test_whitener: str = "mean_whitener"
    whitening: str = "per_domain"
    prior: str = "auto"

    prior_ = "uniform"  # Stored heads may lack it.

    def check_params(self) -> None:
        super().check_params()
        self._check_adjustment()
        check_choice("prior", self.prior, ["auto", "uniform", "training"])

    def _batch_key(self) -> Hashable:
        return self.whitening

    def to_layer(self) -> Layer:
        settings = {"shrinkage": float(self.shrinkage), "target": self.shrinkage_target}
        config = LayerConfig(self.normalizer_, "whitening", settings)
        return Layer(*self._layer(), config, {"whitened": for_each_class(self.whitened_coef_)})

    @property
    def fit_info_(self) -> FitInfo:
        choice = "the training classes' shares as its prior, which is not the paper's form"
        return FitInfo(self.converged_, choice=choice if self.prior_ == "training" else "")

    def _choose_prior(self, data: TrainingSet) -> np.ndarray:
        """Give what is added to each class's logit."""
        weights, n_classes = data.domains.weights, len(data.classes)
        totals = [np.bincount(data.codes[r], weights[r], n_classes) for r in data.domains.rows]
        automatic = "training" if is_far_from_balanced(np.array(totals)) else "uniform"
        self.prior_ = automatic if self.prior == "auto" else self.prior
        logs = np.log(data.class_shares())
        return logs - logs.mean() if self.prior_ == "training" else np.zeros(n_classes)

    @classmethod
    def _fit_batch(cls, heads: Sequence["DAREClassifier"], data: TrainingSet) -> None:
        dtype, domains = data.working_dtype(heads), data.domains
        whiteners = cls._whiteners(heads, data, dtype)
        fast = RotatedOperator if is_worth_copying(domains, dtype) else Operator
        operators = Operators(
            fast(domains, whiteners, dtype),
            WhitenedMeans(whiteners).inverse_hessian,
            Operator(domains, whiteners),
            lambda: Operator(domains, cls._whiteners(heads, data, torch.float64)),
        )
        offsets = np.stack([head._choose_prior(data) for head in heads])
        on_device = whiteners.penalties.new_tensor(offsets) if offsets.any() else None
        loss = losses.DARELoss(data.targets, whiteners.penalties, on_device)
        solved = data.solve(heads, operators, [loss])
        for head, solution, offset in zip(heads, solved, offsets, strict=True):
            head._set_coef(solution.as_stored(), data.spectra.at_least(solution.dtype))
            intercept = np.diff(offset) if len(offset) == 2 else offset
            head.intercept_ = intercept.astype(head.coef_.dtype)

    @staticmethod
    def _whiteners(
        heads: Sequence["DAREClassifier"], data: TrainingSet, dtype: torch.dtype
    ) -> Whiteners:
        shrinkages = [head._shrinkage() for head in heads]
        spectra = heads[0]._training_spectra(data.spectra.at_least(dtype), shrinkages)
        return Whiteners(data.domains, spectra, shrinkages, data.setting(heads, "penalty"))


class _Probe(_Convex):
    """A head on the features as they are, with an unpenalised intercept."""

    _only_l2_differs = False

    def _as_summed(self, data: TrainingSet) -> TrainingSet:
        """Give the rows in the parts that the loss sums over."""
        return data

    @classmethod
    def _losses(cls, heads: Sequence[Any], data: TrainingSet) -> list[losses.CrossEntropy]:
        raise NotImplementedError

    @classmethod
    def _fit_batch(cls, heads: Sequence["_Probe"], data: TrainingSet) -> None:
        means, dtype = data.domains.means, data.working_dtype(heads)
        centre = means.mean(0).to(dtype).double()  # Both operators get the very same.
        data = heads[0]._as_summed(data)
        fast, exact = Operator(data.domains, centre, dtype).held(), Operator(data.domains, centre)
        operators = Operators(fast, LeadingParts(fast).inverse_hessian, exact, lambda: exact)
        solved = data.solve(heads, operators, cls._losses(heads, data), cls._only_l2_differs)
        for head, solution in zip(heads, solved, strict=True):
            weights = solution.as_stored()
            slopes = weights[:, :-1].clone().contiguous()
            terms = slopes.abs() @ means.abs().amax(0)
            stored = solution.dtype if terms.max() < _LARGEST_FLOAT32_TERMS else torch.float64
            head.coef_ = slopes.to(stored).cpu().numpy()
            head.intercept_ = (weights[:, -1] - slopes @ centre).to(stored).cpu().numpy()


@dataclass(repr=False, eq=False)
class LinearProbe(_Probe):
    """Multinomial logistic regression on frozen features: the head of ERM-probe.

    Parameters
    ----------
    l2 : weight of ``|B|^2 / 2``. The intercept is not penalised.
    domain_weighting : "equal" gives each domain the same weight, "pooled" each row.
    normalize, class_weight, tol, max_iter, device, check_labels : as for `DAREClassifier`.

    Attributes
    ----------
    coef_, intercept_, normalizer_, classes_, objective_, n_iter_, converged_
    """

    l2: float = 1e-3
    _: KW_ONLY
    domain_weighting: str = "equal"

    _only_l2_differs = True

    def check_params(self) -> None:
        super().check_params()
        check_choice("domain_weighting", self.domain_weighting, ["equal", "pooled"])

    def _batch_key(self) -> Hashable:
        return self.domain_weighting

    def _as_summed(self, data: TrainingSet) -> TrainingSet:
        pooled = self.domain_weighting == "pooled"
        return data.regrouped(data.domains.weights if pooled else data.row_weights())

    @classmethod
    def _losses(cls, heads: Sequence[Any], data: TrainingSet) -> list[losses.CrossEntropy]:
        return [losses.CrossEntropy(data.targets, data.domains.totals)]


@dataclass(repr=False, eq=False)
class _PenalisedProbe(_Probe):
    """A probe whose loss has one `strength`; near zero it is the plain probe."""

    strength: float = 10.0
    l2: float = 1e-3

    def check_params(self) -> None:
        super().check_params()
        check_number("strength", self.strength, 1e-6, 1e6)


class GroupDROProbe(_PenalisedProbe):
    """Minimises a smooth maximum of the domains' losses, within log(E) / strength of the true."""

    @classmethod
    def _losses(cls, heads: Sequence[Any], data: TrainingSet) -> list[losses.CrossEntropy]:
        return [losses.WorstDomainLoss(data.targets, data.setting(heads, "strength"))]


class IRMProbe(_PenalisedProbe):
    """Adds the IRMv1 penalty. That is not convex, so the result is a stationary point."""

    @classmethod
    def _losses(cls, heads: Sequence[Any], data: TrainingSet) -> list[losses.CrossEntropy]:
        # Zero weights have no penalty, so start from the plain probe, as annealing would.
        strengths = data.setting(heads, "strength")
        return [
            losses.IRMLoss(data.targets, 0 * strengths),
            losses.IRMLoss(data.targets, strengths),
        ]
