"""A search of heads, and feature extraction, against the plain ways of doing them."""

import sys
from functools import partial

import numpy as np
import torch
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, LeaveOneGroupOut
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import baselines, extraction
from benchmarks.measure import in_turns, show, timed
from dare_domainbed import AdaptiveProbe, LinearProbe, fit_many
from dare_domainbed.data.splits import Holdout, split_domains
from dare_domainbed.heads import registry
from dare_domainbed.heads.linalg import product
from support import data

ONEDNN_FLOPS = {torch.ops.mkldnn._linear_pointwise: lambda a, b, *_, **__: 2 * a[0] * a[1] * b[0]}


def real_features(name="pacs_resnet50"):
    """Give the training rows of the first trial, with the first domain held out."""
    arrays = np.load(data.REAL / f"{name}.npz")
    rows = Holdout(split_domains(arrays["domain"], trial=0), [0]).training_rows()
    y, domain = (arrays[name][rows].astype(np.int64) for name in ("y", "domain"))
    return arrays["X"][rows].astype(np.float32), y, domain


def many_classes(n_classes=345, n_rows=10_000):
    """Made-up classes with a real spectrum: a row mixes rows of Office-31, two for its class."""
    real = np.load(data.REAL / "office31_resnet18.npz")["X"].astype(np.float32)
    random = np.random.default_rng(0)
    y, domain = random.integers(n_classes, size=n_rows), random.integers(3, size=n_rows)
    centres = real[random.integers(len(real), size=(2, n_classes))].mean(0)
    others = real[random.integers(len(real), size=(2, n_rows))].mean(0)
    return 0.3 * centres[y] + others, y, domain


def draws(name, count=20):
    head_spec = registry.head_spec(name)
    return [head_spec.build(head_spec.of_draw(draw, trial=0)) for draw in range(count)]


def ours(heads, problem):
    """Give the seconds, and each head's objective within 1e-5 of the least, to judge both by."""
    seconds, _ = timed(lambda: fit_many(heads, *problem), repeats=3)
    tight = [clone(head).set_params(tol=1e-5) for head in heads]
    leasts = [head.objective_ for head in fit_many(tight, *problem)]
    worst = max(head.objective_ - least for head, least in zip(heads, leasts, strict=True))
    assert worst <= baselines.WITHIN
    return seconds, leasts


def _plain_loop(heads, problem, leasts):
    seconds = {}
    for label, our_kernel in (("plain loop", False), ("plain loop, our kernel", True)):
        pairs = zip(heads, leasts, strict=True)
        plain = [baselines.plain_dare(*problem, *pair, our_kernel) for pair in pairs]
        short = sum(gap > baselines.WITHIN for _, gap in plain)
        seconds[f"{label} ({short} fell short)"] = sum(took for took, _ in plain)
    return seconds


def _scikit_learn(heads, problem, leasts):
    seconds = baselines.scikit_learn_probes(*problem, [head.l2 for head in heads], leasts)
    return {"scikit-learn": seconds}


def _in_raw_units():
    """The "speed-up" is under 1 here: raw units leave the classes nearly separable."""
    X, y, domain = real_features("gas_drift")
    head, standardised = LinearProbe(), (X - X.mean(0)) / X.std(0)
    easy, hard = in_turns(*(partial(head.fit, rows, y, domain) for rows in (standardised, X)))
    assert head.converged_
    return [["1 ERM-probe, gas drift in raw units", hard, "standardised", easy, easy / hard]]


def _self_tuned():
    """The grid spans our probe's range of l2. The usual one, of larger C, takes longer."""
    X, y, domain = real_features("pacs_resnet18")
    grid = {"C": 1 / np.geomspace(1e-4, 1, 7) / len(y)}
    search = GridSearchCV(LogisticRegression(solver="newton-cg"), grid, cv=LeaveOneGroupOut())
    works = partial(AdaptiveProbe().fit, X, y, domain), partial(search.fit, X, y, groups=domain)
    seconds, theirs = in_turns(*works, rounds=2)
    return [["Adaptive-probe", seconds, "GridSearchCV", theirs, theirs / seconds]]


def _probes(name):
    return "ERM-probe", 20, partial(real_features, name), _scikit_learn


SEARCHES = {
    "dare": ("DARE", 20, real_features, _plain_loop),
    "probes": _probes("pacs_resnet50"),
    "narrow": _probes("pacs_resnet18"),
    "office": _probes("office31_resnet18"),
    "classes": ("ERM-probe", 20, many_classes, _scikit_learn),
    "probe": ("ERM-probe", 1, real_features, _scikit_learn),
}
OTHERS = {"units": _in_raw_units, "adaptive": _self_tuned, "extraction": extraction.rows}


def main(parts):
    square = torch.randn(2048, 2048)
    peak = 2 * 2048**3 / timed(lambda: product(square, square), repeats=5)[0]
    print(f"{torch.get_num_threads()} threads, {peak / 1e9:.0f} GFLOP/s\n")
    rows, shares = [], []
    for part in parts:
        if part in OTHERS:
            rows += OTHERS[part]()
            continue
        name, count, load, baseline = SEARCHES[part]
        heads, problem = draws(name, count), load()
        work = f"{count} {name}, {problem[0].shape}, {problem[1].max() + 1} classes"
        seconds, leasts = ours(heads, problem)
        for against, took in baseline(heads, problem, leasts).items():
            rows.append([work, seconds, against, took, took / seconds])
            print(*rows[-1], file=sys.stderr)
        with FlopCounterMode(display=False, custom_mapping=ONEDNN_FLOPS) as counter:
            fit_many(heads, *problem)
        shares.append([work, f"{counter.get_total_flops() / seconds / peak:.0%}"])
    show(["work", "ours, s", "against", "theirs, s", "speed-up"], rows)
    show(["work", "share of the matrix-product rate"], shares)


if __name__ == "__main__":
    main(sys.argv[1:] or [*SEARCHES, *OTHERS])
