"""Finding a sweep's results and live jobs that are of other code than today's."""

import os
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

from dare_domainbed.cluster.ledger import Ledger
from dare_domainbed.cluster.saves import SAVES, saved_steps
from dare_domainbed.cluster.status import ALIVE, Survey, survey
from dare_domainbed.host import code_names, own_algorithms
from dare_domainbed.store.launches import Launch, LaunchedCode, of_sweep, revisions_in
from dare_domainbed.store.results import JobResult, jobs_in, read_folder
from dare_domainbed.store.sweeps import CHEATING_FOLDER
from dare_domainbed.sweep.variants import CHEATING_ROW


@dataclass(frozen=True)
class StaleJob:
    """A job that is finished, alive or saved, and whose code or spec has been edited since."""

    folder: Path
    row: str
    algorithm: str
    digest: str
    result: JobResult | None
    """Its records, if it has any yet."""
    change_of_spec: str = ""
    """What the spec now says otherwise, in words. It is empty if the code has changed."""


def _row_in(label: str) -> str:
    """Give the row that a run's label names."""
    return label.partition("algorithm=")[2].partition(" ")[0]


class SweepContents:
    """What a sweep holds. Each part is read once, when it is first needed."""

    def __init__(self, sweep: Path, known_heads: Collection[str] = ()) -> None:
        """`known_heads` are the names of folders that hold no training job."""
        self.ledger = Ledger(sweep)
        self.sweep = self.ledger.sweep
        self.known_heads = known_heads
        self.is_current = cache(self._is_current)

    @cached_property
    def training_jobs(self) -> list[JobResult]:
        """The unfinished ones too, and the cheating ones."""
        found = []
        for parent in (self.sweep, self.sweep / CHEATING_FOLDER):
            names = os.listdir(parent) if parent.is_dir() else []
            for name in sorted(names):
                if name in self.known_heads:
                    continue
                with suppress(OSError):
                    jobs = read_folder(parent / name).jobs
                    found += [result for result in jobs if not result.last.source]
        return found

    @cached_property
    def heads(self) -> list[JobResult]:
        return [result for result in jobs_in(self.sweep) if result.last.source]

    @cached_property
    def runs(self) -> Survey:
        return survey(self.ledger, self.ledger.plan())

    @cached_property
    def launches(self) -> dict[Path, Launch]:
        """The launch that last started the job in each folder."""
        return of_sweep(self.sweep)

    @cached_property
    def run_of_folder(self) -> dict[Path, tuple[str, str]]:
        """The name and the row of the run that writes each folder first."""
        found = {}
        for name, planned in self.ledger.plan().items():
            if planned.markers:
                found[(self.sweep / planned.markers[0]).parent] = (name, _row_in(planned.label))
        return found

    def state_of(self, folder: Path) -> str:
        name, _ = self.run_of_folder.get(folder, ("", ""))
        return self.runs.runs[name].state if name in self.runs.runs else "stopped"

    def _is_current(self, name: str, digest: str) -> bool:
        """Say whether results with this digest count as those of today's code."""
        code = code_names.digests_of(name)
        return not digest or not code or bool(code_names.match(self.sweep, name, code, digest))

    def row_of(self, result: JobResult) -> str:
        is_cheating = result.folder.parent != self.sweep
        return CHEATING_ROW if is_cheating else result.job.algorithm

    def _digest_of(self, result: JobResult) -> str:
        """Give the digest that a job recorded, or else the one that its launch noted, if any."""
        launch = self.launches.get(result.folder)
        noted = launch.code.get(result.job.algorithm) if launch else None
        if result.last.inputs.code or not noted:
            return result.last.inputs.code
        return noted.digest

    def _copied_code(self, folder: Path) -> LaunchedCode | None:
        """Give the stored code that the job in a folder runs, whatever has been edited since."""
        launch = self.launches.get(folder)
        _, row = self.run_of_folder.get(folder, ("", ""))
        code = launch.code.get(row) if launch and launch.code_copy else None
        return code if code and own_algorithms.added(code.name) else None

    def _stale_with_records(self, algorithms: Collection[str]) -> Iterator[StaleJob]:
        for result in self.training_jobs:
            name = result.job.parent
            if name not in algorithms:
                continue
            digest = self._digest_of(result)
            if self.is_current(name, digest):
                continue
            # A job that has stopped with no save starts again in any case.
            has_work = result.finished or saved_steps(result.folder / SAVES)
            if has_work or (
                not self._copied_code(result.folder) and self.state_of(result.folder) == "running"
            ):
                yield StaleJob(result.folder, self.row_of(result), name, digest, result)

    def _stale_and_alive(self, algorithms: Collection[str]) -> Iterator[StaleJob]:
        for folder, (_, row) in self.run_of_folder.items():
            code = self._copied_code(folder)
            if not code or code.name not in algorithms or self.is_current(code.name, code.digest):
                continue
            if self.state_of(folder) in (*ALIVE, "unknown"):
                yield StaleJob(folder, row, code.name, code.digest, result=None)

    def stale_jobs(self, algorithms: Collection[str]) -> list[StaleJob]:
        """Give the stale jobs of these algorithms and of their variants, asked for or not."""
        if not algorithms:
            return []
        by_folder = {job.folder: job for job in self._stale_with_records(algorithms)}
        finished = {result.folder for result in self.training_jobs if result.finished}
        for job in self._stale_and_alive(algorithms):
            if job.folder not in finished:
                by_folder.setdefault(job.folder, job)
        return list(by_folder.values())

    def edited_revision(self, head: str) -> str:
        """Give the revision of a head that was last asked for, if that is not of today's code."""
        asked_for = revisions_in(self.sweep).get(head, "")
        is_current = not asked_for or code_names.is_current_revision(self.sweep, head, asked_for)
        return "" if is_current else asked_for

    def heads_of_revision(self, head: str, revision: str) -> list[JobResult]:
        """Give the stored heads that one revision has fitted."""
        found = []
        for result in self.heads:
            source = result.last.source
            if source and (source.head, source.revision) == (head, revision):
                found.append(result)
        return found


def counted(rows: Counter[str]) -> str:
    """Name each row with its number of jobs."""
    return ", ".join(f"{row} ({count:,} job(s))" for row, count in rows.items())


def heads_on(contents: SweepContents, backbones: Collection[Path]) -> list[JobResult]:
    """Give the stored heads that stand on the jobs in these folders, also in a moved sweep."""
    names = {folder.name for folder in backbones}
    if not names:
        return []
    found = []
    for result in contents.heads:
        source = result.last.source
        if source and source.fine_tuned and Path(source.checkpoint).parent.name in names:
            found.append(result)
    return found


def describe(contents: SweepContents, stale: Sequence[StaleJob]) -> str:
    """Say what has changed, and which rows are stale by that."""
    by_change = defaultdict(list)
    for job in stale:
        by_change[job.change_of_spec or f"The code of {job.algorithm} has changed"].append(job)
    sentences = []
    for change, jobs in by_change.items():
        rows = Counter(sorted(job.row for job in jobs))
        heads = heads_on(contents, [job.folder for job in jobs])
        rows.update(sorted(head.job.algorithm for head in heads))
        sentences.append(f"{change}, so these rows are stale: {counted(rows)}.")
    return " ".join(sentences)


def refusal(contents: SweepContents, stale: Sequence[StaleJob]) -> str:
    """Word the refusal of a launch beside stale jobs. It ends with the flags that answer it."""
    edited = dict.fromkeys(job.algorithm for job in stale if not job.change_of_spec)
    respecified = dict.fromkeys(
        job.row for job in stale if job.change_of_spec and job.algorithm not in edited
    )
    sentences = [describe(contents, stale)]
    if edited:
        sentences.append(f"If the edit changed no result, add --keep {' '.join(edited)}.")
    if respecified:
        sentences.append(
            "To go on with those results, undo that change of the spec. To have both, choose a "
            "new output_dir, or a new name for a variant."
        )
    sentences.append("To set the old results aside and train again, add:")
    return f"{' '.join(sentences)}\n--redo {' '.join([*edited, *respecified])}"
