"""Whether a task that Slurm has stopped may be requeued, going by the progress that it makes.

A *slice* is the time from one start of a task to its end, by a timeout or a preemption.
"""

from dare_domainbed.cluster.ledger import Ledger, Run, Slice, Stage, Submission
from dare_domainbed.cluster.saves import UNABLE, saved_steps


class RequeueLimit:
    """Counts a task's slices without progress, and holds them to `max_requeues`."""

    def __init__(self, ledger: Ledger, submission: Submission, index: int, restarts: int) -> None:
        """Note that the task at `index` is starting, after Slurm's count of `restarts`."""
        self._ledger = ledger
        self._limit = submission.max_requeues
        self._stages: list[Stage] = []
        for run in submission.tasks[index]:
            self._stages += run.stages

        before = ledger.slice(submission.token, index)
        now = self._progress()
        if before is None:
            # Saves from an earlier launch set no mark to beat, since they may turn out not to fit.
            self._slice = Slice(restarts, start=now, best=(0, 0), idle=restarts)
        elif before.restarts < restarts:
            idle = self._idle_after(before)
            self._slice = Slice(restarts, start=now, best=max(before.best, now), idle=idle)
        else:
            self._slice = before
        ledger.save_slice(submission.token, index, self._slice)

    def _last_save(self, stage: Stage) -> int | None:
        """Give the step of the stage's latest save, if it has one."""
        if not stage.saves:
            return None
        return max(saved_steps(self._ledger.sweep / stage.saves), default=None)

    def _progress(self) -> tuple[int, int]:
        """Count the task's markers that exist, and then the steps that its latest saves hold."""
        n_markers = 0
        n_steps = 0
        for stage in self._stages:
            n_markers += sum(self._ledger.exist([marker]) for marker in stage.markers)
            step = self._last_save(stage)
            if step is not None:
                n_steps += step + 1
        return n_markers, n_steps

    def _idle_after(self, ended: Slice) -> int:
        """Count the slices in a row, up to and with `ended`, that made no progress."""
        now = self._progress()
        if now != ended.start and now > ended.best:
            return 0
        return ended.idle + 1

    def _reason_if_over_limit(self, idle: int) -> str:
        """Give the reason to give up after `idle` slices without progress, or nothing."""
        if not self._limit:
            return "its task timed out or was preempted, and max_requeues=0 allows no requeue"
        if idle <= self._limit:
            return ""
        resumes = any(stage.resumes for stage in self._stages)
        remedy = "lower checkpoint_freq" if resumes else "set resume = true"
        return (
            f"its task timed out or was preempted more than max_requeues={self._limit} times with "
            f"no progress; raise the time limit, or {remedy}"
        )

    def _saving_stage(self, run: Run) -> Stage | None:
        """Give the run's first unfinished stage, if that saves its progress."""
        for stage in run.stages:
            if not self._ledger.is_finished(stage):
                can_save = stage.resumes and not self._ledger.exist([f"{stage.saves}/{UNABLE}"])
                return stage if can_save else None
        return None

    def reason_not_to_start(self) -> str:
        """Say why a task that Slurm has restarted should give up, or nothing."""
        if not self._slice.restarts:
            return ""
        return self._reason_if_over_limit(self._slice.idle)

    def reason_not_to_requeue(self, run: Run, timed_out: bool) -> str:
        """Say why a task that was stopped in the middle of `run` should give up, or nothing."""
        idle = self._idle_after(self._slice)
        stage = self._saving_stage(run)
        # A preemption says nothing of what a whole slice would have done.
        if not (stage and idle and timed_out):
            return self._reason_if_over_limit(idle)
        step = self._last_save(stage)
        since = "before its first save" if step is None else f"with no save after step {step}"
        return (
            f"its task made no progress: it used a whole time limit {since}; raise the time "
            "limit, or lower checkpoint_freq"
        )
