"""A sweep's status as lines of plain text."""

import re
from collections import Counter
from collections.abc import Sequence

from dare_domainbed.watching.logs import printable, shown_lines
from dare_domainbed.watching.overview import DataWait, RunStatus, SweepStatus
from dare_domainbed.watching.progress import Progress

JOBS_SHOWN = 20
_LOG_LINES = 8
_REASONS_SHOWN = 5
_RARE_STATES = ("stopped", "unknown")  # They are shown only if some run has them.
_LONG_DATA_WAIT = 0.2  # Below this share, no loader could make a job much quicker.
_HEADINGS = ("running", "step", "steps/s", "loss", "validation", "left", "")
_SHORT_KEYS = {
    "dataset=": "",
    "algorithm=": "",
    "test_envs=": "env ",
    "trial_seed=": "trial ",
    "hparams_seed=": "draw ",
}
_LONG_KEY = re.compile("|".join(_SHORT_KEYS))


def duration(seconds: float | None) -> str:
    """Give a time in the one or two units that suit it."""
    if seconds is None:
        return "unknown"
    if round(seconds) < 60:
        return f"{seconds:.0f} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    if hours >= 48:
        return f"{hours // 24:,} d {hours % 24} h"
    return f"{hours} h {minutes} min" if hours else f"{minutes} min"


def _number(value: float | None, layout: str, unit: str = "") -> str:
    return "-" if value is None else f"{value:{layout}}{unit}"


def _row(label: str, job: Progress) -> list[str]:
    """Give the cells of a running job."""
    step = _number(job.step, "d")
    if job.step is not None and job.last_step is not None:
        step += f"/{job.last_step + 1}"
    loss = _number(job.loss, ".4g")
    if job.loss_name not in (None, "loss"):
        loss = f"{job.loss_name} {loss}"
    notes = []
    if job.diverged:
        notes.append("diverged")
    if job.stalled:
        notes.append("stalled")
    elif job.phase != "training":
        notes.append(job.phase)
    return [
        _LONG_KEY.sub(lambda key: _SHORT_KEYS[key[0]], label),
        step,
        _number(job.steps_per_second, ".2f"),
        loss,
        _number(job.validation, ".1f", "%"),
        "-" if job.phase == "fitting heads" else duration(job.seconds_left),
        ", ".join(notes),
    ]


def _table(running: Sequence[RunStatus], most: int | None) -> list[str]:
    """Give a line for each running job, up to `most`."""
    rows = [list(_HEADINGS)]
    for run in running[:most]:
        if run.progress:
            rows.append(_row(run.label, run.progress))
    if len(rows) == 1:
        return []
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for label, *numbers, notes in rows:
        cells = map(str.rjust, numbers, widths[1:])
        lines.append("  ".join([label.ljust(widths[0]), *cells, notes]).rstrip())
    return lines + _rest(running, most, "running jobs")


def _rest(runs: Sequence[RunStatus], most: int | None, what: str) -> list[str]:
    """Say how many of the runs were left out, if any."""
    if most is None or len(runs) <= most:
        return []
    return [f"`status --all` shows the other {len(runs) - most:,} {what}."]


def _troubles(sweep: SweepStatus, most: int | None) -> list[str]:
    """Point out the jobs that have diverged or stalled."""
    lines = []
    for run in sweep.diverged[:most]:
        lines.append(f"Diverged: {run.label}: its loss is huge or NaN.")
    lines += _rest(sweep.diverged, most, "diverged jobs")
    stalled = sweep.stalled
    for run in stalled[:most]:
        assert run.progress
        silence = duration(run.progress.seconds_since_record)
        lines.append(f"Stalled: {run.label}: no record for {silence}.")
        lines += [f"  {log}" for log in run.logs]
    return lines + _rest(stalled, most, "stalled jobs")


def _failures(sweep: SweepStatus, n_log_lines: int) -> list[str]:
    """Say why each run has failed, with its last error and the ends of its logs."""
    lines = []
    for failure in sweep.failures:
        lines.append(f"Failed: {failure.label}: {failure.reason}.")
        error = failure.error
        if error:
            lines.append(f"  {error}")
        for log in failure.logs:
            lines.append(f"  {log}")
            if n_log_lines:
                lines += [f"  | {line}" for line in shown_lines(log)[-n_log_lines:]]
    n_hidden = sweep.counts["failed"] - len(sweep.failures)
    if n_hidden:
        lines.append(f"`status --all` shows the other {n_hidden:,} failures.")
    return lines


def _data_wait(wait: DataWait) -> list[str]:
    """Say how long the jobs waited for data, and what to do if that is long."""
    fact = f"Jobs waited for data {wait.share:.0%} of their time (median of {wait.n_jobs:,})."
    if wait.share <= _LONG_DATA_WAIT:
        return [fact]
    if wait.loader is None:
        return [fact, 'Set loader = "fast" in the spec, or give each job more cores.']
    if wait.loader == "fast":
        return [fact, "Give each job more cores (cpus_per_task), or more memory for its images."]
    return [fact, "Give each job more cores (cpus_per_task)."]


def _summary(sweep: SweepStatus) -> list[str]:
    """Give the number of runs in each state, the time left, and why Slurm keeps some waiting."""
    counts = []
    for state, count in sweep.counts.items():
        if count or state not in _RARE_STATES:
            counts.append(f"{count:,} {state}")
    lines = [f"{len(sweep.runs):,} runs: {', '.join(counts)}"]
    if sweep.seconds_left is None:
        lines.append(f"Time left: unknown, since {sweep.why_time_is_unknown}.")
    elif not sweep.has_ended:
        lines.append(f"Time left: about {duration(sweep.seconds_left)}.")
    waits = Counter(run.reason for run in sweep.runs if run.state == "queued" and run.reason)
    del waits["None"]  # Slurm says so of a job that its scheduler has not looked at yet.
    if waits:
        reasons = [f"{why} ({count:,})" for why, count in waits.most_common(_REASONS_SHOWN)]
        lines.append(f"Slurm's reasons: {', '.join(reasons)}")
    if sweep.data_wait:
        lines += _data_wait(sweep.data_wait)
    if sweep.counts["failed"] or sweep.counts["stopped"]:
        lines.append("The same launch command starts the failed and stopped runs again.")
    return lines


def report(sweep: SweepStatus, show_all: bool = False) -> list[str]:
    """Give the whole status. The summary comes last, where it stays in sight."""
    most = None if show_all else JOBS_SHOWN
    lines = _failures(sweep, _LOG_LINES)
    lines += _table(sweep.running, most)
    lines += _troubles(sweep, most)
    lines += _summary(sweep)
    return list(map(printable, lines))


def frame(sweep: SweepStatus, height: int | None = None) -> list[str]:
    """Give the status of a live sweep, in at most `height` lines. The summary comes first."""
    summary = _summary(sweep)
    troubles = _troubles(sweep, None) + _failures(sweep, n_log_lines=0)
    if height is None:
        return list(map(printable, summary + _table(sweep.running, None) + troubles))
    running = sweep.running
    room = height - len(summary)
    # The troubles may take half of the room, and whatever the table does not need.
    room_for_troubles = max(room // 2, room - len(running) - 1, 1)
    if len(troubles) > room_for_troubles:
        troubles = [*troubles[: room_for_troubles - 1], "`status` shows more jobs in trouble."]
    n_rows = room - len(troubles) - 1
    if len(running) > n_rows:
        n_rows -= 1  # For the line that counts the rest.
    lines = summary + _table(running, max(n_rows, 0)) + troubles
    return list(map(printable, lines[:height]))
