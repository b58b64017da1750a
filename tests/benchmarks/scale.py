"""Time and memory of the heads as rows, classes and domains grow, up to DomainNet's size."""

import sys
import warnings

import numpy as np

from benchmarks.heads import draws, many_classes
from benchmarks.measure import fresh_process, show, timed
from dare_domainbed import AdaptiveProbe, fit_many


def _grown(n_rows=3_000, n_classes=10, n_domains=3):
    """Time three kinds of head on made-up classes with a real spectrum."""
    X, y, _ = many_classes(n_classes, n_rows)
    problem = X, y, np.arange(n_rows) % n_domains
    AdaptiveProbe().fit(X[:200], y[:200] % 2)  # The first fit loads libraries.
    searches = draws("ERM-probe"), draws("DARE"), [AdaptiveProbe()]
    return n_rows, *(_search(heads, *problem)[1] for heads in searches)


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
    "base": _grown,
    "rows": lambda: _grown(n_rows=30_000),
    "classes": lambda: _grown(n_classes=100),
    "domains": lambda: _grown(n_domains=30),
    "domainnet": _domainnet,
    "adapting": lambda: _on_a_large_target(lambda head, X, _: head.adapt(X).predict(X)),
    "labelling": lambda: _on_a_large_target(_labelling),
}


def main(parts):
    rows = []
    for part in parts:
        _, memory, printed = fresh_process("-m", "benchmarks.scale", "--here", part)
        n_rows, *seconds = printed.split()
        rows.append([part, int(n_rows), ", ".join(f"{float(one):.3g}" for one in seconds), memory])
    show(["part", "rows", "s", "peak GB"], rows)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--here"]:
        warnings.simplefilter("ignore")
        print(*PARTS[sys.argv[2]]())
    else:
        main(sys.argv[1:] or PARTS)
