"""The points that adapting gains over not adapting when the target is small, lopsided or mixed.

Name features files of the test data to run only those.
"""

import sys
from collections import defaultdict

import numpy as np

from benchmarks.all_heads import FILES, in_rows, problems
from benchmarks.measure import show
from dare_domainbed import AdaptiveProbe, fit_many
from dare_domainbed.heads.t3a import T3AProbe

N_TARGETS, MOST_ROWS = 3, 1_500


def cut_down(y, random):
    """Give each kind of target with a mask of its rows, several times over."""
    present, places = np.unique(y, return_inverse=True)
    n_classes = len(present)
    yield from (("one class", y == label) for label in random.permutation(present)[:N_TARGETS])
    for _ in range(N_TARGETS):
        shares = random.permutation(np.geomspace(1, 1 / 20, n_classes))
        yield "skewed", random.random(len(y)) < shares[places]
        yield "half of the classes", (random.permutation(n_classes) < (n_classes + 1) // 2)[places]
        for size in (10, 50):
            yield f"{size} rows", random.permutation(len(y)) < size


def gains(X, y, domain, training, held_out, random):
    """Yield the head, the kind of target and the gain, for one held-out domain."""

    def gain(head, rows):
        return 100 * (head.adapt(X[rows]).score(X[rows], y[rows]) - head.score(X[rows], y[rows]))

    tested = held_out.in_rows[:MOST_ROWS]
    mixed = np.concatenate([split.out_rows for split in (*training, held_out)])
    targets = [(name, tested[mask]) for name, mask in cut_down(y[tested], random) if mask.any()]
    largest = max(training, key=lambda split: len(split.in_rows))
    for rows, own in (
        (in_rows(training), [*targets, ("mixed", mixed)]),
        (largest.in_rows, [("one training domain", tested)]),
    ):
        for head in fit_many([AdaptiveProbe(), T3AProbe()], X[rows], y[rows], domain[rows]):
            yield from ((type(head).__name__, name, gain(head, one)) for name, one in own)


def main(names):
    for name in names:
        random, found = np.random.default_rng(0), defaultdict(lambda: defaultdict(list))
        for problem in problems(name):
            for head, target, gain in gains(*problem, random):
                found[head][target].append(gain)
        rows = [
            [head, *map(np.mean, by_target.values()), min(map(min, by_target.values()))]
            for head, by_target in found.items()
        ]
        show([name, *found["AdaptiveProbe"], "worst target"], rows)


if __name__ == "__main__":
    main(sys.argv[1:] or FILES)
