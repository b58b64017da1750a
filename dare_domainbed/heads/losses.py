"""Losses as functions of the logits, for many heads at once.

Logits come as one (heads, classes, rows) tensor per domain. A loss returns its value per head,
in float64, and its gradient in the logits, shaped like them. `heads` says which heads of the
batch are present, since converged ones drop out.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

Loss = Callable[[Sequence[Tensor], Tensor], tuple[Tensor, list[Tensor]]]


def _cross_entropy(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Give one domain's mean cross-entropy (heads,), and probabilities less one-hot labels."""
    at_label = labels.expand(len(logits), 1, -1)
    log_probabilities = logits.log_softmax(1)
    own = log_probabilities.gather(1, at_label)
    # The clamp keeps subnormal numbers, which are very slow, out of the matrix products.
    errors = log_probabilities.clamp_(min=-60).exp_().scatter_(1, at_label, own.expm1())
    return -own.mean((1, 2), dtype=torch.float64), errors


def _per_head(values: Tensor, like: Tensor) -> Tensor:
    return values.to(like.dtype)[:, None, None]


def weighted_cross_entropy(labels: Sequence[Tensor], weights: Sequence[float]) -> Loss:
    """sum over e of weights[e] * CE_e."""

    def loss(logits: Sequence[Tensor], heads: Tensor) -> tuple[Tensor, list[Tensor]]:
        values, gradients = [], []
        for domain, y, weight in zip(logits, labels, weights, strict=True):
            value, errors = _cross_entropy(domain, y)
            values.append(weight * value)
            gradients.append(errors.mul_(weight / len(y)))
        return torch.stack(values).sum(0), gradients

    return loss


def dare_loss(labels: Sequence[Tensor], penalties: Tensor) -> Loss:
    """mean over e of [ CE_e + penalty * KL(uniform || softmax(logits of the mean row)) ].

    The head is linear, so the logits of a domain's mean row are the mean of its logits.
    """
    fit = weighted_cross_entropy(labels, [1 / len(labels)] * len(labels))

    def loss(logits: Sequence[Tensor], heads: Tensor) -> tuple[Tensor, list[Tensor]]:
        value, gradients = fit(logits, heads)
        weight = penalties[heads] / len(logits)
        for domain, gradient in zip(logits, gradients, strict=True):
            _, n_classes, n_rows = domain.shape
            at_mean = domain.mean(2).double().log_softmax(1)
            value += weight * (-at_mean.mean(1) - math.log(n_classes))
            pull = weight[:, None] * (at_mean.exp() - 1 / n_classes) / n_rows
            gradient += pull.to(gradient.dtype)[:, :, None]
        return value, gradients

    return loss


def worst_domain_loss(labels: Sequence[Tensor], sharpness: Tensor) -> Loss:
    """log(mean over e of exp(sharpness * CE_e)) / sharpness: a smooth maximum over domains."""

    def loss(logits: Sequence[Tensor], heads: Tensor) -> tuple[Tensor, list[Tensor]]:
        values, gradients = zip(*map(_cross_entropy, logits, labels), strict=True)
        scaled = torch.stack(values) * sharpness[heads]
        for gradient, weight in zip(gradients, scaled.softmax(0), strict=True):
            gradient.mul_(_per_head(weight / gradient.shape[2], gradient))
        return (scaled.logsumexp(0) - math.log(len(logits))) / sharpness[heads], list(gradients)

    return loss


def irm_loss(labels: Sequence[Tensor], penalties: Tensor) -> Loss:
    """mean over e of [ CE_e + penalty * (d/dw CE_e(w * logits) at w = 1)^2 ]: IRMv1."""

    def loss(logits: Sequence[Tensor], heads: Tensor) -> tuple[Tensor, list[Tensor]]:
        values, gradients = [], []
        for domain, y in zip(logits, labels, strict=True):
            value, errors = _cross_entropy(domain, y)
            slope = (errors * domain).sum(1).mean(1, dtype=torch.float64)
            probabilities = domain.softmax(1)
            spread = domain - (probabilities * domain).sum(1, keepdim=True)
            slope_gradient = spread.mul_(probabilities).add_(errors)
            errors.addcmul_(slope_gradient, _per_head(2 * penalties[heads] * slope, errors))
            values.append(value + penalties[heads] * slope**2)
            gradients.append(errors.div_(len(y) * len(logits)))
        return torch.stack(values).mean(0), gradients

    return loss
