"""The backbones that finished sweeps offer, and where their data is."""

from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from dare_domainbed.data import image_folders
from dare_domainbed.host import declarations
from dare_domainbed.store import launches
from dare_domainbed.store.records import CHECKPOINT
from dare_domainbed.store.results import JobResult
from dare_domainbed.store.sweeps import Sweeps


def declare_recorded_datasets(results: Sequence[JobResult]) -> None:
    """Declare, for the running call, the folders of the user's own datasets that these jobs had.

    A dataset that the user has declared keeps its folder, since it may have moved.
    """
    by_folder = launches.of_results(results)
    wanted = {result.folder for result in results}
    # For a job that no launch lists, all of its sweep's count. The newest come last.
    unlisted = {folder.parent for folder in wanted if folder not in by_folder}
    folders = {}
    for job, launch in by_folder.items():
        if job in wanted or job.parent in unlisted:
            for name, folder in launch.folders.items():
                folders[name] = Path(folder)
    for result in results:
        if result.last.inputs.folder:
            folders[result.job.dataset] = Path(result.last.inputs.folder)
    for name in image_folders.declared():
        folders.pop(name, None)
    image_folders.declare(folders)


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
