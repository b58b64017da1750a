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
_STOCK_LAST_STEP = 5000  # That of most datasets in upstream DomainBed.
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
        """Say whether the records go as far as `step`. None is reached by any."""
        # A head has one record, which stands at whichever step its backbone ended.
        return step is None or self.last.step >= step or self.last.source is not None

    def backbone_step(self, recorded_at: int) -> int:
        """Give the step of the network behind the record that stands at `recorded_at`."""
        source = self.last.source
        if source and source.step is not None:
            return source.step
        return recorded_at

    def ends_between_checkpoints(self) -> bool:
        """Say whether the last record is off the grid of checkpoints, as only a last step's is."""
        if len(self.records) < 3:
            return False
        first, second, third = self.records[-3:]
        return third.step - second.step < second.step - first.step

    def has_diverged(self) -> bool:
        """Say whether the job's network, or a head's backbone, was spoiled by training."""
        if self.last.source:
            return self.last.source.diverged
        spoiled = [record for record in self.records if record.loss_diverged]
        if not spoiled:
            return False
        # Weights that are NaN always name one class. If these went on learning, they were sound.
        return all(record.accuracies == self.last.accuracies for record in spoiled)


@dataclass
class FolderResults:
    """A folder's jobs, the one that wrote last first; and what was wrong with other lines."""

    jobs: list[JobResult] = field(default_factory=list)
    faults: set[str] = field(default_factory=set)


def lines_of(path: Path) -> Iterator[bytes]:
    """Give the lines that are not blank, whatever their ends. One that is too long is no JSON."""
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
    """Give the records of a file, and add to `faults` what was wrong with other lines."""
    parser = Parser()
    for line in lines_of(path):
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
    unstated = [result for result in results if not result.job.steps and not result.last.source]
    ends_by_dataset: dict[str, set[int]] = defaultdict(set)
    furthest_in_folder: dict[Path, int] = defaultdict(int)
    for result in unstated:
        ends_by_dataset[result.job.dataset].add(result.last.step)
        if result.shares_folder:
            furthest = max(furthest_in_folder[result.folder], result.last.step)
            furthest_in_folder[result.folder] = furthest
    for result in unstated:
        ends = ends_by_dataset[result.job.dataset]
        goal = result.job.last_step(default_steps(result.job.dataset))
        if goal not in ends:
            if not result.shares_folder:
                continue
            # A fork may train one dataset for longer than another.
            goal = max(*ends, min(furthest_in_folder[result.folder], _STOCK_LAST_STEP))
        if not result.reaches(goal) and not result.ends_between_checkpoints():
            yield result


@dataclass
class _JobSoFar:
    """What has been read of one job, as its folder's records are read in order."""

    result: JobResult
    last_line: int = 0
    furthest_given_up: int = 0
    """The last step of the longest attempt that a later one has replaced."""

    def add(self, record: Record, line: int) -> None:
        """Add a record. If it goes back in time, it replaces those from its step on."""
        records = self.result.records
        while records and records[-1].step >= record.step:
            self.furthest_given_up = max(self.furthest_given_up, records.pop().step)
            self.result.restarted = True
        records.append(record)
        self.last_line = line

    def has_ended(self) -> bool:
        """Say whether the last attempt got as far as any other, and as its `steps` ask."""
        result = self.result
        is_furthest = result.last.step >= self.furthest_given_up
        return is_furthest and result.reaches(result.job.last_step(None))


def _find_job(job: Job, of_its_slot: list[_JobSoFar]) -> _JobSoFar | None:
    """Find a job among those of its slot. A name is hashed only if the slot has any."""
    for known in of_its_slot:
        other = known.result.job
        if other.name == job.name and repr(other.flags) == repr(job.flags):
            return known
    return None


def _jobs_of(records: Iterable[Record], folder: Path) -> list[_JobSoFar]:
    """Sort a folder's records into jobs. The job that wrote last comes last."""
    jobs = []
    by_slot: dict[object, list[_JobSoFar]] = defaultdict(list)
    current = None
    for line, record in enumerate(records):
        if current is None or record.job is not current.result.job:
            current = _find_job(record.job, by_slot[record.job.slot])
        if current is None:
            current = _JobSoFar(JobResult(folder, []))
            by_slot[record.job.slot].append(current)
            jobs.append(current)
        current.add(record, line)
    return sorted(jobs, key=lambda job: job.last_line)


def read_folder(folder: Path) -> FolderResults:
    """Read a folder's jobs, told apart by their arguments. With no results.jsonl, it has none."""
    found = FolderResults()
    try:
        jobs = _jobs_of(_records(folder / RESULTS, found.faults), folder)
    except (FileNotFoundError, NotADirectoryError):
        return found
    is_done = os.path.isfile(os.path.join(folder, DONE))
    for job in jobs:
        # `done` may be an earlier attempt's, or another job's.
        job.result.finished = is_done and job.has_ended()
        job.result.shares_folder = len(jobs) > 1
    found.jobs = [job.result for job in reversed(jobs)]
    if len(jobs) > 1:
        for result in cut_short(found.jobs):
            result.finished = False
    overwritten = False
    for result in found.jobs:
        result.has_the_checkpoint = not overwritten
        overwritten = overwritten or result.finished
    return found


def read_finished(folder: Path) -> JobResult | None:
    """Give the job that finished last, and so the one whose checkpoint the folder holds."""
    for result in read_folder(folder).jobs:
        if result.finished:
            return result
    return None


def jobs_in(sweep: Path, skipped: Collection[str] = ()) -> Iterator[JobResult]:
    """Give the finished jobs in a sweep that may not exist yet, less the folders `skipped`."""
    if not sweep.is_dir():
        return
    for name in sorted(os.listdir(sweep)):
        if name in skipped or not os.path.isfile(sweep / name / DONE):
            continue
        for result in read_folder(sweep / name).jobs:
            if result.finished:
                yield result


def one_draw_each(results: Iterable[JobResult]) -> set[int]:
    """Give the numbers of backbones under which each of these heads had one to itself."""
    counts = set()
    shared = set()
    for result in results:
        source = result.last.source
        if source and source.backbone_draws:
            counts.add(source.backbone_draws)
            # Only a head that shares a backbone has a draw beyond the backbones' own.
            if result.job.hparams_seed >= source.backbone_draws:
                shared.add(source.backbone_draws)
    return counts - shared
