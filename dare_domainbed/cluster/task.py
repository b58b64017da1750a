"""What runs inside a Slurm allocation: a few runs in turn, and the answer to Slurm's signals."""

import os
import signal
import sys
import time
from pathlib import Path
from typing import NoReturn

import submitit

from dare_domainbed.cluster import scheduler
from dare_domainbed.cluster.ledger import Attempt, Ledger, Run, Submission
from dare_domainbed.cluster.requeues import RequeueLimit
from dare_domainbed.cluster.worker import execute

# Some sites announce a preemption with SIGTERM, and send the signal to requeue just after.
_SECONDS_AFTER_TERM = 5


def _open_runs(ledger: Ledger, submission: Submission, index: int) -> list[Run]:
    """Give the task's runs that have not finished, nor failed in this submission, nor left it."""
    runs = []
    for run in submission.tasks[index]:
        attempt = ledger.attempt(run.name)
        if attempt and attempt.token == submission.token and attempt.state == "failed":
            continue
        if ledger.is_withdrawn(submission.token, run.name):
            continue
        if not all(ledger.is_finished(stage) for stage in run.stages):
            runs.append(run)
    return runs


def _give_up(ledger: Ledger, submission: Submission, runs: list[Run], reason: str) -> NoReturn:
    """Mark the runs as failed, and end the task."""
    for run in runs:
        ledger.save_attempt(run.name, Attempt(submission.token, "failed", reason))
    sys.exit(reason)


def _requeue(
    ledger: Ledger, submission: Submission, limit: RequeueLimit, left: list[Run], signals: set[int]
) -> None:
    """Requeue a task that the `signals` have stopped, if that is ours to do and is allowed."""
    job = submitit.JobEnvironment().job_id
    standing = scheduler.standing(job)
    # Before 24.05, Slurm does not requeue a job that ends within a preemption's grace time.
    if standing != "in grace time" and signal.SIGUSR2 not in signals:
        return
    # Some sites send the time limit's signal at a preemption too, as they end the job.
    timed_out = standing == "running" and signals == {signal.SIGUSR2}
    reason = limit.reason_not_to_requeue(left[0], timed_out)
    if reason:
        _give_up(ledger, submission, left, reason)
    scheduler.call("scontrol", "requeue", job)


def run_task(sweep: str, token: str, index: int) -> None:
    """Take the runs of the task at `index` of the submission `token`.

    Queued tasks name this function and its arguments, so neither can change.
    """
    # These replace submitit's handlers, which would not bound the requeues after preemptions.
    signals: set[int] = set()
    for number in (signal.SIGUSR2, signal.SIGTERM):
        signal.signal(number, lambda caught, frame: signals.add(caught))

    ledger = Ledger(Path(sweep))
    submission = ledger.submission(token)
    if submission is None:
        sys.exit(f"The sweep in {sweep} has been moved or removed.")
    restarts = int(os.environ.get("SLURM_RESTART_COUNT", 0))
    limit = RequeueLimit(ledger, submission, index, restarts)
    runs = _open_runs(ledger, submission, index)
    reason = limit.reason_not_to_start()
    if reason and runs:
        _give_up(ledger, submission, runs, reason)

    all_finished = True
    for run in runs:
        if signals or not execute(ledger, submission, run, stopping=lambda: bool(signals)):
            all_finished = False

    deadline = time.monotonic() + _SECONDS_AFTER_TERM
    while signals == {signal.SIGTERM} and time.monotonic() < deadline:
        time.sleep(0.1)
    if signals:
        left = _open_runs(ledger, submission, index)
        if left:
            _requeue(ledger, submission, limit, left, signals)
    if not all_finished:
        sys.exit(f"Not every run finished. `dare-domainbed status` on {sweep} says why.")
