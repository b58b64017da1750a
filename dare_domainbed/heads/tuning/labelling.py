"""A few labels from the target: which rows to ask for, and what to learn from the answers.

The head's error is taken as a Gaussian process over the target's rows, so that one label says
something of the rows near it. No matrix here grows with the square of the target's size.
"""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor

from dare_domainbed.heads.linalg import product

_LOCALITY = 2
_NOISE = 0.1
# Rows that the head is sure of may be wrong too, so they count this much at least.
_LEAST_UNCERTAINTY = 0.1
MOST_CANDIDATES = 2_000
# How large a correction is expected to be, beside how much the logits vary. Where classes overlap,
# they vary little, and so a surprising label is taken for noise.
_PRIOR_DEVIATION = 0.4
# Many labels must be able to overrule a weak head, so past a few, that variation has a floor.
_FEW_LABELS_A_CLASS, _SPREAD_WITH_MANY_LABELS = 5, 2.5
_SHARE_OF_THE_BIAS = 0.3


def _covariance(rows: Tensor, others: Tensor) -> Tensor:
    """Both have unit length."""
    return product(rows, others.T).sub_(1).mul_(_LOCALITY).exp_()


def most_informative(units: Tensor, uncertainty: Tensor, count: int) -> list[int]:
    """Choose rows one by one, each to lower the variance of the uncertain rows' errors most."""
    chosen: list[int] = []
    covariance = _covariance(units, units)
    weights = (uncertainty + _LEAST_UNCERTAINTY).to(covariance)
    for _ in range(min(count, len(units))):
        variance = covariance.diagonal() + _NOISE
        gains = weights @ covariance.square() / variance
        gains[chosen] = -1
        chosen.append(best := int(gains.argmax()))
        column = covariance[best].clone()
        covariance.addr_(column, column, alpha=-1 / float(variance[best]))
    return chosen


@dataclass(frozen=True)
class Corrector:
    """Spreads the errors that labels reveal to the rows near them. Labelled rows come first."""

    labels: Tensor  # (labelled rows, classes), one-hot
    reach: Tensor  # (rows, labelled rows that are used)

    @classmethod
    def of(cls, units: Tensor, labels: Tensor) -> "Corrector":
        covariance = _covariance(units, units[: min(len(labels), MOST_CANDIDATES)])
        among = covariance[: covariance.shape[1]]
        noisy = among + _NOISE * torch.eye(len(among))
        return cls(labels, torch.linalg.solve(noisy, covariance, left=False))

    def __call__(self, guesses: Tensor) -> Tensor:
        errors = self.labels - guesses[: len(self.labels)]
        guesses = (guesses + self.reach @ errors[: self.reach.shape[1]]).clamp(min=1e-6)
        guesses[: len(self.labels)] = self.labels
        return guesses / guesses.sum(1, keepdim=True)


def correction(rows: Tensor, scores: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Give what to add to a layer's weight and bias: a penalised logistic fit from its `scores`.

    The first of the target's `rows` have the one-hot `labels`.
    """
    middle = rows.mean(0)
    floor = _SPREAD_WITH_MANY_LABELS * (1 - _FEW_LABELS_A_CLASS * labels.shape[1] / len(labels))
    deviation = _PRIOR_DEVIATION * max(float(scores.var(0, correction=0).mean().sqrt()), floor)
    scale = deviation / (float(rows.var(0, correction=0).sum().sqrt()) or 1)
    constant = deviation * _SHARE_OF_THE_BIAS
    known = torch.nn.functional.pad((rows[: len(labels)] - middle) * scale, (0, 1), value=constant)
    # The best change lies in the span of the labelled rows, which has far fewer dimensions.
    span, upper = torch.linalg.qr(known.double().T)
    known, scores, labels = upper.T, scores[: len(labels)].double(), labels.double()

    def loss_and_gradient(flat: np.ndarray) -> tuple[float, np.ndarray]:
        change = torch.from_numpy(flat).reshape(labels.shape[1], -1)
        logs = (scores + known @ change.T).log_softmax(1)
        loss = change.square().sum() / 2 - (labels * logs).sum()
        return float(loss), (change + (logs.exp() - labels).T @ known).flatten().numpy()

    start = np.zeros(labels.shape[1] * known.shape[1])
    found = minimize(loss_and_gradient, start, jac=True, method="L-BFGS-B").x
    change = (torch.from_numpy(found).reshape(labels.shape[1], -1) @ span.T).to(rows)
    weight = scale * change[:, :-1]
    return weight, constant * change[:, -1] - weight @ middle
