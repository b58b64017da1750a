"""The classifiers' objectives and Newton's method on them, sharing no code with the package."""

import mpmath  # torch needs it, through SymPy.
import numpy as np
from scipy.linalg import helmert, null_space, qr, solve_triangular
from scipy.special import log_softmax, logsumexp, softmax

_exact = np.vectorize(mpmath.mpf, otypes=[object])


def whitened(X, shrinkage):
    """Give X W and W. Sixty digits make the columns' units harmless."""
    with mpmath.workdps(60):
        rows, amount = _exact(X.astype(float)), mpmath.mpf(shrinkage)
        centred = rows - rows.sum(0) / len(rows)
        shrunk = centred.T @ centred * ((1 - amount) / len(rows)) + np.eye(X.shape[1]) * amount
        values, vectors = mpmath.eigsy(mpmath.matrix(shrunk.tolist()))
        W = np.array((vectors * mpmath.diag([v**-0.5 for v in values]) * vectors.T).tolist())
        return (rows @ W).astype(float), W.astype(float)


class Judge:
    """The problem that `head` was given, for labels 0 to k - 1."""

    def __init__(self, head, X, y, domain):
        self.kind, self.k = type(head).__name__, y.max() + 1
        self.head, self.dare = head, self.kind == "DAREClassifier"
        parts = [X[domain == e].astype(float) for e in np.unique(domain)]
        self.labels = [np.eye(self.k)[y[domain == e]] for e in np.unique(domain)]
        self.centre = X.astype(float).mean(0)
        if self.dare:
            self.rows, self.whiteners = zip(
                *(whitened(x, head.shrinkage) for x in parts), strict=True
            )
        else:
            self.rows = [np.c_[x - self.centre, np.ones(len(x))] for x in parts]
        self.ridge = head.l2**0.5 * np.eye(X.shape[1], self.rows[0].shape[1])

    def reached(self):
        """Give the objective at the head's stored weights."""
        coef = (self.head.whitened_coef_ if self.dare else self.head.coef_).astype(float)
        B = coef if self.dare else np.c_[coef, self.head.intercept_ + coef @ self.centre]
        B = np.r_[-B, B] / 2 if self.k == 2 else B
        return self._at(helmert(self.k) @ B, self.rows, self.ridge)[0]

    def least(self):
        """Give the least objective of a convex head."""
        rows, ridge = self.rows, self.ridge
        if self.dare and np.isinf(self.head.penalty):
            free = null_space(np.array([x.mean(0) for x in rows]), rcond=1e-15)
            rows, ridge = [x @ free for x in rows], ridge @ free
        # In coordinates where the columns are orthonormal.
        R = qr(np.concatenate([*rows, ridge]), mode="economic")[1]
        *rows, ridge = (solve_triangular(R, x.T, trans="T").T for x in [*rows, ridge])
        B = np.zeros((self.k - 1, len(R)))
        for _ in range(200):
            value, gradient, hessian = self._at(B, rows, ridge)
            step = np.linalg.lstsq(hessian, gradient, rcond=1e-15)[0]
            if gradient @ step < 1e-9:
                return value
            step = step.reshape(B.shape)
            while not self._at(B - step, rows, ridge)[0] <= value:
                step /= 2
            B = B - step
        raise AssertionError("The judge did not converge.")

    def _cross_entropy(self, B, x, wanted):
        contrasts = helmert(self.k)
        logs = log_softmax(x @ B.T @ contrasts, axis=1)
        p = np.exp(logs)
        spread = contrasts @ (p[:, :, None] * (np.eye(self.k) - p[:, None])) @ contrasts.T
        hessian = np.einsum("nab,ni,nj->aibj", spread, x, x).reshape(B.size, B.size)
        gradient = (contrasts @ (p - wanted).T @ x).ravel()
        slope = ((p - wanted) * logs).sum()
        return [part / len(x) for part in (-(wanted * logs).sum(), gradient, hessian, slope)]

    def _at(self, B, rows, ridge):
        each = [self._cross_entropy(B, *pair) for pair in zip(rows, self.labels, strict=True)]
        values, gradients, hessians, slopes = map(np.array, zip(*each, strict=True))
        value, gradient, hessian = values.mean(), gradients.mean(0), hessians.mean(0)
        if self.kind == "GroupDROProbe":
            strength = self.head.strength
            shares = softmax(strength * values)
            value, gradient = (
                logsumexp(strength * values, b=1 / len(rows)) / strength,
                shares @ gradients,
            )
            apart = gradients - gradient
            hessian = np.tensordot(shares, hessians, 1) + strength * (shares * apart.T) @ apart
        if self.kind == "IRMProbe":
            value += self.head.strength * np.mean(slopes**2)
        if self.dare and np.isfinite(self.head.penalty):
            weight = self.head.penalty / len(rows)
            for x in rows:
                v, g, h, _ = self._cross_entropy(B, x.mean(0)[None], 1 / self.k)
                value += weight * (v - np.log(self.k))
                gradient, hessian = gradient + weight * g, hessian + weight * h
        return (
            value + np.square(B @ ridge.T).sum() / 2,
            gradient + (B @ ridge.T @ ridge).ravel(),
            hessian + np.kron(np.eye(len(B)), ridge.T @ ridge),
        )
