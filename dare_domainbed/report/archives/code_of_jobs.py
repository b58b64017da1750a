"""Which stored copies of the user's code a job's result came from.

A launch copies its plugins for all of its jobs, though ERM's and our heads' use none of them.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from dare_domainbed.experiments.backbones import Backbones
from dare_domainbed.host import declarations
from dare_domainbed.store.launches import Launch
from dare_domainbed.store.records import Record, has_users_algorithm
from dare_domainbed.store.results import JobResult


class CopyPlace(NamedTuple):
    """A launch's copy of the plugins."""

    sweep: Path
    place: str
    """Its path from the sweep."""


class CodeOfJobs:
    """Finds the copies behind some results, whose launches are given by their folders."""

    def __init__(self, results: Sequence[JobResult], launches: Mapping[Path, Launch]) -> None:
        self._backbones = Backbones(results)
        self._launches = launches
        self._folders = {result.folder for result in results}
        self._of_the_checkout = set(declarations.builtin_algorithms())

    def _copy_of(self, folder: Path) -> CopyPlace | None:
        """Give the copy that was launched with the job in a folder, if that job is among these."""
        launch = self._launches.get(folder)
        if folder not in self._folders or not launch or not launch.code_copy:
            return None
        return CopyPlace(folder.parent, launch.code_copy)

    def _copy_of_algorithm(self, result: JobResult) -> CopyPlace | None:
        """Give the copy that trained a network. `fit-heads` has none, so its backbone's counts."""
        source = result.last.source
        if not source:
            return self._copy_of(result.folder)
        backbone = self._backbones.of(result)
        if backbone:
            folder = backbone.folder
        else:  # The head may stand on a mean of steps.
            folder = result.folder.parent / Path(source.checkpoint).parent.name
        return self._copy_of(folder) or self._copy_of(result.folder)

    def _is_trained_by_a_plugin(self, record: Record) -> bool:
        if record.inputs.code or record.source or record.is_stock_head:
            return has_users_algorithm(record)
        return record.job.parent not in self._of_the_checkout

    def _has_plugins_head_or_network(self, result: JobResult) -> bool:
        """Say whether a head is the user's, or stands on a network that a plugin defines."""
        record = result.last
        if record.fit.revision or (record.source and record.source.revision):
            return True
        launch = self._launches.get(result.folder)
        module, colon, _ = str(result.job.overrides.get("timm_backbone", "")).partition(":")
        return bool(colon and launch and module in launch.plugins)

    def copies_of(self, result: JobResult) -> set[CopyPlace]:
        """Give the copies that hold a result's algorithm, head or network."""
        found = []
        if self._is_trained_by_a_plugin(result.last):
            found.append(self._copy_of_algorithm(result))
        if self._has_plugins_head_or_network(result):
            found.append(self._copy_of(result.folder))
        return {copy for copy in found if copy}

    def is_missing(self, result: JobResult) -> bool:
        """Say whether a result has an algorithm or a head of the user's that no copy holds."""
        record = result.last
        if record.inputs.code_is_the_checkouts:
            return True
        if has_users_algorithm(record) and not self._copy_of_algorithm(result):
            return True
        launch = self._launches.get(result.folder)
        is_users_head = record.source and record.source.revision and launch and launch.plugins
        return bool(is_users_head) and not self._copy_of(result.folder)
