"""Stopping some of a sweep's runs, while the others go on, also those in the same task."""

from collections.abc import Collection, Sequence

from dare_domainbed.cluster import scheduler
from dare_domainbed.cluster.ledger import Ledger, Run, Submission
from dare_domainbed.cluster.scheduler import Array
from dare_domainbed.cluster.status import survey
from dare_domainbed.locks import locked


def _placements(ledger: Ledger, names: Collection[str]) -> list[tuple[Submission, Run]]:
    """Give each time that one of these runs was submitted."""
    found = []
    for submission in ledger.submissions():
        for task in submission.tasks:
            found += [(submission, run) for run in task if run.name in names]
    return found


def _has_work_left(ledger: Ledger, token: str, task: Sequence[Run]) -> bool:
    """Say whether a task has a run that is neither withdrawn nor finished."""
    for run in task:
        is_finished = all(map(ledger.is_finished, run.stages))
        if not is_finished and not ledger.is_withdrawn(token, run.name):
            return True
    return False


def _cancel_idle_tasks(ledger: Ledger, affected: Sequence[Submission]) -> None:
    """Cancel the Slurm tasks of these submissions that have nothing left to do."""
    on_slurm = {}
    for submission in affected:
        if submission.cluster == "slurm" and ledger.owns(submission):
            on_slurm[submission.token] = submission
    if not on_slurm or not survey(ledger, ledger.plan()).slurm_jobs:
        return
    submissions = list(on_slurm.values())
    idle = []
    for (token, index), queued in scheduler.queue(submissions, submissions).items():
        tasks = on_slurm[token].tasks
        if _has_work_left(ledger, token, tasks[index]):
            continue
        job = f"{queued.array.job}_{index}" if len(tasks) > 1 else queued.array.job
        idle.append(Array(queued.array.cluster, job))
    scheduler.cancel(idle)


def withdraw(ledger: Ledger, at_once: Collection[str], after_training: Collection[str]) -> None:
    """Take runs out of their submissions, and wait until those `at_once` can write no more.

    A finished run is taken out too, since a task that is requeued would find it unfinished once
    its results have moved. The caller holds the ledger's lock. It is safe to repeat.
    """
    to_stop = set(at_once)
    for submission, run in _placements(ledger, set(after_training)):
        ledger.withdraw(submission.token, run.name, after_training=True)
        if ledger.is_finished_now(run.stages[0]):  # It may have begun its heads in the meantime.
            to_stop.add(run.name)
    placements = _placements(ledger, to_stop)
    for submission, run in placements:
        ledger.withdraw(submission.token, run.name)
    _cancel_idle_tasks(ledger, [submission for submission, _ in placements])
    for name in sorted(to_stop):
        lock = ledger.run_file(name, "lock")
        if lock.exists():
            with locked(lock):  # A worker and its children hold it for as long as they live.
                pass
