"""One look at a sweep: the result of `status`."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import median

from dare_domainbed.cluster.ledger import Ledger, Planned
from dare_domainbed.cluster.status import ALIVE, STATES, Survey
from dare_domainbed.watching import time_left
from dare_domainbed.watching.logs import last_error
from dare_domainbed.watching.progress import (
    Progress,
    Sightings,
    has_diverged,
    is_overdue,
    progress_of,
)
from dare_domainbed.watching.readings import Reading, last_readings

FAILURES_SHOWN = 20
_FINISHED_READ = 200  # The latest of them. To read all would double the time of a large sweep.


@dataclass(frozen=True)
class RunStatus:
    """How one run stands. A run is a training job with the heads on it, or heads alone."""

    name: str
    label: str
    state: str
    """One of "done", "running", "queued", "failed", "stopped" and "unknown"."""
    reason: str
    """Why it has failed, or why Slurm keeps it waiting."""
    logs: tuple[Path, ...]
    """The logs that explain a failure. A running run has its own."""
    progress: Progress | None = None
    """Only a running run has it."""

    @property
    def error(self) -> str:
        """The last error in the logs of a failed run, or nothing."""
        return last_error(self.logs) if self.state == "failed" else ""


@dataclass(frozen=True)
class DataWait:
    """How long jobs have waited for their batches."""

    share: float
    """The median of the jobs' shares of their time, from 0 to 1."""
    n_jobs: int
    loader: str | None
    """The loader that the median job ran with. It is None if the fast one was not asked for."""


@dataclass(frozen=True)
class SweepStatus:
    """How every run of a sweep stands."""

    counts: dict[str, int]
    """The number of runs in each state."""
    runs: list[RunStatus] = field(repr=False)
    failures: list[RunStatus]
    """The runs that have failed. Unless all were asked for, only the first few."""
    diverged: list[RunStatus] = field(default_factory=list)
    """Of the running jobs and the latest finished ones, those whose loss is huge or NaN."""
    seconds_left: float | None = 0.0
    """Until no run is alive. It is None if that is not known."""
    why_time_is_unknown: str = ""
    data_wait: DataWait | None = None

    @classmethod
    def of(
        cls, found: Survey, labels: Mapping[str, str], all_failures: bool = False
    ) -> "SweepStatus":
        """Join the states that a survey has found with the runs' labels."""
        counts = dict.fromkeys(STATES, 0)
        runs = []
        for name, run in found.runs.items():
            counts[run.state] += 1
            runs.append(RunStatus(name, labels[name], run.state, run.reason, run.logs))
        failures = [run for run in runs if run.state == "failed"]
        return cls(counts, runs, failures if all_failures else failures[:FAILURES_SHOWN])

    @property
    def is_done(self) -> bool:
        """Whether every run has finished."""
        return self.counts["done"] == len(self.runs)

    @property
    def has_ended(self) -> bool:
        """Whether it is certain that no run is running or queued."""
        return not any(self.counts[state] for state in (*ALIVE, "unknown"))

    @property
    def running(self) -> list[RunStatus]:
        """The runs that are running, each with its `progress`."""
        return [run for run in self.runs if run.state == "running"]

    @property
    def stalled(self) -> list[RunStatus]:
        """The running jobs whose next record is long overdue."""
        return [run for run in self.runs if run.progress and run.progress.stalled]


def _running_jobs(
    ledger: Ledger, found: Survey, timings: time_left.Timings, sightings: Sightings
) -> dict[str, Progress]:
    """Give the progress of each running run, by its name."""
    now = time.time()
    jobs = {}
    for name, run in found.running.items():
        job = progress_of(ledger, run, now, sightings)
        if job.phase != "fitting heads" and job.seconds_left is None and not job.stalled:
            # It has no pace of its own yet, but others of its kind may have trained to the end.
            usual = timings.usual(name)
            if usual and is_overdue(job.seconds_since_record, usual.training):
                job = replace(job, stalled=True)
        jobs[name] = job
    return jobs


def _latest_readings(
    ledger: Ledger, plan: Mapping[str, Planned], found: Survey
) -> dict[str, list[Reading]]:
    """Give the last checkpoints of the running jobs, and of the latest finished ones."""
    finished = [name for name, run in found.runs.items() if run.state == "done"]
    readings = {}
    for name in [*found.running, *finished[-_FINISHED_READ:]]:
        for records in plan[name].last_steps:
            readings[name] = last_readings(ledger.sweep / records)
    return readings


def _data_wait(readings: Mapping[str, list[Reading]]) -> DataWait | None:
    """Sum up the jobs' waits for data. A record of step 0 is all start-up, and does not count."""
    waits = []
    for of_job in readings.values():
        if of_job and of_job[-1].step > 0 and of_job[-1].data_wait_share is not None:
            waits.append((of_job[-1].data_wait_share, of_job[-1].loader))
    if not waits:
        return None
    waits.sort(key=lambda wait: wait[0])
    _, loader = waits[len(waits) // 2]
    return DataWait(median(share for share, _ in waits), len(waits), loader)


def overview(
    ledger: Ledger,
    plan: Mapping[str, Planned],
    found: Survey,
    all_failures: bool,
    sightings: Sightings,
) -> SweepStatus:
    """Add to a survey of the sweep what its jobs' records tell."""
    labels = {name: run.label for name, run in plan.items()}
    states = SweepStatus.of(found, labels, all_failures)
    timings = time_left.Timings(ledger, plan, found)
    jobs = _running_jobs(ledger, found, timings, sightings)
    readings = _latest_readings(ledger, plan, found)
    runs = []
    diverged = []
    for run in states.runs:
        if run.name in jobs:
            run = replace(run, logs=(ledger.run_file(run.name, "log"),), progress=jobs[run.name])
        runs.append(run)
        if has_diverged(readings.get(run.name, [])) or (run.progress and run.progress.diverged):
            diverged.append(run)
    result = replace(states, runs=runs, diverged=diverged, data_wait=_data_wait(readings))
    if result.has_ended:
        return result
    try:
        seconds = time_left.seconds_left(ledger, plan, found, jobs, timings)
    except time_left.UnknownTime as reason:
        return replace(result, seconds_left=None, why_time_is_unknown=str(reason))
    return replace(result, seconds_left=seconds)
