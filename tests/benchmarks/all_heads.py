"""Every head's accuracy on each features file, beside a tuned probe and trees.

Name features files of the test data, or heads, to run only those.
"""

import sys
import warnings

import numpy as np
from sklearn.ensemble import ExtraTreesClassifier
from sklearn.preprocessing import StandardScaler

from benchmarks.measure import show
from dare_domainbed import LinearProbe, fit_many
from dare_domainbed.data.splits import Split, split_domains
from dare_domainbed.heads import registry
from support import data

IMAGES = "pacs_resnet18", "pacs_resnet50", "office31_resnet18", "digits_resnet18"
FILES = *IMAGES, "reviews_minilm", "crisis_minilm", "heart", "wisdm", "gas_drift", "landmine"
MOST_DOMAINS, MAX_ITER, WIDEST_TABLE = 4, 200, 128
SELF_TUNED = "Ensemble-probe", "Adaptive-probe"


def problems(name, split=lambda domain: split_domains(domain, trial=0)):
    """Hold out up to four domains in turn. Give the arrays, the other splits and the held-out."""
    arrays = np.load(data.REAL / f"{name}.npz")
    X, y, domain = arrays["X"].astype(np.float32), arrays["y"].astype(int), arrays["domain"]
    splits = split(domain)
    for env in np.unique(np.linspace(0, len(splits) - 1, MOST_DOMAINS).round().astype(int)):
        yield X, y, domain, splits[:env] + splits[env + 1 :], splits[env]


def in_rows(splits):
    return np.concatenate([split.in_rows for split in splits])


def fifths(domain):
    """Put a random fifth of each domain in its out split."""
    for env in np.unique(domain):
        rows = np.random.default_rng(int(env)).permutation(np.flatnonzero(domain == env))
        yield Split(np.sort(rows[len(rows) // 5 :]), rows[: len(rows) // 5])


def validated(heads, X, y, domain, training):
    """Fit the heads, and give each with its mean accuracy on the training domains' out splits."""
    rows = in_rows(training)
    fit_many(heads, X[rows], y[rows], domain[rows])
    outs = [(X[split.out_rows], y[split.out_rows]) for split in training]
    return [(np.mean([head.score(*out) for out in outs]), head) for head in heads]


def accuracy(name, X, y, domain, training, held_out):
    """Fit on the other domains' in splits, and score all of the held-out domain."""
    rows, tested = np.sort(in_rows(training)), np.r_[held_out.in_rows, held_out.out_rows]
    standardised = StandardScaler().fit(X[rows]).transform(X)
    if name == "tuned probe":
        out, probes = np.concatenate([split.out_rows for split in training]), []
        for Z in (standardised, X):
            heads = [LinearProbe(l2, max_iter=MAX_ITER) for l2 in (1, 0.1, 0.01, 1e-3, 1e-4)]
            probes += [(head, Z) for head in fit_many(heads, Z[rows], y[rows], domain[rows])]
        head, X = max(probes, key=lambda probe: probe[0].score(probe[1][out], y[out]))
    elif name == "trees":
        head = ExtraTreesClassifier(random_state=0).fit(X[rows], y[rows])
    else:
        spec, settings = registry.head_spec(name), {}
        if name not in SELF_TUNED:
            X = standardised if X.shape[1] <= WIDEST_TABLE else X
            settings = {"head_tol": 1e-3, "head_max_iter": MAX_ITER}
        head = spec.build(settings).fit(X[rows], y[rows], domain[rows])
        head = head.adapt(X[held_out.in_rows]) if spec.adapts else head
    return 100 * head.score(X[tested], y[tested])


def main(words):
    heads = ["tuned probe", "trees", *registry.head_specs()]
    heads, rows = [head for head in heads if head in words] or heads, []
    for name in [name for name in FILES if name in words] or FILES:
        cases = list(problems(name, lambda domain: list(fifths(domain))))
        rows.append([name, *(np.mean([accuracy(head, *one) for one in cases]) for head in heads)])
        print(*rows[-1], file=sys.stderr)
    rows.append(["mean", *np.mean([row[1:] for row in rows], axis=0)])
    show(["file", *heads], rows)


if __name__ == "__main__":
    warnings.simplefilter("ignore")  # On raw columns in mixed units, some probes do not converge.
    main(sys.argv[1:])
