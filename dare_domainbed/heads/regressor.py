"""DARE for a real-valued target, in closed form."""

import copy
import math
from typing import Any, ClassVar

import numpy as np
import torch
from sklearn.base import RegressorMixin
from sklearn.utils import assert_all_finite
from sklearn.utils.validation import check_is_fitted

from dare_domainbed.heads.adjustment import DomainAdjusted
from dare_domainbed.heads.designs import check_room, mean_directions
from dare_domainbed.heads.inputs import check_features, check_number, check_training_set, to_numpy
from dare_domainbed.heads.whitening import Spectra


def _ridge(rows: torch.Tensor, targets: torch.Tensor, l2: float) -> torch.Tensor:
    """Minimise |rows @ b - targets|^2 + l2 |b|^2, through the smaller Gram matrix."""
    wide = rows.shape[1] > rows.shape[0]
    gram = rows @ rows.T if wide else rows.T @ rows
    gram.diagonal().add_(l2)
    inverse = torch.linalg.pinv(gram, hermitian=True)
    return rows.T @ (inverse @ targets) if wide else inverse @ (rows.T @ targets)


class DARERegressor(RegressorMixin, DomainAdjusted):
    """Domain-adjusted least squares.

    Minimises the mean over domains of ``mean((b' W_e x + c - y)^2) + penalty (b' W_e m_e)^2``,
    plus ``l2 |b|^2``. The intercept c is the mean of the domains' label means, and the default
    penalty is the exact constraint ``b' W_e m_e = 0``. Parameters are as for `DAREClassifier`.

    Attributes
    ----------
    coef_, intercept_ : the linear function that scores unseen domains.
    whitened_coef_ : b, which applies to whitened features.
    """

    __metadata_request__fit: ClassVar = {"sample_domain": True}

    def __init__(
        self,
        shrinkage: float = 0.1,
        penalty: float = math.inf,
        l2: float = 1e-2,
        *,
        shrinkage_target: str = "identity",
        test_whitener: str = "mean_whitener",
        whitening: str = "per_domain",
        device: Any = None,
    ) -> None:
        self.shrinkage = shrinkage
        self.penalty = penalty
        self.l2 = l2
        self.shrinkage_target = shrinkage_target
        self.test_whitener = test_whitener
        self.whitening = whitening
        self.device = device

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "coef_")

    def fit(self, X: Any, y: Any, sample_domain: Any = None) -> "DARERegressor":
        """Fit on features `X`, targets `y` and each row's domain (one domain if None)."""
        draft = copy.copy(self)  # A refused fit leaves this head as it was.
        draft._fit(X, y, sample_domain)
        self.__dict__ = dict(vars(draft))
        return self

    def _fit(self, X: Any, y: Any, sample_domain: Any) -> None:
        self._check_adjustment()
        check_number("l2", self.l2, 0, 1e30)
        domains, y = check_training_set(self, X, y, sample_domain, numeric_y=True)
        y = y.astype(np.float64)
        assert_all_finite(y, input_name="y")  # A None among objects has only now become NaN.
        self.intercept_ = float(np.mean([y[rows].mean() for rows in domains.rows]))
        domains.dtype = torch.float64  # A Gram matrix squares the condition number.
        spectra, shrinkage = Spectra(domains), self._shrinkage()
        blocks, means, targets = [], [], []
        for e, spectrum in enumerate(self._training_spectra(spectra, [shrinkage])):
            weight = (len(domains) * domains.sizes[e]) ** -0.5
            blocks += [weight * spectrum.whiten(block, shrinkage) for block in domains.blocks(e)]
            means.append(spectrum.whiten(domains.means[e], shrinkage))
            targets.append(weight * (y[domains.rows[e]] - self.intercept_))
        rows = torch.cat(blocks)
        del blocks
        if math.isinf(self.penalty):
            directions, lengths = mean_directions(torch.stack(means), rows.norm())
            check_room(lengths, domains.n_features)
            forbidden = directions[lengths > 0]
            rows.addmm_(rows @ forbidden.T, forbidden, alpha=-1)
        else:
            rows = torch.cat([rows, (self.penalty / len(domains)) ** 0.5 * torch.stack(means)])
            targets.append(np.zeros(len(domains)))
        solution = _ridge(rows, torch.from_numpy(np.concatenate(targets)).to(rows), self.l2)
        self._set_coef(solution, spectra)

    def predict(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        return check_features(self, X) @ self.coef_ + self.intercept_

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Give R^2 on `X` and `y`."""
        return super().score(X, to_numpy(y), to_numpy(sample_weight))
