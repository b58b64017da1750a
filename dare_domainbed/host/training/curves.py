"""A job's curves for TensorBoard. They are a copy of what may be watched of its records."""

import re
from contextlib import suppress
from pathlib import Path

from torch.utils.tensorboard import SummaryWriter

from dare_domainbed.cluster.ledger import Ledger
from dare_domainbed.files import STATE_FOLDER
from dare_domainbed.notices import warn
from dare_domainbed.store.records import RESULTS
from dare_domainbed.store.sweeps import CHEATING_FOLDER
from dare_domainbed.watching.readings import Reading, readings_of

FOLDER = f"{STATE_FOLDER}/tensorboard"  # Beside the jobs, readers would take it for one.
_FOLDERS_OF_A_LABEL = re.compile(
    r"dataset=(.*) algorithm=(.*) test_envs=([\d ]+|none) trial_seed=(\d+) hparams_seed=(\d+)(.*)"
)
_LONGEST_PART = 60  # A name may have 255 bytes, and a character 4.
_HASH_LENGTH = 8


def _safe(text: str) -> str:
    """Make a user's text fit to be a folder's name."""
    return re.sub(r"[^\w+-]+", "_", text).strip("_")[-_LONGEST_PART:] or "_"


def curves_folder(job: Path) -> Path:
    """Give the folder of a job's curves, whose path is the name of its run in TensorBoard.

    It ends with the start of the job's own name, since jobs may differ in their hparams alone.
    """
    sweep = job.absolute().parent
    if sweep.match(CHEATING_FOLDER):
        sweep = sweep.parents[len(Path(CHEATING_FOLDER).parts) - 1]
    planned = Ledger(sweep).plan().get(job.name)
    label = _FOLDERS_OF_A_LABEL.fullmatch(planned.label) if planned else None
    if not label:
        return sweep / FOLDER / job.name
    dataset, algorithm, envs, trial, draw, rest = label.groups()
    row = _safe(algorithm)
    if rest:
        row += "-" + _safe(rest.replace("backbone=", "").rpartition("/")[2])
    run = f"env{_safe(envs)}-trial{trial}-draw{draw}-{job.name[:_HASH_LENGTH]}"
    return sweep / FOLDER / _safe(dataset) / row / run


def _scalars(reading: Reading) -> dict[str, float]:
    """Give a checkpoint's numbers by their tags, which TensorBoard groups by their first part."""
    scalars = {f"train/{name}": value for name, value in reading.values.items()}
    others = {
        "validation/accuracy": reading.validation,
        "machine/step_time": reading.step_time,
        "machine/data_wait_share": reading.data_wait_share,
        "machine/mem_gb": reading.mem_gb,
    }
    for tag, value in others.items():
        if value is not None:
            scalars[tag] = value
    return scalars


class Curves:
    """Keeps the curves of one attempt at a job equal to its records."""

    def __init__(self, job: Path) -> None:
        self._records = job / RESULTS
        self._folder = curves_folder(job)
        self._writer: SummaryWriter | None = None
        self._bytes_copied = 0
        self._has_failed = False

    def _open(self) -> SummaryWriter:
        """Start the curves anew, since an earlier attempt's may go beyond the records."""
        for earlier in self._folder.glob("events.out.tfevents.*"):
            earlier.write_bytes(b"")  # If it went, a running TensorBoard might never move on.
        # A TensorBoard that is already running forgets what it has read, from `purge_step` on.
        return SummaryWriter(str(self._folder), purge_step=0)

    def _copy_new_records(self) -> None:
        self._writer = self._writer or self._open()
        with suppress(FileNotFoundError), self._records.open("rb") as file:
            file.seek(self._bytes_copied)
            for reading in readings_of(file):
                for tag, value in _scalars(reading).items():
                    self._writer.add_scalar(tag, value, reading.step)
            self._bytes_copied = file.tell()
        self._writer.flush()

    def update(self) -> None:
        """Add the records that are new. Curves that cannot be written do not stop the job."""
        if self._has_failed:
            return
        try:
            self._copy_new_records()
        except OSError as error:
            self._has_failed = True
            warn(f"This job's curves cannot be written: {error}")

    def close(self) -> None:
        if self._writer and not self._has_failed:
            self._writer.close()
