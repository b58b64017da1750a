"""A finished job's splits of its dataset, and how a network on them compares with its records."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset

from dare_domainbed.data.features import Features
from dare_domainbed.evaluation.predictions import Predictions
from dare_domainbed.host.backbones.trained import Trained
from dare_domainbed.networks.extraction import extract
from dare_domainbed.store.job import Job
from dare_domainbed.store.records import Part, Record, accuracy_key

# Rounding on another device flips about this share of predictions at most, or one of a few.
_FLIPPED_BY_ROUNDING = 0.001
# Other data or weights flip more than this share, which leaves room for a lower precision.
_FLIPPED_BY_A_CHANGE = 0.02


def splits_of(dataset: Any, job: Job) -> dict[Part, Subset]:
    """Divide each domain into its in split and its out split, as the job did."""
    sizes = [len(env) for env in dataset]
    holdout = job.holdout(np.repeat(range(len(sizes)), sizes))
    splits = {}
    start = 0
    for env, split in enumerate(holdout.splits):
        splits[env, "in"] = Subset(dataset[env], (split.in_rows - start).tolist())
        splits[env, "out"] = Subset(dataset[env], (split.out_rows - start).tolist())
        start += sizes[env]
    return splits


def features_of_splits(
    featurizer: Any, splits: Mapping[Part, Subset], workers: int | None, device: torch.device
) -> dict[Part, Features]:
    """Run a featurizer on each of these splits that has rows."""
    found = {}
    for part, rows in splits.items():
        if len(rows):
            found[part] = extract(featurizer, {0: rows}, 0, workers, device)
    return found


def predict_splits(
    network: Trained, splits: Mapping[Part, Subset], workers: int | None, device: torch.device
) -> dict[Part, Predictions]:
    """Run a network and its own head on each of these splits that has rows."""
    found = {}
    for part, rows in splits.items():
        if len(rows):
            features = extract(network.featurizer, {0: rows}, 0, workers, device)
            found[part] = Predictions.of(network.head, features)
    return found


def surplus(record: Record, part: Part, predictions: Predictions) -> int:
    """Count how many more rows of a split are right than the record says, or 0 if it is silent."""
    accuracy = predictions.accuracy()
    recorded = record.accuracies.get(accuracy_key(*part), accuracy)
    return round((accuracy - recorded) * len(predictions.labels))


def most_flips_by_rounding(n_rows: int) -> float:
    return max(_FLIPPED_BY_ROUNDING * n_rows, 1)


def shows_a_change(flips: int, n_rows: int) -> bool:
    """Say whether so many rows can differ from the record only if data or weights have changed."""
    return abs(flips) > _FLIPPED_BY_A_CHANGE * n_rows + 1


def repeats_a_record(found: Mapping[Part, Predictions], records: Iterable[Record]) -> bool:
    """Say whether, but for rounding, every split has the accuracy that one of the records has."""
    for record in records:
        if all(
            abs(surplus(record, part, predictions))
            <= most_flips_by_rounding(len(predictions.labels))
            for part, predictions in found.items()
        ):
            return True
    return False
