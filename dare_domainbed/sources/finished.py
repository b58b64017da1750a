"""The backbones that finished sweeps offer, and where their data is."""

from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from dare_domainbed import plugins
from dare_domainbed.data import image_folders
from dare_domainbed.host import declarations
from dare_domainbed.store import launches
from dare_domainbed.store.records import CHECKPOINT
from dare_domainbed.store.results import JobResult
from dare_domainbed.store.sweeps import Sweeps


def declare_recorded_folders(results: Sequence[JobResult]) -> None:
    """Know the own datasets and the plugins that these jobs were launched with."""
    declared = image_folders.declared()
    facts = {id(launch): launch for launch in launches.of_results(results).values()}
    recorded = {name: Path(path) for one in facts.values() for name, path in one.folders.items()}
    recorded.update(
        {r.job.dataset: Path(r.last.inputs.folder) for r in results if r.last.inputs.folder}
    )
    # A plugin is the user's code, so it runs only where a job's algorithm needs it.
    added = {one.job.algorithm.partition("+")[0] for one in results if one.last.inputs.code}
    if added - {"LP-FT", "LP-FT-avg"}:
        for launch in facts.values():
            plugins.declare(launch.plugins, launch.plugin_folders)
    image_folders.declare({name: path for name, path in recorded.items() if name not in declared})


def data_dir_of(result: JobResult, given: Path | None) -> Path | None:
    where = given or result.last.data_dir
    is_own = result.job.dataset in declarations.own_datasets()
    return Path(where).absolute() if where and not is_own else None


def trained_by(algorithms: Collection[str], results: Iterable[JobResult]) -> list[JobResult]:
    return [one for one in results if one.job.algorithm in algorithms and not one.last.source]


def is_of_a_file(result: JobResult) -> bool:
    return bool(result.last.source and result.last.source.weights == "none")


def with_checkpoints(results: Iterable[JobResult], sweeps: Sweeps) -> list[JobResult]:
    """Keep the jobs that have a checkpoint, and note the others among the sweeps' remarks."""
    kept = []
    for result in results:
        if not result.has_the_checkpoint:
            remark = f"job(s) left out whose {CHECKPOINT} a later job in their folder overwrote"
            sweeps.remarks[remark].append(result.folder)
        elif (result.folder / CHECKPOINT).is_file():
            kept.append(result)
        else:
            sweeps.remarks[f"{result.job.algorithm} job(s) with no {CHECKPOINT} left out"].append(
                result.folder
            )
    return kept
