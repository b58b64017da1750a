"""DARE's two assumptions: whitening aligns the domains, and a new whitener can be guessed."""

from collections import defaultdict
from itertools import combinations

import numpy as np
import torch

from dare_domainbed.diagnosis.arms import Case
from dare_domainbed.heads.adapter import layer_of
from dare_domainbed.heads.classifiers import DAREClassifier, LinearProbe
from dare_domainbed.heads.validation import Domains
from dare_domainbed.heads.whitening.covariance import Spectra

ALIGNED_RAW, ALIGNED_WHITENED = "cosine before whitening", "cosine after whitening"
ALIGNED_POOLED = "cosine after one pooled whitener"
GUESS_ERROR, IDENTITY_ERROR = "error of the guessed whitener", "error of no whitening"
_DIRECTIONS = 512
_L2 = 1e-2


def _own_classifier(X: torch.Tensor, y: np.ndarray, n_classes: int) -> np.ndarray:
    # At one scale, the same l2 pulls equally hard before and after whitening.
    scaled = X / X.var(0).mean().sqrt().clamp(min=1e-30)
    return layer_of(LinearProbe(_L2).fit(scaled, y), n_classes).weight


def _mean_cosine(weights: list[np.ndarray], classes: list[np.ndarray]) -> float | None:
    cosines = []
    for a, b in combinations(range(len(weights)), 2):
        if len(shared := np.intersect1d(classes[a], classes[b])) > 1:
            first, second = (
                torch.from_numpy(w[shared] - w[shared].mean(0)) for w in (weights[a], weights[b])
            )
            cosines.append(float(torch.cosine_similarity(first, second, dim=1).mean()))
    return float(np.mean(cosines)) if cosines else None


def _error_up_to_scale(guess: torch.Tensor, true: torch.Tensor) -> float:
    """Give the relative error of the best multiple of `guess`: scale changes no prediction."""
    guess, true = guess.double(), true.double()
    best_multiple = (guess * true).sum() / guess.square().sum()
    return float((best_multiple * guess - true).norm() / true.norm())


def measure_geometry(case: Case) -> list[dict[str, float]]:
    """Give the figures with each domain held out in turn, since they share nearly all the work.

    They use each domain's in split, and DARE's default shrinkage.
    """
    if not np.isfinite(case.features.X).all():
        return [{} for _ in case.splits]
    members = {env: split.in_rows for env, split in enumerate(case.splits)}
    domains = Domains(case.features.X, members, case.device or torch.device("cpu"))
    shrinkage, spectra = DAREClassifier()._shrinkage(), Spectra(domains)
    whiteners = [spectra.of_domain(env, [shrinkage]) for env in members]
    # Any whitener can raise the cosine. A shared one shows how much, without adjusting a domain.
    pooled = spectra.pooled([shrinkage])

    weights: dict[str, list[np.ndarray]] = defaultdict(list)
    classes = []
    for env, rows in members.items():
        X, y = torch.cat(list(domains.blocks(env))), case.features.y[rows]
        if len(np.unique(y)) > 1:
            weights[ALIGNED_RAW].append(_own_classifier(X, y, case.features.n_classes))
            for name, whitener in ((ALIGNED_POOLED, pooled), (ALIGNED_WHITENED, whiteners[env])):
                whitened = whitener.whiten(X, shrinkage)
                weights[name].append(_own_classifier(whitened, y, case.features.n_classes))
            classes.append(np.unique(y))
    cosines = {
        name: cosine
        for name, of_domains in weights.items()
        if (cosine := _mean_cosine(of_domains, classes)) is not None
    }

    # Random orthonormal directions give a Frobenius norm without forming a d x d matrix.
    shape = domains.n_features, min(domains.n_features, _DIRECTIONS)
    directions = torch.linalg.qr(torch.randn(shape, generator=torch.Generator().manual_seed(0))).Q.T
    directions = directions.to(domains.device)
    images = [whitener.whiten(directions, shrinkage) for whitener in whiteners]
    guesses = (torch.stack(images[:env] + images[env + 1 :]).mean(0) for env in members)
    return [
        {
            **cosines,
            GUESS_ERROR: _error_up_to_scale(guess, true),
            IDENTITY_ERROR: _error_up_to_scale(directions, true),
        }
        for guess, true in zip(guesses, images, strict=True)
    ]
