"""The backbones that finished sweeps offer, and where their data is."""

from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from dare_domainbed import plugins
from dare_domainbed.data import image_folders
from dare_domainbed.heads import registry
from dare_domainbed.host import declarations
from dare_domainbed.store import launches
from dare_domainbed.store.launches import Launch
from dare_domainbed.store.records import CHECKPOINT, Record
from dare_domainbed.store.results import JobResult
from dare_domainbed.store.sweeps import Sweeps

# It records a digest of its code as a user's algorithm does, but needs no plugin.
_OUR_ALGORITHM = "LP-FT"


def has_users_algorithm(record: Record) -> bool:
    """Say whether a job, or the backbone of a head, was trained by an algorithm from a plugin."""
    if not record.inputs.code or record.inputs.code_is_the_checkouts:
        return False
    algorithm = record.job.parent.partition("+")[0]
    return algorithm.removesuffix("-avg") != _OUR_ALGORITHM


def _launches_behind(results: Sequence[JobResult]) -> list[tuple[Path, Launch]]:
    """Give the launches that ran these jobs, each with its sweep, and a sweep's newest last.

    For a job that none lists, give all of its sweep's.
    """
    by_folder = launches.of_results(results)
    unlisted = {result.folder.parent for result in results if result.folder not in by_folder}
    wanted = {result.folder for result in results}
    found = {}
    for folder, launch in by_folder.items():
        if folder in wanted or folder.parent in unlisted:
            found[id(launch)] = (folder.parent, launch)
    return list(found.values())


def _declare_plugins(results: Sequence[JobResult]) -> None:
    """Declare the plugins that these jobs ran: the sweep's copy of them, where it has one."""
    modules: list[str] = []
    folders: list[str] = []
    for sweep, launch in _launches_behind(results):
        if launch.code_copy and (sweep / launch.code_copy).is_dir():
            modules += launch.plugins
            folders = [*launch.plugin_folders, *folders]
            folders += [str((sweep / name).absolute()) for name in reversed(launch.copy_folders)]
        else:
            plugins.declare(launch.plugins, launch.plugin_folders)
    if modules:
        with registry.heads_kept():  # A head that is asked for now is of today's code.
            plugins.declare_in_place_of_loaded(modules, folders)


def declare_recorded_folders(results: Sequence[JobResult]) -> None:
    """Declare, for the running call, the own datasets and the plugins that these jobs had.

    A dataset that the user has declared keeps its folder, since it may have moved.
    """
    folders = {}
    for _, launch in _launches_behind(results):
        for name, folder in launch.folders.items():
            folders[name] = Path(folder)
    for result in results:
        if result.last.inputs.folder:
            folders[result.job.dataset] = Path(result.last.inputs.folder)
    for name in image_folders.declared():
        folders.pop(name, None)
    image_folders.declare(folders)
    # A plugin is the user's code, so it runs only where a job's algorithm needs it.
    _declare_plugins([result for result in results if has_users_algorithm(result.last)])


def data_dir_of(result: JobResult, given: Path | None) -> Path | None:
    """Give the `--data_dir` for a job's dataset. One of the user's own has none."""
    folder = given or result.last.data_dir
    if not folder or result.job.dataset in declarations.own_datasets():
        return None
    return Path(folder).absolute()


def trained_by(algorithms: Collection[str], results: Iterable[JobResult]) -> list[JobResult]:
    """Keep the training jobs of these algorithms."""
    trained = (result for result in results if not result.last.source)
    return [result for result in trained if result.job.algorithm in algorithms]


def is_of_a_file(result: JobResult) -> bool:
    """Say whether this is a head on a features file, which has no network."""
    return bool(result.last.source and result.last.source.weights == "none")


def with_checkpoints(results: Iterable[JobResult], sweeps: Sweeps) -> list[JobResult]:
    """Keep the jobs that have a checkpoint, and note the others among the sweeps' remarks."""
    kept = []
    for result in results:
        if not result.has_the_checkpoint:
            remark = f"job(s) left out whose {CHECKPOINT} a later job in their folder overwrote"
            sweeps.remarks[remark].append(result.folder)
        elif not (result.folder / CHECKPOINT).is_file():
            remark = f"{result.job.algorithm} job(s) with no {CHECKPOINT} left out"
            sweeps.remarks[remark].append(result.folder)
        else:
            kept.append(result)
    return kept
