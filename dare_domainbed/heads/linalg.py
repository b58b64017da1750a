"""Fast products, the precision that a device really has, and square roots of Gram matrices."""

from collections.abc import Iterable
from functools import cache

import torch
from scipy.linalg.lapack import dgejsv
from torch import Tensor

# Below this many multiplications, preparing a kernel costs more than it saves.
_LARGE = 5_000_000
_NARROWEST_STRIP = 256
# The trial of a device's precision is large enough to reach the kernels that real work uses.
_TRIAL_WIDTH = 192
_ROWS_AT_ONCE = 2_048
# Past this ratio of singular values, an ordinary SVD leaves the least with under 6 digits.
_GRADED = 1e10
# Columns of unit length are independent if their least singular value is over float32's rounding.
_LEAST_INDEPENDENT = 3e-7


def _onednn(left: Tensor, right: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(left, right.T, None, "none", [], "")


@cache
def _onednn_works() -> bool:
    """Say whether oneDNN's product is right here. It is not public, so it must prove itself."""
    left = torch.arange(6.0).reshape(2, 3)
    right = torch.arange(12.0).reshape(3, 4)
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


def lower_gram(rows: Tensor) -> Tensor:
    """Give the lower triangle of `rows.T @ rows`, which is all that eigh and cholesky read."""
    columns = rows.T.contiguous()
    lower = rows.new_zeros(len(columns), len(columns))
    strip = max(len(columns) // 4, _NARROWEST_STRIP)
    for start in range(0, len(columns), strip):
        end = start + strip
        lower[start:end, :end] = product(columns[start:end], columns[:end].T)
    return lower


def has_float64(device: torch.device) -> bool:
    """Say whether the device can compute in float64."""
    try:
        torch.zeros(1, dtype=torch.float64, device=device)
    except (TypeError, RuntimeError):
        return False
    return True


def dependable(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """Give `dtype`, or float64 while TF32, bfloat16 or autocast cuts its products short."""
    if dtype == torch.float64:
        return dtype
    identity = torch.eye(_TRIAL_WIDTH, dtype=dtype, device=device)
    values = torch.full_like(identity, 1 + 2**-20)
    for result in (values @ identity, product(values, identity)):
        if not torch.equal(result.to(dtype), values):
            return torch.float64
    return dtype


def triangular_root(blocks: Iterable[Tensor]) -> Tensor:
    """Give an upper triangular R with R'R = A'A, where A is the blocks' rows together.

    Forming A'A itself would lose small columns beside large ones.
    """
    waiting: list[Tensor] = []
    n_rows = 0
    for block in blocks:
        if n_rows > 2 * max(block.shape[1], _ROWS_AT_ONCE):
            waiting = [torch.linalg.qr(torch.cat(waiting), mode="r").R]
            n_rows = len(waiting[0])
        waiting.append(block)
        n_rows += len(block)
    return torch.linalg.qr(torch.cat(waiting), mode="r").R


def graded_svd(root: Tensor, regular: bool) -> tuple[Tensor, Tensor]:
    """Give the singular values and right vectors (columns) of a square matrix, ascending.

    If it is `regular`, with `independent` columns, even the least values are accurate.
    """
    _, values, transposed = torch.linalg.svd(root)
    vectors = transposed.T
    if regular and values[0] > _GRADED * values[-1]:
        # Jacobi's method, for a scaled matrix (joba) and with no left vectors (jobu).
        lengths, _, right, work, _, failed = dgejsv(root.cpu().numpy(), joba=0, jobu=3, jobv=0)
        if failed:
            raise torch.linalg.LinAlgError("The Jacobi SVD did not converge.")
        values = torch.from_numpy(lengths * (work[0] / work[1])).to(root)
        vectors = torch.from_numpy(right).to(root)
    return values.flip(0), vectors.flip(1)


def independent(root: Tensor) -> bool:
    """Say whether the columns are clearly independent, whatever their units."""
    lengths = root.norm(dim=0)
    return bool(lengths.all()) and bool(
        torch.linalg.svdvals(root / lengths)[-1] > _LEAST_INDEPENDENT
    )


def ridge(rows: Tensor, targets: Tensor, l2: float, allowed: Tensor) -> Tensor:
    """Give the shortest b that minimises |rows @ b - targets|^2 + l2 |b|^2.

    b is a combination of the orthonormal columns of `allowed`.
    """
    system = torch.cat([rows @ allowed, rows.new_full(allowed.shape[1:], l2**0.5).diag()])
    # Sizes before any cancellation, so that a column of rounding noise stays small.
    units = rows.norm(dim=0) @ allowed.abs() + l2**0.5
    units = units.masked_fill(units == 0, 1)
    left, values, right = torch.linalg.svd(system / units, full_matrices=False)
    resolved = values > 1e-13 * values[0]
    solution = (targets @ left[: len(rows), resolved] / values[resolved]) @ right[resolved] / units
    null_space = torch.linalg.qr((right[~resolved] / units).T).Q
    return allowed @ (solution - null_space @ (solution @ null_space))
