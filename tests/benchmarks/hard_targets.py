"""The points that adapting heads gain over the probe when the target is small or lopsided.

Name features files of the test data to run only those.
"""

import sys
from collections import defaultdict

import numpy as np

from benchmarks.heads import draws
from benchmarks.measure import show
from dare_domainbed import AdaptiveProbe, fit_many
from dare_domainbed.data.splits import split_domains
from dare_domainbed.heads.t3a import T3AProbe
from support import data

FILES = "pacs_resnet18", "pacs_resnet50", "office31_resnet18", "reviews_minilm"
N_TARGETS = 8


def targets(y, random):
    """Give each kind of target with a mask of its rows, several times over."""
    n_classes = y.max() + 1
    lone = random.permutation(n_classes)[:N_TARGETS]
    yield from (("one class", y == label) for label in lone)
    for _ in range(N_TARGETS):
        shares = random.permutation(np.geomspace(1, 1 / 20, n_classes))
        yield "skewed 20 to 1", random.random(len(y)) < shares[y]
        yield "half of the classes", (random.permutation(n_classes) < (n_classes + 1) // 2)[y]
        for size in (10, 50):
            yield f"{size} rows", random.permutation(len(y)) < size


def selected_probe(X, y, domain, splits):
    """Give the draw that does best on the out splits."""
    rows = np.concatenate([split.in_rows for split in splits])
    outs = [(X[split.out_rows], y[split.out_rows]) for split in splits]
    probes = fit_many(draws("ERM-probe"), X[rows], y[rows], domain[rows])
    return rows, max(probes, key=lambda probe: np.mean([probe.score(*out) for out in outs]))


def gains_of_one_domain(X, y, domain, training, tested, random):
    def gain(head, probe, rows):
        return head.adapt(X[rows]).score(X[rows], y[rows]) - probe.score(X[rows], y[rows])

    rows, probe = selected_probe(X, y, domain, training)
    heads = fit_many([AdaptiveProbe(), T3AProbe(l2=probe.l2)], X[rows], y[rows], domain[rows])
    found = defaultdict(list)
    for kind, mask in targets(y[tested], random):
        for head in heads:
            found[type(head).__name__, kind].append(gain(head, probe, tested[mask]))
    largest = max(training, key=lambda split: len(split.in_rows))
    rows, probe = selected_probe(X, y, domain, [largest])
    for head in fit_many([AdaptiveProbe(), T3AProbe(l2=probe.l2)], X[rows], y[rows]):
        found[type(head).__name__, "one training domain"].append(gain(head, probe, tested))
    return {key: 100 * np.array(gains) for key, gains in found.items()}


def gains_on(name):
    """Give the gains by head and kind of target, for each held-out domain of the first trial."""
    arrays = np.load(data.REAL / f"{name}.npz")
    problem = arrays["X"].astype(np.float32), arrays["y"].astype(int), arrays["domain"]
    splits, random = split_domains(arrays["domain"], trial=0), np.random.default_rng(0)
    return [
        gains_of_one_domain(*problem, splits[:env] + splits[env + 1 :], split.in_rows, random)
        for env, split in enumerate(splits)
    ]


def main(names):
    for name in names:
        found = gains_on(name)
        by_key = {key: [gains[key] for gains in found] for key in sorted(found[0])}
        rows = [
            [*key, np.mean(gains), np.mean(gains, 1).min(), np.min(gains)]
            for key, gains in by_key.items()
        ]
        show([name, "target", "mean", "worst domain", "worst target"], rows)


if __name__ == "__main__":
    main(sys.argv[1:] or FILES)
