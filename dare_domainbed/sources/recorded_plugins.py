"""The plugins that a finished job ran. Each launch has its own, and a job gets its launch's."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from dare_domainbed import plugins
from dare_domainbed.heads import registry
from dare_domainbed.store import launches
from dare_domainbed.store.launches import Launch
from dare_domainbed.store.records import Record, has_users_algorithm
from dare_domainbed.store.results import JobResult


class RecordedPlugins:
    """Runs jobs' plugins: the sweep's copy of them, where it has one. It reads each sweep once."""

    def __init__(self) -> None:
        self._of_sweep = cache(launches.of_sweep)

    def _launches_behind(self, folders: Sequence[Path]) -> list[tuple[Path, Launch]]:
        """Give the launch of the first of these jobs that had plugins, with its sweep.

        Failing that, give every launch of a sweep that does not list its job, the newest last.
        """
        of_unlisted = {}
        for folder in folders:
            listed = self._of_sweep(folder.parent)
            if folder not in listed:
                for launch in listed.values():
                    of_unlisted[id(launch)] = (folder.parent, launch)
            elif listed[folder].plugins:
                return [(folder.parent, listed[folder])]
        return list(of_unlisted.values())

    def load(self, record: Record, folders: Sequence[Path]) -> None:
        """Run a job's plugins for the rest of the running call. It ran in one of these `folders`.

        A plugin is the user's code, so it runs only where the job's algorithm needs it.
        """
        if not has_users_algorithm(record):
            return
        copied: list[str] = []
        places: list[str] = []
        with registry.heads_kept():  # A head that is asked for now is of today's code.
            for sweep, launch in self._launches_behind(folders):
                if launch.code_copy and (sweep / launch.code_copy).is_dir():
                    copied += launch.plugins
                    places = [*launch.plugin_folders, *places]
                    for name in reversed(launch.copy_folders):
                        places.append(str((sweep / name).absolute()))
                else:
                    plugins.declare(launch.plugins, launch.plugin_folders)
            if copied:
                plugins.declare_in_place_of_loaded(copied, places)
            plugins.load()

    @contextmanager
    def loaded_for(self, result: JobResult | None) -> Iterator[None]:
        """Run a training job's plugins, if it needs any, and forget them after the block."""
        if result is None or not has_users_algorithm(result.last):
            yield
            return
        with plugins.declarations_undone():
            self.load(result.last, [result.folder])
            yield
