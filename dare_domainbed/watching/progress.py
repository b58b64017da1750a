"""How far a running job is, from the end of its records and the times of two files.

A record holds the time of a training step, but not that of an evaluation. That is found from what
is left of the time between the start of the attempt and its latest record. Whoever
watches has seen an earlier record too, and can time from that, which leaves the start-up out.
"""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from dare_domainbed.cluster.ledger import Ledger, Run, Stage
from dare_domainbed.watching import logs
from dare_domainbed.watching.readings import Reading, last_readings

# A job has stalled once its next record is this many times overdue. A busy node or file server
# may well double an interval, and a method may have a second, slower phase.
STALL_FACTOR = 5
# A shorter silence is never a stall: file servers pause, and clocks differ, by minutes.
SHORTEST_STALL_SECONDS = 600


@dataclass(frozen=True)
class Progress:
    """A running job at its latest checkpoint. What is not known is None."""

    phase: str
    """One of "starting", "training" and "fitting heads"."""
    seconds_running: float = 0.0
    """Since this attempt began."""
    seconds_since_record: float = 0.0
    """Since its latest record, or since this attempt began if that is later."""
    step: int | None = None
    last_step: int | None = None
    steps_per_second: float | None = None
    """Of training alone, without the evaluations."""
    loss: float | None = None
    loss_name: str | None = None
    validation: float | None = None
    """The mean accuracy on the training domains' out splits, in percent."""
    data_wait_share: float | None = None
    seconds_left: float | None = None
    """Until its training ends."""
    diverged: bool = False
    stalled: bool = False


@dataclass(frozen=True)
class _Pace:
    """The seconds that a job's work has taken in this attempt."""

    step: float
    checkpoint: float
    """If it is timed from the attempt's start, it has a share of the start-up in it."""
    interval: int
    """The steps from one checkpoint to the next."""

    def seconds_for(self, n_steps: int) -> float:
        return n_steps * self.step + math.ceil(n_steps / self.interval) * self.checkpoint


@dataclass(frozen=True)
class Sighting:
    """The first record that a watcher has seen an attempt write, with the times of both."""

    attempt_started: float
    step: int
    written: float


Sightings = dict[str, Sighting]  # By the run's name.


def modified(path: Path) -> float | None:
    """Give the time at which a file was last written, or None if there is no such file."""
    try:
        return os.stat(path).st_mtime
    except OSError:
        return None


def has_diverged(readings: Sequence[Reading]) -> bool:
    """Say whether the latest of these checkpoints shows that the weights are spoiled."""
    if not readings or not readings[-1].loss_diverged:
        return False
    # Weights that are NaN always name one class. If these go on learning, they are sound.
    spoiled = [reading for reading in readings if reading.loss_diverged]
    return len({reading.validation for reading in spoiled}) == 1


def _pace(readings: Sequence[Reading], first_step: int | None, elapsed: float) -> _Pace | None:
    """Share out the `elapsed` seconds between the steps since `first_step` and the checkpoints."""
    if len(readings) < 2 or first_step is None or elapsed <= 0:
        return None
    before, latest = readings
    interval = latest.step - before.step
    n_steps = latest.step + 1 - first_step
    if interval <= 0 or n_steps <= 0 or not latest.step_time:
        return None
    step = min(latest.step_time, elapsed / n_steps)
    return _Pace(step, (elapsed - n_steps * step) / math.ceil(n_steps / interval), interval)


def _longest_interval(
    readings: Sequence[Reading], stage: Stage, pace: _Pace | None, elapsed: float
) -> float | None:
    """Give the most seconds that the next record should take, if anything tells."""
    latest = readings[-1]
    if not latest.step_time:
        return None
    if pace:
        return pace.interval * latest.step_time + pace.checkpoint
    # So far there has been one step and one evaluation. The next may be the job's last.
    n_steps = latest.checkpoint_freq or stage.last_step
    if latest.step == 0 and elapsed > 0 and n_steps:
        return n_steps * latest.step_time + elapsed
    return None


def is_overdue(seconds: float, expected: float | None) -> bool:
    """Say whether a wait is so far beyond the `expected` one that it counts as a stall."""
    return expected is not None and seconds > max(STALL_FACTOR * expected, SHORTEST_STALL_SECONDS)


def progress_of(ledger: Ledger, run: Run, now: float, sightings: Sightings) -> Progress:
    """Find how far a running run is, and add it to the `sightings` of earlier looks."""
    started = modified(ledger.run_file(run.name, "json")) or now
    running = max(now - started, 0)
    stage = run.stages[0]
    if not stage.appends_to:
        return Progress("fitting heads", running, running)
    records = ledger.sweep / stage.appends_to
    written = max(modified(records) or started, started)
    quiet = max(now - written, 0)
    readings = last_readings(records)
    if not readings:
        return Progress("starting", running, quiet, last_step=stage.last_step)

    latest = readings[-1]
    seen = sightings.get(run.name)
    if seen and seen.attempt_started != started:
        seen = None
    if not seen and written > started and modified(records) == written:
        sightings[run.name] = Sighting(started, latest.step, written)
    if seen and seen.step < latest.step:
        pace = _pace(readings, seen.step + 1, written - seen.written)
    else:
        first_step = logs.first_step(ledger.run_file(run.name, "log")) if stage.resumes else 0
        pace = _pace(readings, first_step, written - started)
    is_trained = ledger.is_finished(stage)
    expected = _longest_interval(readings, stage, pace, written - started)
    stalled = not is_trained and is_overdue(quiet, expected)
    seconds_left = None
    if is_trained:
        seconds_left = 0.0
    elif pace and stage.last_step is not None and not stalled:
        n_steps = max(stage.last_step - latest.step, 0)
        # However late the next record is, the intervals after it are still to come.
        spent = min(quiet, pace.seconds_for(min(pace.interval, n_steps)))
        seconds_left = pace.seconds_for(n_steps) - spent
    is_warm = latest.step > 0  # The first step is mostly start-up.
    return Progress(
        phase="fitting heads" if is_trained and len(run.stages) > 1 else "training",
        seconds_running=running,
        seconds_since_record=quiet,
        step=latest.step,
        last_step=stage.last_step,
        steps_per_second=1 / latest.step_time if is_warm and latest.step_time else None,
        loss=latest.values[latest.loss_name] if latest.loss_name else None,
        loss_name=latest.loss_name,
        validation=latest.validation,
        data_wait_share=latest.data_wait_share if is_warm else None,
        seconds_left=seconds_left,
        diverged=has_diverged(readings),
        stalled=stalled,
    )
