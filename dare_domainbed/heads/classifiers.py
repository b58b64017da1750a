"""DARE's classifier, and the probes that it is compared with."""

from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from dare_domainbed.heads import losses
from dare_domainbed.heads.adjustment import DomainAdjusted
from dare_domainbed.heads.base import LinearClassifier, for_each_class
from dare_domainbed.heads.designs import CentredDesign, RotatedRows, WhitenedDesign
from dare_domainbed.heads.exact_design import ExactDesign
from dare_domainbed.heads.forms import Arrays, Form
from dare_domainbed.heads.inputs import check_choice, check_number
from dare_domainbed.heads.stages import Designs
from dare_domainbed.heads.training_set import Solution, TrainingSet
from dare_domainbed.heads.whiteners import Whiteners
from dare_domainbed.heads.whitening import Spectrum

# Terms of a logit that cancel from this size lose its fourth decimal in float32.
_LARGEST_FLOAT32_TERMS = 1e3
# The share of rows that would have to change class for balance. Two classes reach it at 75 to 25.
_FAR_FROM_BALANCED = 0.25


class DAREClassifier(LinearClassifier, DomainAdjusted):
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

    Attributes
    ----------
    coef_, intercept_ : the layer that scores unseen domains. The intercept is the prior's.
    prior_ : "uniform" or "training".
    whitened_coef_ : B', which applies to whitened features.
    normalizer_ : what rows go through before that layer, or None.
    classes_, objective_, n_iter_, converged_
    """

    prior = prior_ = "uniform"  # For pickles that lack them.

    def __init__(
        self,
        shrinkage: float = 0.1,
        penalty: float = 10.0,
        l2: float = 1e-2,
        *,
        shrinkage_target: str = "identity",
        test_whitener: str = "mean_whitener",
        whitening: str = "per_domain",
        prior: str = "auto",
        normalize: bool = False,
        class_weight: Any = None,
        tol: float = 1e-4,
        max_iter: int = 2000,
        device: Any = None,
    ) -> None:
        self.shrinkage = shrinkage
        self.penalty = penalty
        self.l2 = l2
        self.shrinkage_target = shrinkage_target
        self.test_whitener = test_whitener
        self.whitening = whitening
        self.prior = prior
        self.normalize = normalize
        self.class_weight = class_weight
        self.tol = tol
        self.max_iter = max_iter
        self.device = device

    def _check_settings(self) -> None:
        super()._check_settings()
        self._check_adjustment()
        check_choice("prior", self.prior, ["auto", "uniform", "training"])

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        # With no intercept, no class_weight can make it name one class nearly everywhere.
        tags.classifier_tags.poor_score = True
        return tags

    def _batch_key(self) -> Hashable:
        return self.whitening

    def _adapter(self) -> tuple[Form, Arrays]:
        settings = {"shrinkage": float(self.shrinkage), "target": self.shrinkage_target}
        form = Form(self.normalizer_, "whitening", settings)
        return form, {"whitened": for_each_class(self.whitened_coef_)}

    @property
    def choice_(self) -> str:
        left = self.prior_ == "training"
        return "the training classes' shares as its prior, which is not the paper's form" * left

    def _choose_prior(self, data: TrainingSet) -> np.ndarray:
        """Give what is added to each class's logit."""
        weights, n_classes = data.domains.weights, len(data.classes)
        totals = [np.bincount(data.codes[r], weights[r], n_classes) for r in data.domains.rows]
        distance = np.mean([np.abs(one / one.sum() - 1 / n_classes).sum() / 2 for one in totals])
        automatic = "uniform" if distance < _FAR_FROM_BALANCED else "training"
        self.prior_ = automatic if self.prior == "auto" else self.prior
        logs = np.log(data.class_shares())
        return logs - logs.mean() if self.prior_ == "training" else np.zeros(n_classes)

    @classmethod
    def _fit_batch(cls, heads: Sequence["DAREClassifier"], data: TrainingSet) -> None:
        dtype, shrinkages = data.working_dtype(heads), [head._shrinkage() for head in heads]
        spectra = heads[0]._training_spectra(data.spectra.at_least(dtype), shrinkages)
        rotated = RotatedRows(data.domains, spectra, dtype)
        for block in data.in_blocks(heads):
            whiteners = cls._whiteners(block, spectra, data)
            designs = Designs(
                WhitenedDesign(rotated, whiteners),
                ExactDesign(data.domains, whiteners),
                partial(cls._careful_design, block, data),
            )
            offsets = np.stack([head._choose_prior(data) for head in block])
            on_device = whiteners.penalties.new_tensor(offsets) if offsets.any() else None
            loss = losses.DARELoss(data.targets, whiteners.penalties, on_device)
            solved = data.solve(block, designs, loss)
            for head, solution, offset in zip(block, solved, offsets, strict=True):
                head._set_coef(solution.as_stored(), data.spectra.at_least(solution.dtype))
                intercept = np.diff(offset) if len(offset) == 2 else offset
                head.intercept_ = intercept.astype(head.coef_.dtype)

    @staticmethod
    def _whiteners(
        heads: Sequence["DAREClassifier"], spectra: Sequence[Spectrum], data: TrainingSet
    ) -> Whiteners:
        shrinkages = [head._shrinkage() for head in heads]
        return Whiteners(data.domains, spectra, shrinkages, data.setting(heads, "penalty"))

    @classmethod
    def _careful_design(cls, heads: Sequence["DAREClassifier"], data: TrainingSet) -> ExactDesign:
        shrinkages = [head._shrinkage() for head in heads]
        spectra = heads[0]._training_spectra(data.spectra.at_least(torch.float64), shrinkages)
        return ExactDesign(data.domains, cls._whiteners(heads, spectra, data))


class _Probe(LinearClassifier):
    """A head on the features as they are, with an unpenalised intercept."""

    @classmethod
    def _losses(cls, heads: Sequence[Any], data: TrainingSet) -> list[losses.CrossEntropy]:
        raise NotImplementedError

    @classmethod
    def _solve(cls, heads: Sequence[Any], designs: Designs, data: TrainingSet) -> list[Solution]:
        return data.solve(heads, designs, *cls._losses(heads, data))

    @classmethod
    def _fit_batch(cls, heads: Sequence["_Probe"], data: TrainingSet) -> None:
        fast = CentredDesign(data.domains, data.working_dtype(heads))
        exact = ExactDesign(data.domains, fast.centre)
        designs, centre = Designs(fast, exact, lambda: exact), fast.centre.double()
        for block in data.in_blocks(heads):
            for head, solution in zip(block, cls._solve(block, designs, data), strict=True):
                weights = solution.as_stored()
                slopes = weights[:, :-1].clone().contiguous()
                terms = slopes.abs() @ data.domains.means.abs().amax(0)
                dtype = solution.dtype if terms.max() < _LARGEST_FLOAT32_TERMS else torch.float64
                head.coef_ = slopes.to(dtype).cpu().numpy()
                head.intercept_ = (weights[:, -1] - slopes @ centre).to(dtype).cpu().numpy()


class LinearProbe(_Probe):
    """Multinomial logistic regression on frozen features: the head of ERM-probe.

    Parameters
    ----------
    l2 : weight of ``|B|^2 / 2``. The intercept is not penalised.
    domain_weighting : "equal" gives each domain the same weight, "pooled" each row.
    normalize, class_weight, tol, max_iter, device : as for `DAREClassifier`.

    Attributes
    ----------
    coef_, intercept_, normalizer_, classes_, objective_, n_iter_, converged_
    """

    def __init__(
        self,
        l2: float = 1e-3,
        *,
        domain_weighting: str = "equal",
        normalize: bool = False,
        class_weight: Any = None,
        tol: float = 1e-4,
        max_iter: int = 2000,
        device: Any = None,
    ) -> None:
        self.l2 = l2
        self.domain_weighting = domain_weighting
        self.normalize = normalize
        self.class_weight = class_weight
        self.tol = tol
        self.max_iter = max_iter
        self.device = device

    def _check_settings(self) -> None:
        super()._check_settings()
        check_choice("domain_weighting", self.domain_weighting, ["equal", "pooled"])

    def _batch_key(self) -> Hashable:
        return self.domain_weighting

    @classmethod
    def _losses(
        cls, heads: Sequence["LinearProbe"], data: TrainingSet
    ) -> list[losses.CrossEntropy]:
        pooled = heads[0].domain_weighting == "pooled"
        return [losses.CrossEntropy(data.targets, data.domains.totals if pooled else None)]

    @classmethod
    def _solve(cls, heads: Sequence[Any], designs: Designs, data: TrainingSet) -> list[Solution]:
        return data.solve(heads, designs, *cls._losses(heads, data), only_l2_differs=True)


class _PenalisedProbe(_Probe):
    """A probe whose loss has one `strength`; near zero it is the plain probe."""

    def __init__(
        self,
        strength: float = 10.0,
        l2: float = 1e-3,
        *,
        normalize: bool = False,
        class_weight: Any = None,
        tol: float = 1e-4,
        max_iter: int = 2000,
        device: Any = None,
    ) -> None:
        self.strength = strength
        self.l2 = l2
        self.normalize = normalize
        self.class_weight = class_weight
        self.tol = tol
        self.max_iter = max_iter
        self.device = device

    def _check_settings(self) -> None:
        super()._check_settings()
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
