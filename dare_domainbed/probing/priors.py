"""Stored DARE heads from before it had a prior. They stand only where it would take none."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from dare_domainbed.evaluation.source import FeatureSource
from dare_domainbed.heads.classifiers import is_far_from_balanced
from dare_domainbed.store.records import NEEDS_NO_PRIOR
from dare_domainbed.store.results import read_finished


def lacks_its_prior(folder: Path, source: Callable[[], FeatureSource]) -> bool:
    """Judge such a head by its training labels, as `prior="auto"` does. Mark it if it stands."""
    if not (head := read_finished(folder)) or head.last.fit.rows or not head.last.source:
        return False
    if head.last.source.head not in ("DARE", "DARE-JIT") or (folder / NEEDS_NO_PRIOR).exists():
        return False
    y, domain = source().labels
    rows = head.job.holdout(domain).training_rows()
    counts = np.zeros((domain.max() + 1, y.max() + 1))
    np.add.at(counts, (domain[rows], y[rows]), 1)
    counts = counts[counts.any(1)][:, counts.any(0)]
    if source().class_balanced:
        counts = np.sign(counts)
    # Class weights move the shares, so such a head is fitted again to be safe.
    if is_far_from_balanced(counts) or (head.last.hparams or {}).get("head_class_weight"):
        return True
    (folder / NEEDS_NO_PRIOR).touch()
    return False
