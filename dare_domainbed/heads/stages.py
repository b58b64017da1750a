"""Taking heads to a certified minimum: fast and together, then in float64 one by one."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from dare_domainbed.heads import warm_starts
from dare_domainbed.heads.certificate import Audit
from dare_domainbed.heads.designs import FastDesign
from dare_domainbed.heads.exact_design import ExactDesign
from dare_domainbed.heads.losses import CrossEntropy
from dare_domainbed.heads.preconditioners import Point
from dare_domainbed.heads.solver import Goal, Preconditioner, minimise

# The careful stage costs more the wider the rows, so wider rows stay longer in the fast one.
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
class Designs:
    """One map from weights to logits, in the form that each stage needs."""

    fast: FastDesign
    audited: ExactDesign
    careful: Callable[[], ExactDesign]


class Fit:
    """A batch of heads on one loss: their weights in float64, and what is proven of them."""

    def __init__(
        self,
        designs: Designs,
        loss: CrossEntropy,
        l2: Tensor,
        tol: Tensor,
        max_iter: Tensor,
        start: Tensor,
    ) -> None:
        self._designs, self._loss = designs, loss
        self._l2, self._tol, self._max_iter = l2, tol, max_iter
        self.weights = start.clone()
        self.n_iter, self.objective, self.gap = (torch.zeros_like(l2) for _ in range(3))
        self.refined: list[int] = []
        """The heads that needed the careful stage."""

    @torch.no_grad()
    def run(self, only_l2_differs: bool = False) -> "Fit":
        every = torch.arange(len(self._l2), device=self._l2.device)
        width = self.weights.shape[2]
        budget = self._max_iter.clamp(max=min(max(width, _FEWEST_FAST), _MOST_FAST))
        first = warm_starts.anchors(self._l2.tolist()) if only_l2_differs else every.tolist()
        self._search_fast(every[first], self._tol, budget)
        if rest := sorted(set(range(len(every))) - set(first)):
            l2s = self._l2[first].tolist(), self._l2[rest].tolist()
            self.weights[rest] = warm_starts.interpolate(l2s[0], self.weights[first], l2s[1])
            self._search_fast(every[rest], self._tol, budget, fewest_iterations=0)
        self._audit(self._designs.audited, every, self.weights)
        near = (self.gap > self._tol) & (self.gap < _NEAR_MISS * self._tol) & (self.n_iter < budget)
        if near.any():
            self._search_fast(every[near], self._tol**2 / self.gap / 4, budget - self.n_iter)
            self._audit(self._designs.audited, every[near], self.weights[near])
        self.refined = every[~(self.gap <= self._tol) & (self.n_iter < self._max_iter)].tolist()
        if self.refined:
            design = self._designs.careful().held()
            for at in self.refined:
                self._search_carefully(design, every[at : at + 1])
        if not self.objective.isfinite().all():
            raise ValueError("The solver overflowed. Scale the features or the penalty down.")
        return self

    def _audit(self, design: ExactDesign, heads: Tensor, weights: Tensor) -> Audit:
        audit = Audit(design, self._loss, heads, self._l2[heads], weights.clone())
        self.weights[heads], self.objective[heads] = audit.weights, audit.objective
        self.gap[heads] = audit.gap_by_ridge()
        return audit

    def _search_fast(
        self, heads: Tensor, aim: Tensor, budget: Tensor, fewest_iterations: int = 1
    ) -> None:
        design = self._designs.fast
        goal = Goal(self._l2, aim, _STALL_SHARE * aim, budget)
        start = self.weights[heads].to(design.penalised)
        weights, n_iter = minimise(
            design, design.inverse_hessian, self._loss, goal, heads, start, fewest_iterations
        )
        self.weights[heads] = weights.double()
        self.n_iter[heads] += n_iter

    def _search_carefully(self, design: ExactDesign, head: Tensor) -> None:
        """Search in rounds, each from fresh logits and with the curvature where it starts."""
        found, zero = self.weights[head], torch.zeros_like(self.weights[head])
        ahead = (
            self.objective[head] < Audit(design, self._loss, head, self._l2[head], zero).objective
        )
        audit = self._audit(design, head, found if ahead else zero)
        tol, narrow = float(self._tol[head]), len(design.penalised) <= _WIDEST_ROOT
        aim, stall, length, idle = self._tol / 2, _STALL_SHARE * self._tol, _FIRST_ROUND, 0
        while self.gap[head] > tol and self.n_iter[head] < self._max_iter[head]:
            goal = Goal(self._l2, aim, stall, (self._max_iter - self.n_iter).clamp(max=length))
            precondition: Preconditioner = self._designs.fast.inverse_hessian
            if narrow:
                precondition = _Fixed(audit.preconditioner()).at
            weights, n_iter = minimise(design, precondition, self._loss, goal, head, audit.weights)
            self.n_iter[head] += n_iter
            before, audit = audit.objective, self._audit(design, head, weights)
            if narrow and self.gap[head] > tol:
                self.gap[head] = self.gap[head].clamp(max=audit.gap_by_curvature())
            if n_iter < length:
                aim, stall = aim / 10, stall * _STALL_SHARE
            idle = 0 if before - audit.objective > 1e-14 else idle + 1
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
