"""What runs inside a Slurm allocation: a few runs in turn, and the answer to Slurm's signals."""

import os
import signal
import sys
import time
from pathlib import Path

import submitit

from dare_domainbed.cluster import scheduler
from dare_domainbed.cluster.ledger import Attempt, Ledger, Run, Submission
from dare_domainbed.cluster.slices import Slices
from dare_domainbed.cluster.worker import execute

# Some sites announce a preemption with SIGTERM, and send the signal to requeue just after.
_SECONDS_AFTER_TERM = 5


def _give_up(ledger: Ledger, submission: Submission, runs: list[Run], reason: str) -> None:
    for run in runs:
        ledger.save_attempt(run.name, Attempt(submission.token, "failed", reason))
    sys.exit(reason)


def run_task(sweep: str, token: str, index: int) -> None:
    """Take the runs of the task at `index` of the submission `token`."""
    # These replace submitit's handlers, which would not bound the requeues after preemptions.
    received: set[int] = set()
    for number in (signal.SIGUSR2, signal.SIGTERM):
        signal.signal(number, lambda caught, frame: received.add(caught))
    ledger = Ledger(Path(sweep))
    if not (submission := ledger.submission(token)):
        sys.exit(f"The sweep in {sweep} has been moved or removed.")
    slices = Slices(ledger, submission, index, int(os.environ.get("SLURM_RESTART_COUNT", 0)))

    def open_runs() -> list[Run]:
        runs = []
        for run in submission.tasks[index]:
            attempt = ledger.attempt(run.name)
            failed_here = attempt and attempt.token == token and attempt.state == "failed"
            if not failed_here and not all(map(ledger.is_finished, run.stages)):
                runs.append(run)
        return runs

    if (reason := slices.reason_not_to_start()) and open_runs():
        _give_up(ledger, submission, open_runs(), reason)
    finished = [
        not received and execute(ledger, submission, run, lambda: bool(received))
        for run in open_runs()
    ]
    deadline = time.monotonic() + _SECONDS_AFTER_TERM
    while received == {signal.SIGTERM} and time.monotonic() < deadline:
        time.sleep(0.1)
    if received and (left := open_runs()):
        job = submitit.JobEnvironment().job_id
        standing = scheduler.standing(job)
        # Some sites send the time limit's signal at a preemption too, as they end the job.
        timed_out = standing == "running" and received == {signal.SIGUSR2}
        # Before 24.05, Slurm does not requeue a job that ends within a preemption's grace time.
        if standing == "in grace time" or signal.SIGUSR2 in received:
            if reason := slices.reason_not_to_requeue(left[0], timed_out):
                _give_up(ledger, submission, left, reason)
            scheduler.call("scontrol", "requeue", job)
    if not all(finished):
        sys.exit(f"Not every run finished. `dare-domainbed status` on {sweep} says why.")
