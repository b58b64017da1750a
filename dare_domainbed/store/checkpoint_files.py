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
    """No held-out domain has a say, also in a two-env job."""
    envs = (env for env in range(record.n_envs) if env not in record.job.test_envs)
    return float(np.mean([record.accuracy(env, "out") for env in envs]))


def selected(records: Sequence[Record]) -> Record:
    """Of equals, DomainBed takes the first."""
    return max(records, key=validation_accuracy)


def is_averaged(step: int, last_step: int) -> bool:
    return step > 0 and step >= _WARM_UP * last_step


def file_of(result: JobResult, record: Record) -> Path:
    return result.folder.absolute() / (
        CHECKPOINT if record is result.last else step_file(record.step)
    )


def files_of(result: JobResult, weights: str) -> list[Path]:
    """Give the files behind a job's "last", "selected" or "averaged" weights."""
    records = [selected(result.records) if weights == "selected" else result.last]
    if weights == "averaged":
        records = [one for one in result.records if is_averaged(one.step, result.last.step)]
        if len(records) < 2:
            raise UserError(
                f"{result.folder} has under two checkpoints after its first quarter, so there is "
                "nothing to average. Lower checkpoint_freq."
            )
        if (result.folder / AVERAGED).is_file():
            return [result.folder.absolute() / AVERAGED]
    files = [file_of(result, record) for record in records]
    if absent := [file.name for file in files if not file.is_file()]:
        raise UserError(
            f"{result.folder} lacks {abridged(absent, 3)}, for its {weights} weights. {_REMEDY}"
        )
    return files
