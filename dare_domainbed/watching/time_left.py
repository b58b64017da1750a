"""The time that a sweep still needs, going by runs like those that are left."""

import heapq
import re
from collections import defaultdict
from collections.abc import Mapping
from statistics import median
from typing import NamedTuple

from dare_domainbed.cluster.ledger import Ledger, Planned
from dare_domainbed.cluster.status import Survey
from dare_domainbed.watching import logs
from dare_domainbed.watching.progress import Progress, modified

# The parts of a label in which runs of one kind differ. A job's number of test envs stays.
_SEEDS = re.compile(r" (trial_seed|hparams_seed)=\d+")
_TEST_ENVS = re.compile(r" test_envs=\d+( \d+)*")
_RUNS_TIMED = 10  # Of each kind. Each costs a few reads.


class _Kind(NamedTuple):
    """Runs that should take about as long as each other."""

    name: str
    last_steps: tuple[int, ...]
    n_markers: int


class Duration(NamedTuple):
    """The seconds that a run takes."""

    training: float
    heads: float


class UnknownTime(Exception):
    """Nothing tells the time left. The message says why."""


def _kind(planned: Planned) -> _Kind:
    name = _TEST_ENVS.sub("", _SEEDS.sub("", planned.label))
    return _Kind(name, tuple(planned.last_steps.values()), len(planned.markers))


class Timings:
    """Finds how long each kind of run has taken, from the latest that were done in one attempt."""

    def __init__(self, ledger: Ledger, plan: Mapping[str, Planned], found: Survey) -> None:
        self._ledger = ledger
        self._plan = plan
        self._finished: dict[_Kind, list[str]] = defaultdict(list)
        self._usual: dict[_Kind, Duration | None] = {}
        for name, run in found.runs.items():
            if run.state == "done":
                self._finished[_kind(plan[name])].append(name)

    def _duration(self, name: str) -> Duration | None:
        """Give the duration of a finished run, unless its last attempt did only a part of it."""
        attempt = self._ledger.attempt(name)
        if not attempt or not attempt.finish or attempt.finish.seconds is None:
            return None
        seconds = attempt.finish.seconds
        ended = modified(self._ledger.run_file(name, "json"))
        first_result = modified(self._ledger.sweep / self._plan[name].markers[0])
        if ended is None or first_result is None or ended - first_result > seconds:
            return None
        if logs.has_resumed(self._ledger.run_file(name, "log")):
            return None
        heads = max(ended - first_result, 0) if self._plan[name].last_steps else seconds
        return Duration(seconds - heads, heads)

    def usual(self, name: str) -> Duration | None:
        """Give the median duration of runs like this one, if any has been timed."""
        kind = _kind(self._plan[name])
        if kind not in self._usual:
            self._usual[kind] = self._median(self._finished[kind][-_RUNS_TIMED:])
        return self._usual[kind]

    def _median(self, names: list[str]) -> Duration | None:
        durations = list(filter(None, map(self._duration, names)))
        if not durations:
            return None
        training = median(duration.training for duration in durations)
        return Duration(training, median(duration.heads for duration in durations))


def _projected(
    ledger: Ledger, plan: Mapping[str, Planned], running: Mapping[str, Progress]
) -> dict[_Kind, Duration]:
    """Give the duration that running jobs are heading for, of each kind that has no heads."""
    totals = defaultdict(list)
    for name, job in running.items():
        if job.seconds_left is None or len(plan[name].markers) > 1:
            continue
        if not logs.has_resumed(ledger.run_file(name, "log")):
            totals[_kind(plan[name])].append(job.seconds_running + job.seconds_left)
    return {kind: Duration(median(seconds), 0) for kind, seconds in totals.items()}


def _left_of_running(job: Progress, usual: Duration) -> float:
    """Give the seconds until a running run has trained and has its heads."""
    if job.phase == "fitting heads":
        return max(usual.heads - job.seconds_since_record, 0)
    if job.seconds_left is None:
        return max(usual.training - job.seconds_running, 0) + usual.heads
    return job.seconds_left + usual.heads


def seconds_left(
    ledger: Ledger,
    plan: Mapping[str, Planned],
    found: Survey,
    running: Mapping[str, Progress],
    timings: Timings,
) -> float:
    """Give the seconds until no run is alive, if as many run at once as do now.

    It raises `UnknownTime` where that would be a guess.
    """
    if found.unreachable:
        raise UnknownTime("Slurm does not answer")
    if not running:
        raise UnknownTime("no run has started")
    if any(job.stalled for job in running.values()):
        raise UnknownTime("a job has stalled")
    projected = _projected(ledger, plan, running)

    def usual(name: str) -> Duration:
        duration = timings.usual(name) or projected.get(_kind(plan[name]))
        if not duration:
            raise UnknownTime(f"no run of {_kind(plan[name]).name} has been timed yet")
        return duration

    ends = []
    for name, job in running.items():
        if job.seconds_left is not None and len(plan[name].markers) == 1:
            ends.append(job.seconds_left)
        else:
            ends.append(_left_of_running(job, usual(name)))
    heapq.heapify(ends)
    for name, run in found.runs.items():
        if run.state == "queued":  # It takes the place of the run that ends first.
            duration = usual(name)
            training = 0 if ledger.exist(plan[name].markers[:1]) else duration.training
            heapq.heapreplace(ends, ends[0] + training + duration.heads)
    return max(ends)
