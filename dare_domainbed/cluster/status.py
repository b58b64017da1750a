"""The state of every run: from marker files first, then from one look at the queue."""

import os
import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from dare_domainbed.cluster import local, scheduler
from dare_domainbed.cluster.ledger import Ledger, Planned, Run, Submission, last_lines
from dare_domainbed.cluster.scheduler import Array, QueuedTask
from dare_domainbed.locks import this_node

STATES = ("done", "running", "queued", "failed", "stopped", "unknown")
ALIVE = ("running", "queued")
_SECONDS_TO_SHOW = 90  # NFS may take a minute to show a file that another node wrote.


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
    slurm_jobs: Counter[Array] = field(default_factory=Counter)
    """With the number of live tasks in each."""
    pools: set[str] = field(default_factory=set)
    unreachable: str = ""
    moved: str = ""
    """What to say if jobs are alive, and write to where the sweep no longer is."""

    def counts(self) -> Counter[str]:
        return Counter(run.state for run in self.runs.values())


def log_tail(path: Path, n_lines: int) -> list[str]:
    printable = ("".join(c if c.isprintable() else " " for c in one) for one in last_lines(path))
    return [line for line in printable if line.strip()][-n_lines:]


class _Inspector:
    """Works out the state of an unfinished run from its attempt, the queue and the logs."""

    def __init__(self, ledger: Ledger, live: Mapping[tuple[str, int], QueuedTask]) -> None:
        self.ledger, self.live = ledger, live
        self._task_logs: dict[str, dict[int, Path]] = {}

    def task_log(self, token: str, index: int) -> Path | None:
        if token not in self._task_logs:
            # submitit names them JOB_0_log.out, or JOB_INDEX_0_log.out in an array.
            logs = self.ledger.submission_folder(token).glob("*_0_log.out")
            self._task_logs[token] = {int(log.name.split("_")[1]): log for log in logs}
        return self._task_logs[token].get(index)

    def state(self, planned: Planned, submission: Submission, index: int, run: Run) -> RunState:
        state = self._as_submitted(run.name, submission, index)
        if state.state not in ALIVE and self.ledger.exist(planned.markers):
            return RunState(
                "failed", "its records stop short of its last step, though it has a `done`"
            )
        submitted = {marker for stage in run.stages for marker in stage.markers}
        if submitted.issuperset(planned.markers):
            return state
        if state.state not in ALIVE and self.ledger.exist(submitted):
            return RunState("stopped")
        return replace(state, outdated=True)

    def _as_submitted(self, name: str, submission: Submission, index: int) -> RunState:
        attempt = self.ledger.attempt(name)
        if attempt and attempt.token != submission.token:
            attempt = None
        if attempt and attempt.state == "failed":
            return RunState("failed", attempt.reason, (self.ledger.run_file(name, "log"),))
        if task := self.live.get((submission.token, index)):
            if attempt and attempt.state == "running" and task.state != "PENDING":
                return RunState("running")
            return RunState("queued", task.reason if task.state == "PENDING" else "")
        finish = attempt.finish if attempt else None
        if finish and finish.node != this_node() and time.time() < finish.time + _SECONDS_TO_SHOW:
            return RunState("running")
        task_log = self.task_log(submission.token, index)
        task_logs = (task_log,) if task_log else ()
        if attempt and attempt.state == "running":
            logs = (self.ledger.run_file(name, "log"), *task_logs)
            return RunState("failed", "its task was killed, or its machine failed", logs)
        said = " ".join(log_tail(task_log, 50)) if task_log else ""
        if task_log and ("CANCELLED" not in said or "DUE TO" in said):
            return RunState("failed", "its task ended before the run could finish", task_logs)
        return RunState("stopped")


def survey(ledger: Ledger, plan: Mapping[str, Planned]) -> Survey:
    result = Survey()
    submissions = list(filter(ledger.owns, ledger.submissions()))
    latest = {
        run.name: (submission, index, run)
        for submission in submissions
        for index, task in enumerate(submission.tasks)
        for run in task
        if run.name in plan
    }
    unfinished = {name for name, planned in plan.items() if not ledger.is_finished(planned)}
    on_slurm = {name for name in unfinished & latest.keys() if latest[name][0].cluster == "slurm"}
    live = {}
    if on_slurm:
        try:
            asked = list({latest[name][0].token: latest[name][0] for name in on_slurm}.values())
            live = scheduler.queue([s for s in submissions if s.cluster == "slurm"], asked)
        except scheduler.SlurmUnreachable as error:
            result.unreachable = str(error)
    result.slurm_jobs = Counter(task.array for task in live.values())
    for pool in submissions:
        if pool.cluster == "local" and local.is_alive(ledger, pool.token):
            result.pools.add(pool.token)
            in_pool = QueuedTask(Array("", ""), "", "")
            live.update({(pool.token, index): in_pool for index in range(len(pool.tasks))})
    tokens = {token for token, _ in live}
    if moved := next((s for s in submissions if s.token in tokens and ledger.has_moved(s)), None):
        result.moved = (
            f"This sweep has moved from {moved.sweep}, where its live jobs look for it. Move it "
            "back, or stop them with `dare-domainbed cancel` and then launch again."
        )
    inspector = _Inspector(ledger, live)
    for name, planned in plan.items():
        if name not in unfinished:
            state = RunState("done")
        elif name in on_slurm and result.unreachable:
            state = RunState("unknown")
        elif name not in latest:
            state = RunState("stopped")
        else:
            state = inspector.state(planned, *latest[name])
            # It may have finished between the first look and the queue's answer.
            if state.state not in ALIVE and ledger.is_finished_now(planned):
                state = RunState("done")
        result.runs[name] = replace(state, logs=tuple(filter(os.path.exists, state.logs)))
    return result
