"""Square roots of Gram matrices. Forming rows' @ rows would lose small columns beside large."""

from collections.abc import Iterable

import torch
from scipy.linalg.lapack import dgejsv
from torch import Tensor

_ROWS_AT_ONCE = 2_048
# Past this ratio of singular values, an ordinary SVD leaves the least with under 6 digits.
_GRADED = 1e10


def triangular_root(blocks: Iterable[Tensor]) -> Tensor:
    """Give an upper triangular R with R'R = A'A, where A is the blocks' rows together."""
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
    _, values, turn = torch.linalg.svd(root)
    vectors = turn.T
    if regular and values[0] > _GRADED * values[-1]:
        # Jacobi's method, for a scaled matrix (joba) and with no left vectors (jobu).
        found, _, right, work, _, failed = dgejsv(root.cpu().numpy(), joba=0, jobu=3, jobv=0)
        if failed:
            raise torch.linalg.LinAlgError("The Jacobi SVD did not converge.")
        values = torch.from_numpy(found * (work[0] / work[1])).to(root)
        vectors = torch.from_numpy(right).to(root)
    return values.flip(0), vectors.flip(1)


def independent(root: Tensor) -> bool:
    """Say whether the columns are clearly independent, whatever their units."""
    lengths = root.norm(dim=0)
    return bool(lengths.all()) and bool(torch.linalg.svdvals(root / lengths)[-1] > 3e-7)


def ridge(rows: Tensor, targets: Tensor, l2: float, allowed: Tensor) -> Tensor:
    """Give the shortest b that minimises |rows @ b - targets|^2 + l2 |b|^2.

    b is a combination of the orthonormal columns of `allowed`.
    """
    system = torch.cat([rows @ allowed, rows.new_full(allowed.shape[1:], l2**0.5).diag()])
    # Sizes before any cancellation, so that a column of rounding noise stays small.
    units = rows.norm(dim=0) @ allowed.abs() + l2**0.5
    units = units.masked_fill(units == 0, 1)
    left, values, turn = torch.linalg.svd(system / units, full_matrices=False)
    seen = values > 1e-13 * values[0]
    solution = (targets @ left[: len(rows), seen] / values[seen]) @ turn[seen] / units
    idle = torch.linalg.qr((turn[~seen] / units).T).Q
    return allowed @ (solution - idle @ (solution @ idle))
