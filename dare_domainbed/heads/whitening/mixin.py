"""What DARE's classifier and regressor share: their whiteners, in training and after it."""

import copy
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from dare_domainbed.errors import UserError
from dare_domainbed.heads.normalizing import Normalizer, normalized, scaled
from dare_domainbed.heads.validation import Domains, check_choice, check_features, check_number
from dare_domainbed.heads.whitening.covariance import Shrinkage, Spectra, Spectrum

Adjusted = TypeVar("Adjusted", bound="DomainAdjusted")


class DomainAdjusted(BaseEstimator):
    """A head that whitens each domain."""

    shrinkage: float
    shrinkage_target: str
    penalty: float
    whitening: str
    test_whitener: str
    coef_: np.ndarray
    normalizer_: Normalizer | None = None
    feature_scale_ = 1.0

    def _shrinkage(self) -> Shrinkage:
        return Shrinkage(self.shrinkage, self.shrinkage_target)

    def _check_adjustment(self) -> None:
        """Refuse settings of the whiteners or the constraint that no data could be fitted with."""
        self._shrinkage().check()
        check_number("penalty", self.penalty, 0)
        check_choice("whitening", self.whitening, ["per_domain", "pooled"])
        check_choice("test_whitener", self.test_whitener, ["mean_whitener", "mean_covariance"])

    def _training_spectra(
        self, spectra: Spectra, shrinkages: Sequence[Shrinkage]
    ) -> list[Spectrum]:
        """Give one spectrum for all domains, or one for each."""
        if self.whitening == "pooled":
            return [spectra.pooled(shrinkages)]
        return [spectra.of_domain(domain, shrinkages) for domain in range(len(spectra.domains))]

    def _set_coef(self, whitened: torch.Tensor, spectra: Spectra) -> None:
        """Keep B, and fold into it the whitener that is guessed for unseen domains."""
        shrinkage = self._shrinkage()
        if self.test_whitener == "mean_covariance" and self.whitening == "per_domain":
            guesses = [spectra.mean_covariance([shrinkage])]
        else:
            guesses = self._training_spectra(spectra, [shrinkage])
        coef = torch.stack([guess.whiten(whitened, shrinkage) for guess in guesses]).mean(0)
        is_float32 = all(guess.basis.dtype == torch.float32 for guess in guesses)
        dtype = torch.float32 if is_float32 else torch.float64
        self.whitened_coef_ = whitened.to(dtype).cpu().numpy()
        self.coef_ = coef.to(dtype).cpu().numpy()

    def adapt(self: Adjusted, X: Any) -> Adjusted:
        """Give a copy of this head that whitens with the covariance of unlabelled rows `X`.

        This uses inputs from the target domain, so it is not domain generalization.
        """
        return self.adapt_batch([self], X)[0]

    @classmethod
    def adapt_batch(cls, heads: Sequence[Adjusted], X: Any) -> list[Adjusted]:
        """Adapt several heads, with one decomposition if they normalize and scale alike."""
        if len({(head.normalizer_, head.feature_scale_) for head in heads}) > 1:
            return [head.adapt(X) for head in heads]
        for head in heads:
            check_is_fitted(head)
        first = heads[0]
        X = normalized(check_features(first, X, min_rows=2), first.normalizer_)
        whitened = [head.whitened_coef_ for head in heads]
        shrinkages = [head._shrinkage() for head in heads]
        coefs = _adapted_weights(whitened, shrinkages, X, first.feature_scale_)
        adapted = copy.deepcopy(list(heads))
        for head, coef in zip(adapted, coefs, strict=True):
            head.coef_ = coef
        return adapted


def _adapted_weights(
    whitened: Sequence[np.ndarray],
    shrinkages: Sequence[Shrinkage],
    X: np.ndarray,
    feature_scale: float,
) -> list[np.ndarray]:
    """Fold the whitener of rows `X` into each B'. They are scaled as the training rows were."""
    one_domain = Domains(scaled(X, feature_scale), {"X": np.arange(len(X))}, torch.device("cpu"))
    spectra = Spectra(one_domain)
    if any(weights.dtype == np.float64 for weights in whitened):
        spectra = spectra.at_least(torch.float64)
    spectrum = spectra.of_domain(0, shrinkages)
    adapted = []
    for array, shrinkage in zip(whitened, shrinkages, strict=True):
        weights = torch.tensor(array)
        weights = weights.to(torch.promote_types(weights.dtype, spectrum.basis.dtype))
        adapted.append(spectrum.whiten(weights, shrinkage).numpy() * feature_scale)
    return adapted


def adapted_layer(
    X: np.ndarray,
    weight: np.ndarray,
    bias: np.ndarray,
    whitened: np.ndarray,
    shrinkage: float,
    target: str,
    feature_scale: float = 1.0,
) -> tuple[np.ndarray, np.ndarray]:
    """Give the weight and the bias of a stored layer that whitens with the covariance of `X`."""
    if len(X) < 2:
        raise UserError("This head whitens its inputs, so it needs at least two.")
    [weight] = _adapted_weights([whitened], [Shrinkage(shrinkage, target)], X, feature_scale)
    return weight, bias
