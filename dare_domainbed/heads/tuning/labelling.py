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

# How fast the errors of two rows part as their cosine falls, and the variance of a label's own.
_LOCALITY = 2
_NOISE = 0.1
# Rows that the head is sure of may be wrong too, so they count this much at least.
_LEAST_UNCERTAINTY = 0.1
MOST_CANDIDATES = 2_000
# How large a correction is expected to be, beside how much the logits vary. Where classes overlap,
# they vary little, and so a surprising label is taken for noise.
_PRIOR_DEVIATION = 0.4
# Many labels must be able to overrule a weak head, so past a few, that variation has a floor.
_FEW_LABELS_PER_CLASS = 5
_SPREAD_WITH_MANY_LABELS = 2.5
# The expected correction of the bias, beside that of the weights.
_SHARE_OF_THE_BIAS = 0.3


def _covariance(rows: Tensor, others: Tensor) -> Tensor:
    """Give the covariance of the errors at two sets of rows, all of unit length."""
    return product(rows, others.T).sub_(1).mul_(_LOCALITY).exp_()


def most_informative(directions: Tensor, uncertainty: Tensor, count: int) -> list[int]:
    """Choose rows one by one, each to lower the variance of the uncertain rows' errors most."""
    chosen: list[int] = []
    covariance = _covariance(directions, directions)
    weights = (uncertainty + _LEAST_UNCERTAINTY).to(covariance)
    for _ in range(min(count, len(directions))):
        variance = covariance.diagonal() + _NOISE
        gains = weights @ covariance.square() / variance
        gains[chosen] = -1
        best = int(gains.argmax())
        chosen.append(best)
        column = covariance[best].clone()
        covariance.addr_(column, column, alpha=-1 / float(variance[best]))
    return chosen


@dataclass(frozen=True)
class Corrector:
    """Spreads the errors that labels reveal to the rows near them. Labelled rows come first."""

    labels: Tensor  # (labelled rows, classes), one-hot
    reach: Tensor  # (rows, labelled rows that are used)

    @classmethod
    def of(cls, directions: Tensor, labels: Tensor) -> "Corrector":
        """Take every row's unit vector, and the labels of the first rows."""
        covariance = _covariance(directions, directions[: min(len(labels), MOST_CANDIDATES)])
        among = covariance[: covariance.shape[1]]
        noisy = among + _NOISE * torch.eye(len(among))
        return cls(labels, torch.linalg.solve(noisy, covariance, left=False))

    def __call__(self, guesses: Tensor) -> Tensor:
        """Give the (rows, classes) probabilities `guesses`, put right by the labels."""
        errors = self.labels - guesses[: len(self.labels)]
        guesses = (guesses + self.reach @ errors[: self.reach.shape[1]]).clamp(min=1e-6)
        guesses[: len(self.labels)] = self.labels
        return guesses / guesses.sum(1, keepdim=True)


def _penalised_logistic_fit(rows: Tensor, scores: Tensor, labels: Tensor) -> Tensor:
    """Give the weights whose logits, added to `scores`, fit the labels under an l2 of 1."""
    n_classes = labels.shape[1]

    def loss_and_gradient(flat: np.ndarray) -> tuple[float, np.ndarray]:
        weights = torch.from_numpy(flat).reshape(n_classes, -1)
        logs = (scores + rows @ weights.T).log_softmax(1)
        loss = weights.square().sum() / 2 - (labels * logs).sum()
        gradient = weights + (logs.exp() - labels).T @ rows
        return float(loss), gradient.flatten().numpy()

    start = np.zeros(n_classes * rows.shape[1])
    solution = minimize(loss_and_gradient, start, jac=True, method="L-BFGS-B").x
    return torch.from_numpy(solution).reshape(n_classes, -1)


def correction(rows: Tensor, scores: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Give what to add to a layer's weight and bias: a penalised logistic fit from its `scores`.

    The first of the target's `rows` have the one-hot `labels`.
    """
    n_labelled, n_classes = labels.shape
    spread_of_scores = float(scores.var(0, correction=0).mean().sqrt())
    floor = _SPREAD_WITH_MANY_LABELS * (1 - _FEW_LABELS_PER_CLASS * n_classes / n_labelled)
    deviation = _PRIOR_DEVIATION * max(spread_of_scores, floor)

    # In these units, an l2 of 1 expects a correction of that deviation.
    middle = rows.mean(0)
    scale = deviation / (float(rows.var(0, correction=0).sum().sqrt()) or 1)
    constant = deviation * _SHARE_OF_THE_BIAS
    labelled = torch.nn.functional.pad((rows[:n_labelled] - middle) * scale, (0, 1), value=constant)

    # The best change lies in the span of the labelled rows, which has far fewer dimensions.
    span, upper = torch.linalg.qr(labelled.double().T)
    in_span = _penalised_logistic_fit(upper.T, scores[:n_labelled].double(), labels.double())
    change = (in_span @ span.T).to(rows)
    weight = scale * change[:, :-1]
    return weight, constant * change[:, -1] - weight @ middle
