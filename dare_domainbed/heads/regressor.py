"""DARE for a real-valued target, in closed form."""

import copy
import math
from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from sklearn.base import RegressorMixin
from sklearn.utils import assert_all_finite
from sklearn.utils.validation import check_is_fitted

from dare_domainbed.heads.linalg import ridge, triangular_root
from dare_domainbed.heads.normalizing import normalized
from dare_domainbed.heads.validation import (
    FIT_REQUESTS,
    Domains,
    check_features,
    check_flag,
    check_number,
    check_training_set,
    to_numpy,
)
from dare_domainbed.heads.whitening.covariance import Spectra
from dare_domainbed.heads.whitening.mixin import DomainAdjusted
from dare_domainbed.heads.whitening.whiteners import Whiteners


def _rows_and_targets(
    domains: Domains, whiteners: Whiteners, targets: Sequence[torch.Tensor]
) -> Iterator[torch.Tensor]:
    """Yield the least-squares system in blocks, with the target as the last column."""
    domain_share = 1 / len(domains)
    means = (whiteners.penalties / len(domains)).sqrt() * whiteners.means[0]
    yield torch.nn.functional.pad(means, (0, 1))  # Heavy rows go first, for the QR's accuracy.
    for spectrum, members in enumerate(whiteners.members):
        for domain in members:
            weighted_targets = targets[domain] * (domains.shares[domain] / len(domains)).sqrt()
            start = 0
            for block in domains.weighted_blocks(domain, torch.float64, 0.0, domain_share):
                rows = whiteners.apply(spectrum, block[None], slice(None))[0]
                yield torch.cat([rows, weighted_targets[start : start + len(rows), None]], 1)
                start += len(rows)


def _least_squares(system: torch.Tensor, forbidden: torch.Tensor, l2: float) -> torch.Tensor:
    """Solve the ridge problem among the vectors orthogonal to the rows of `forbidden`."""
    rows, targets = system[:, :-1], system[:, -1]
    if len(forbidden) == 0 and len(rows) >= rows.shape[1]:
        return ridge(rows, targets, l2, rows.new_ones(rows.shape[1]).diag())
    # The answer lies in the span of the rows, and a QR keeps the forbidden part of it in front.
    allowed = torch.linalg.qr(torch.cat([forbidden, rows]).T).Q[:, len(forbidden) :]
    return ridge(rows, targets, l2, allowed)


@dataclass(repr=False, eq=False)
class DARERegressor(RegressorMixin, DomainAdjusted):
    """Domain-adjusted least squares.

    Minimises the mean over domains of ``mean((b' W_e x + c - y)^2) + penalty (b' W_e m_e)^2``,
    plus ``l2 |b|^2``. The intercept c is the mean of the domains' label means, and the default
    penalty is the exact constraint ``b' W_e m_e = 0``. Parameters are as for `DAREClassifier`.

    Attributes
    ----------
    coef_, intercept_ : the linear function that scores unseen domains.
    whitened_coef_ : b, which applies to whitened features.
    normalizer_ : what rows go through first, or None.
    feature_scale_ : as for `DAREClassifier`.
    """

    __metadata_request__fit: ClassVar = FIT_REQUESTS

    shrinkage: float = 0.1
    penalty: float = math.inf
    l2: float = 1e-2
    _: KW_ONLY
    shrinkage_target: str = "identity"
    test_whitener: str = "mean_whitener"
    whitening: str = "per_domain"
    normalize: bool = False
    device: Any = None

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "coef_")

    def fit(
        self, X: Any, y: Any, sample_domain: Any = None, sample_weight: Any = None
    ) -> "DARERegressor":
        """Fit on features `X`, targets `y` and each row's domain (one domain if None).

        A whole-number `sample_weight` counts as that many copies of its row.
        """
        draft = copy.copy(self)  # A refused fit leaves this head as it was.
        draft._fit(X, y, sample_domain, sample_weight)
        self.__dict__ = dict(vars(draft))
        return self

    def _fit(self, X: Any, y: Any, sample_domain: Any, sample_weight: Any) -> None:
        """Check the settings and the data, prepare the rows, and solve."""
        self._check_adjustment()
        check_number("l2", self.l2, 0, 1e30)
        check_flag("normalize", self.normalize)
        domains, y = check_training_set(self, X, y, sample_domain, sample_weight, numeric_y=True)
        y = y.astype(np.float64)
        assert_all_finite(y, input_name="y")  # A None among objects has only now become NaN.

        self.normalizer_ = None
        if self.normalize:
            domains, self.normalizer_ = domains.normalized()
        domains, self.feature_scale_ = domains.in_usual_unit()
        targets = [torch.from_numpy(y[rows]).to(domains.device) for rows in domains.rows]
        label_means = list(map(torch.dot, targets, domains.shares))
        self.intercept_ = float(torch.stack(label_means).mean())
        self._solve(domains, [target - self.intercept_ for target in targets])
        self.coef_ = self.coef_ * self.feature_scale_

    def _solve(self, domains: Domains, centred_targets: Sequence[torch.Tensor]) -> None:
        """Set the coefficients to the least-squares solution on the whitened domains."""
        spectra = Spectra(domains).at_least(torch.float64)
        shrinkages = [self._shrinkage()]
        penalty = domains.means.new_tensor([float(self.penalty)])
        training_spectra = self._training_spectra(spectra, shrinkages)
        whiteners = Whiteners(domains, training_spectra, shrinkages, penalty)
        system = triangular_root(_rows_and_targets(domains, whiteners, centred_targets))
        self._set_coef(_least_squares(system, whiteners.forbidden_rows(0), self.l2), spectra)

    def predict(self, X: Any) -> np.ndarray:
        """Give each row's predicted target."""
        check_is_fitted(self)
        return normalized(check_features(self, X), self.normalizer_) @ self.coef_ + self.intercept_

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Give R^2 on `X` and `y`."""
        return super().score(X, to_numpy(y), to_numpy(sample_weight))
