"""Time and memory of the heads as rows grow, up to DomainNet's size."""

import sys
import warnings

import numpy as np

from benchmarks.heads import draws, pacs_features
from benchmarks.measure import fresh_process, show, timed
from dare_domainbed import fit_many


def _times_pacs(copies):
    """Repeat PACS's rows with a little noise, so that the problem stays as hard."""
    X, y, domain = (np.concatenate([array] * copies) for array in pacs_features())
    random = np.random.default_rng(0)
    for start in range(0, len(X), 1000):
        X[start : start + 1000] += 0.01 * random.standard_normal(X[start : start + 1000].shape)
    return draws("DARE") + draws("ERM-probe"), X, y, domain


def _domainnet():
    random = np.random.default_rng(0)
    y, domain = random.integers(345, size=400_000), np.arange(400_000) % 5
    centres, X = random.random((345, 2048), np.float32), np.empty((400_000, 2048), np.float32)
    for start in range(0, len(X), 1000):
        noise = random.random((1000, 2048), np.float32)
        X[start : start + 1000] = 0.1 * centres[y[start : start + 1000]] + noise
    heads = draws("DARE", 2) + draws("ERM-probe", 1)
    return [head.set_params(max_iter=2) for head in heads], X, y, domain


def main():
    rows = []
    for size in ("1", "10", "DomainNet"):
        _, memory, printed = fresh_process("-m", "benchmarks.scale", size)
        n_rows, n_heads, seconds = printed.split()
        rows.append([size, int(n_rows), int(n_heads), float(seconds), memory])
    show(["times PACS", "rows", "heads", "s", "peak GB"], rows)


if __name__ == "__main__":
    if len(sys.argv) == 1:
        main()
    else:
        warnings.simplefilter("ignore")
        problem = _domainnet() if sys.argv[1] == "DomainNet" else _times_pacs(int(sys.argv[1]))
        print(len(problem[1]), len(problem[0]), timed(lambda: fit_many(*problem))[0])
