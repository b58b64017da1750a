"""Losses as functions of the logits, for many heads at once.

Logits come as one (heads, classes, rows) tensor per domain. A loss returns its value per head,
in float64, and its gradient in the logits, shaped like them. `heads` says which heads of the
batch are present, since converged ones drop out. No loss is ever negative.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

LossAndGradient = tuple[Tensor, list[Tensor]]
# This keeps subnormal numbers, which are very slow, out of the matrix products.
_LEAST_LOG = -60


@dataclass(frozen=True)
class DomainLabels:
    """One domain's class codes, and each row's share of the domain in float64."""

    labels: Tensor
    shares: Tensor


def softmax(logits: Tensor) -> Tensor:
    """Give the softmax over axis 1, the classes. torch's own takes twice as long on that axis."""
    powers = (logits - logits.amax(1, keepdim=True)).clamp_(min=_LEAST_LOG).exp_()
    return powers.mul_(powers.sum(1, keepdim=True).reciprocal_())


def _cross_entropy(logits: Tensor, targets: DomainLabels) -> tuple[Tensor, Tensor]:
    """Give one domain's mean cross-entropy (heads,), and probabilities less one-hot labels."""
    at_label = targets.labels.expand(len(logits), 1, -1)
    errors = logits - logits.amax(1, keepdim=True)
    of_label = errors.gather(1, at_label)
    totals = errors.clamp_(min=_LEAST_LOG).exp_().sum(1, keepdim=True)
    of_label -= totals.log()
    errors.mul_(totals.reciprocal_()).scatter_(1, at_label, of_label.expm1())
    return -of_label[:, 0].double() @ targets.shares, errors


def _by_row(weights: Tensor, targets: DomainLabels, like: Tensor) -> Tensor:
    """Spread each head's weight of a domain over its rows: (heads, 1, rows)."""
    return (weights[:, None, None] * targets.shares).to(like.dtype)


class CrossEntropy:
    """sum over e of weights[e] * CE_e. Every other loss builds on it."""

    def __init__(
        self, targets: Sequence[DomainLabels], weights: Sequence[float] | None = None
    ) -> None:
        self.targets = targets
        given = targets[0].shares.new_tensor(weights or [1.0] * len(targets))
        self._weights = given[:, None] / given.sum()

    def _combine(self, values: Tensor, heads: Tensor) -> tuple[Tensor, Tensor]:
        """From the (domains, heads) cross-entropies, give the loss and its slope in each."""
        return (self._weights * values).sum(0), self._weights

    def with_offsets(self, logits: Sequence[Tensor], heads: Tensor) -> Sequence[Tensor]:
        """Give the logits whose softmax the cross-entropy takes."""
        return logits

    def __call__(self, logits: Sequence[Tensor], heads: Tensor) -> LossAndGradient:
        """Give each head's loss, and its gradient in the logits."""
        values = []
        gradients = []
        for domain, targets in zip(self.with_offsets(logits, heads), self.targets, strict=True):
            value, errors = _cross_entropy(domain, targets)
            values.append(value)
            gradients.append(errors)
        value, weights = self._combine(torch.stack(values), heads)
        for gradient, weight, targets in zip(gradients, weights, self.targets, strict=True):
            gradient.mul_(_by_row(weight, targets, gradient))
        return value, gradients

    def curvatures(self, logits: Sequence[Tensor]) -> Tensor:
        """Give the plain cross-entropy's second derivative in each logit, over all rows."""
        parts = []
        for domain, targets, weight in zip(logits, self.targets, self._weights, strict=True):
            p = softmax(domain).clamp_(min=1e-12)
            parts.append(p.addcmul_(p, p, value=-1).mul_(_by_row(weight, targets, p)))
        return torch.cat(parts, 2)

    def masses(self, logits: Sequence[Tensor], heads: Tensor) -> list[Tensor]:
        """Give the weight that each row's cross-entropy has at these logits."""
        weights = self._weights.expand(-1, len(heads))
        return list(map(_by_row, weights, self.targets, logits))


class DARELoss(CrossEntropy):
    """mean over e of [ CE_e + penalty * KL(uniform || softmax(logits of the mean row)) ].

    The head is linear, so the logits of a domain's mean row are the mean of its logits. The
    fixed `offsets` (heads, classes) count in the cross-entropy, and not in the penalty.
    """

    def __init__(
        self, targets: Sequence[DomainLabels], penalties: Tensor, offsets: Tensor | None = None
    ) -> None:
        super().__init__(targets)
        self._penalties = penalties
        self._offsets = offsets

    def with_offsets(self, logits: Sequence[Tensor], heads: Tensor) -> Sequence[Tensor]:
        if self._offsets is None:
            return logits
        return [part + self._offsets[heads, :, None].to(part) for part in logits]

    def __call__(self, logits: Sequence[Tensor], heads: Tensor) -> LossAndGradient:
        value, gradients = super().__call__(logits, heads)
        weight = self._penalties[heads] / len(logits)
        shares = [targets.shares.to(logits[0].dtype) for targets in self.targets]
        at_means = torch.stack(list(map(torch.matmul, logits, shares))).double()
        at_means -= at_means.mean(2, keepdim=True)
        n_classes = at_means.shape[2]
        # A huge penalty would magnify the rounding of log(k), and expm1 can overflow.
        near = at_means.expm1().mean(2).log1p()
        far = at_means.logsumexp(2) - math.log(n_classes)
        divergences = torch.where(far < 1, near, far)
        pulls = weight[:, None] / n_classes * (at_means - divergences[:, :, None]).expm1()
        for gradient, pull, share in zip(gradients, pulls.to(shares[0]), shares, strict=True):
            gradient.addcmul_(pull[:, :, None], share)
        return value + weight * divergences.sum(0), gradients


class WorstDomainLoss(CrossEntropy):
    """log(mean over e of exp(sharpness * CE_e)) / sharpness: a smooth maximum over domains."""

    def __init__(self, targets: Sequence[DomainLabels], sharpness: Tensor) -> None:
        super().__init__(targets)
        self._sharpness = sharpness

    def _combine(self, values: Tensor, heads: Tensor) -> tuple[Tensor, Tensor]:
        sharpness = self._sharpness[heads]
        scaled = values * sharpness
        return (scaled.logsumexp(0) - math.log(len(values))) / sharpness, scaled.softmax(0)

    def masses(self, logits: Sequence[Tensor], heads: Tensor) -> list[Tensor]:
        values = []
        for domain, targets in zip(logits, self.targets, strict=True):
            values.append(_cross_entropy(domain, targets)[0])
        _, weights = self._combine(torch.stack(values), heads)
        return list(map(_by_row, weights, self.targets, logits))


class IRMLoss(CrossEntropy):
    """mean over e of [ CE_e + penalty * (d/dw CE_e(w * logits) at w = 1)^2 ]: IRMv1."""

    def __init__(self, targets: Sequence[DomainLabels], penalties: Tensor) -> None:
        super().__init__(targets)
        self._penalties = penalties

    def __call__(self, logits: Sequence[Tensor], heads: Tensor) -> LossAndGradient:
        penalties = self._penalties[heads]
        values = []
        gradients = []
        for domain, targets, weight in zip(logits, self.targets, self._weights, strict=True):
            value, errors = _cross_entropy(domain, targets)
            slope = (errors * domain).sum(1).double() @ targets.shares
            probabilities = softmax(domain)
            spread = domain - (probabilities * domain).sum(1, keepdim=True)
            slope_gradient = spread.mul_(probabilities).add_(errors)
            errors.addcmul_(slope_gradient, (2 * penalties * slope).to(errors)[:, None, None])
            values.append(value + penalties * slope**2)
            gradients.append(errors.mul_(_by_row(weight, targets, errors)))
        return torch.stack(values).mean(0), gradients
