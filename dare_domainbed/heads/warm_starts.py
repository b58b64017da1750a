"""Starting points for heads that differ only in l2, whose weights lie on one smooth curve."""

from collections.abc import Sequence

import numpy as np
import torch
from scipy.interpolate import CubicSpline
from torch import Tensor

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
