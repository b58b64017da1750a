"""One job's predictions as arrays, for Python."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from dare_domainbed.errors import UserError, unknown_name
from dare_domainbed.isolation import isolated
from dare_domainbed.report.predictions.splits import JobPredictions
from dare_domainbed.report.predictions.stored import NoStoredFeatures, PredictionReader
from dare_domainbed.store.checkpoint_files import selected
from dare_domainbed.store.records import Record
from dare_domainbed.store.results import JobResult, read_finished

_STEPS = ("selected", "last")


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
    step: int
    """The step of the training job, or that of a head's backbone."""


def _record_at(result: JobResult, step: str | None, reader: PredictionReader) -> Record:
    """Give the record of a training job's `step`. By default, that is the one under its heads."""
    if result.last.source or step == "last":
        return result.last
    if step == "selected":
        return selected(result.records)
    if reader.features_of_step(result, result.last):
        return result.last
    best = selected(result.records)
    return best if reader.features_of_step(result, best) else result.last


def _as_arrays(found: JobPredictions, step: int) -> ScoredPredictions:
    """Put a record's splits end to end."""
    parts = found.rows.parts
    splits = [found.of(part) for part in parts]
    rows = found.rows.features.without_X().with_names().take(np.concatenate(list(parts.values())))
    assert rows.row_names is not None
    logits = np.concatenate([split.logits for split in splits])
    return ScoredPredictions(
        logits=logits if logits.size else None,
        predicted=np.concatenate([split.predicted for split in splits]),
        y=rows.y,
        domain=rows.domain,
        split=np.repeat([name for _, name in parts], [len(split.labels) for split in splits]),
        row_names=rows.row_names,
        class_names=rows.class_names,
        domain_names=rows.domain_names,
        step=step,
    )


@isolated()
def load_predictions(
    job_dir: str | os.PathLike,
    heads_dir: str | os.PathLike | None = None,
    *,
    step: str | None = None,
) -> ScoredPredictions:
    """Give the predictions of a head, or of a training job that heads were fitted on.

    Parameters
    ----------
    job_dir : str or Path
        The folder of one head or job. `collect --show_hparams` names those that it selects.
    heads_dir : str or Path, optional
        For a training job, the folder of its heads, if `fit-heads` wrote them to another sweep.
    step : {"selected", "last"}, optional
        For a training job, the step that training-domain selection reports, or the last. The
        default is the step that its heads were fitted on, and the last if both have heads.

    Returns
    -------
    ScoredPredictions
        A row for each example in every out split, and in the held-out domains' in splits. It has
        the arrays `logits`, `predicted`, `y`, `domain`, `split` and `row_names`, and also
        `class_names`, `domain_names` and `step`.

    Examples
    --------
    >>> from pathlib import Path
    >>> import numpy as np
    >>> from dare_domainbed import fit_heads, load_predictions
    >>> y = np.arange(200) % 2
    >>> X = np.random.default_rng(0).normal(size=(200, 4)) + y[:, None]
    >>> np.savez("toy.npz", X=X, y=y, domain=np.repeat([0, 1], 100))
    >>> _ = fit_heads(
    ...     features="toy.npz", algorithms="ERM-probe", n_hparams=1, n_trials=1, output_dir="toy"
    ... )
    >>> head = next(Path("toy").glob("*/done")).parent
    >>> found = load_predictions(head)
    >>> found.logits.shape
    (120, 2)
    >>> int((found.split == "in").sum())
    80
    """
    if step is not None and step not in _STEPS:
        raise unknown_name("step", str(step), _STEPS)
    result = read_finished(Path(job_dir).expanduser().absolute())
    if result is None:
        raise UserError(
            f"{job_dir} is no finished job. `collect --show_hparams` names the folders."
        )
    if step is not None and result.last.source:
        raise UserError(f"{job_dir} is a head, which has only one step. Leave out `step`.")
    reader = PredictionReader([Path(heads_dir).expanduser()] if heads_dir else [])
    try:
        record = _record_at(result, step, reader)
        return _as_arrays(reader.read(result, record), result.backbone_step(record.step))
    except NoStoredFeatures as lack:
        reason = lack.worded("pass its output as heads_dir")
        raise UserError(f"{job_dir} has no predictions: {reason}.") from lack
    except (UserError, OSError) as error:
        raise UserError(f"{job_dir} has no predictions: {str(error).rstrip('.')}.") from error
