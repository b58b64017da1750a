"""What a researcher would write without this package, each stopped as early as is fair."""

import contextlib
import copy
import math
import time
import warnings

import numpy as np
import torch
from scipy.special import log_softmax
from sklearn.linear_model import LogisticRegression

from benchmarks.measure import timed
from dare_domainbed.heads.linalg import product

WITHIN = 1e-4


class _CloseEnough(Exception):
    pass


class _OurKernel(torch.autograd.Function):
    """`rows @ B` and its gradient, by the kernel and in the layouts that our solver uses."""

    @staticmethod
    def forward(context, rows, B):
        context.rows = rows
        return product(rows, B)

    @staticmethod
    def backward(context, gradient):
        return None, product(gradient.T.contiguous(), context.rows).T


def plain_dare(X, y, domain, head, least, our_kernel=False):
    """Whiten, then run torch's L-BFGS until it first comes within 1e-4 of the least objective."""
    start, parts = time.perf_counter(), []
    times, logits = (product, _OurKernel.apply) if our_kernel else (torch.matmul, torch.matmul)
    for e in np.unique(domain):
        rows = torch.from_numpy(X[domain == e])
        spread = rows - rows.mean(0)
        variances, basis = torch.linalg.eigh(times(spread.T, spread) / len(rows))
        gains = ((1 - head.shrinkage) * variances + head.shrinkage).rsqrt()
        whitened = times(rows, times(basis * gains, basis.T))
        parts.append((whitened, whitened.mean(0), torch.from_numpy(y[domain == e])))
    n_classes = len(np.unique(y))
    B = torch.zeros(X.shape[1], n_classes, requires_grad=True)
    optimizer = torch.optim.LBFGS(
        [B], max_iter=3000, tolerance_grad=0, tolerance_change=0, line_search_fn="strong_wolfe"
    )
    best = math.inf

    def objective():
        nonlocal best
        optimizer.zero_grad()
        value = head.l2 / 2 * B.square().sum()
        for rows, mean, labels in parts:
            pull = -(mean @ B).double().log_softmax(0).mean() - math.log(n_classes)
            fit = torch.nn.functional.cross_entropy(logits(rows, B), labels)
            value = value + (fit + head.penalty * pull) / len(parts)
        best = min(best, value.item())
        if best <= least + WITHIN:
            raise _CloseEnough
        value.backward()
        return value

    with contextlib.suppress(_CloseEnough):
        optimizer.step(objective)
    return time.perf_counter() - start, best - least


def _fit_within(model, X, y, weights, l2, least):
    """Time the fit at the loosest tolerance that comes within 1e-4 of the least objective."""
    for tol in np.geomspace(3e-3, 3e-7, 9):
        trial = copy.deepcopy(model).set_params(C=1 / l2, tol=tol)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            seconds, _ = timed(lambda trial=trial: trial.fit(X, y, weights))
        own = log_softmax(trial.decision_function(X).astype(float), axis=1)[np.arange(len(y)), y]
        if l2 / 2 * np.square(trial.coef_, dtype=float).sum() - own @ weights <= least + WITHIN:
            return seconds, trial
    return math.inf, trial


def scikit_learn_probes(X, y, domain, l2s, leasts):
    """Give the seconds for every l2, with warm starts. The search for tolerances is not counted."""
    weights = 1 / np.bincount(domain)[domain]
    weights = (weights / weights.sum()).astype(np.float32)
    # Its default solver, lbfgs, takes four times as long here.
    model, total = LogisticRegression(solver="newton-cg", max_iter=5000, warm_start=True), 0
    for l2, least in sorted(zip(l2s, leasts, strict=True), reverse=True):
        seconds, model = _fit_within(model, X, y, weights, l2, least)
        total += seconds
    return total
