"""What DARE's classifier and regressor share: their whiteners, in training and after it."""

import copy
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from dare_domainbed.errors import UserError
from dare_domainbed.heads.normalizing import Normalizer, normalized
from dare_domainbed.heads.validation import Domains, check_choice, check_features, check_number
from dare_domainbed.heads.whitening.covariance import Shrinkage, Spectra, Spectrum

Head = TypeVar("Head", bound="DomainAdjusted")


class DomainAdjusted(BaseEstimator):
    """A head that whitens each domain."""

    shrinkage: float
    shrinkage_target: str
    penalty: float
    whitening: str
    test_whitener: str
    normalizer_: Normalizer | None = None

    def _shrinkage(self) -> Shrinkage:
        return Shrinkage(self.shrinkage, self.shrinkage_target)

    def _check_adjustment(self) -> None:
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
        return [spectra.of_domain(e, shrinkages) for e in range(len(spectra.domains))]

    def _set_coef(self, whitened: torch.Tensor, spectra: Spectra) -> None:
        """Keep B, and fold into it the whitener that is guessed for unseen domains."""
        shrinkage = self._shrinkage()
        if self.test_whitener == "mean_covariance" and self.whitening == "per_domain":
            guesses = [spectra.mean_covariance([shrinkage])]
        else:
            guesses = self._training_spectra(spectra, [shrinkage])
        coef = torch.stack([guess.whiten(whitened, shrinkage) for guess in guesses]).mean(0)
        single = all(guess.basis.dtype == torch.float32 for guess in guesses)
        dtype = torch.float32 if single else torch.float64
        self.whitened_coef_ = whitened.to(dtype).cpu().numpy()
        self.coef_ = coef.to(dtype).cpu().numpy()

    def adapt(self: Head, X: Any) -> Head:
        """Give a copy of this head that whitens with the covariance of unlabelled rows `X`.

        This uses inputs from the target domain, so it is not domain generalization.
        """
        return self.adapt_batch([self], X)[0]

    @classmethod
    def adapt_batch(cls, heads: Sequence[Head], X: Any) -> list[Head]:
        """Adapt several heads, with one decomposition if they normalize alike."""
        if len({head.normalizer_ for head in heads}) > 1:
            return [head.adapt(X) for head in heads]
        for head in heads:
            check_is_fitted(head)
        X = normalized(check_features(heads[0], X, min_rows=2), heads[0].normalizer_)
        whitened, shrinkages = [h.whitened_coef_ for h in heads], [h._shrinkage() for h in heads]
        adapted = copy.deepcopy(list(heads))
        for head, coef in zip(adapted, _adapted_weights(whitened, shrinkages, X), strict=True):
            head.coef_ = coef
        return adapted


def _adapted_weights(
    whitened: Sequence[np.ndarray], shrinkages: Sequence[Shrinkage], X: np.ndarray
) -> list[np.ndarray]:
    """Fold the whitener of rows `X` into each B'."""
    target = Spectra(Domains(X, {"X": np.arange(len(X))}, torch.device("cpu")))
    if any(weights.dtype == np.float64 for weights in whitened):
        target = target.at_least(torch.float64)
    whitener, adapted = target.of_domain(0, shrinkages), []
    for weights, shrinkage in zip(map(torch.tensor, whitened), shrinkages, strict=True):
        dtype = torch.promote_types(weights.dtype, whitener.basis.dtype)
        adapted.append(whitener.whiten(weights.to(dtype), shrinkage).numpy())
    return adapted


def adapted_layer(
    X: np.ndarray,
    weight: np.ndarray,
    bias: np.ndarray,
    whitened: np.ndarray,
    shrinkage: float,
    target: str,
) -> tuple[np.ndarray, np.ndarray]:
    if len(X) < 2:
        raise UserError("This head whitens its inputs, so it needs at least two.")
    return _adapted_weights([whitened], [Shrinkage(shrinkage, target)], X)[0], bias
