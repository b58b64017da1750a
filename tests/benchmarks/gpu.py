"""On a card: each head's time and peak memory at DomainNet's size, and each loader's steps.

Name heads, or `loaders`, to run only those. With no card, the stand-in runs a tiny input, whose
figures mean nothing.
"""

import sys
import warnings

import torch

from benchmarks.gpu_steps import time_steps
from benchmarks.measure import show, timed
from benchmarks.scale import _like_domainnet
from dare_domainbed import DARERegressor
from dare_domainbed.heads import registry
from support import card

REGRESSOR = "DARERegressor"
LOADERS = "loaders"
MAX_ITER = 50


def _problem():
    if card.is_real():
        return _like_domainnet(400_000)
    X, y, domain = _like_domainnet(1000)
    return X[:100, :64], y[:100] % 3, domain[:100] % 2


def _measured(name, problem, max_iter):
    """Give the iterations, the seconds and the card's peak gigabytes."""
    if name == REGRESSOR:
        head = DARERegressor(device="cuda")
    else:
        head = registry.head_spec(name).build({"head_max_iter": max_iter}, "cuda")
    torch.cuda.reset_peak_memory_stats()
    try:
        seconds, _ = timed(lambda: (head.fit(*problem), torch.cuda.synchronize()))
    except torch.OutOfMemoryError:
        return None, None, "out of memory"
    return getattr(head, "n_iter_", None), seconds, f"{torch.cuda.max_memory_allocated() / 1e9:.3g}"


def time_heads(names):
    X, y, _ = problem = _problem()
    print(f"It fits {len(X):,} rows of {X.shape[1]:,} features and {y.max() + 1} classes.\n")
    rows = []
    with card.real_or_stand_in(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Some heads need more iterations.
        _measured("DARE", [part[:2000] for part in problem], 2)  # CUDA loads its libraries.
        for name in names or [*registry.head_specs(), REGRESSOR]:
            rows.append([name, *_measured(name, problem, MAX_ITER if card.is_real() else 2)])
            print(*rows[-1], file=sys.stderr)
    show(["head", "iterations", "s", "card's peak GB"], rows)


def main(names):
    print(f"This runs on {card.description()}.")
    heads = [name for name in names if name != LOADERS]
    if heads or not names:
        time_heads(heads)
    if LOADERS in names or not names:
        time_steps()


if __name__ == "__main__":
    main(sys.argv[1:])
