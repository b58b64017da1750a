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
# So many rows for each weight enter the full Hessian with their true curvature.
_ROWS_PER_WEIGHT = 4
_JITTER = 1e-13


def _probabilities_and_masses(point: Iterate) -> tuple[Tensor, Tensor]:
    """Give the (classes, rows) probabilities, and each row's weight in the loss."""
    logits = torch.cat(list(point.loss.with_offsets(point.logits, point.heads)), 2)
    return softmax(logits)[0], torch.cat(point.loss.masses(point.logits, point.heads), 2)[0, 0]


def _mean_curvature(p: Tensor) -> Tensor:
    """Give each row's curvature, averaged over the contrasts, from its probabilities."""
    return (p * (1 - p)).sum(0) / (len(p) - 1)


class SharedHessian:
    """Inverts the Hessian as if each row had one curvature, the same for every contrast.

    It comes from a QR factorisation, so it also resolves columns that are nearly collinear.
    """

    def __init__(
        self,
        operator: Operator,
        point: Iterate,
        curvature: Callable[[Tensor], Tensor] = lambda p: _mean_curvature(p) + 1e-9,
    ) -> None:
        """`curvature` gives one number for each row, from the (classes, rows) probabilities."""
        head = point.heads
        whiteners = operator.whiteners
        p, masses = _probabilities_and_masses(point)
        root = triangular_root(operator.scaled_rows(masses * curvature(p), head))
        ridge = (point.l2 * operator.penalised).sqrt().maximum(_RESOLUTION * root.norm(dim=0))
        parts = [root, ridge.masked_fill(ridge == 0, 1e-30).diag()]
        if whiteners:
            # DARE's penalty is a cross-entropy too, of each domain's mean row.
            by_domain = zip(point.logits, point.loss.targets, strict=True)
            at_means = torch.stack([logits[0] @ labels.shares for logits, labels in by_domain], 1)
            weights = whiteners.penalties[head] / len(point.logits) * curvature(at_means.softmax(0))
            parts.insert(0, weights.sqrt()[:, None] * whiteners.means[head][0])
        self._root = triangular_root(parts)
        self._forbidden = root.new_zeros(len(self._root), 0)
        if whiteners:
            forbidden = self._halved(whiteners.forbidden_rows(int(head)))
            self._forbidden = torch.linalg.qr(forbidden.T).Q

    def _halved(self, vectors: Tensor) -> Tensor:
        """Take rows to the coordinates in which this Hessian is the identity."""
        half = solve_triangular(self._root, vectors, upper=True, left=False)
        return half - half @ self._forbidden @ self._forbidden.T

    def __call__(self, vectors: Tensor) -> Tensor:
        half = self._halved(vectors[0])
        return solve_triangular(self._root.T, half, upper=False, left=False)[None]

    def keep(self, kept: Tensor) -> None:
        """Do nothing, since there is only one head."""


class FullHessian:
    """Inverts a probe's true Hessian, which is a sum over pairs of classes.

    Where classes are nearly separable, each pair has a few rows of its own, and they are all that
    holds the weights. Past a number of rows, the rest keep one curvature for every contrast.
    """

    def __init__(self, operator: Operator, point: Iterate) -> None:
        """Build the Hessian at `point`, and factor it."""
        p, masses = _probabilities_and_masses(point)
        contrasts = point.contrasts
        size = len(contrasts) * len(operator.penalised)
        curvatures = masses * _mean_curvature(p)
        least = _NEGLIGIBLE * curvatures.max()
        curvatures *= curvatures > least
        largest = curvatures.topk(min(_ROWS_PER_WEIGHT * size, len(curvatures)))
        chosen = torch.zeros_like(masses).scatter_(0, largest.indices, largest.values)

        # The Hessian is a sum of Kronecker products: a mix of contrasts, times a Gram matrix.
        shared = (point.l2 * operator.penalised).diag()
        for block in operator.scaled_rows(curvatures - chosen, point.heads):
            shared = shared + block.T @ block
        grams = [shared]
        mixes = [torch.eye(len(contrasts)).to(p)]
        rows = torch.cat(list(operator.scaled_rows(chosen.sign(), point.heads)))
        p = p[:, chosen > 0]
        masses = masses[chosen > 0]
        for first, second in combinations(range(len(p)), 2):
            of_pair = masses * p[first] * p[second]
            near = (of_pair > least).nonzero()[:, 0]
            weighted = rows[near].mul_(of_pair[near, None].sqrt())
            grams.append(weighted.T @ weighted)
            difference = contrasts[:, first] - contrasts[:, second]
            mixes.append(torch.outer(difference, difference))
        hessian = torch.einsum("nab,nij->aibj", torch.stack(mixes), torch.stack(grams))
        hessian = hessian.reshape(size, size)
        hessian.diagonal().mul_(1 + _JITTER).clamp_(min=1e-60)
        lower, failed = torch.linalg.cholesky_ex(hessian)
        self._lower = hessian.diagonal().sqrt().diag() if failed else lower

    def __call__(self, vectors: Tensor) -> Tensor:
        half = solve_triangular(self._lower, vectors.reshape(-1, 1), upper=False)
        return solve_triangular(self._lower.T, half, upper=True).reshape(vectors.shape)

    def keep(self, kept: Tensor) -> None:
        """Do nothing, since there is only one head."""
