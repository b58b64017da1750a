"""What a sweep remembers of its runs and their submissions, in `_dare/cluster`."""

import os
import re
import time
import uuid
from collections.abc import Iterable
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Literal, TypeVar

import msgspec

from dare_domainbed.errors import UserError
from dare_domainbed.files import STATE_FOLDER, atomic_path, check_version
from dare_domainbed.locks import locked

FORMAT = 1
MAX_RUNS = 200_000
_TAIL_BYTES = 16_384
_AFTER_TRAINING = "-after-training"


class Stage(msgspec.Struct, omit_defaults=True):
    """A command. Paths are relative to the sweep, so that a moved sweep still reads right."""

    argv: list[str]
    markers: list[str]
    """The stage is finished once all of these exist."""
    appends_to: str | None = None
    """A file to set aside before each attempt, since the command would add to it."""
    last_step: int | None = None
    """That file's last `step` must be as large, since a marker may outlive what it stood for."""
    overwrites: list[str] = []
    """Further files to set aside before each attempt."""
    saves: str | None = None
    """The folder in which the command may save its progress."""
    resumes: bool = False
    """Whether the command goes on from its `saves`, and so looks after `appends_to` itself."""

    @property
    def last_steps(self) -> dict[str, int]:
        """The step that each file of records must reach."""
        if self.appends_to and self.last_step is not None:
            return {self.appends_to: self.last_step}
        return {}


class Run(msgspec.Struct):
    """Stages that one worker takes in turn."""

    name: str
    label: str
    stages: list[Stage]


class Context(msgspec.Struct):
    """Where and how the commands start."""

    cwd: str
    environment: dict[str, str]


class _Versioned(msgspec.Struct, kw_only=True):
    """A file of the ledger."""

    format: int = FORMAT


class Planned(msgspec.Struct):
    """What `status` needs to know of a run."""

    label: str
    markers: list[str]
    owner: str = ""
    """The spec that asked for the run."""
    last_steps: dict[str, int] = {}
    """The step that each of these files must reach."""


class _Plan(_Versioned):
    """Every run that has been asked for, by name."""

    runs: dict[str, Planned]


class Submission(_Versioned):
    """One job array, or one local pool. It is written first, so that no job can go unrecorded."""

    token: str
    cluster: Literal["slurm", "local"]
    sweep: str
    user: int
    tasks: list[list[Run]]
    context: Context
    max_requeues: int = 0
    slurm_cluster: str = ""
    """Where Slurm put it. Until that is known, where it may go, with commas between."""


class Finish(msgspec.Struct):
    """Where and when a run finished."""

    node: str
    time: float
    seconds: float | None = None
    """How long its last attempt took."""


class Attempt(_Versioned):
    """How a run's latest try stands."""

    token: str
    state: Literal["running", "failed", "stopped"]
    reason: str = ""
    finish: Finish | None = None


class Slice(_Versioned):
    """How a task stood when Slurm last started it."""

    restarts: int
    start: tuple[int, int]
    """Its progress then."""
    best: tuple[int, int]
    """The most progress that an earlier slice ended with."""
    idle: int
    """The slices in a row, before this one, that made none."""


Stored = TypeVar("Stored", bound=_Versioned)


def _read(path: Path, cls: type[Stored]) -> Stored | None:
    """Give the content of a file of the ledger, or None if there is no such file."""
    try:
        content = path.read_bytes()
        check_version(path, msgspec.json.decode(content, type=_Versioned).format, FORMAT)
        return msgspec.json.decode(content, type=cls)
    except FileNotFoundError:
        return None
    except msgspec.DecodeError as error:
        raise UserError(
            f"{path} is damaged ({error}). It holds no results: once none of this sweep's jobs "
            "is running, move it away and launch again."
        ) from error


def _write(path: Path, value: _Versioned) -> None:
    with atomic_path(path) as temporary:
        temporary.write_bytes(msgspec.json.encode(value))


def last_lines(path: str | Path) -> list[str]:
    """Give the lines at the end of a file. The first may be only part of one."""
    with open(path, "rb") as file:
        file.seek(max(file.seek(0, os.SEEK_END) - _TAIL_BYTES, 0))
        return file.read().decode(errors="replace").splitlines()


class Ledger:
    """Reads and writes one sweep's state."""

    def __init__(self, sweep: Path) -> None:
        self.sweep = sweep.absolute()
        self.folder = self.sweep / STATE_FOLDER / "cluster"

    def lock(self) -> AbstractContextManager[object]:
        """Give the lock that a launch or a cancellation holds."""
        return locked(self.folder / "launch.lock")

    def exist(self, markers: Iterable[str]) -> bool:
        return all(os.path.exists(os.path.join(self.sweep, marker)) for marker in markers)

    def _reaches(self, records: str, step: int) -> bool:
        """Say whether the last whole line of the file `records` is of `step` or a later one."""
        try:
            lines = last_lines(os.path.join(self.sweep, records))
        except OSError:
            return False
        for line in reversed(lines):
            if line.rstrip().endswith("}"):
                steps = re.findall(r'"step": ?(\d+)', line)
                return bool(steps) and int(steps[-1]) >= step
        return False

    def is_finished(self, work: Stage | Planned) -> bool:
        """Say whether all markers exist, and all records reach their last step."""
        if not self.exist(work.markers):
            return False
        return all(self._reaches(records, step) for records, step in work.last_steps.items())

    def is_finished_now(self, work: Stage | Planned) -> bool:
        """Say whether the work is finished, after a fresh look at its folders.

        NFS remembers that a file was absent, until the folder that lacked it is opened.
        """
        folders: set[Path] = set()
        for marker in work.markers:
            folders.update(Path(marker).parents)
        for folder in sorted(folders):
            with suppress(OSError):
                os.close(os.open(self.sweep / folder, os.O_RDONLY))
        return self.is_finished(work)

    def plan(self) -> dict[str, Planned]:
        """Give every run that has been asked for, by name."""
        stored = _read(self.folder / "plan.json", _Plan)
        return stored.runs if stored else {}

    def save_plan(self, runs: dict[str, Planned]) -> None:
        _write(self.folder / "plan.json", _Plan(runs))

    def submission_folder(self, token: str) -> Path:
        return self.folder / "submissions" / token

    def submission(self, token: str) -> Submission | None:
        return _read(self.submission_folder(token) / "tasks.json", Submission)

    def submissions(self) -> list[Submission]:
        """Give every submission, oldest first."""
        submissions = []
        for path in sorted(self.folder.glob("submissions/*/tasks.json")):
            submission = _read(path, Submission)
            if submission:  # One that Slurm refuses is removed, perhaps as we read.
                submissions.append(submission)
        return submissions

    def new_submission(
        self,
        cluster: Literal["slurm", "local"],
        tasks: list[list[Run]],
        context: Context,
        max_requeues: int = 0,
        slurm_cluster: str = "",
    ) -> Submission:
        """Record a submission under a new token. Tokens sort by their time."""
        milliseconds = time.time_ns() // 1_000_000
        submission = Submission(
            token=f"{milliseconds:011x}{uuid.uuid4().hex[:5]}",
            cluster=cluster,
            sweep=str(self.sweep),
            user=os.getuid(),
            tasks=tasks,
            context=context,
            max_requeues=max_requeues,
            slurm_cluster=slurm_cluster,
        )
        self.save_submission(submission)
        return submission

    def save_submission(self, submission: Submission) -> None:
        _write(self.submission_folder(submission.token) / "tasks.json", submission)

    def has_moved(self, submission: Submission) -> bool:
        """Say whether the sweep has left the folder from which it was submitted."""
        # Live jobs may have made the old folder again, but not their submission in it.
        there = Ledger(Path(submission.sweep)).submission_folder(submission.token)
        return not os.path.exists(there / "tasks.json")

    def owns(self, submission: Submission) -> bool:
        """Say whether its jobs are this sweep's. A copy of a sweep has the original's too."""
        return self.has_moved(submission) or self.sweep.samefile(submission.sweep)

    def slice(self, token: str, index: int) -> Slice | None:
        return _read(self.submission_folder(token) / f"slice{index}.json", Slice)

    def save_slice(self, token: str, index: int, state: Slice) -> None:
        _write(self.submission_folder(token) / f"slice{index}.json", state)

    def _withdrawal(self, token: str, name: str) -> Path:
        return self.submission_folder(token) / f"withdrawn-{name}"

    def withdraw(self, token: str, name: str, after_training: bool = False) -> None:
        """Take one run out of a submission, at once or when its training has ended."""
        path = self._withdrawal(token, name)
        path.with_name(path.name + _AFTER_TRAINING if after_training else path.name).touch()

    def is_withdrawn(self, token: str, name: str) -> bool:
        return os.path.exists(self._withdrawal(token, name))

    def may_start(self, token: str, name: str, stage: Stage) -> bool:
        """Say whether a stage of a run is still wanted, after a fresh look, as NFS needs."""
        with suppress(OSError):
            os.close(os.open(self.submission_folder(token), os.O_RDONLY))
        if self.is_withdrawn(token, name):
            return False
        is_training = stage.appends_to is not None
        return is_training or not os.path.exists(
            f"{self._withdrawal(token, name)}{_AFTER_TRAINING}"
        )

    def mark_cancelled(self) -> None:
        with (self.folder / "cancellations").open("a") as file:
            file.write(f"{time.ctime()}\n")

    def cancellations(self) -> int:
        """Count the cancellations. A launch that waits to submit more stops when this grows."""
        path = self.folder / "cancellations"
        return len(path.read_text().splitlines()) if path.exists() else 0

    def run_file(self, name: str, suffix: Literal["json", "lock", "log"]) -> Path:
        return self.folder / "runs" / f"{name}.{suffix}"

    def attempt(self, name: str) -> Attempt | None:
        return _read(self.run_file(name, "json"), Attempt)

    def save_attempt(self, name: str, attempt: Attempt) -> None:
        _write(self.run_file(name, "json"), attempt)
