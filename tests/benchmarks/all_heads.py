"""Every head's accuracy on each features file, beside a tuned probe and trees.

Name features files of the test data to run only those.
"""

import sys
import warnings

import numpy as np
from sklearn.ensemble import ExtraTreesClassifier
from sklearn.preprocessing import StandardScaler

from benchmarks.heads import draws
from benchmarks.measure import show
from dare_domainbed import LinearProbe, fit_many
from dare_domainbed.data.splits import split_domains
from dare_domainbed.heads import registry
from support import data

IMAGES = "pacs_resnet18", "pacs_resnet50", "office31_resnet18", "digits_resnet18"
FILES = *IMAGES, "reviews_minilm", "crisis_minilm", "heart", "wisdm", "gas_drift", "landmine"
N_DRAWS, MOST_DOMAINS, MAX_ITER = 5, 4, 200


def problems(name):
    """Hold out up to four domains in turn. Give the arrays, the other splits and the held-out."""
    arrays = np.load(data.REAL / f"{name}.npz")
    X, y, domain = arrays["X"].astype(np.float32), arrays["y"].astype(int), arrays["domain"]
    splits = split_domains(domain, trial=0)
    for env in np.unique(np.linspace(0, len(splits) - 1, MOST_DOMAINS).round().astype(int)):
        yield X, y, domain, splits[:env] + splits[env + 1 :], splits[env]


def in_rows(splits):
    return np.concatenate([split.in_rows for split in splits])


def validated(heads, X, y, domain, training, adapts=False):
    """Fit the heads, and give each with its mean accuracy on the training domains' out splits."""

    def score(head, split):
        head = head.adapt(X[split.in_rows]) if adapts else head
        return head.score(X[split.out_rows], y[split.out_rows])

    rows = in_rows(training)
    fit_many(heads, X[rows], y[rows], domain[rows])
    if len(heads) == 1:
        return [(0, heads[0], X)]
    return [(np.mean([score(head, split) for split in training]), head, X) for head in heads]


def accuracies(X, y, domain, training, held_out):
    def tested(candidates, adapts=False):
        _, head, columns = max(candidates, key=lambda one: one[0])
        rows, labels = columns[held_out.in_rows], y[held_out.in_rows]
        return 100 * (head.adapt(rows) if adapts else head).score(rows, labels)

    probes = []
    for columns in (X, StandardScaler().fit(X[in_rows(training)]).transform(X)):
        heads = [LinearProbe(l2, max_iter=MAX_ITER) for l2 in np.geomspace(1, 1e-4, 5)]
        probes += validated(heads, columns, y, domain, training)
    trees = validated([ExtraTreesClassifier(random_state=0)], X, y, domain, training)
    found = {"tuned probe": tested(probes), "trees": tested(trees)}
    for name, spec in registry.head_specs().items():
        count = N_DRAWS if any(draw for _, draw in spec.space.values()) else 1
        heads = [head.set_params(max_iter=MAX_ITER) for head in draws(name, count)]
        found[name] = tested(validated(heads, X, y, domain, training, spec.adapts), spec.adapts)
    return found


def main(names):
    rows = []
    for name in names:
        found = [accuracies(*problem) for problem in problems(name)]
        rows.append([name, *(np.mean([one[head] for one in found]) for head in found[0])])
        print(*rows[-1], file=sys.stderr)
    rows.append(["mean", *np.mean([row[1:] for row in rows], axis=0)])
    show(["file", *found[0]], rows)


if __name__ == "__main__":
    warnings.simplefilter("ignore")  # On raw columns in mixed units, some draws do not converge.
    main(sys.argv[1:] or FILES)
