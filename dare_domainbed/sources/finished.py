"""The backbones that finished sweeps offer, and where their data is."""

from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from dare_domainbed import plugins
from dare_domainbed.data import image_folders
from dare_domainbed.host import declarations
from dare_domainbed.store import launches
from dare_domainbed.store.launches import Launch
from dare_domainbed.store.records import CHECKPOINT, Record
from dare_domainbed.store.results import JobResult
from dare_domainbed.store.sweeps import Sweeps

# These record a digest of their code as a user's algorithm does, but need no plugin.
_OUR_ALGORITHMS = ("LP-FT", "LP-FT-avg")


def has_users_algorithm(record: Record) -> bool:
    """Say whether a job, or the backbone of a head, was trained by an algorithm from a plugin."""
    algorithm = record.job.algorithm.partition("+")[0]
    return bool(record.inputs.code) and algorithm not in _OUR_ALGORITHMS


def _launches_behind(results: Sequence[JobResult]) -> list[Launch]:
    """Give the launches that ran these jobs. For a job that none lists, give all of its sweep's."""
    by_folder = launches.of_results(results)
    unlisted = {result.folder.parent for result in results if result.folder not in by_folder}
    wanted = {result.folder for result in results}
    found = {}
    for folder, launch in by_folder.items():
        if folder in wanted or folder.parent in unlisted:
            found[id(launch)] = launch
    return list(found.values())


def declare_recorded_folders(results: Sequence[JobResult]) -> None:
    """Declare, for the running call, the own datasets and the plugins that these jobs had.

    A dataset that the user has declared keeps its folder, since it may have moved.
    """
    their_launches = _launches_behind(results)
    folders = {}
    for launch in their_launches:
        for name, folder in launch.folders.items():
            folders[name] = Path(folder)
    for result in results:
        if result.last.inputs.folder:
            folders[result.job.dataset] = Path(result.last.inputs.folder)
    for name in image_folders.declared():
        folders.pop(name, None)
    image_folders.declare(folders)
    # A plugin is the user's code, so it runs only where a job's algorithm needs it.
    if any(has_users_algorithm(result.last) for result in results):
        for launch in their_launches:
            plugins.declare(launch.plugins, launch.plugin_folders)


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
