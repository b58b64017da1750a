"""What `--input_dir` names, sorted into rows: the folders of sweeps, and archives of them."""

import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import NamedTuple

from dare_domainbed.arguments import as_list
from dare_domainbed.errors import UserError
from dare_domainbed.evaluation.predictions import Predictions
from dare_domainbed.files import file_digest
from dare_domainbed.host import declarations
from dare_domainbed.notices import warnings_kept
from dare_domainbed.report.archives.manifest import DatasetFacts
from dare_domainbed.report.archives.zip_files import Unpacked, is_archive, unpack
from dare_domainbed.report.boards.board import Scored, SplitKey
from dare_domainbed.report.boards.domains import DomainNames
from dare_domainbed.report.boards.rows import Entry, entries_of
from dare_domainbed.report.boards.warnings import is_older_than_its_backbone
from dare_domainbed.report.destination import Place
from dare_domainbed.report.predictions.stored import PredictionReader
from dare_domainbed.sources.data_folders import data_folders
from dare_domainbed.store import launches
from dare_domainbed.store.results import JobResult
from dare_domainbed.store.sweeps import Sweeps, read_sweeps

_NO_PREDICTIONS = "an archive holds no predictions"


class SortedJobs(NamedTuple):
    """The jobs of some sweeps, in the rows of their tables."""

    sweeps: Sweeps
    entries: list[Entry]
    names: DomainNames
    data_folders: dict[int, str]
    """By a job's `id`, a name for its data wherever a dataset has had several folders."""


def input_places(input_dir: Place | Iterable[Place]) -> list[Path]:
    """Give the places that a function's `input_dir` names. There must be one."""
    places = [Path(place).expanduser() for place in as_list(input_dir)]
    if not places:
        raise UserError("input_dir names no folder.")
    return places


class Inputs:
    """Some sweeps' folders. For those of `archives`, a manifest answers in place of the machine."""

    def __init__(self, roots: Sequence[Path], archives: Sequence[Unpacked] = ()) -> None:
        self.roots = roots
        self.archives = archives
        self._reader = PredictionReader(roots)
        self._digest_of = cache(file_digest)
        self._datasets: dict[str, DatasetFacts] = {}
        self._data_folders: dict[Path, str] = {}
        self._outdated_heads: set[Path] = set()
        for archive in archives:
            self._datasets = archive.manifest.datasets | self._datasets
            for job, name in archive.manifest.data_folders.items():
                self._data_folders[archive.folder / job] = name
            for job in archive.manifest.outdated_heads:
                self._outdated_heads.add(archive.folder / job)

    def _is_archived(self, result: JobResult) -> bool:
        return any(result.folder.is_relative_to(archive.folder) for archive in self.archives)

    def default_steps(self, dataset: str) -> int | None:
        """Give a dataset's usual number of steps, as it was where the jobs ran if that is known."""
        if dataset in self._datasets:
            return self._datasets[dataset].default_steps
        return declarations.default_steps(dataset)

    def declared_domains(self, dataset: str) -> tuple[str, ...] | None:
        """Give a dataset's own names for its domains, likewise."""
        if dataset in self._datasets:
            return self._datasets[dataset].domains
        return declarations.environments(dataset)

    def is_outdated(self, head: JobResult) -> bool:
        """Say whether the checkpoint that a head was fitted on has been replaced since."""
        if self._is_archived(head):
            return head.folder in self._outdated_heads
        return is_older_than_its_backbone(head, self._digest_of)

    def predict(self, wanted: Iterable[Scored]) -> Iterator[tuple[SplitKey, Predictions | str]]:
        """Yield each split's predictions, or why there are none."""
        in_folders = []
        for split in wanted:
            if self._is_archived(split.result):
                yield split.key, _NO_PREDICTIONS
            else:
                in_folders.append(split)
        yield from self._reader.predict(in_folders)

    def sorted_jobs(self, include_unfinished: bool = False) -> SortedJobs:
        """Read every job, and give the rows of every table."""
        sweeps = read_sweeps(self.roots, self.default_steps, include_unfinished)
        results = [*sweeps.results, *sweeps.unfinished]
        folders = data_folders([result for result in results if not self._is_archived(result)])
        if self._data_folders:
            for result in results:
                if result.folder in self._data_folders:
                    folders[id(result)] = self._data_folders[result.folder]
        names = DomainNames(self.declared_domains, launches.of_results(results))
        entries = entries_of(sweeps, folders, names.tables(results))
        return SortedJobs(sweeps, entries, names, folders)

    def shown(self, text: str) -> str:
        """Give a message or a path with each archive's name in place of its temporary folder."""
        for archive in self.archives:
            text = text.replace(str(archive.folder), str(archive.shown_as))
        return text

    @contextmanager
    def warnings_kept(self) -> Iterator[list[str]]:
        """Gather the block's warnings, each once. They and its errors name archives as `shown`."""
        shown: list[str] = []
        try:
            with warnings_kept() as warned:
                try:
                    yield shown
                finally:
                    warned[:] = dict.fromkeys(map(self.shown, warned))
        except UserError as error:
            error.args = (self.shown(str(error)),)
            raise
        shown += warned


@contextmanager
def opened(places: Sequence[Path]) -> Iterator[Inputs]:
    """Give the sweeps in these places. Those of an archive are in a temporary folder meanwhile."""
    roots = []
    archives = {}
    with ExitStack() as stack:
        for place in places:
            if not is_archive(place):
                roots.append(place)
            elif place.resolve() not in archives:
                folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="dare-archive-"))
                archive = unpack(place, Path(folder))
                archives[place.resolve()] = archive
                roots += archive.roots
        yield Inputs(roots, list(archives.values()))
