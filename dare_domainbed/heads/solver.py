"""Preconditioned L-BFGS for many linear heads at once.

Minimises, per head, loss(logits(B)) + (l2 / 2) |B|^2. Logits are linear in B, so a line search
needs no matrix product, and an iteration costs exactly one forward and one backward pass.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from scipy.linalg import helmert
from torch import Tensor

from dare_domainbed.heads.designs import Design
from dare_domainbed.heads.losses import CrossEntropy

_MEMORY = 10
_LINE_SEARCH_STEPS = 40
_FLAT_ENOUGH = 0.3
_STALL_ITERATIONS = 10
_INTERCEPT_CURVATURE = 1e-3

Preconditioner = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Goal:
    """For each head of a batch, its l2 and the three reasons to stop searching."""

    l2: Tensor
    gap: Tensor
    stall: Tensor
    iterations: Tensor


def contrasts_of(weights: Tensor) -> Tensor:
    """Give the (k - 1, k) basis of contrasts between classes, in which `weights` are kept.

    Adding one vector to every class changes no probability, so this saves a class's products.
    """
    return torch.from_numpy(helmert(weights.shape[1] + 1)).to(weights)


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum((1, 2)).double()


def _scaled(factors: Tensor, vectors: Tensor) -> Tensor:
    return factors.to(vectors.dtype)[:, None, None] * vectors


class _Search:
    """The state of the heads that are still being fitted."""

    def __init__(
        self,
        design: Design,
        precondition: Preconditioner,
        loss: CrossEntropy,
        l2: Tensor,
        heads: Tensor,
        start: Tensor,
    ) -> None:
        self.design, self.precondition, self.loss = design, precondition, loss
        self.heads, self.l2, self.weights = heads, l2, start.clone()
        self.contrasts = contrasts_of(start)
        if start.any():
            self.logits = [self.contrasts.T @ z for z in design.forward(start, heads)]
        else:
            shape = len(heads), self.contrasts.shape[1]
            self.logits = [start.new_zeros(*shape, size) for size in design.domain_sizes]
        self.history: list[tuple[Tensor, Tensor, Tensor]] = []
        self.recent_gains = l2.new_full((len(l2), _STALL_ITERATIONS), torch.inf)
        self.value, in_logits = loss(self.logits, self.heads)
        self.gradient = self._gradient(in_logits)

    def _gradient(self, in_logits: Sequence[Tensor]) -> Tensor:
        fit = self.design.backward([self.contrasts @ part for part in in_logits], self.heads)
        ridge = _scaled(self.l2, self.weights * self.design.penalised)
        return self.design.constrain(fit + ridge, self.heads)

    def finished(self, goal: Goal, iteration: int) -> Tensor:
        """Guess which heads are done, or can get no further. Only an audit can tell."""
        squares = self.gradient.square().sum(1).double()
        ridged = squares @ self.design.penalised.double()
        free = squares @ (1 - self.design.penalised.double())
        gap = (ridged / self.l2 + free / _INTERCEPT_CURVATURE) / 2
        gaining = self.recent_gains.sum(1) > goal.stall[self.heads]  # False after an overflow.
        spent = iteration >= goal.iterations[self.heads]
        return (gap <= goal.gap[self.heads]) | (squares.sum(1) == 0) | ~gaining | spent

    def keep(self, kept: Tensor) -> None:
        for name in ("heads", "l2", "weights", "value", "gradient", "recent_gains"):
            setattr(self, name, getattr(self, name)[kept])
        self.logits = [part[kept] for part in self.logits]
        self.history = [(s[kept], y[kept], rho[kept]) for s, y, rho in self.history]

    def _direction(self) -> Tensor:
        curvature = self.value.clamp(1e-8, 1) / self.contrasts.shape[1]

        def precondition(vectors: Tensor) -> Tensor:
            return self.precondition(vectors, self.heads, curvature, self.l2)

        direction, alphas = -self.gradient, []
        for s, y, rho in reversed(self.history):
            alphas.append(rho * _dot(s, direction))
            direction -= _scaled(alphas[-1], y)
        direction = precondition(direction)
        if self.history:
            _, y, rho = self.history[-1]
            scale = 1 / (rho * _dot(y, precondition(y)))
            direction = _scaled(torch.where(scale.isfinite() & (scale > 0), scale, 1.0), direction)
        for (s, y, rho), alpha in zip(self.history, reversed(alphas), strict=True):
            direction += _scaled(alpha - rho * _dot(y, direction), s)
        return self.design.constrain(direction, self.heads)

    def step(self) -> None:
        direction = self._direction()
        moves = [self.contrasts.T @ part for part in self.design.forward(direction, self.heads)]
        slope = _dot(self.gradient, direction)
        length, end_slope, in_logits = self._line_search(direction, moves, slope)
        for logits, move in zip(self.logits, moves, strict=True):
            logits.addcmul_(move, length.to(move.dtype)[:, None, None])
        del moves
        s = _scaled(length, direction)
        self.weights += s
        gradient = self._gradient(in_logits)
        y, self.gradient = gradient - self.gradient, gradient
        sy = _dot(s, y)
        self.history = [*self.history[1 - _MEMORY :], (s, y, torch.where(sy > 1e-30, 1 / sy, 0.0))]
        # Slopes give the gain to many more digits than a difference of float32 losses does.
        gain = (length * (slope + end_slope) / 2).abs()
        self.recent_gains = torch.cat([self.recent_gains[:, 1:], gain[:, None]], 1)

    def _line_search(
        self, direction: Tensor, moves: Sequence[Tensor], slope: Tensor
    ) -> tuple[Tensor, Tensor, list[Tensor]]:
        """Find where the slope has all but vanished, by secants inside a shrinking bracket."""
        ridged = direction * self.design.penalised
        linear, quadratic = self.l2 * _dot(ridged, self.weights), self.l2 * _dot(ridged, ridged)
        noise = 30 * torch.finfo(direction.dtype).eps * (1 + self.value)
        low, low_slope = torch.zeros_like(slope), slope
        high = high_slope = torch.full_like(slope, torch.inf)
        # L-BFGS scales its own steps. The first one is sized to move a logit by about 1.
        largest = torch.stack([move.abs().amax((1, 2)) for move in moves]).amax(0).double()
        reach = 1e3 if self.history else 5.0
        length = (reach / largest).clamp(max=1 if self.history else 1e30) * (slope < 0)
        for remaining in reversed(range(_LINE_SEARCH_STEPS)):
            factor = length.to(direction.dtype)[:, None, None]
            trial = (z.addcmul(m, factor) for z, m in zip(self.logits, moves, strict=True))
            value, in_logits = self.loss(list(trial), self.heads)
            here = linear + length * quadratic + sum(map(_dot, in_logits, moves))
            rose = ~(value + length * (linear + length * quadratic / 2) <= self.value + noise)
            settled = ((here.abs() <= -_FLAT_ENOUGH * slope) & ~rose) | ~(length > 0)
            if settled.all() or not remaining:
                break
            in_logits = []  # Free them before the next trial.
            past = rose | (here > 0)
            high, high_slope = torch.where(past, length, high), torch.where(past, here, high_slope)
            low, low_slope = torch.where(past, low, length), torch.where(past, low_slope, here)
            share = (low_slope / (low_slope - high_slope)).nan_to_num(0.1)
            inside = low + (high - low) * torch.where(high_slope > 0, share, 0.5).clamp(0.1, 0.9)
            beyond = length * torch.where(here > slope, slope / (slope - here), 10).clamp(1.2, 10)
            length = torch.where(settled, length, torch.where(high.isfinite(), inside, beyond))
            if remaining == 1:
                length = torch.where(settled, length, low)
        self.value = value
        return length, here, in_logits


def minimise(
    design: Design,
    precondition: Preconditioner,
    loss: CrossEntropy,
    goal: Goal,
    heads: Tensor,
    start: Tensor,
) -> tuple[Tensor, Tensor]:
    """Give the weights and iteration counts of `heads`. Each leaves as soon as it is finished."""
    search = _Search(design, precondition, loss, goal.l2[heads], heads, start)
    weights, n_iter = torch.empty_like(start), torch.zeros_like(heads)
    places, iteration = torch.arange(len(heads), device=heads.device), 0
    while len(places):
        search.step()
        iteration += 1
        going = (~search.finished(goal, iteration)).nonzero()[:, 0]
        if len(going) < len(places):
            weights[places], n_iter[places] = search.weights, iteration
            places = places[going]
            search.keep(going)
    return weights, n_iter
