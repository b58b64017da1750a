"""One job's predictions as arrays, for Python."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from dare_domainbed.errors import UserError
from dare_domainbed.report.predictions.stored import PredictionReader
from dare_domainbed.store.results import read_finished


@dataclass(frozen=True)
class ScoredPredictions:
    """A job's predictions on every domain's out split, and on its test envs' in splits."""

    logits: np.ndarray | None
    """(rows, classes), or None if they were too many to store."""
    predicted: np.ndarray
    y: np.ndarray
    domain: np.ndarray
    split: np.ndarray
    """Each row's "in" or "out"."""
    row_names: np.ndarray
    class_names: Sequence[str]
    domain_names: Sequence[str]


def load_predictions(
    job_dir: str | os.PathLike, heads_dir: str | os.PathLike | None = None
) -> ScoredPredictions:
    """Give the predictions of a head, or those of a training job's last step.

    A training job's come from its features. If `fit-heads` stored those in another folder, name
    that as `heads_dir`.
    """
    if not (result := read_finished(Path(job_dir).expanduser().absolute())):
        raise UserError(
            f"{job_dir} is no finished job. `collect --show_hparams` names the folders."
        )
    reader = PredictionReader([Path(heads_dir).expanduser()] if heads_dir else [])
    try:
        found = reader.read(result, result.last)
        parts = found.rows.parts
        splits = list(map(found.of, parts))
    except (UserError, OSError) as reason:
        remedy = str(reason).replace(
            "add its output to --input_dir", "pass its output as heads_dir"
        )
        raise UserError(f"{job_dir} has no predictions: {remedy.rstrip('.')}.") from reason
    rows = found.rows.features.without_X().with_names().take(np.concatenate(list(parts.values())))
    logits = np.concatenate([one.logits for one in splits])
    assert rows.row_names is not None
    return ScoredPredictions(
        logits if logits.size else None,
        np.concatenate([one.predicted for one in splits]),
        rows.y,
        rows.domain,
        np.repeat([split for _, split in parts], list(map(len, parts.values()))),
        rows.row_names,
        rows.class_names,
        rows.domain_names,
    )
