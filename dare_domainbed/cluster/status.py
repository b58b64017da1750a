"""The state of every run: from marker files first, then from one look at the queue."""

import os
import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from dare_domainbed.cluster import local, scheduler
from dare_domainbed.cluster.ledger import Ledger, Planned, Run, Submission, last_lines
from dare_domainbed.cluster.scheduler import Array, QueuedTask
from dare_domainbed.locks import this_node

STATES = ("done", "running", "queued", "failed", "stopped", "unknown")
ALIVE = ("running", "queued")
_SECONDS_TO_SHOW = 90  # NFS may take a minute to show a file that another node wrote.
_LINES_SEARCHED = 50  # Slurm says why a task ended at the end of its log.

LiveTasks = dict[tuple[str, int], QueuedTask]  # By the submission's token and the task's index.


class _Placement(NamedTuple):
    """The submission and the task in which a run was last started, and the run as it was then."""

    submission: Submission
    task: int
    run: Run


@dataclass(frozen=True)
class RunState:
    """One of STATES, with what explains it."""

    state: str
    reason: str = ""
    logs: tuple[Path, ...] = ()
    outdated: bool = False
    """Whether the plan has grown since the run was last submitted."""


@dataclass
class Survey:
    """Every run's state, and the arrays and pools that are alive."""

    runs: dict[str, RunState] = field(default_factory=dict)
    running: dict[str, Run] = field(default_factory=dict)
    """The runs that are running, as they were submitted."""
    slurm_jobs: Counter[Array] = field(default_factory=Counter)
    """With the number of live tasks in each."""
    pools: set[str] = field(default_factory=set)
    unreachable: str = ""
    moved: str = ""
    """What to say if jobs are alive, and write to where the sweep no longer is."""

    def counts(self) -> Counter[str]:
        """Count the runs in each state."""
        return Counter(run.state for run in self.runs.values())


class _Inspector:
    """Works out the state of an unfinished run from its attempt, the queue and the logs."""

    def __init__(self, ledger: Ledger, live: LiveTasks) -> None:
        self.ledger = ledger
        self.live = live
        self._task_logs: dict[str, dict[int, Path]] = {}

    def task_log(self, token: str, index: int) -> Path | None:
        """Give Slurm's log of a task, which exists once the task has started."""
        if token not in self._task_logs:
            # submitit names them JOB_0_log.out, or JOB_INDEX_0_log.out in an array.
            logs = self.ledger.submission_folder(token).glob("*_0_log.out")
            self._task_logs[token] = {int(log.name.split("_")[1]): log for log in logs}
        return self._task_logs[token].get(index)

    def state(self, planned: Planned, placement: _Placement) -> RunState:
        """Give the state of a run as it is planned now, which may be more than was submitted."""
        if self.ledger.is_withdrawn(placement.submission.token, placement.run.name):
            return RunState("stopped")
        state = self._state_as_submitted(placement)
        if state.state not in ALIVE and self.ledger.exist(planned.markers):
            return RunState(
                "failed", "its records stop short of its last step, though it has a `done`"
            )
        submitted: set[str] = set()
        for stage in placement.run.stages:
            submitted.update(stage.markers)
        if submitted.issuperset(planned.markers):
            return state
        if state.state not in ALIVE and self.ledger.exist(submitted):
            return RunState("stopped")
        return replace(state, outdated=True)

    def _state_as_submitted(self, placement: _Placement) -> RunState:
        """Give the state of the run that was submitted."""
        token = placement.submission.token
        run_log = self.ledger.run_file(placement.run.name, "log")
        attempt = self.ledger.attempt(placement.run.name)
        if attempt and attempt.token != token:
            attempt = None
        if attempt and attempt.state == "failed":
            return RunState("failed", attempt.reason, (run_log,))
        has_started = attempt is not None and attempt.state == "running"

        task = self.live.get((token, placement.task))
        if task and task.state == "PENDING":
            return RunState("queued", task.reason)
        if task:
            return RunState("running" if has_started else "queued")

        finish = attempt.finish if attempt else None
        if finish and finish.node != this_node() and time.time() < finish.time + _SECONDS_TO_SHOW:
            return RunState("running")
        task_log = self.task_log(token, placement.task)
        if has_started:
            logs = (run_log, task_log) if task_log else (run_log,)
            return RunState("failed", "its task was killed, or its machine failed", logs)
        if task_log and not _was_cancelled(task_log):
            return RunState("failed", "its task ended before the run could finish", (task_log,))
        return RunState("stopped")


def _was_cancelled(task_log: Path) -> bool:
    """Say whether a person cancelled the task. Slurm's own cancellations give a reason."""
    said = " ".join(last_lines(task_log)[-_LINES_SEARCHED:])
    return "CANCELLED" in said and "DUE TO" not in said


def _latest_placements(submissions: Sequence[Submission]) -> dict[str, _Placement]:
    """Give each run's last placement by its name. The submissions come oldest first."""
    placements = {}
    for submission in submissions:
        for index, task in enumerate(submission.tasks):
            for run in task:
                placements[run.name] = _Placement(submission, index, run)
    return placements


def _tasks_on_slurm(
    submissions: Sequence[Submission], unfinished: Iterable[Submission]
) -> LiveTasks:
    """Ask Slurm for the sweep's live tasks, unless it has had none of the `unfinished` runs."""
    by_token = {submission.token: submission for submission in unfinished}
    if not by_token:
        return {}
    on_slurm = [submission for submission in submissions if submission.cluster == "slurm"]
    return scheduler.queue(on_slurm, list(by_token.values()))


def _tasks_in_pools(ledger: Ledger, submissions: Sequence[Submission]) -> LiveTasks:
    """Give every task of the local pools that are alive."""
    tasks = {}
    for submission in submissions:
        if submission.cluster == "local" and local.is_alive(ledger, submission.token):
            for index in range(len(submission.tasks)):
                tasks[submission.token, index] = QueuedTask(Array("", ""), state="", reason="")
    return tasks


def _message_if_moved(ledger: Ledger, submissions: Sequence[Submission], live: LiveTasks) -> str:
    """Say so if live jobs write to where the sweep no longer is."""
    tokens = {token for token, _ in live}
    for submission in submissions:
        if submission.token in tokens and ledger.has_moved(submission):
            return (
                f"This sweep has moved from {submission.sweep}, where its live jobs look for it. "
                "Move it back, or stop them with `dare-domainbed cancel` and then launch again."
            )
    return ""


def survey(ledger: Ledger, plan: Mapping[str, Planned]) -> Survey:
    """Find the state of every run in `plan`."""
    result = Survey()
    submissions = [submission for submission in ledger.submissions() if ledger.owns(submission)]
    placements = _latest_placements(submissions)
    unfinished = {name for name, planned in plan.items() if not ledger.is_finished(planned)}
    sent_to_slurm = {}
    for name in unfinished & placements.keys():
        if placements[name].submission.cluster == "slurm":
            sent_to_slurm[name] = placements[name].submission

    on_slurm: LiveTasks = {}
    try:
        on_slurm = _tasks_on_slurm(submissions, sent_to_slurm.values())
    except scheduler.SlurmUnreachable as error:
        result.unreachable = str(error)
    in_pools = _tasks_in_pools(ledger, submissions)
    live = {**on_slurm, **in_pools}
    result.slurm_jobs = Counter(task.array for task in on_slurm.values())
    result.pools = {token for token, _ in in_pools}
    result.moved = _message_if_moved(ledger, submissions, live)

    inspector = _Inspector(ledger, live)
    for name, planned in plan.items():
        if name not in unfinished:
            state = RunState("done")
        elif name in sent_to_slurm and result.unreachable:
            state = RunState("unknown")
        elif name not in placements:
            state = RunState("stopped")
        else:
            state = inspector.state(planned, placements[name])
            # It may have finished between the first look and the queue's answer.
            if state.state not in ALIVE and ledger.is_finished_now(planned):
                state = RunState("done")
        if state.logs:
            state = replace(state, logs=tuple(filter(os.path.exists, state.logs)))
        if state.state == "running":
            result.running[name] = placements[name].run
        result.runs[name] = state
    return result
