"""The large matrix products, through the fastest kernel that torch has for them."""

from functools import cache

import torch
from torch import Tensor

# Below this many multiplications, preparing a kernel costs more than it saves.
_LARGE = 5_000_000


def _onednn(left: Tensor, right: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(left, right.T, None, "none", [], "")


@cache
def _onednn_works() -> bool:
    """The operator is not public, so it must prove itself before it is used."""
    left, right = torch.arange(6.0).reshape(2, 3), torch.arange(12.0).reshape(3, 4)
    try:
        layouts = right, right.T.contiguous().T
        same = all(torch.equal(_onednn(left, layout), left @ right) for layout in layouts)
    except (AttributeError, RuntimeError, TypeError):
        return False
    return same and torch.backends.mkl.is_available()


def product(left: Tensor, right: Tensor) -> Tensor:
    """Give `left @ right`, for a matrix `right`.

    torch's `@` calls MKL, which on AMD processors runs at half of oneDNN's rate.
    """
    dense = right.is_contiguous() or right.T.is_contiguous()
    on_cpu = left.device.type == "cpu" and left.dtype == right.dtype == torch.float32
    if not (dense and on_cpu and left.numel() * right.shape[1] > _LARGE and _onednn_works()):
        return left @ right
    return _onednn(left.reshape(-1, len(right)), right).reshape(*left.shape[:-1], -1)
