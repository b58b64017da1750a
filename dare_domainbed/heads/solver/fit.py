"""Taking heads to a proven minimum: fast and together, then in float64 one by one."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from scipy.interpolate import CubicSpline
from torch import Tensor

from dare_domainbed.heads.solver.duality_gap import DualityGap
from dare_domainbed.heads.solver.hessian import FullHessian, SharedHessian
from dare_domainbed.heads.solver.lbfgs import Preconditioner, SearchGoal, minimise
from dare_domainbed.heads.solver.losses import CrossEntropy
from dare_domainbed.heads.solver.operators import Operator

# How far the least and the largest l2 may lie from an anchor, in natural logarithms. Large ones
# have a larger objective, of which `tol` is a finer share, and their anchors are cheap.
_REACHES = 1.3, 0.5
_FEWEST_FOLLOWERS = 4


def anchors(l2s: Sequence[float]) -> list[int]:
    """Choose the heads to fit from zero, in ascending l2: all of them, if a curve would not pay."""
    every = list(range(len(l2s)))
    if min(l2s) <= 0:
        return every
    logs = np.log(l2s)
    chosen = [int(logs.argmin()), int(logs.argmax())]
    reaches = np.interp(logs, logs[chosen], _REACHES)
    while (distances := np.abs(logs[:, None] - logs[chosen]).min(1) / reaches).max() > 1:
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
# The full Hessian holds weights^2 numbers, and is summed over pairs of classes.
_MOST_WEIGHTS, _MOST_CLASSES, _STEPS_A_HESSIAN = 1_024, 32, 4
_NUMBERS_PER_BATCH, _WIDE_ENOUGH = 400_000_000, 256


@dataclass(frozen=True)
class Operators:
    """One map from weights to logits, as each kind of search needs it."""

    fast: Operator
    preconditioner: Preconditioner
    exact: Operator
    careful: Callable[[], Operator]


class BatchFit:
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
        _, n_contrasts, width = start.shape
        is_small = n_contrasts * width <= _MOST_WEIGHTS and n_contrasts < _MOST_CLASSES
        self._has_full_hessian = is_small and not operators.exact.whiteners

    def _batches(self, heads: Tensor) -> Sequence[Tensor]:
        """Split the heads, so that products are wide enough and the working memory is bounded."""
        n_classes, width = self.weights.shape[1] + 1, self.weights.shape[2]
        # A search holds about 25 copies of the weights, and its bound 10 of the logits, as float32.
        each = n_classes * (10 * sum(self._operators.fast.domains.sizes) + 25 * width)
        return heads.split(max(min(_NUMBERS_PER_BATCH // each, _WIDE_ENOUGH // n_classes), 1))

    @torch.inference_mode()
    def run(self, only_l2_differs: bool = False) -> "BatchFit":
        every = torch.arange(len(self._l2), device=self._l2.device)
        patience = self.weights.shape[2] // (2 if self._has_full_hessian else 1)
        budget = self._max_iter.clamp(max=min(max(patience, _FEWEST_FAST), _MOST_FAST))
        first = anchors(self._l2.tolist()) if only_l2_differs else every.tolist()
        self._search_fast(every[first], self._tol, budget)
        if rest := sorted(set(range(len(every))) - set(first)):
            l2s = self._l2[first].tolist(), self._l2[rest].tolist()
            self.weights[rest] = interpolate(l2s[0], self.weights[first], l2s[1])
        self._check(every)
        if rest and len(missed := every[rest][self.gap[rest] > self._tol[rest]]):
            self._search_fast(missed, self._tol, budget)
            self._check(missed)
        near = (self.gap > self._tol) & (self.gap < _NEAR_MISS * self._tol) & (self.n_iter < budget)
        if near.any():
            self._search_fast(every[near], self._tol**2 / self.gap / 4, budget - self.n_iter)
            self._check(every[near])
        self.refined = every[~(self.gap <= self._tol) & (self.n_iter < self._max_iter)].tolist()
        if self.refined:
            operator = self._operators.careful().held()
            for at in self.refined:
                self._search_carefully(operator, every[at : at + 1])
        if not self.objective.isfinite().all():
            raise ValueError("The solver overflowed. Scale the features or the penalty down.")
        return self

    def _check(self, heads: Tensor) -> None:
        operator, batches = self._operators.exact, self._batches(heads)
        if len(batches) > 1 and heads.device.type == "cpu":  # A GPU has less memory to spare.
            operator.held()
        for batch in batches:
            self._measure_gap(operator, batch, self.weights[batch])

    def _measure_gap(self, operator: Operator, heads: Tensor, weights: Tensor) -> DualityGap:
        bound = DualityGap(operator, self._loss, heads, self._l2[heads], weights)
        self.weights[heads], self.objective[heads] = bound.weights, bound.objective
        self.gap[heads] = bound.gap_by_ridge()
        return bound

    def _search_fast(self, heads: Tensor, aim: Tensor, budget: Tensor) -> None:
        operator, preconditioner = self._operators.fast, self._operators.preconditioner
        goal = SearchGoal(self._l2, aim, _STALL_SHARE * aim, budget)
        for batch in self._batches(heads):
            start = self.weights[batch].to(operator.dtype)
            weights, n_iter = minimise(operator, preconditioner, self._loss, goal, batch, start)
            self.weights[batch] = weights.double()
            self.n_iter[batch] += n_iter

    def _rounds(
        self, operator: Operator, narrow: bool
    ) -> Iterator[tuple[Preconditioner, range, int]]:
        """Give each round's preconditioner, the steps at which it is made anew, and its length."""
        length = _FIRST_ROUND
        while True:
            if self._has_full_hessian:
                restarts = range(0, _LONGEST_ROUND, _STEPS_A_HESSIAN)
                yield partial(FullHessian, operator), restarts, _LONGEST_ROUND
            if narrow:
                yield partial(SharedHessian, operator), range(1), length
            else:
                yield self._operators.preconditioner, range(0), length
            length = min(2 * length, _LONGEST_ROUND)

    def _search_carefully(self, operator: Operator, head: Tensor) -> None:
        """Search in rounds, each from fresh logits and with the curvature where it starts."""
        found, zero = self.weights[head], torch.zeros_like(self.weights[head])
        ahead = (
            self.objective[head]
            < DualityGap(operator, self._loss, head, self._l2[head], zero).objective
        )
        bound = self._measure_gap(operator, head, found if ahead else zero)
        tol, narrow = float(self._tol[head]), len(operator.penalised) <= _WIDEST_ROOT
        aim, stall, idle = self._tol / 2, _STALL_SHARE * self._tol, 0
        rounds = self._rounds(operator, narrow)
        while self.gap[head] > tol and self.n_iter[head] < self._max_iter[head]:
            preconditioner, restarts, length = next(rounds)
            budget = (self._max_iter - self.n_iter).clamp(max=length)
            goal = SearchGoal(self._l2, aim, stall, budget, restarts)
            weights, n_iter = minimise(
                operator, preconditioner, self._loss, goal, head, bound.weights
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
