"""Finding the jobs in the folders that a user names, and accounting for each one left out."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from dare_domainbed.errors import UserError
from dare_domainbed.files import STATE_FOLDER
from dare_domainbed.progress import progress_bar
from dare_domainbed.report.records import RESULTS, Run, read_run

MAX_RUNS = 2_000_000
INCLUDE_HINT = " (--include_unfinished takes them in)"


@dataclass
class Sweeps:
    runs: list[Run] = field(default_factory=list)
    unfinished: list[Run] = field(default_factory=list)
    """The unfinished runs with records that were left out."""
    remarks: dict[str, list[Path]] = field(default_factory=lambda: defaultdict(list))
    """What was skipped or repaired -> where."""

    def warnings(self) -> list[str]:
        lines = []
        for remark, paths in self.remarks.items():
            more = f" and {len(paths) - 3} more" if len(paths) > 3 else ""
            lines.append(f"{len(paths)} {remark}: {', '.join(map(str, paths[:3]))}{more}.")
        return lines


def _subfolders(folder: Path) -> list[Path]:
    try:
        with os.scandir(folder) as entries:
            names = sorted(entry.name for entry in entries if entry.is_dir())
    except OSError as error:
        raise UserError(f"{folder} cannot be read: {error.strerror}.") from error
    hidden = (STATE_FOLDER, "__MACOSX")
    return [folder / name for name in names if not name.startswith(".") and name not in hidden]


def _is_job(folder: Path) -> bool:
    started = any(os.path.exists(folder / name) for name in (RESULTS, "out.txt"))
    return started or re.fullmatch("[0-9a-f]{32}", folder.name) is not None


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
    if not jobs and (root / RESULTS).is_file():
        return [root]
    if not jobs and not deeper:
        raise UserError(
            f"{root} holds no DomainBed jobs (folders with a {RESULTS}). Give the folder that was "
            "a sweep's --output_dir."
        )
    for folder in deeper:
        verdict = "not read (add them to --input_dir)" if jobs else "read"
        sweeps.remarks[f"sweep(s) one level deeper {verdict}"].append(folder)
    return jobs or [job for inside in deeper.values() for job in inside]


def read_sweeps(roots: Sequence[Path], include_unfinished: bool = False) -> Sweeps:
    sweeps = Sweeps()
    by_real_path = {job.resolve(): job for root in roots for job in _job_folders(root, sweeps)}
    if len(by_real_path) > MAX_RUNS:
        raise UserError(
            f"These folders hold {len(by_real_path):,} jobs; the limit is {MAX_RUNS:,}."
        )
    for folder in progress_bar(by_real_path.values(), "Reading", leave=False):
        try:
            run = read_run(folder)
        except FileNotFoundError:
            run = Run(folder, finished=False)
        except OSError as error:
            sweeps.remarks[f"unreadable run(s) skipped ({error.strerror})"].append(folder)
            continue
        for remark in _sort_in(run, sweeps, include_unfinished):
            sweeps.remarks[remark].append(folder)
    return sweeps


def _sort_in(run: Run, sweeps: Sweeps, include_unfinished: bool) -> list[str]:
    remarks = []
    if run.bad_lines:
        remarks.append("run(s) with half-written, overlong or invalid lines, which were skipped")
    if run.restarted:
        remarks.append("restarted run(s), of which the last attempt stands")
    if not run.last:
        remarks.append("unfinished run(s) with no record yet")
    elif not run.args["test_envs"] or not all(0 <= e < run.n_envs for e in run.args["test_envs"]):
        remarks.append("run(s) that hold out no domain skipped")
    elif run.finished:
        sweeps.runs.append(run)
    elif include_unfinished:
        sweeps.runs.append(run)
        remarks.append("unfinished run(s) included")
    else:
        sweeps.unfinished.append(run)
        remarks.append(f"unfinished run(s) left out{INCLUDE_HINT}")
    return remarks
