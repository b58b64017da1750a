"""Which of a job's checkpoints stand for its selected, and for its averaged, weights."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from dare_domainbed.errors import UserError
from dare_domainbed.notices import abridged
from dare_domainbed.store.records import CHECKPOINT, Record
from dare_domainbed.store.results import JobResult

AVERAGED = "model_averaged.pkl"
# The share of a job's steps that comes before the first averaged checkpoint.
_WARM_UP = 0.25
_REMEDY = (
    "Train with --save_model_every_checkpoint, or `launch` into a new output_dir, which keeps "
    "what its spec asks for."
)


def step_file(step: int) -> str:
    return f"model_step{step}.pkl"


def validation_accuracy(record: Record) -> float:
    """Give the mean accuracy on the training domains' out splits. No held-out domain has a say."""
    envs = [env for env in range(record.n_envs) if env not in record.job.test_envs]
    return float(np.mean([record.accuracy(env, "out") for env in envs]))


def selected(records: Sequence[Record]) -> Record:
    """Give the step that training-domain selection reports. Of equals, that is the first."""
    return max(records, key=validation_accuracy)


def is_averaged(step: int, last_step: int) -> bool:
    """Say whether a step's checkpoint goes into its job's mean."""
    return step > 0 and step >= _WARM_UP * last_step


def file_of(result: JobResult, record: Record) -> Path:
    """Give the file that holds the weights of this step, if they were kept."""
    name = CHECKPOINT if record is result.last else step_file(record.step)
    return result.folder.absolute() / name


def records_of(result: JobResult, checkpoint: Path) -> list[Record]:
    """Give the steps that a checkpoint may be of: one in the job's own folder, and else any."""
    for record in result.records:
        if file_of(result, record).resolve() == checkpoint.resolve():
            return [record]
    return result.records


def _require(result: JobResult, files: list[Path], weights: str) -> list[Path]:
    absent = [file.name for file in files if not file.is_file()]
    if not absent:
        return files
    message = f"{result.folder} lacks {abridged(absent, 3)}, for its {weights} weights. {_REMEDY}"
    if weights == "selected":
        message += ' Or ask for the last step, with backbone_step "last".'
    raise UserError(message)


def _averaged_files(result: JobResult) -> list[Path]:
    """Give the mean that a launch kept, or else the checkpoints to take the mean of."""
    records = [record for record in result.records if is_averaged(record.step, result.last.step)]
    if len(records) < 2:
        raise UserError(
            f"{result.folder} has under two checkpoints after its first quarter, so there is "
            "nothing to average. Lower checkpoint_freq."
        )
    if (result.folder / AVERAGED).is_file():
        return [result.folder.absolute() / AVERAGED]
    return [file_of(result, record) for record in records]


def files_of(result: JobResult, weights: str) -> list[Path]:
    """Give the files behind a job's "last", "selected" or "averaged" weights, or refuse."""
    if weights == "averaged":
        files = _averaged_files(result)
    elif weights == "selected":
        files = [file_of(result, selected(result.records))]
    else:
        files = [file_of(result, result.last)]
    return _require(result, files, weights)
