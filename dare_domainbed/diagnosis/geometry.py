"""DARE's two assumptions: whitening aligns the domains, and a new whitener can be guessed."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import combinations

import numpy as np
import torch

from dare_domainbed.data.features import Features
from dare_domainbed.diagnosis.arms import HeldOutCase
from dare_domainbed.heads.adapter import layer_of
from dare_domainbed.heads.classifiers import DAREClassifier, LinearProbe
from dare_domainbed.heads.validation import Domains
from dare_domainbed.heads.whitening.covariance import Shrinkage, Spectra, Spectrum

ALIGNED_RAW, ALIGNED_WHITENED = "cosine before whitening", "cosine after whitening"
ALIGNED_POOLED = "cosine after one pooled whitener"
GUESS_ERROR, IDENTITY_ERROR = "error of the guessed whitener", "error of no whitening"
_DIRECTIONS = 512  # With more features than this, a norm is estimated and not computed.
_L2 = 1e-2


def _own_classifier(X: torch.Tensor, y: np.ndarray, n_classes: int) -> np.ndarray:
    """Give the weights of a probe on one domain's rows."""
    # At one scale, the same l2 pulls equally hard before and after whitening.
    scaled = X / X.var(0).mean().sqrt().clamp(min=1e-30)
    return layer_of(LinearProbe(_L2).fit(scaled, y), n_classes).weight


def _centred(weight: np.ndarray) -> torch.Tensor:
    """Subtract the mean over the classes, which changes no prediction."""
    return torch.from_numpy(weight - weight.mean(0))


def _mean_cosine(weights: list[np.ndarray], classes: list[np.ndarray]) -> float | None:
    """Average the cosine of two domains' weights, over their shared classes and all pairs."""
    cosines = []
    for first, second in combinations(range(len(weights)), 2):
        shared = np.intersect1d(classes[first], classes[second])
        if len(shared) > 1:
            by_class = torch.cosine_similarity(
                _centred(weights[first][shared]), _centred(weights[second][shared]), dim=1
            )
            cosines.append(float(by_class.mean()))
    return float(np.mean(cosines)) if cosines else None


def _error_up_to_scale(guess: torch.Tensor, true: torch.Tensor) -> float:
    """Give the relative error of the best multiple of `guess`: scale changes no prediction."""
    guess = guess.double()
    true = true.double()
    best_multiple = (guess * true).sum() / guess.square().sum()
    return float((best_multiple * guess - true).norm() / true.norm())


def _alignment(
    features: Features,
    rows_by_env: Mapping[int, np.ndarray],
    domains: Domains,
    whiteners: Sequence[Spectrum],
    pooled: Spectrum,
    shrinkage: Shrinkage,
) -> dict[str, float]:
    """Give how well the domains' own classifiers agree: raw, and under each kind of whitener."""
    weights: dict[str, list[np.ndarray]] = defaultdict(list)
    classes = []
    for env, rows in rows_by_env.items():
        y = features.y[rows]
        if len(np.unique(y)) < 2:
            continue
        classes.append(np.unique(y))
        X = torch.cat(list(domains.blocks(env)))
        weights[ALIGNED_RAW].append(_own_classifier(X, y, features.n_classes))
        for name, whitener in ((ALIGNED_POOLED, pooled), (ALIGNED_WHITENED, whiteners[env])):
            whitened = whitener.whiten(X, shrinkage)
            weights[name].append(_own_classifier(whitened, y, features.n_classes))
    cosines = {}
    for name, of_domains in weights.items():
        cosine = _mean_cosine(of_domains, classes)
        if cosine is not None:
            cosines[name] = cosine
    return cosines


def _guessing_errors(
    domains: Domains, whiteners: Sequence[Spectrum], shrinkage: Shrinkage
) -> list[dict[str, float]]:
    """Give how far each domain's whitener lies from the others' mean, and from the identity."""
    # Random orthonormal directions give a Frobenius norm without forming a d x d matrix.
    shape = domains.n_features, min(domains.n_features, _DIRECTIONS)
    gaussian = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    directions = torch.linalg.qr(gaussian).Q.T.to(domains.device)
    whitened = [whitener.whiten(directions, shrinkage) for whitener in whiteners]
    errors = []
    for env, true in enumerate(whitened):
        guess = torch.stack(whitened[:env] + whitened[env + 1 :]).mean(0)
        errors.append(
            {
                GUESS_ERROR: _error_up_to_scale(guess, true),
                IDENTITY_ERROR: _error_up_to_scale(directions, true),
            }
        )
    return errors


def measure_geometry(case: HeldOutCase) -> list[dict[str, float]]:
    """Give the figures with each domain held out in turn, since they share nearly all the work.

    They use each domain's in split, and DARE's default shrinkage.
    """
    if not np.isfinite(case.features.X).all():
        return [{} for _ in case.splits]
    rows_by_env = {env: split.in_rows for env, split in enumerate(case.splits)}
    device = case.device or torch.device("cpu")
    domains, _ = Domains(case.features.X, rows_by_env, device).in_usual_unit()  # As DARE does.
    shrinkage = DAREClassifier()._shrinkage()
    spectra = Spectra(domains)
    whiteners = [spectra.of_domain(env, [shrinkage]) for env in rows_by_env]
    # Any whitener can raise the cosine. A shared one shows how much, without adjusting a domain.
    pooled = spectra.pooled([shrinkage])
    cosines = _alignment(case.features, rows_by_env, domains, whiteners, pooled, shrinkage)
    return [{**cosines, **errors} for errors in _guessing_errors(domains, whiteners, shrinkage)]
