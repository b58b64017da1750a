"""Upper bounds, in float64, on how far a head's objective lies above the least.

Take the loss as weighted cross-entropies plus a rest, and the rest as its tangent, which lies
below it if it is convex. For any probabilities q in place of the head's own p, duality gives

    gap <= sum over rows of mass * KL(q || p) + |gradient at q|^2 / (2 l2),

provided that the gradient at q is zero in every weight that l2 spares. Each bound chooses a q,
and uses KL(q || p) <= sum of (q - p)^2 / p. IRM's rest is not convex, so there a small bound
shows a stationary point.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from dare_domainbed.heads.solver.hessian import SharedHessian
from dare_domainbed.heads.solver.lbfgs import backward, contrasts_of, forward
from dare_domainbed.heads.solver.losses import CrossEntropy, softmax
from dare_domainbed.heads.solver.operators import Operator
from dare_domainbed.heads.solver.preconditioners import Iterate


class DualityGap:
    """Some heads' weights (heads, contrasts, width), evaluated afresh."""

    def __init__(
        self,
        operator: Operator,
        loss: CrossEntropy,
        heads: Tensor,
        l2: Tensor,
        weights: Tensor,
    ) -> None:
        self._operator = operator
        self._loss = loss
        self._heads = heads
        self._l2 = l2
        self._contrasts = contrasts_of(weights)
        self.weights = operator.constrain(weights, heads)
        self._logits = forward(operator, self._contrasts, self.weights, heads)
        self._masses = loss.masses(self._logits, heads)
        value, self._in_logits = loss(self._logits, heads)
        self.objective = value + l2 / 2 * (self.weights * operator.penalised).square().sum((1, 2))

    def _gradient(self, in_logits: Sequence[Tensor]) -> Tensor:
        """Give the objective's gradient in the weights, from the loss's gradient in the logits."""
        fit = backward(self._operator, self._contrasts, in_logits, self._heads)
        ridge = self._l2[:, None, None] * self.weights * self._operator.penalised
        return self._operator.constrain(fit + ridge, self._heads)

    def gap_by_ridge(self) -> Tensor:
        """Bound each head's gap by the curvature of the ridge, and of the loss in the intercept."""
        if self._operator.centre is None:
            in_logits = self._in_logits
            divergence = torch.zeros_like(self._l2)
        else:
            in_logits, divergence = self._with_intercept_settled()
        squares = (self._gradient(in_logits) * self._operator.penalised).square().sum((1, 2))
        gap = divergence + torch.where(squares == 0, 0, squares / (2 * self._l2))
        return torch.fmin(gap, self.objective)  # No objective is negative.

    def _with_intercept_settled(self) -> tuple[list[Tensor], Tensor]:
        """Take for q the linear effect of a Newton step in the intercept. Give also its cost."""
        probabilities = list(map(softmax, self._logits))
        hessians = []
        for p, mass in zip(probabilities, self._masses, strict=True):
            weighted = p * mass
            hessians.append(weighted.sum(2).diag_embed() - weighted @ p.mT)
        hessian = torch.stack(hessians).sum(0)
        in_intercept = torch.stack([gradient.sum(2, True) for gradient in self._in_logits]).sum(0)
        slope = self._contrasts @ in_intercept
        step = -torch.linalg.solve_ex(self._contrasts @ hessian @ self._contrasts.T, slope).result
        shift = self._contrasts.T @ step
        settled = []
        for gradient, mass, p in zip(self._in_logits, self._masses, probabilities, strict=True):
            settled.append(torch.addcmul(gradient, p, (shift - shift.mT @ p).mul_(mass), out=p))
        stays_positive = shift.amax((1, 2)) - shift.amin((1, 2)) <= 1
        return settled, torch.where(stays_positive, (slope * step).sum((1, 2)).abs(), torch.inf)

    def gap_by_curvature(self) -> float:
        """Bound one head's gap in any units, and with no help from l2.

        A row's least probability is a floor on its curvature. The Newton step of those floors
        gives a q that is positive as long as no logit moves by more than 1.
        """
        gradient = self._gradient(self._in_logits)
        point = Iterate(
            self._heads, self._l2, self.objective, self._logits, self._loss, self._contrasts
        )
        step = SharedHessian(self._operator, point, lambda p: p.amin(0))(gradient)
        moves = forward(self._operator, self._contrasts, step, self._heads)
        if not torch.cat(moves, 2).abs().max() <= 1:
            return torch.inf
        return float((gradient * step).sum().abs())
