"""The backbones that finished sweeps offer, and where their data is."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from dare_domainbed import image_folders
from dare_domainbed.host import declarations
from dare_domainbed.host.checkpoints import CHECKPOINT
from dare_domainbed.report import provenance
from dare_domainbed.report.records import Run
from dare_domainbed.report.sweeps import INCLUDE_HINT, Sweeps


def declare_recorded_folders(runs: Sequence[Run]) -> None:
    """Know the own datasets that these runs were launched with, unless they are declared anew."""
    declared = image_folders.declared()
    launches = {id(launch): launch for launch in provenance.of_runs(runs, []).values()}
    recorded = {name: Path(path) for one in launches.values() for name, path in one.folders.items()}
    image_folders.declare({name: path for name, path in recorded.items() if name not in declared})


def data_dir_of(run: Run, given: Path | None) -> Path | None:
    dataset, recorded = run.args["dataset"], run.args.get("data_dir")
    if dataset in declarations.own_datasets():
        return None
    return given.absolute() if given else Path(recorded).absolute() if recorded else None


def is_erm(run: Run) -> bool:
    return run.args["algorithm"] == "ERM" and "source" not in run.last


def with_checkpoints(runs: Iterable[Run], sweeps: Sweeps) -> list[Run]:
    """Keep the runs that have a checkpoint, and note the others among the sweeps' remarks."""
    kept = []
    for run in runs:
        if (run.folder / CHECKPOINT).is_file():
            kept.append(run)
        else:
            sweeps.remarks[f"ERM job(s) with no {CHECKPOINT} left out"].append(run.folder)
    return kept


def warnings_of(sweeps: Sweeps) -> list[str]:
    """Give the remarks on reading the sweeps, less the advice that only `collect` can follow."""
    return [line.replace(INCLUDE_HINT, "") for line in sweeps.warnings()]
