"""DARE's classifier, and the probes that it is compared with."""

import copy
import warnings
from collections.abc import Hashable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
import torch
from sklearn.exceptions import ConvergenceWarning

from dare_domainbed.heads.base import LinearClassifier
from dare_domainbed.heads.contract import FitInfo
from dare_domainbed.heads.layer import Layer, LayerConfig, for_each_class
from dare_domainbed.heads.solver import losses
from dare_domainbed.heads.solver.fit import Operators
from dare_domainbed.heads.solver.operators import Operator, RotatedOperator, is_worth_copying
from dare_domainbed.heads.solver.preconditioners import LeadingParts, WhitenedMeans
from dare_domainbed.heads.training_set import Solution, TrainingSet
from dare_domainbed.heads.validation import check_choice, check_number
from dare_domainbed.heads.whitening.mixin import DomainAdjusted
from dare_domainbed.heads.whitening.whiteners import Whiteners

# Terms of a logit that cancel from this size lose its fourth decimal in float32.
_LARGEST_FLOAT32_TERMS = 1e3
# `prior="auto"` leaves the paper's form only for a gain of a point on the training rows.
_GAIN_FOR_THE_PRIOR = 0.01
# Where classes are nearly equal, adding the prior to a fitted head shows most of that gain. So a
# second fit is made only past one of these. Imbalance is the share of rows that must change class.
_GAIN_FOR_A_SECOND_FIT = 0.0025
_IMBALANCE_FOR_A_SECOND_FIT = 0.1
# A gain that equals a threshold must not pass it by the rounding of its sum.
_DECIMALS_OF_A_GAIN = 9


@dataclass(repr=False, eq=False, kw_only=True)
class _Convex(LinearClassifier):
    """A head that minimises one objective, with the arguments that all such heads have."""

    normalize: bool = False
    class_weight: Any = None
    tol: float = 1e-4
    max_iter: int = 2000
    device: Any = None
    check_labels: bool = True

    feature_scale_ = 1.0

    def check_params(self) -> None:
        check_number("l2", self.l2, 0, 1e30)
        super().check_params()

    @classmethod
    def _minimise(cls, heads: Sequence[Any], data: TrainingSet) -> list[Solution]:
        """Set each head's layer to the minimum of its objective, and give how each search ended."""
        raise NotImplementedError

    @classmethod
    def _fit_batch(cls, heads: Sequence[Any], data: TrainingSet) -> None:
        in_usual_unit, scale = data.in_usual_unit()
        solutions = cls._minimise(heads, in_usual_unit)
        for head, solution in zip(heads, solutions, strict=True):
            head.classes_ = data.classes.copy()
            head.feature_scale_ = scale
            head.coef_ = head.coef_ * scale
            head._report(solution)

    def _report(self, solution: Solution) -> None:
        """Note how the search ended, and warn if the minimum is not proven."""
        self.objective_ = solution.objective
        self.n_iter_ = solution.n_iter
        self.converged_ = bool(solution.gap <= self.tol)
        if not self.converged_:
            remedy = "max_iter or l2" if self.n_iter_ >= self.max_iter else "tol or l2"
            message = (
                f"{self!r} did not converge in {self.n_iter_} iterations: its objective may "
                f"lie {solution.gap:.2g} above the least. Raise {remedy}."
            )
            warnings.warn(message, ConvergenceWarning, stacklevel=2)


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
        log of the training classes' shares to the logits. "auto" takes that where it gains over
        a point of accuracy on the training rows.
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
    feature_scale_ : 1, or what features of very small variance were multiplied by for the fit.
        `coef_` includes it.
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

    prior_ = "uniform"

    def check_params(self) -> None:
        super().check_params()
        self._check_adjustment()
        check_choice("prior", self.prior, ["auto", "uniform", "training"])

    def _batch_key(self) -> Hashable:
        return self.whitening

    def to_layer(self) -> Layer:
        """Give this head as data alone, with what it needs to whiten a new domain."""
        settings = {"shrinkage": float(self.shrinkage), "target": self.shrinkage_target}
        if self.feature_scale_ != 1:
            settings["feature_scale"] = self.feature_scale_
        config = LayerConfig(self.normalizer_, "whitening", settings)
        weight, bias = self._layer()
        return Layer(weight, bias, config, {"whitened": for_each_class(self.whitened_coef_)})

    @property
    def fit_info_(self) -> FitInfo:
        if self.prior_ == "uniform":
            return FitInfo(self.converged_)
        choice = "the training classes' shares as its prior, which is not the paper's form"
        return FitInfo(self.converged_, choice=choice)

    @classmethod
    def _minimise(cls, heads: Sequence["DAREClassifier"], data: TrainingSet) -> list[Solution]:
        """Fit each head in its form. For `prior="auto"`, keep the form that fits better."""
        for head in heads:
            head.prior_ = "training" if head.prior == "training" else "uniform"
        solutions = cls._minimise_with_priors(heads, data)

        accuracies = _promising_for_the_prior(heads, data)
        if not accuracies:
            return solutions
        rivals = [copy.copy(heads[place]) for place in accuracies]
        for rival in rivals:
            rival.prior_ = "training"
        rival_solutions = cls._minimise_with_priors(rivals, data)
        weights, biases = zip(*(rival._layer() for rival in rivals), strict=True)
        rival_accuracies = data.accuracies(np.stack(weights), np.stack(biases)[None])[0]
        for number, (place, accuracy) in enumerate(accuracies.items()):
            gain = round(rival_accuracies[number] - accuracy, _DECIMALS_OF_A_GAIN)
            if gain > _GAIN_FOR_THE_PRIOR:
                heads[place].__dict__ = rivals[number].__dict__
                solutions[place] = rival_solutions[number]
        return solutions

    @classmethod
    def _minimise_with_priors(
        cls, heads: Sequence["DAREClassifier"], data: TrainingSet
    ) -> list[Solution]:
        """Fit each head in the form that its `prior_` names."""
        dtype = data.working_dtype(heads)
        domains = data.domains
        whiteners = cls._whiteners(heads, data, dtype)
        fast = RotatedOperator if is_worth_copying(domains, dtype) else Operator
        operators = Operators(
            fast=fast(domains, whiteners, dtype),
            preconditioner=WhitenedMeans(whiteners).inverse_hessian,
            exact=Operator(domains, whiteners),
            careful=lambda: Operator(domains, cls._whiteners(heads, data, torch.float64)),
        )
        offsets = np.zeros((len(heads), len(data.classes)))
        offsets[[head.prior_ == "training" for head in heads]] = _log_prior(data)
        offsets_on_device = whiteners.penalties.new_tensor(offsets) if offsets.any() else None
        loss = losses.DARELoss(data.targets, whiteners.penalties, offsets_on_device)
        solutions = data.solve(heads, operators, [loss])
        for head, solution, offset in zip(heads, solutions, offsets, strict=True):
            head._set_coef(solution.as_stored(), data.spectra.at_least(solution.dtype))
            intercept = np.diff(offset) if len(offset) == 2 else offset
            head.intercept_ = intercept.astype(head.coef_.dtype)
        return solutions

    @staticmethod
    def _whiteners(
        heads: Sequence["DAREClassifier"], data: TrainingSet, dtype: torch.dtype
    ) -> Whiteners:
        """Give every head's whiteners, from decompositions that are no coarser than `dtype`."""
        shrinkages = [head._shrinkage() for head in heads]
        spectra = heads[0]._training_spectra(data.spectra.at_least(dtype), shrinkages)
        return Whiteners(data.domains, spectra, shrinkages, data.setting(heads, "penalty"))


def _log_prior(data: TrainingSet) -> np.ndarray:
    """Give what the training classes' shares add to each class's logit."""
    logs = np.log(data.class_shares())
    return logs - logs.mean()


def _promising_for_the_prior(
    heads: Sequence[DAREClassifier], data: TrainingSet
) -> dict[int, float]:
    """Give the places of the heads that are worth a fit with the prior, and their accuracy now."""
    undecided = [place for place, head in enumerate(heads) if head.prior == "auto"]
    # With classes this nearly equal the two forms are one, and any gain would be noise.
    imbalance = np.abs(data.class_shares() - 1 / len(data.classes)).sum() / 2
    if not undecided or imbalance <= _GAIN_FOR_THE_PRIOR:
        return {}
    weights = np.stack([for_each_class(heads[place].coef_) for place in undecided])
    biases = np.zeros((2, len(undecided), len(data.classes)))
    biases[1] = _log_prior(data)
    without_prior, with_prior = data.accuracies(weights, biases)
    gains = np.round(with_prior - without_prior, _DECIMALS_OF_A_GAIN)
    promising = {}
    for place, accuracy, gain in zip(undecided, without_prior, gains, strict=True):
        may_gain = gain > _GAIN_FOR_A_SECOND_FIT or imbalance > _IMBALANCE_FOR_A_SECOND_FIT
        if may_gain and accuracy < 1 - _GAIN_FOR_THE_PRIOR:
            promising[place] = float(accuracy)
    return promising


class _Probe(_Convex):
    """A head on the features as they are, with an unpenalised intercept."""

    _only_l2_differs = False

    def _as_summed(self, data: TrainingSet) -> TrainingSet:
        """Give the rows in the parts that the loss sums over."""
        return data

    @classmethod
    def _losses(cls, heads: Sequence[Any], data: TrainingSet) -> list[losses.CrossEntropy]:
        """Give the losses to minimise in turn. The last is the heads' own."""
        raise NotImplementedError

    @classmethod
    def _minimise(cls, heads: Sequence["_Probe"], data: TrainingSet) -> list[Solution]:
        means = data.domains.means
        dtype = data.working_dtype(heads)
        centre = means.mean(0).to(dtype).double()  # Both operators get the very same.
        data = heads[0]._as_summed(data)
        fast = Operator(data.domains, centre, dtype).held()
        exact = Operator(data.domains, centre)
        operators = Operators(fast, LeadingParts(fast).inverse_hessian, exact, lambda: exact)
        solutions = data.solve(heads, operators, cls._losses(heads, data), cls._only_l2_differs)
        for head, solution in zip(heads, solutions, strict=True):
            weights = solution.as_stored()
            slopes = weights[:, :-1].clone().contiguous()
            intercept = weights[:, -1] - slopes @ centre
            terms = slopes.abs() @ means.abs().amax(0)
            stored = solution.dtype if terms.max() < _LARGEST_FLOAT32_TERMS else torch.float64
            head.coef_ = slopes.to(stored).cpu().numpy()
            head.intercept_ = intercept.to(stored).cpu().numpy()
        return solutions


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
    coef_, intercept_, normalizer_, feature_scale_, classes_, objective_, n_iter_, converged_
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
        if self.domain_weighting == "pooled":
            return data.regrouped(data.domains.weights)
        return data.regrouped(data.row_weights())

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
            losses.IRMLoss(data.targets, torch.zeros_like(strengths)),
            losses.IRMLoss(data.targets, strengths),
        ]
