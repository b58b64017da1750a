"""How far each head of a batch goes along its direction.

Logits are linear in the weights, so no point of a line needs a matrix product.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from dare_domainbed.heads.solver.losses import CrossEntropy

_MOST_TRIALS = 40
# The search ends where no more than this share of the slope is left.
_FLAT_ENOUGH = 0.3


def dot(a: Tensor, b: Tensor) -> Tensor:
    """Give each head's inner product, in float64."""
    return (a * b).sum((1, 2)).double()


def by_head(factors: Tensor, like: Tensor) -> Tensor:
    """Shape one factor for each head so that it multiplies `like`."""
    return factors.to(like.dtype).view(-1, 1, 1)


@dataclass(frozen=True)
class LinePoint:
    """One point of each head's line."""

    length: Tensor
    value: Tensor
    """The loss, without the ridge."""
    slope: Tensor
    rose: Tensor
    in_logits: list[Tensor]


@dataclass(frozen=True)
class SearchLine:
    """The loss at `logits + t * moves`, plus a ridge of `t * linear + t^2 * quadratic / 2`."""

    loss: CrossEntropy
    heads: Tensor
    logits: Sequence[Tensor]
    moves: Sequence[Tensor]
    linear: Tensor
    quadratic: Tensor
    value: Tensor
    slope: Tensor

    def length_to_move(self, reach: float) -> Tensor:
        """Give the length at which the fastest logit has moved by `reach`; 0 if it goes uphill."""
        by_domain = [move.amax((1, 2)).maximum(-move.amin((1, 2))) for move in self.moves]
        largest = torch.stack(by_domain).amax(0).double()
        return (reach / largest).clamp(max=1e30) * (self.slope < 0)

    def at(self, length: Tensor) -> LinePoint:
        """Evaluate each head at its `length` along the line."""
        factor = by_head(length, self.moves[0])
        moved = []
        for logits, move in zip(self.logits, self.moves, strict=True):
            moved.append(logits.addcmul(move, factor))
        value, in_logits = self.loss(moved, self.heads)
        del moved
        slope = self.linear + length * self.quadratic + sum(map(dot, in_logits, self.moves))
        noise = 30 * torch.finfo(factor.dtype).eps * (1 + self.value)
        rose = ~(value + length * (self.linear + length * self.quadratic / 2) <= self.value + noise)
        return LinePoint(length, value, slope, rose, in_logits)

    def search(self, length: Tensor) -> LinePoint:
        """Find where the slope has all but vanished, by secants inside a shrinking bracket."""
        low = torch.zeros_like(length)
        low_slope = self.slope
        high = high_slope = torch.full_like(length, torch.inf)
        for _ in range(_MOST_TRIALS):
            trial = self.at(length)
            here = trial.slope
            settled = ((here.abs() <= -_FLAT_ENOUGH * self.slope) & ~trial.rose) | ~(length > 0)
            if settled.all():
                return trial
            past = trial.rose | (here > 0)
            del trial  # Free its gradient before the next.
            high = torch.where(past, length, high)
            high_slope = torch.where(past, here, high_slope)
            low = torch.where(past, low, length)
            low_slope = torch.where(past, low_slope, here)
            # Take the secant's root inside a closed bracket, and go further while it is open.
            share = (low_slope / (low_slope - high_slope)).nan_to_num(0.1)
            inside = low + (high - low) * torch.where(high_slope > 0, share, 0.5).clamp(0.1, 0.9)
            factor = torch.where(here > self.slope, self.slope / (self.slope - here), 10)
            unsettled = torch.where(high.isfinite(), inside, length * factor.clamp(1.2, 10))
            length = torch.where(settled, length, unsettled)
        return self.at(torch.where(settled, length, low))
