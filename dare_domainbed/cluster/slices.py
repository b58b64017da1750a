"""Whether a task that Slurm has stopped has earned another slice of time."""

from dare_domainbed.cluster.ledger import Ledger, Run, Slice, Stage, Submission
from dare_domainbed.cluster.saves import UNABLE, saved_steps


class Slices:
    """A task's progress is its finished markers, and then the steps of its latest saves."""

    def __init__(self, ledger: Ledger, submission: Submission, index: int, restarts: int) -> None:
        self._ledger, self._limit = ledger, submission.max_requeues
        self._stages = [stage for run in submission.tasks[index] for stage in run.stages]
        before, now = ledger.slice(submission.token, index), self._progress()
        if before and before.restarts < restarts:
            idle = self._idle_after(before)
            self._slice = Slice(restarts, now, max(before.best, now), idle)
        else:
            # Saves from an earlier launch set no mark to beat, since they may turn out not to fit.
            self._slice = before or Slice(restarts, now, (0, 0), restarts)
        ledger.save_slice(submission.token, index, self._slice)

    def _last_save(self, stage: Stage) -> int | None:
        steps = saved_steps(self._ledger.sweep / stage.saves) if stage.saves else []
        return steps[-1] if steps else None

    def _progress(self) -> tuple[int, int]:
        markers = (marker for stage in self._stages for marker in stage.markers)
        saves = (step + 1 for step in map(self._last_save, self._stages) if step is not None)
        return sum(self._ledger.exist([marker]) for marker in markers), sum(saves)

    def _idle_after(self, one: Slice) -> int:
        now = self._progress()
        return 0 if now != one.start and now > one.best else one.idle + 1

    def _too_many(self, idle: int) -> str:
        if not self._limit:
            return "its task timed out or was preempted, and max_requeues=0 allows no requeue"
        if idle <= self._limit:
            return ""
        resumes = any(stage.resumes for stage in self._stages)
        return (
            f"its task timed out or was preempted more than max_requeues={self._limit} times with "
            "no progress; raise the time limit, or "
        ) + ("lower checkpoint_freq" if resumes else "set resume = true")

    def reason_not_to_start(self) -> str:
        return self._too_many(self._slice.idle) if self._slice.restarts else ""

    def reason_not_to_requeue(self, run: Run, timed_out: bool) -> str:
        """`run` was under way. A preemption says nothing of what a whole slice would have done."""
        idle = self._idle_after(self._slice)
        stage = next((one for one in run.stages if not self._ledger.is_finished(one)), None)
        saves = stage and stage.resumes and not self._ledger.exist([f"{stage.saves}/{UNABLE}"])
        if not (stage and saves and idle and timed_out):
            return self._too_many(idle)
        step = self._last_save(stage)
        since = "before its first save" if step is None else f"with no save after step {step}"
        return (
            f"its task made no progress: it used a whole time limit {since}; raise the time "
            "limit, or lower checkpoint_freq"
        )
