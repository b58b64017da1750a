"""Time and memory of the heads as rows grow, up to DomainNet's size."""

import sys
import warnings

import numpy as np

from benchmarks.heads import draws, real_features
from benchmarks.measure import fresh_process, show, timed
from dare_domainbed import AdaptiveProbe, fit_many


def _times_pacs(copies):
    """Repeat PACS's rows with a little noise, so that the problem stays as hard."""
    X, y, domain = (np.concatenate([array] * copies) for array in real_features())
    random = np.random.default_rng(0)
    for start in range(0, len(X), 1000):
        X[start : start + 1000] += 0.01 * random.standard_normal(X[start : start + 1000].shape)
    return draws("DARE") + draws("ERM-probe"), X, y, domain


def _like_domainnet(n_rows):
    random = np.random.default_rng(0)
    centres, X = random.random((345, 2048), np.float32), np.empty((n_rows, 2048), np.float32)
    y, domain = random.integers(345, size=n_rows), np.arange(n_rows) % 5
    for start in range(0, len(X), 1000):
        noise = random.random((1000, 2048), np.float32)
        X[start : start + 1000] = 0.1 * centres[y[start : start + 1000]] + noise
    return X, y, domain


def _search(heads, *problem):
    return len(problem[0]), timed(lambda: fit_many(heads, *problem))[0]


def _domainnet():
    heads = [head.set_params(max_iter=2) for head in draws("DARE", 2) + draws("ERM-probe", 1)]
    return _search(heads, *_like_domainnet(400_000))


def _on_a_large_target(work):
    """Only `work` is timed. The head self-trains, whatever the fit chose."""
    X, y, _ = _like_domainnet(170_000)
    head = AdaptiveProbe(max_iter=2).fit(X[:2000], y[:2000])
    head.way_ = "self-train"
    X += 0.3 * np.random.default_rng(1).random(X.shape[1], np.float32)  # A new domain.
    return len(X), timed(lambda: work(head, X, y))[0]


def _labelling(head, X, y):
    rows = head.suggest(X, 345)
    rows = rows[np.isin(y[rows], head.classes_)]
    return head.adapt(X, labelled=(X[rows], y[rows]))


PARTS = {
    "pacs": lambda: _search(*_times_pacs(1)),
    "ten_times_pacs": lambda: _search(*_times_pacs(10)),
    "domainnet": _domainnet,
    "adapting": lambda: _on_a_large_target(lambda head, X, _: head.adapt(X).predict(X)),
    "labelling": lambda: _on_a_large_target(_labelling),
}


def main(parts):
    rows = []
    for part in parts:
        _, memory, printed = fresh_process("-m", "benchmarks.scale", "--here", part)
        n_rows, seconds = printed.split()
        rows.append([part, int(n_rows), float(seconds), memory])
    show(["part", "rows", "s", "peak GB"], rows)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--here"]:
        warnings.simplefilter("ignore")
        print(*PARTS[sys.argv[2]]())
    else:
        main(sys.argv[1:] or PARTS)
