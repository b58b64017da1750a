"""One head's Hessian in float64, from a QR factorisation, so that no column's unit matters."""

from collections.abc import Callable
from itertools import combinations

import torch
from torch import Tensor
from torch.linalg import solve_triangular

from dare_domainbed.heads.linalg import triangular_root
from dare_domainbed.heads.solver.losses import softmax
from dare_domainbed.heads.solver.operators import Operator
from dare_domainbed.heads.solver.preconditioners import Point

# A direction this much shorter than its columns is their rounding, as between repeated columns.
_RESOLUTION = 1e-12
# The full Hessian leaves out what has less than this share of the largest curvature.
_NEGLIGIBLE = 1e-8
_ROWS_A_WEIGHT = 4
_JITTER = 1e-9


def _averaged(p: Tensor) -> Tensor:
    return (p * (1 - p)).sum(0) / (len(p) - 1)


class SharedHessian:
    """Inverts the Hessian as if each row had one curvature, the same for every contrast."""

    def __init__(
        self,
        operator: Operator,
        point: Point,
        curvature: Callable[[Tensor], Tensor] = lambda p: _averaged(p) + 1e-9,
    ) -> None:
        """`curvature` gives one number for each row, from the (classes, rows) probabilities."""
        loss, head = point.loss, point.heads
        self._p = softmax(torch.cat(list(loss.with_offsets(point.logits, head)), 2))[0]
        self._masses = torch.cat(loss.masses(point.logits, head), 2)[0, 0]
        self._curvatures = self._masses * curvature(self._p)
        root = triangular_root(operator.scaled_rows(self._curvatures, head))
        ridge = (point.l2 * operator.penalised).sqrt().maximum(_RESOLUTION * root.norm(dim=0))
        parts = [root, ridge.masked_fill(ridge == 0, 1e-30).diag()]
        if whiteners := operator.whiteners:
            # DARE's penalty is a cross-entropy too, of each domain's mean row.
            shares = zip(point.logits, loss.targets, strict=True)
            at_means = torch.stack([z[0] @ targets.shares for z, targets in shares], 1)
            weights = whiteners.penalties[head] / len(point.logits) * curvature(at_means.softmax(0))
            parts.insert(0, weights.sqrt()[:, None] * whiteners.means[head][0])
        self._root = triangular_root(parts)
        self._walls = root.new_zeros(len(self._root), 0)
        if whiteners:
            self._walls = torch.linalg.qr(self._halved(whiteners.forbidden_rows(int(head))).T).Q

    def _halved(self, vectors: Tensor) -> Tensor:
        """Take rows to the coordinates in which this Hessian is the identity."""
        half = solve_triangular(self._root, vectors, upper=True, left=False)
        return half - half @ self._walls @ self._walls.T

    def _solved(self, half: Tensor) -> Tensor:
        return half

    def __call__(self, vectors: Tensor) -> Tensor:
        half = self._solved(self._halved(vectors[0]))
        return solve_triangular(self._root.T, half, upper=False, left=False)[None]

    def keep(self, kept: Tensor) -> None:
        pass


def _unless_negligible(p: Tensor) -> Tensor:
    curvatures = _averaged(p)
    return curvatures * (curvatures > _NEGLIGIBLE * curvatures.max())


class FullHessian(SharedHessian):
    """Gives the rows of most curvature their true Hessian, which is a sum over pairs of classes.

    Where classes are nearly separable, each pair has a few rows of its own, and they are all that
    holds the weights.
    """

    def __init__(self, operator: Operator, point: Point) -> None:
        super().__init__(operator, point, _unless_negligible)
        contrasts, width = point.contrasts, len(self._root)
        size = len(contrasts) * width
        largest = self._curvatures.topk(min(_ROWS_A_WEIGHT * size, len(self._curvatures)))
        chosen = torch.zeros_like(self._masses).scatter_(0, largest.indices, largest.values)
        rows = self._halved(torch.cat(list(operator.scaled_rows(chosen, point.heads))))
        p, masses, counted = (one[..., chosen > 0] for one in (self._p, self._masses, chosen))
        # The first term is what the shared Hessian holds besides these rows.
        grams = [torch.eye(width).to(rows) * (1 + _JITTER) - rows.T @ rows]
        mixes = [torch.eye(len(contrasts)).to(rows)]
        for a, b in combinations(range(len(p)), 2):
            curvatures = masses * p[a] * p[b]
            near = (curvatures > _NEGLIGIBLE * largest.values[0]).nonzero()[:, 0]
            own = rows[near] * (curvatures[near] / counted[near]).sqrt()[:, None]
            grams.append(own.T @ own)
            mixes.append(torch.outer(gap := contrasts[:, a] - contrasts[:, b], gap))
        hessian = torch.einsum("nab,nij->aibj", torch.stack(mixes), torch.stack(grams))
        lower, failed = torch.linalg.cholesky_ex(hessian.reshape(size, size))
        self._lower = torch.eye(size).to(lower) if failed else lower

    def _solved(self, half: Tensor) -> Tensor:
        flat = solve_triangular(self._lower, half.reshape(-1, 1), upper=False)
        return solve_triangular(self._lower.T, flat, upper=True).reshape(half.shape)
