"""One head's inverse Hessian in float64, in two forms. No column's unit matters to either."""

from collections.abc import Callable
from itertools import combinations

import torch
from torch import Tensor
from torch.linalg import solve_triangular

from dare_domainbed.heads.linalg import triangular_root
from dare_domainbed.heads.solver.losses import softmax
from dare_domainbed.heads.solver.operators import Operator
from dare_domainbed.heads.solver.preconditioners import Iterate

# A direction this much shorter than its columns is their rounding, as between repeated columns.
_RESOLUTION = 1e-12
# The full Hessian leaves out what has less than this share of the largest curvature.
_NEGLIGIBLE = 1e-8
_ROWS_A_WEIGHT = 4
_JITTER = 1e-13


def _probabilities_and_masses(point: Iterate) -> tuple[Tensor, Tensor]:
    """Give the (classes, rows) probabilities, and each row's weight in the loss."""
    logits = torch.cat(list(point.loss.with_offsets(point.logits, point.heads)), 2)
    return softmax(logits)[0], torch.cat(point.loss.masses(point.logits, point.heads), 2)[0, 0]


def _averaged(p: Tensor) -> Tensor:
    return (p * (1 - p)).sum(0) / (len(p) - 1)


class SharedHessian:
    """Inverts the Hessian as if each row had one curvature, the same for every contrast.

    It comes from a QR factorisation, so it also resolves columns that are nearly collinear.
    """

    def __init__(
        self,
        operator: Operator,
        point: Iterate,
        curvature: Callable[[Tensor], Tensor] = lambda p: _averaged(p) + 1e-9,
    ) -> None:
        """`curvature` gives one number for each row, from the (classes, rows) probabilities."""
        loss, head = point.loss, point.heads
        p, masses = _probabilities_and_masses(point)
        root = triangular_root(operator.scaled_rows(masses * curvature(p), head))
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

    def __call__(self, vectors: Tensor) -> Tensor:
        half = self._halved(vectors[0])
        return solve_triangular(self._root.T, half, upper=False, left=False)[None]

    def keep(self, kept: Tensor) -> None:
        pass


class FullHessian:
    """Inverts a probe's true Hessian, which is a sum over pairs of classes.

    Where classes are nearly separable, each pair has a few rows of its own, and they are all that
    holds the weights. Past a number of rows, the rest keep one curvature for every contrast.
    """

    def __init__(self, operator: Operator, point: Iterate) -> None:
        (p, masses), contrasts = _probabilities_and_masses(point), point.contrasts
        size, curvatures = len(contrasts) * len(operator.penalised), masses * _averaged(p)
        least = _NEGLIGIBLE * curvatures.max()
        curvatures *= curvatures > least
        largest = curvatures.topk(min(_ROWS_A_WEIGHT * size, len(curvatures)))
        chosen = torch.zeros_like(masses).scatter_(0, largest.indices, largest.values)
        rest = (rows.T @ rows for rows in operator.scaled_rows(curvatures - chosen, point.heads))
        grams = [sum(rest, (point.l2 * operator.penalised).diag())]
        mixes = [torch.eye(len(contrasts)).to(p)]
        rows = torch.cat(list(operator.scaled_rows(chosen.sign(), point.heads)))
        p, masses = p[:, chosen > 0], masses[chosen > 0]
        for a, b in combinations(range(len(p)), 2):
            of_pair = masses * p[a] * p[b]
            near = (of_pair > least).nonzero()[:, 0]
            own = rows[near].mul_(of_pair[near, None].sqrt())
            grams.append(own.T @ own)
            mixes.append(torch.outer(gap := contrasts[:, a] - contrasts[:, b], gap))
        hessian = torch.einsum("nab,nij->aibj", torch.stack(mixes), torch.stack(grams))
        hessian = hessian.reshape(size, size)
        hessian.diagonal().mul_(1 + _JITTER).clamp_(min=1e-60)
        lower, failed = torch.linalg.cholesky_ex(hessian)
        self._lower = hessian.diagonal().sqrt().diag() if failed else lower

    def __call__(self, vectors: Tensor) -> Tensor:
        half = solve_triangular(self._lower, vectors.reshape(-1, 1), upper=False)
        return solve_triangular(self._lower.T, half, upper=True).reshape(vectors.shape)

    def keep(self, kept: Tensor) -> None:
        pass
