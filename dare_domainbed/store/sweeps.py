"""Finding the jobs in the folders that a user names, and accounting for each one left out."""

import os
import re
import textwrap
from collections import defaultdict
from collections.abc import Iterator, Sequence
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
_UNFINISHED = "unfinished run(s) left out"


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
        lines = [
            f"{len(paths)} {remark}{if_unfinished * (remark == _UNFINISHED)}: {abridged(paths, 3)}."
            for remark, paths in self.remarks.items()
        ]
        if not wanted:
            raise UserError(" ".join([lack, *lines]))
        for line in lines:
            warn(line)


def _subfolders(folder: Path) -> list[Path]:
    try:
        with os.scandir(folder) as entries:
            names = sorted(entry.name for entry in entries if entry.is_dir())
    except OSError as error:
        raise UserError(f"{folder} cannot be read: {error.strerror}.") from error
    hidden = (STATE_FOLDER, "__MACOSX")
    return [folder / name for name in names if not name.startswith(".") and name not in hidden]


def _is_job(folder: Path) -> bool:
    started = (os.path.exists(os.path.join(folder, name)) for name in (RESULTS, "out.txt"))
    return re.fullmatch("[0-9a-f]{32}", folder.name) is not None or any(started)


def _job_folders(root: Path, sweeps: Sweeps) -> list[Path]:
    if not root.is_dir():
        problem = "is a file" if root.exists() else "does not exist"
        raise UserError(f"{root} {problem}. Give the folder that was a sweep's --output_dir.")
    jobs, deeper = [], {}
    for folder in _subfolders(root):
        if _is_job(folder):
            jobs.append(folder)
        elif os.access(folder, os.R_OK) and (inside := list(filter(_is_job, _subfolders(folder)))):
            deeper[folder] = inside
        else:
            sweeps.remarks["folder(s) with no results skipped"].append(folder)
    if (root / RESULTS).is_file():
        jobs.append(root)
    if not jobs and not deeper and not failures_in(root):
        raise UserError(
            f"{root} holds no DomainBed jobs (folders with a {RESULTS}). Give the folder that was "
            "a sweep's --output_dir."
        )
    for folder in deeper:
        verdict = "not read (add them to --input_dir)" if jobs else "read"
        sweeps.remarks[f"sweep(s) one level deeper {verdict}"].append(folder)
    return jobs or [job for inside in deeper.values() for job in inside]


@uncollected()
def read_sweeps(
    roots: Sequence[Path], default_steps: DefaultSteps, include_unfinished: bool = False
) -> Sweeps:
    sweeps, results = Sweeps(roots=roots), []
    folders = (job for root in roots for job in _job_folders(root, sweeps))
    by_real_path = {os.path.realpath(job): job for job in folders}
    if len(by_real_path) > MAX_RUNS:
        raise UserError(
            f"These folders hold {len(by_real_path):,} jobs; the limit is {MAX_RUNS:,}."
        )
    for folder in progress_bar(by_real_path.values(), "Reading", leave=False):
        try:
            found = read_folder(folder)
        except OSError as error:
            sweeps.remarks[f"unreadable run(s) skipped ({error.strerror})"].append(folder)
            continue
        results += found.jobs
        for fault in sorted(found.faults):
            sweeps.remarks[f"run(s) with {fault}"].append(folder)
        if not found.jobs and not found.faults:
            sweeps.remarks["unfinished run(s) with no record yet"].append(folder)
    for result in cut_short(results, default_steps):
        result.finished = False
    for result in results:
        for remark in _sort_in(result, sweeps, default_steps, include_unfinished):
            sweeps.remarks[remark].append(result.folder)
    for sweep in {*roots, *(folder.parent for folder in by_real_path.values())}:
        for path, failure in failures_in(sweep).items():
            failure.reason = textwrap.shorten(failure.reason, 200)
            sweeps.failed.append(failure)
            row = f"{failure.algorithm} on {failure.dataset}"
            sweeps.remarks[f"fit(s) of {row} failed ({failure.reason})"].append(path)
    return sweeps


def _sort_in(
    result: JobResult, sweeps: Sweeps, default_steps: DefaultSteps, include_unfinished: bool
) -> Iterator[str]:
    if result.finished and result.last.epoch is not None and not result.last.source:
        usual = result.job.last_step(default_steps(result.job.dataset))
        if not result.reaches(usual):
            yield f"run(s) counted that end before step {usual}, the last in this checkout"
    if result.restarted:
        yield "restarted run(s), of which the last attempt stands"
    if not set() < set(result.job.test_envs) <= set(range(result.last.n_envs)):
        yield "run(s) that hold out no domain skipped"
    elif result.finished:
        sweeps.results.append(result)
    elif include_unfinished:
        sweeps.results.append(result)
        yield "unfinished run(s) included"
    else:
        sweeps.unfinished.append(result)
        yield _UNFINISHED
