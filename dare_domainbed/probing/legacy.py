"""Telling which heads of earlier releases would be fitted in another way today."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from dare_domainbed.evaluation.source import FeatureSource
from dare_domainbed.store.legacy import mark_needs_no_prior, may_lack_its_prior
from dare_domainbed.store.records import Record
from dare_domainbed.store.results import read_finished

# The release that gave DARE a prior took it from this distance on: 75 to 25 for two classes.
_FAR_FROM_BALANCED = 0.25
# Earlier releases warned in these words of features that the built-in heads now scale up.
_OF_SMALL_VARIANCE = "The features' total variance is only"


def was_fitted_unscaled(head: Record) -> bool:
    """Say whether a head was fitted on features of very small variance, just as they were."""
    if head.source and head.source.revision:  # A user's head still gets them so.
        return False
    return any(_OF_SMALL_VARIANCE in warning for warning in head.inputs.warnings)


def _is_far_from_balanced(counts: np.ndarray) -> bool:
    """Say whether the classes' shares are far from equal. `counts` is domains by classes."""
    shares = counts / counts.sum(axis=1, keepdims=True)
    distances = np.abs(shares - 1 / counts.shape[1]).sum(axis=1) / 2
    return bool(distances.mean() >= _FAR_FROM_BALANCED)


def lacks_its_prior(folder: Path, source: Callable[[], FeatureSource]) -> bool:
    """Say whether `folder` holds a DARE head from before the prior, on labels that need one.

    Such a head that needs none is marked, so that its labels are read only once.
    """
    head = read_finished(folder)
    if head is None or not head.last.source or not may_lack_its_prior(head.last, folder):
        return False
    y, domain = source().labels
    rows = head.job.holdout(domain).training_rows()
    counts = np.zeros((domain.max() + 1, y.max() + 1))
    np.add.at(counts, (domain[rows], y[rows]), 1)
    counts = counts[counts.any(axis=1)][:, counts.any(axis=0)]
    if source().class_balanced:
        counts = np.sign(counts)
    # Class weights move the shares, so such a head is fitted again to be safe.
    has_class_weights = (head.last.hparams or {}).get("head_class_weight")
    if has_class_weights or _is_far_from_balanced(counts):
        return True
    mark_needs_no_prior(folder)
    return False
