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
# The fast search's iterations. The careful one costs more the wider the rows, so those get more.
_FEWEST_FAST = 60
_MOST_FAST = 400
# A search stalls when ten iterations together gain under this share of tol.
_STALL_SHARE = 1e-3
# A head that misses tol by less than this factor gets a second fast search.
_NEAR_MISS = 30
# The iterations of a round of the careful search. It ends after so many rounds that gain nothing.
_FIRST_ROUND = 40
_LONGEST_ROUND = 200
_IDLE_ROUNDS = 4
_LEAST_GAIN = 1e-14
# The Hessian's root holds width^2 numbers.
_WIDEST_ROOT = 8_193
# The full Hessian holds weights^2 numbers, and is summed over pairs of classes.
_MOST_WEIGHTS = 1_024
_MOST_CLASSES = 32
_STEPS_PER_HESSIAN = 4
# A batch's working memory, and the number of its logits for each row past which nothing is gained.
_NUMBERS_PER_BATCH = 400_000_000
_WIDE_ENOUGH = 256


def anchors(l2s: Sequence[float]) -> list[int]:
    """Choose the heads to fit from zero, in ascending l2: all of them, if a curve would not pay."""
    every = list(range(len(l2s)))
    if min(l2s) <= 0:
        return every
    logs = np.log(l2s)
    chosen = [int(logs.argmin()), int(logs.argmax())]
    reaches = np.interp(logs, logs[chosen], _REACHES)
    while True:
        distances = np.abs(logs[:, None] - logs[chosen]).min(1) / reaches
        if distances.max() <= 1:
            break
        chosen.append(int(distances.argmax()))
    if len(l2s) - len(chosen) < _FEWEST_FOLLOWERS or chosen[0] == chosen[1]:
        return every
    return sorted(chosen, key=logs.__getitem__)


def interpolate(known_l2s: Sequence[float], weights: Tensor, l2s: Sequence[float]) -> Tensor:
    """Give the weights at `l2s` on a spline through the anchors' (anchors, classes, width)."""
    shares = CubicSpline(np.log(known_l2s), np.eye(len(known_l2s)))(np.log(l2s))
    return torch.tensordot(torch.from_numpy(shares).to(weights), weights, 1)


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
        self._operators = operators
        self._loss = loss
        self._l2 = l2
        self._tol = tol
        self._max_iter = max_iter
        self.weights = start.clone()
        self.n_iter = torch.zeros_like(l2)
        self.objective = torch.zeros_like(l2)
        self.gap = torch.zeros_like(l2)
        self.refined: list[int] = []
        """The heads that needed the careful search."""
        _, n_contrasts, width = start.shape
        is_small = n_contrasts * width <= _MOST_WEIGHTS and n_contrasts < _MOST_CLASSES
        self._has_full_hessian = is_small and not operators.exact.whiteners

    def _batches(self, heads: Tensor) -> Sequence[Tensor]:
        """Split the heads, so that products are wide enough and the working memory is bounded."""
        _, n_contrasts, width = self.weights.shape
        n_classes = n_contrasts + 1
        # A search holds about 25 copies of the weights, and its bound 10 of the logits, as float32.
        per_head = n_classes * (10 * sum(self._operators.fast.domains.sizes) + 25 * width)
        size = min(_NUMBERS_PER_BATCH // per_head, _WIDE_ENOUGH // n_classes)
        return heads.split(max(size, 1))

    @torch.inference_mode()
    def run(self, only_l2_differs: bool = False) -> "BatchFit":
        """Take every head to within its `tol` of the minimum, as far as its `max_iter` allows."""
        every = torch.arange(len(self._l2), device=self._l2.device)
        budget = self._fast_budget()
        self._search_all(every, budget, only_l2_differs)

        just_missed = (self.gap > self._tol) & (self.gap < _NEAR_MISS * self._tol)
        again = just_missed & (self.n_iter < budget)
        if again.any():
            self._search_fast(every[again], self._tol**2 / self.gap / 4, budget - self.n_iter)
            self._check(every[again])

        unproven = ~(self.gap <= self._tol)  # A gap of NaN proves nothing either.
        self.refined = every[unproven & (self.n_iter < self._max_iter)].tolist()
        if self.refined:
            operator = self._operators.careful().held()
            for place in self.refined:
                self._search_carefully(operator, every[place : place + 1])
        if not self.objective.isfinite().all():
            raise ValueError("The solver overflowed. Scale the features or the penalty down.")
        return self

    def _fast_budget(self) -> Tensor:
        """Give the iterations that each head may spend in the fast search."""
        iterations = self.weights.shape[2]
        if self._has_full_hessian:  # Then the careful search is cheap, and may start sooner.
            iterations //= 2
        return self._max_iter.clamp(max=min(max(iterations, _FEWEST_FAST), _MOST_FAST))

    def _search_all(self, every: Tensor, budget: Tensor, only_l2_differs: bool) -> None:
        """Give each head its first search. If only l2 differs, most start from a few anchors."""
        first = anchors(self._l2.tolist()) if only_l2_differs else every.tolist()
        followers = sorted(set(range(len(every))) - set(first))
        self._search_fast(every[first], self._tol, budget)
        if not followers:
            self._check(every)
            return
        self.weights[followers] = interpolate(
            self._l2[first].tolist(), self.weights[first], self._l2[followers].tolist()
        )
        self._check(every)
        missed = every[followers][self.gap[followers] > self._tol[followers]]
        if len(missed):
            self._search_fast(missed, self._tol, budget)
            self._check(missed)

    def _check(self, heads: Tensor) -> None:
        """Measure the objective and the gap of these heads afresh, in float64."""
        operator = self._operators.exact
        batches = self._batches(heads)
        if len(batches) > 1 and heads.device.type == "cpu":  # A GPU has less memory to spare.
            operator.held()
        for batch in batches:
            self._measure_gap(operator, batch, self.weights[batch])

    def _measure_gap(self, operator: Operator, heads: Tensor, weights: Tensor) -> DualityGap:
        """Take `weights` as those of `heads`, and note their objective and their gap."""
        bound = DualityGap(operator, self._loss, heads, self._l2[heads], weights)
        self.weights[heads] = bound.weights
        self.objective[heads] = bound.objective
        self.gap[heads] = bound.gap_by_ridge()
        return bound

    def _search_fast(self, heads: Tensor, aim: Tensor, budget: Tensor) -> None:
        """Search in batches and in the working precision, until each gap seems under its `aim`."""
        operator = self._operators.fast
        preconditioner = self._operators.preconditioner
        goal = SearchGoal(self._l2, aim, _STALL_SHARE * aim, budget)
        for batch in self._batches(heads):
            start = self.weights[batch].to(operator.dtype)
            weights, n_iter = minimise(operator, preconditioner, self._loss, goal, batch, start)
            self.weights[batch] = weights.double()
            self.n_iter[batch] += n_iter

    def _rounds(
        self, operator: Operator, has_root: bool
    ) -> Iterator[tuple[Preconditioner, range, int]]:
        """Yield each round's preconditioner, the steps at which it is made anew, and its length."""
        length = _FIRST_ROUND
        while True:
            if self._has_full_hessian:
                restarts = range(0, _LONGEST_ROUND, _STEPS_PER_HESSIAN)
                yield partial(FullHessian, operator), restarts, _LONGEST_ROUND
            if has_root:
                yield partial(SharedHessian, operator), range(1), length
            else:
                yield self._operators.preconditioner, range(0), length
            length = min(2 * length, _LONGEST_ROUND)

    def _search_carefully(self, operator: Operator, head: Tensor) -> None:
        """Search in rounds, each from fresh logits and with the curvature where it starts."""
        start = self.weights[head]
        zero = torch.zeros_like(start)
        at_zero = DualityGap(operator, self._loss, head, self._l2[head], zero).objective
        if not self.objective[head] < at_zero:  # The fast search went astray, or overflowed.
            start = zero
        bound = self._measure_gap(operator, head, start)

        tol = float(self._tol[head])
        has_root = len(operator.penalised) <= _WIDEST_ROOT
        aim = self._tol / 2
        stall = _STALL_SHARE * self._tol
        idle_rounds = 0
        rounds = self._rounds(operator, has_root)
        while self.gap[head] > tol and self.n_iter[head] < self._max_iter[head]:
            preconditioner, restarts, length = next(rounds)
            budget = (self._max_iter - self.n_iter).clamp(max=length)
            goal = SearchGoal(self._l2, aim, stall, budget, restarts)
            weights, n_iter = minimise(
                operator, preconditioner, self._loss, goal, head, bound.weights
            )
            self.n_iter[head] += n_iter
            before = bound.objective
            bound = self._measure_gap(operator, head, weights)
            if has_root and self.gap[head] > tol:
                self.gap[head] = self.gap[head].clamp(max=bound.gap_by_curvature())
            if n_iter < length:  # The search thought itself done, so the next must ask for more.
                aim = aim / 10
                stall = stall * _STALL_SHARE
            idle_rounds = 0 if before - bound.objective > _LEAST_GAIN else idle_rounds + 1
            if idle_rounds == _IDLE_ROUNDS:
                return
