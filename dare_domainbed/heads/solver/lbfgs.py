"""Preconditioned L-BFGS for many linear heads at once.

Minimises, per head, loss(logits(B)) + (l2 / 2) |B|^2. An iteration costs one forward and one
backward pass. Most take L-BFGS's own step with no line search, and wait for the device once.
"""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass

import torch
from scipy.linalg import helmert
from torch import Tensor

from dare_domainbed.heads.solver.line_search import SearchLine, by_head, dot
from dare_domainbed.heads.solver.losses import CrossEntropy
from dare_domainbed.heads.solver.operators import Operator
from dare_domainbed.heads.solver.preconditioners import InverseHessian, Iterate

# The number of past steps that shape a direction.
_MEMORY = 10
_STALL_ITERATIONS = 10
# The intercept has no l2, so the guess at the gap takes this for its curvature.
_INTERCEPT_CURVATURE = 1e-3
# The iterations at which the preconditioner is made anew.
_FRESH_CURVATURE_AT = frozenset({0, 3, 9, 27, 81, 243})
# A step that leaves more than this share of its slope was badly sized.
_STEEPEST_END = 0.9
# How far a logit may move in the first trial of the first step, and of a later one.
_FIRST_REACH = 5.0
_REACH = 1e3
# From here on, one class's products cost less than turning every logit into contrasts.
_MANY_CLASSES = 16

Preconditioner = Callable[[Iterate], InverseHessian]


@dataclass(frozen=True)
class SearchGoal:
    """For each head of a batch, its l2 and the three reasons to stop searching."""

    l2: Tensor
    gap: Tensor
    stall: Tensor
    iterations: Tensor
    restarts: Container[int] = ()
    """With a dear and good Hessian: the iterations at which it is made anew, and the past steps
    are forgotten. Every step then has a line search."""


def contrasts_of(weights: Tensor) -> Tensor:
    """Give the (k - 1, k) basis of contrasts between classes, in which `weights` are kept.

    Adding one vector to every class changes no probability, so this saves a class's products.
    """
    return torch.from_numpy(helmert(weights.shape[1] + 1)).to(weights)


def forward(operator: Operator, contrasts: Tensor, weights: Tensor, heads: Tensor) -> list[Tensor]:
    """Give every class's logits from the weights of contrasts."""
    if len(contrasts) >= _MANY_CLASSES:
        return operator.forward(contrasts.T @ weights, heads)
    return [contrasts.T @ part for part in operator.forward(weights, heads)]


def backward(
    operator: Operator, contrasts: Tensor, parts: Sequence[Tensor], heads: Tensor
) -> Tensor:
    """Apply the transpose of `forward`."""
    if len(contrasts) >= _MANY_CLASSES:
        return contrasts @ operator.backward(parts, heads)
    return operator.backward([contrasts @ part for part in parts], heads)


class _Search:
    """The state of the heads that are still being fitted."""

    def __init__(
        self, operator: Operator, loss: CrossEntropy, l2: Tensor, heads: Tensor, start: Tensor
    ) -> None:
        self.operator = operator
        self.loss = loss
        self.heads = heads
        self.l2 = l2
        self.weights = start.clone()
        self.contrasts = contrasts_of(start)
        if start.any():
            self.logits = self._forward(start)
        else:
            shape = len(heads), self.contrasts.shape[1]
            self.logits = [start.new_zeros(*shape, size) for size in operator.domains.sizes]
        self.history: list[tuple[Tensor, Tensor, Tensor]] = []
        """For each past step: the step s, the gradient's change y, and rho = 1 / (s . y)."""
        self.inverse: InverseHessian | None = None
        self.recent_gains = l2.new_full((len(l2), _STALL_ITERATIONS), torch.inf)
        self.value, in_logits = loss(self.logits, self.heads)
        self.gradient = self._gradient(self.weights, in_logits)
        self.astray = torch.ones_like(heads, dtype=torch.bool)
        """Whether each head's next step needs a line search."""

    def _forward(self, weights: Tensor) -> list[Tensor]:
        return forward(self.operator, self.contrasts, weights, self.heads)

    def _gradient(self, weights: Tensor, in_logits: Sequence[Tensor]) -> Tensor:
        """Give the objective's gradient in the weights, from the loss's gradient in the logits."""
        fit = backward(self.operator, self.contrasts, in_logits, self.heads)
        fit.addcmul_(weights, by_head(self.l2, weights) * self.operator.penalised)
        return self.operator.constrain(fit, self.heads)

    def finished(self, goal: SearchGoal, iteration: int) -> Tensor:
        """Guess which heads are done, or can get no further. Only the duality gap tells."""
        in_slopes, in_intercept = self.gradient.tensor_split([self.operator.domains.n_features], 2)
        ridged = dot(in_slopes, in_slopes)
        free = dot(in_intercept, in_intercept)
        gap = (ridged / self.l2 + free / _INTERCEPT_CURVATURE) / 2
        gaining = self.recent_gains.sum(1) > goal.stall[self.heads]  # False after an overflow.
        spent = iteration >= goal.iterations[self.heads]
        return (gap <= goal.gap[self.heads]) | (ridged + free == 0) | ~gaining | spent

    def keep(self, kept: Tensor) -> None:
        """Forget every head but those at these places."""
        self.heads = self.heads[kept]
        self.l2 = self.l2[kept]
        self.weights = self.weights[kept]
        self.value = self.value[kept]
        self.gradient = self.gradient[kept]
        self.recent_gains = self.recent_gains[kept]
        self.astray = self.astray[kept]
        self.logits = [part[kept] for part in self.logits]
        self.history = [(s[kept], y[kept], rho[kept]) for s, y, rho in self.history]
        if self.inverse:
            self.inverse.keep(kept)

    def point(self) -> Iterate:
        return Iterate(self.heads, self.l2, self.value, self.logits, self.loss, self.contrasts)

    def _direction(self) -> Tensor:
        """Give each head's next direction, by L-BFGS's two-loop recursion."""
        assert self.inverse
        direction = -self.gradient
        alphas = []
        for s, y, rho in reversed(self.history):
            alphas.append(rho * dot(s, direction))
            direction.addcmul_(y, by_head(alphas[-1], y), value=-1)
        direction = self.inverse(direction)
        if self.history:
            _, y, rho = self.history[-1]
            scale = 1 / (rho * dot(y, self.inverse(y)))
            direction *= by_head(torch.where(scale.isfinite() & (scale > 0), scale, 1.0), y)
        for (s, y, rho), alpha in zip(self.history, reversed(alphas), strict=True):
            direction.addcmul_(s, by_head(alpha - rho * dot(y, direction), s))
        return self.operator.constrain(direction, self.heads)

    def _line(self, direction: Tensor) -> SearchLine:
        """Give the objective along `direction`, at the cost of one forward pass."""
        ridged = direction * self.operator.penalised
        return SearchLine(
            loss=self.loss,
            heads=self.heads,
            logits=self.logits,
            moves=self._forward(direction),
            linear=self.l2 * dot(ridged, self.weights),
            quadratic=self.l2 * dot(ridged, ridged),
            value=self.value,
            slope=dot(self.gradient, direction),
        )

    def step(self, searching: bool) -> None:
        """Take one step, with a line search if `searching`, and remember its curvature."""
        direction = self._direction()
        line = self._line(direction)
        if self.history:
            length = line.length_to_move(_REACH).clamp(max=1)  # L-BFGS sizes its own steps.
        else:
            length = line.length_to_move(_FIRST_REACH)
        end = line.search(length) if searching else line.at(length)
        # A step that rose is not taken, but it still shows the curvature along its line.
        rose = end.rose
        taken = torch.where(rose, 0, end.length)
        slope = line.slope
        for logits, move in zip(self.logits, line.moves, strict=True):
            logits.addcmul_(move, by_head(taken, move))
        del line, move  # Free the moves before the backward pass.
        s = direction * by_head(end.length, direction)
        gradient = self._gradient(self.weights + s, end.in_logits)
        y = gradient - self.gradient
        sy = dot(s, y)
        self.history.append((s, y, torch.where(sy > 1e-30, 1 / sy, 0.0)))
        del self.history[:-_MEMORY]
        self.weights.addcmul_(direction, by_head(taken, direction))
        self.gradient = torch.where(rose[:, None, None], self.gradient, gradient)
        self.value = torch.where(rose, self.value, end.value)
        self.astray = rose | ~(end.slope.abs() <= -_STEEPEST_END * slope)
        # Slopes give the gain to many more digits than a difference of float32 losses does.
        gain = (taken * (slope + end.slope) / 2).abs()
        self.recent_gains = torch.cat([self.recent_gains[:, 1:], gain[:, None]], 1)


def minimise(
    operator: Operator,
    preconditioner: Preconditioner,
    loss: CrossEntropy,
    goal: SearchGoal,
    heads: Tensor,
    start: Tensor,
) -> tuple[Tensor, Tensor]:
    """Give the weights and iteration counts of `heads`. Each leaves as soon as it is finished."""
    search = _Search(operator, loss, goal.l2[heads], heads, start)
    weights = torch.empty_like(start)
    n_iter = torch.zeros_like(heads)
    places = torch.arange(len(heads), device=heads.device)
    iteration = 0
    while True:
        going = ~search.finished(goal, iteration) | (iteration == 0)
        n_going, n_astray = torch.stack([going.sum(), (going & search.astray).sum()]).tolist()
        if n_going < len(places):
            weights[places] = search.weights
            n_iter[places] = iteration
            if not n_going:
                return weights, n_iter
            # Unlike a mask, this needs no second wait.
            kept = (~going).byte().argsort(stable=True)[:n_going]
            places = places[kept]
            search.keep(kept)
        if iteration in (goal.restarts or _FRESH_CURVATURE_AT):
            search.inverse = preconditioner(search.point())
        if iteration in goal.restarts:
            search.history = []
        search.step(searching=n_astray > 0 or bool(goal.restarts))
        iteration += 1
