"""Accuracy with a few labels of the held-out domain, suggested or random, beside a probe's.

Name features files of the test data to run only those.
"""

import sys
import warnings

import numpy as np
from sklearn.preprocessing import StandardScaler

from benchmarks.all_heads import FILES, MAX_ITER, in_rows, problems, validated
from benchmarks.measure import show
from dare_domainbed import AdaptiveProbe, LinearProbe

LABELS_A_CLASS = 1, 2, 5


def accuracies(X, y, domain, training, held_out):
    """Labels come from the in split, and all is scored on the out split."""
    known, pool, scored = in_rows(training), held_out.in_rows, held_out.out_rows
    head = AdaptiveProbe().fit(X[known], y[known], domain[known])
    Z = StandardScaler().fit(X[known]).transform(X)
    probes = [LinearProbe(l2, tol=1e-3, max_iter=MAX_ITER) for l2 in (0.1, 0.01, 0.001)]
    probe = max(validated(probes, Z, y, domain, training), key=lambda one: one[0])[1]
    n_classes, found = len(head.classes_), {}
    suggested = pool[head.suggest(X[pool], max(LABELS_A_CLASS) * n_classes)]
    orders = {"suggested": suggested, "random": np.random.default_rng(0).permutation(pool)}
    found["none"] = head.adapt(X[pool]).score(X[scored], y[scored])
    for name, order in orders.items():
        for count in LABELS_A_CLASS:
            rows = order[: count * n_classes]
            adapted = head.adapt(X[pool], labelled=(X[rows], y[rows]))
            found[f"{name} {count}"] = adapted.score(X[scored], y[scored])
    for count in LABELS_A_CLASS:  # The labelled rows are one more domain to the probe.
        rows = np.r_[known, suggested[: count * n_classes]]
        found[f"probe {count}"] = probe.fit(Z[rows], y[rows], domain[rows]).score(
            Z[scored], y[scored]
        )
    return found


def main(names):
    rows = []
    for name in names:
        found = [accuracies(*problem) for problem in problems(name)]
        rows.append([name, *(100 * np.mean([one[key] for one in found]) for key in found[0])])
        print(*rows[-1], file=sys.stderr)
    show(["file", *found[0]], rows)


if __name__ == "__main__":
    warnings.simplefilter("ignore")  # A few labelled rows seldom have every class.
    main(sys.argv[1:] or FILES)
