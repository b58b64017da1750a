"""A search of heads, and feature extraction, against the plain ways of doing them."""

import sys

import numpy as np
import torch
from sklearn.base import clone
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import baselines, extraction
from benchmarks.measure import show, timed
from dare_domainbed import fit_many
from dare_domainbed.data.splits import Holdout, split_domains
from dare_domainbed.heads import catalog
from dare_domainbed.heads.products import product
from support import data

ONEDNN_FLOPS = {torch.ops.mkldnn._linear_pointwise: lambda a, b, *_, **__: 2 * a[0] * a[1] * b[0]}


def pacs_features():
    """Give the training rows of the first trial, with art_painting held out."""
    arrays = np.load(data.REAL / "pacs_resnet50.npz")
    rows = Holdout(split_domains(arrays["domain"], trial=0), [0]).training_rows()
    y, domain = (arrays[name][rows].astype(np.int64) for name in ("y", "domain"))
    return arrays["X"][rows].astype(np.float32), y, domain


def draws(name, count=20):
    recipe = catalog.recipe(name)
    return [recipe.build(recipe.of_draw(draw, trial=0)) for draw in range(count)]


def ours(heads, problem):
    """Give the seconds, and each head's least objective, which the timed fit must be near."""
    seconds, _ = timed(lambda: fit_many(heads, *problem), repeats=3)
    tight = [clone(head).set_params(tol=1e-7) for head in heads]
    leasts = [head.objective_ for head in fit_many(tight, problem[0].astype(float), *problem[1:])]
    worst = max(head.objective_ - least for head, least in zip(heads, leasts, strict=True))
    assert worst <= baselines.WITHIN
    return seconds, leasts


def _plain_loop(heads, problem, leasts):
    plain = [baselines.plain_dare(*problem, *pair) for pair in zip(heads, leasts, strict=True)]
    short = sum(gap > baselines.WITHIN for _, gap in plain)
    return {f"plain loop ({short} fell short)": sum(seconds for seconds, _ in plain)}


def _scikit_learn(heads, problem, leasts):
    l2s = [head.l2 for head in heads]
    return {
        "scikit-learn" + warm * ", warm starts": baselines.scikit_learn_probes(
            *problem, l2s, leasts, warm
        )
        for warm in {False, len(heads) > 1}
    }


SEARCHES = {
    "dare": ("20 DARE draws", "DARE", 20, _plain_loop, 15),
    "probes": ("20 probe draws", "ERM-probe", 20, _scikit_learn, 10),
    "probe": ("one probe", "ERM-probe", 1, _scikit_learn, 1.5),
}


def main(parts):
    problem = pacs_features()
    square = torch.randn(2048, 2048)
    peak = 2 * 2048**3 / timed(lambda: product(square, square), repeats=5)[0]
    print(f"{problem[0].shape}, {torch.get_num_threads()} threads, {peak / 1e9:.0f} GFLOP/s\n")
    rows, shares = [], []
    for part in parts:
        if part == "extraction":
            rows += extraction.rows()
            continue
        work, name, count, baseline, target = SEARCHES[part]
        heads = draws(name, count)
        seconds, leasts = ours(heads, problem)
        for against, took in baseline(heads, problem, leasts).items():
            rows.append([work, seconds, against, took, took / seconds, target])
        with FlopCounterMode(display=False, custom_mapping=ONEDNN_FLOPS) as counter:
            fit_many(heads, *problem)
        shares.append([work, f"{counter.get_total_flops() / seconds / peak:.0%}"])
    show(["work", "ours, s", "against", "theirs, s", "speed-up", "target"], rows)
    show(["work", "share of the matrix-product rate"], shares)


if __name__ == "__main__":
    main(sys.argv[1:] or [*SEARCHES, "extraction"])
