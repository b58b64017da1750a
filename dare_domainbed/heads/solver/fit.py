"""Taking heads to a proven minimum: fast and together, then in float64 one by one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy.interpolate import CubicSpline
from torch import Tensor

from dare_domainbed.heads.solver.duality_gap import DualityGap
from dare_domainbed.heads.solver.lbfgs import Goal, Preconditioner, minimise
from dare_domainbed.heads.solver.losses import CrossEntropy
from dare_domainbed.heads.solver.operators import ExactOperator, FastOperator
from dare_domainbed.heads.solver.preconditioners import Point

# No l2 is further than this from an anchor, in natural logarithms.
_REACH = 1.0
_FEWEST_FOLLOWERS = 4


def anchors(l2s: Sequence[float]) -> list[int]:
    """Choose the heads to fit from zero, in ascending l2: all of them, if a curve would not pay."""
    every = list(range(len(l2s)))
    if min(l2s) <= 0:
        return every
    logs = np.log(l2s)
    chosen = [int(logs.argmin()), int(logs.argmax())]
    while (distances := np.abs(logs[:, None] - logs[chosen]).min(1)).max() > _REACH:
        chosen.append(int(distances.argmax()))
    if len(l2s) - len(chosen) < _FEWEST_FOLLOWERS or chosen[0] == chosen[1]:
        return every
    return sorted(chosen, key=logs.__getitem__)


def interpolate(known_l2s: Sequence[float], weights: Tensor, l2s: Sequence[float]) -> Tensor:
    """Give the weights at `l2s` on a spline through the anchors' (anchors, classes, width)."""
    shares = CubicSpline(np.log(known_l2s), np.eye(len(known_l2s)))(np.log(l2s))
    return torch.tensordot(torch.from_numpy(shares).to(weights), weights, 1)


# The careful search costs more the wider the rows, so wider rows stay longer in the fast one.
_FEWEST_FAST, _MOST_FAST = 60, 400
# A search stalls when ten iterations together gain under this share of tol.
_STALL_SHARE = 1e-3
# A head that misses tol by less than this factor gets a second fast search.
_NEAR_MISS = 30
_FIRST_ROUND, _LONGEST_ROUND = 40, 200
_IDLE_ROUNDS = 4
# The Hessian's root holds width^2 numbers.
_WIDEST_ROOT = 8_193


@dataclass(frozen=True)
class Operators:
    """One map from weights to logits, as each kind of search needs it."""

    fast: FastOperator
    exact: ExactOperator
    careful: Callable[[], ExactOperator]


class Fit:
    """A batch of heads on one loss: their weights in float64, and what is proven of them."""

    def __init__(
        self,
        operators: Operators,
        loss: CrossEntropy,
        l2: Tensor,
        tol: Tensor,
        max_iter: Tensor,
        start: Tensor,
    ) -> None:
        self._operators, self._loss = operators, loss
        self._l2, self._tol, self._max_iter = l2, tol, max_iter
        self.weights = start.clone()
        self.n_iter, self.objective, self.gap = (torch.zeros_like(l2) for _ in range(3))
        self.refined: list[int] = []
        """The heads that needed the careful search."""

    @torch.no_grad()
    def run(self, only_l2_differs: bool = False) -> "Fit":
        every = torch.arange(len(self._l2), device=self._l2.device)
        width = self.weights.shape[2]
        budget = self._max_iter.clamp(max=min(max(width, _FEWEST_FAST), _MOST_FAST))
        first = anchors(self._l2.tolist()) if only_l2_differs else every.tolist()
        self._search_fast(every[first], self._tol, budget)
        if rest := sorted(set(range(len(every))) - set(first)):
            l2s = self._l2[first].tolist(), self._l2[rest].tolist()
            self.weights[rest] = interpolate(l2s[0], self.weights[first], l2s[1])
            self._search_fast(every[rest], self._tol, budget, fewest_iterations=0)
        self._measure_gap(self._operators.exact, every, self.weights)
        near = (self.gap > self._tol) & (self.gap < _NEAR_MISS * self._tol) & (self.n_iter < budget)
        if near.any():
            self._search_fast(every[near], self._tol**2 / self.gap / 4, budget - self.n_iter)
            self._measure_gap(self._operators.exact, every[near], self.weights[near])
        self.refined = every[~(self.gap <= self._tol) & (self.n_iter < self._max_iter)].tolist()
        if self.refined:
            operator = self._operators.careful().held()
            for at in self.refined:
                self._search_carefully(operator, every[at : at + 1])
        if not self.objective.isfinite().all():
            raise ValueError("The solver overflowed. Scale the features or the penalty down.")
        return self

    def _measure_gap(self, operator: ExactOperator, heads: Tensor, weights: Tensor) -> DualityGap:
        bound = DualityGap(operator, self._loss, heads, self._l2[heads], weights.clone())
        self.weights[heads], self.objective[heads] = bound.weights, bound.objective
        self.gap[heads] = bound.gap_by_ridge()
        return bound

    def _search_fast(
        self, heads: Tensor, aim: Tensor, budget: Tensor, fewest_iterations: int = 1
    ) -> None:
        operator = self._operators.fast
        goal = Goal(self._l2, aim, _STALL_SHARE * aim, budget)
        start = self.weights[heads].to(operator.penalised)
        weights, n_iter = minimise(
            operator, operator.inverse_hessian, self._loss, goal, heads, start, fewest_iterations
        )
        self.weights[heads] = weights.double()
        self.n_iter[heads] += n_iter

    def _search_carefully(self, operator: ExactOperator, head: Tensor) -> None:
        """Search in rounds, each from fresh logits and with the curvature where it starts."""
        found, zero = self.weights[head], torch.zeros_like(self.weights[head])
        ahead = (
            self.objective[head]
            < DualityGap(operator, self._loss, head, self._l2[head], zero).objective
        )
        bound = self._measure_gap(operator, head, found if ahead else zero)
        tol, narrow = float(self._tol[head]), len(operator.penalised) <= _WIDEST_ROOT
        aim, stall, length, idle = self._tol / 2, _STALL_SHARE * self._tol, _FIRST_ROUND, 0
        while self.gap[head] > tol and self.n_iter[head] < self._max_iter[head]:
            goal = Goal(self._l2, aim, stall, (self._max_iter - self.n_iter).clamp(max=length))
            precondition: Preconditioner = self._operators.fast.inverse_hessian
            if narrow:
                precondition = _Fixed(bound.preconditioner()).at
            weights, n_iter = minimise(
                operator, precondition, self._loss, goal, head, bound.weights
            )
            self.n_iter[head] += n_iter
            before, bound = bound.objective, self._measure_gap(operator, head, weights)
            if narrow and self.gap[head] > tol:
                self.gap[head] = self.gap[head].clamp(max=bound.gap_by_curvature())
            if n_iter < length:
                aim, stall = aim / 10, stall * _STALL_SHARE
            idle = 0 if before - bound.objective > 1e-14 else idle + 1
            if idle == _IDLE_ROUNDS:
                return
            length = min(2 * length, _LONGEST_ROUND)


@dataclass(frozen=True)
class _Fixed:
    """One head's inverse Hessian, which stays as it was where the round began."""

    apply: Callable[[Tensor], Tensor]

    def at(self, point: Point) -> "_Fixed":
        return self

    def __call__(self, vectors: Tensor) -> Tensor:
        return self.apply(vectors)

    def keep(self, kept: Tensor) -> None:
        pass
