"""DARE's two assumptions: whitening aligns the domains, and a new whitener can be guessed."""

from itertools import combinations

import numpy as np
import torch

from dare_domainbed.diagnosis.arms import Case
from dare_domainbed.heads.classifiers import DAREClassifier, LinearProbe
from dare_domainbed.heads.inputs import Domains
from dare_domainbed.heads.layers import Layer
from dare_domainbed.heads.whitening import Spectra

ALIGNED_RAW, ALIGNED_WHITENED = "cosine before whitening", "cosine after whitening"
GUESS_ERROR, IDENTITY_ERROR = "error of the guessed whitener", "error of no whitening"
_DIRECTIONS = 512
_L2 = 1e-2


def _own_classifier(X: torch.Tensor, y: np.ndarray, n_classes: int) -> np.ndarray:
    # At one scale, the same l2 pulls equally hard before and after whitening.
    scaled = X / X.var(0).mean().sqrt().clamp(min=1e-30)
    return Layer.of(LinearProbe(_L2).fit(scaled, y), n_classes).weight


def _mean_cosine(weights: list[np.ndarray], classes: list[np.ndarray]) -> float | None:
    cosines = []
    for a, b in combinations(range(len(weights)), 2):
        if len(shared := np.intersect1d(classes[a], classes[b])) > 1:
            first, second = (
                torch.from_numpy(w[shared] - w[shared].mean(0)) for w in (weights[a], weights[b])
            )
            cosines.append(float(torch.cosine_similarity(first, second, dim=1).mean()))
    return float(np.mean(cosines)) if cosines else None


def measure_geometry(case: Case) -> dict[str, float]:
    """Use each domain's in split, and DARE's default shrinkage."""
    if not np.isfinite(case.rows.X).all():
        return {}
    members = {env: split.in_rows for env, split in enumerate(case.splits)}
    domains = Domains(case.rows.X, members, case.device or torch.device("cpu"))
    shrinkage, spectra = DAREClassifier()._shrinkage(), Spectra(domains)
    whiteners = [spectra.of_domain(env, [shrinkage]) for env in members]

    raw, whitened, classes = [], [], []
    for env, rows in members.items():
        X, y = torch.cat(list(domains.blocks(env))), case.rows.y[rows]
        if len(np.unique(y)) > 1:
            raw.append(_own_classifier(X, y, case.n_classes))
            whitened.append(_own_classifier(whiteners[env].whiten(X, shrinkage), y, case.n_classes))
            classes.append(np.unique(y))

    # Random orthonormal directions give a Frobenius norm without forming a d x d matrix.
    shape = domains.n_features, min(domains.n_features, _DIRECTIONS)
    directions = torch.linalg.qr(torch.randn(shape, generator=torch.Generator().manual_seed(0))).Q.T
    directions = directions.to(domains.device)
    images = [whitener.whiten(directions, shrinkage) for whitener in whiteners]
    true = images.pop(case.test_env)
    best_multiple = (true * directions).sum() / len(directions)
    found = {
        ALIGNED_RAW: _mean_cosine(raw, classes),
        ALIGNED_WHITENED: _mean_cosine(whitened, classes),
        GUESS_ERROR: float((torch.stack(images).mean(0) - true).norm() / true.norm()),
        IDENTITY_ERROR: float((best_multiple * directions - true).norm() / true.norm()),
    }
    return {name: value for name, value in found.items() if value is not None}
