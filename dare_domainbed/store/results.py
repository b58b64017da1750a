"""The jobs in one results.jsonl, whatever crashes, restarts, other jobs and editors did to it."""

import codecs
import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from dare_domainbed.store.job import Job
from dare_domainbed.store.parsing import NoRecord, Parser
from dare_domainbed.store.records import DONE, RESULTS, Record

MAX_RECORD_BYTES = 1 << 20
_STOCK_LAST_STEP = 5000
DefaultSteps = Callable[[str], int | None]


@dataclass
class JobResult:
    """What a job left in its folder: the records of its last attempt, by step."""

    folder: Path
    records: list[Record]
    finished: bool = True
    restarted: bool = False
    shares_folder: bool = False
    has_the_checkpoint: bool = True
    """False if a later job in its folder has overwritten model.pkl."""

    @property
    def last(self) -> Record:
        return self.records[-1]

    @property
    def job(self) -> Job:
        return self.records[-1].job

    def reaches(self, step: int | None) -> bool:
        # A head has one record, which stands at whichever step its backbone ended.
        return step is None or self.last.step >= step or self.last.source is not None

    def backbone_step(self, recorded_at: int) -> int:
        source = self.last.source
        return source.step if source and source.step is not None else recorded_at

    def ends_between_checkpoints(self) -> bool:
        """Only a job's last step is recorded off the grid, so such a job was not cut short."""
        steps = [record.step for record in self.records[-3:]]
        return len(steps) > 2 and steps[2] - steps[1] < steps[1] - steps[0]

    def has_diverged(self) -> bool:
        if self.last.source:
            return self.last.source.diverged
        spoiled = [record for record in self.records if record.loss_diverged]
        # Weights that are NaN always name one class. If these went on learning, they were sound.
        stuck = all(record.accuracies == spoiled[0].accuracies for record in spoiled)
        return stuck and bool(spoiled) and self.last.accuracies == spoiled[0].accuracies


@dataclass
class FolderResults:
    """A folder's jobs, the one that wrote last first; and what was wrong with other lines."""

    jobs: list[JobResult] = field(default_factory=list)
    faults: set[str] = field(default_factory=set)


def _lines(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        while line := file.readline(MAX_RECORD_BYTES):
            if len(line) == MAX_RECORD_BYTES:
                while line and not line.endswith(b"\n"):
                    line = file.readline(MAX_RECORD_BYTES)
                yield b"too long"
            elif line.startswith(b"{") and b"\r" not in line:  # Nearly every line, and quick.
                yield line
            else:
                yield from filter(bytes.strip, line.removeprefix(codecs.BOM_UTF8).splitlines())


def _records(path: Path, faults: set[str]) -> Iterator[Record]:
    parser = Parser()
    for line in _lines(path):
        try:
            yield parser.parse(line)
        except NoRecord as fault:
            faults.add(str(fault))
            # A restart appends its first record to the half-written line that the kill left.
            with suppress(NoRecord):
                yield parser.parse(line[line.rfind(b'{"args"') :])


def cut_short(
    results: Iterable[JobResult], default_steps: DefaultSteps = lambda dataset: None
) -> Iterator[JobResult]:
    """Give those jobs with no --steps that stopped early, going by the others.

    Such a job does not record its length, and its checkout may have had another than this one.
    """
    unstated = [one for one in results if not one.job.steps and not one.last.source]
    ends: dict[str, set[int]] = defaultdict(set)
    in_folder: dict[Path, int] = defaultdict(int)
    for result in unstated:
        ends[result.job.dataset].add(result.last.step)
        if result.shares_folder:
            in_folder[result.folder] = max(in_folder[result.folder], result.last.step)
    for result in unstated:
        others = ends[result.job.dataset]
        goal = result.job.last_step(default_steps(result.job.dataset))
        if goal not in others and result.shares_folder:
            # A fork may train one dataset for longer than another.
            goal = max(*others, min(in_folder[result.folder], _STOCK_LAST_STEP))
        elif goal not in others:
            continue
        if not result.reaches(goal) and not result.ends_between_checkpoints():
            yield result


def _result_of(job: Job, folder: Path, alike: list[JobResult]) -> JobResult:
    """Find it among those of its slot, or add it. Only then need a job's name be hashed."""
    for result in alike:
        if result.job.name == job.name and repr(result.job.flags) == repr(job.flags):
            return result
    alike.append(JobResult(folder, []))
    return alike[-1]


def read_folder(folder: Path) -> FolderResults:
    """Tell the jobs apart by their arguments. With no results.jsonl, there are none."""
    found, job = FolderResults(), None
    by_slot: dict[object, list[JobResult]] = defaultdict(list)
    by_id: dict[int, JobResult] = {}  # In the order in which they last wrote.
    furthest: dict[int, int] = {}  # Of the attempts that were given up.
    with suppress(FileNotFoundError, NotADirectoryError):
        for record in _records(folder / RESULTS, found.faults):
            if record.job is not job:
                job = record.job
                result = _result_of(job, folder, by_slot[job.slot])
                by_id[id(result)] = by_id.pop(id(result), result)
            while result.records and result.records[-1].step >= record.step:
                furthest[id(result)] = max(furthest.get(id(result), 0), result.records.pop().step)
                result.restarted = True
            result.records.append(record)
    results = list(by_id.values())
    done = bool(results) and os.path.isfile(os.path.join(folder, DONE))
    for result in results:
        # `done` may be an earlier attempt's, or another job's.
        is_furthest = result.last.step >= furthest.get(id(result), 0)
        result.finished = done and is_furthest and result.reaches(result.job.last_step(None))
        result.shares_folder = len(results) > 1
    for result in cut_short(results) if len(results) > 1 else ():
        result.finished = False
    for result in reversed(results):
        result.has_the_checkpoint = not any(later.finished for later in found.jobs)
        found.jobs.append(result)
    return found


def read_finished(folder: Path) -> JobResult | None:
    """Give the job that finished last, and so the one whose checkpoint the folder holds."""
    return next((result for result in read_folder(folder).jobs if result.finished), None)


def jobs_in(sweep: Path, skipped: Collection[str] = ()) -> Iterator[JobResult]:
    """Give the finished jobs in a sweep that may not exist yet."""
    for name in sorted(os.listdir(sweep)) if sweep.is_dir() else ():
        if name not in skipped and os.path.isfile(sweep / name / DONE):
            yield from (result for result in read_folder(sweep / name).jobs if result.finished)


def one_draw_each(results: Iterable[JobResult]) -> set[int]:
    """Give the numbers of backbones under which each of these heads had one to itself."""
    counts = {
        (one.last.source.backbone_draws, one.job.hparams_seed) for one in results if one.last.source
    }
    shared = {count for count, draw in counts if draw >= (count or 0)}
    return {count for count, _ in counts if count and count not in shared}
