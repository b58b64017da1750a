"""Finding the jobs in the folders that a user names, and accounting for each one left out."""

import os
import re
import textwrap
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from dare_domainbed.errors import UserError
from dare_domainbed.files import STATE_FOLDER
from dare_domainbed.garbage import uncollected
from dare_domainbed.notices import abridged, warn
from dare_domainbed.progress import progress_bar
from dare_domainbed.store.head_folders import Failure, failures_in
from dare_domainbed.store.records import RESULTS
from dare_domainbed.store.results import DefaultSteps, JobResult, cut_short, read_folder

MAX_RUNS = 2_000_000
# Collectors read one level of a sweep, so jobs in here can never reach a leaderboard.
CHEATING_FOLDER = f"{STATE_FOLDER}/cheating"
_REASON_CHARACTERS = 200
UNFINISHED = "unfinished run(s) left out"


@dataclass
class Sweeps:
    """The jobs that count, those left out as unfinished, and what was skipped or repaired."""

    results: list[JobResult] = field(default_factory=list)
    unfinished: list[JobResult] = field(default_factory=list)
    roots: Sequence[Path] = ()
    failed: list[Failure] = field(default_factory=list)
    remarks: dict[str, list[Path]] = field(default_factory=lambda: defaultdict(list))

    def require(self, wanted: Sequence[JobResult], lack: str, if_unfinished: str = "") -> None:
        """Give the remarks as warnings; or, if they explain why `wanted` is empty, as an error."""
        lines = []
        for remark, paths in self.remarks.items():
            advice = if_unfinished if remark == UNFINISHED else ""
            lines.append(f"{len(paths)} {remark}{advice}: {abridged(paths, 3)}.")
        if not wanted:
            raise UserError(" ".join([lack, *lines]))
        for line in lines:
            warn(line)


def _subfolders(folder: Path) -> list[Path]:
    """Give the folders inside `folder` that could be jobs or sweeps."""
    try:
        with os.scandir(folder) as entries:
            names = sorted(entry.name for entry in entries if entry.is_dir())
    except OSError as error:
        raise UserError(f"{folder} cannot be read: {error.strerror}.") from error
    hidden = (STATE_FOLDER, "__MACOSX")
    return [folder / name for name in names if not name.startswith(".") and name not in hidden]


def _is_job(folder: Path) -> bool:
    """Say whether a folder is named as a sweep names its jobs, or holds what a job writes."""
    if re.fullmatch("[0-9a-f]{32}", folder.name):
        return True
    return os.path.exists(folder / RESULTS) or os.path.exists(folder / "out.txt")


def _jobs_inside(folder: Path) -> list[Path]:
    """Give the jobs directly inside a folder, or none if it may not be read."""
    if not os.access(folder, os.R_OK):
        return []
    return [inner for inner in _subfolders(folder) if _is_job(inner)]


def _job_folders(root: Path, sweeps: Sweeps) -> list[Path]:
    """Give the jobs in `root`. If it has none of its own, give those of the sweeps inside it."""
    if not root.is_dir():
        problem = "is a file" if root.exists() else "does not exist"
        raise UserError(f"{root} {problem}. Give the folder that was a sweep's --output_dir.")
    jobs = []
    deeper_sweeps = []
    deeper_jobs = []
    for folder in _subfolders(root):
        if _is_job(folder):
            jobs.append(folder)
            continue
        inside = _jobs_inside(folder)
        if inside:
            deeper_sweeps.append(folder)
            deeper_jobs += inside
        else:
            sweeps.remarks["folder(s) with no results skipped"].append(folder)
    if (root / RESULTS).is_file():
        jobs.append(root)
    if not jobs and not deeper_jobs and not failures_in(root):
        raise UserError(
            f"{root} holds no DomainBed jobs (folders with a {RESULTS}). Give the folder that was "
            "a sweep's --output_dir."
        )
    if deeper_sweeps:
        verdict = "not read (add them to --input_dir)" if jobs else "read"
        sweeps.remarks[f"sweep(s) one level deeper {verdict}"] += deeper_sweeps
    return jobs or deeper_jobs


def _distinct_job_folders(roots: Sequence[Path], sweeps: Sweeps) -> list[Path]:
    """Give every job's folder once, also if links or repeated roots lead to it twice."""
    by_real_path = {}
    for root in roots:
        for folder in _job_folders(root, sweeps):
            by_real_path[os.path.realpath(folder)] = folder
    if len(by_real_path) > MAX_RUNS:
        raise UserError(
            f"These folders hold {len(by_real_path):,} jobs; the limit is {MAX_RUNS:,}."
        )
    return list(by_real_path.values())


def _read_jobs(folder: Path, sweeps: Sweeps) -> list[JobResult]:
    """Give the jobs of one folder, and remark on what could not be read."""
    try:
        found = read_folder(folder)
    except OSError as error:
        sweeps.remarks[f"unreadable run(s) skipped ({error.strerror})"].append(folder)
        return []
    for fault in sorted(found.faults):
        sweeps.remarks[f"run(s) with {fault}"].append(folder)
    if not found.jobs and not found.faults:
        sweeps.remarks["unfinished run(s) with no record yet"].append(folder)
    return found.jobs


def _add_result(
    result: JobResult, sweeps: Sweeps, default_steps: DefaultSteps, include_unfinished: bool
) -> None:
    """Count a job or leave it out, and remark on whatever is unusual about it."""

    def remark(text: str) -> None:
        sweeps.remarks[text].append(result.folder)

    if result.finished and result.last.epoch is not None and not result.last.source:
        usual = result.job.last_step(default_steps(result.job.dataset))
        if not result.reaches(usual):
            remark(f"run(s) counted that end before step {usual}, the last in this checkout")
    if result.restarted:
        remark("restarted run(s), of which the last attempt stands")
    test_envs = set(result.job.test_envs)
    if not test_envs or not test_envs.issubset(range(result.last.n_envs)):
        remark("run(s) that hold out no domain skipped")
    elif result.finished:
        sweeps.results.append(result)
    elif include_unfinished:
        sweeps.results.append(result)
        remark("unfinished run(s) included")
    else:
        sweeps.unfinished.append(result)
        remark(UNFINISHED)


def _add_failures(sweep: Path, sweeps: Sweeps) -> None:
    """Note the heads of one sweep that could not be fitted."""
    for path, failure in failures_in(sweep).items():
        failure.reason = textwrap.shorten(failure.reason, _REASON_CHARACTERS)
        sweeps.failed.append(failure)
        row = f"{failure.algorithm} on {failure.dataset}"
        sweeps.remarks[f"fit(s) of {row} failed ({failure.reason})"].append(path)


@uncollected()
def read_sweeps(
    roots: Sequence[Path], default_steps: DefaultSteps, include_unfinished: bool = False
) -> Sweeps:
    """Read every job in the `roots`. `default_steps` gives a dataset's usual number of steps."""
    sweeps = Sweeps(roots=roots)
    folders = _distinct_job_folders(roots, sweeps)
    results = []
    for folder in progress_bar(folders, "Reading", leave=False):
        results += _read_jobs(folder, sweeps)
    for result in cut_short(results, default_steps):
        result.finished = False
    for result in results:
        _add_result(result, sweeps, default_steps, include_unfinished)
    for sweep in {folder.parent for folder in folders}.union(roots):
        _add_failures(sweep, sweeps)
    return sweeps
