"""From a job's folder to a model file that needs no DomainBed."""

from dataclasses import dataclass
from pathlib import Path

from dare_domainbed.checks.catalog import require_data
from dare_domainbed.devices import resolve_device
from dare_domainbed.errors import UserError, unknown_name
from dare_domainbed.host import job_data
from dare_domainbed.model.model_file import save_model
from dare_domainbed.model.portable import model_of_source
from dare_domainbed.notices import abridged, warn, warnings_kept
from dare_domainbed.report.boards.board import AVERAGE
from dare_domainbed.report.leaderboard import leaderboard
from dare_domainbed.report.render.document import LongRow
from dare_domainbed.sources import finished
from dare_domainbed.sources.catalog import network_behind
from dare_domainbed.sources.checkpoint import CheckpointSource
from dare_domainbed.sources.network import NetworkSource
from dare_domainbed.store import checkpoint_files, head_folders
from dare_domainbed.store.features import FeatureCache
from dare_domainbed.store.job import env_numbers
from dare_domainbed.store.records import CHECKPOINT
from dare_domainbed.store.results import JobResult, read_finished


def _own_network(
    result: JobResult, data_dir: Path | None, checkpoint: Path | None
) -> CheckpointSource:
    if result.shares_folder:
        warn(
            f"{result.folder} holds several jobs. The last to finish is exported: "
            f"{result.job.as_args()}."
        )
    if (
        not checkpoint
        and (step := checkpoint_files.selected(result.records).step) != result.last.step
    ):
        warn(
            f"This is the job's last step, but training-domain selection reports step {step}. For "
            f"that one, pass its {checkpoint_files.step_file(step)} as --checkpoint."
        )
    return CheckpointSource(result, data_dir, FeatureCache(), path=checkpoint)


def _classes_now(source: NetworkSource, result: JobResult) -> list[str]:
    """For a job that recorded no names. The folder's hold only if its labels are the same."""
    if job_data.is_of_files(source.dataset):
        if not (recorded := result.last.inputs.data):
            last = result.folder / CHECKPOINT
            path = last if last.is_file() else Path(source.description)
            CheckpointSource(
                result, source.data_dir, FeatureCache(), path=path, device=source.device
            ).load()
        elif recorded != source.data_digest:
            raise UserError(
                f"{result.job.dataset} is no longer what this head was fitted on, so the names of "
                "its classes are not known. Give that data, or fit the head again."
            )
    return job_data.class_names(source.dataset)


@dataclass(frozen=True)
class Cell:
    """A cell of a sweep's leaderboard, by the names that `collect` prints, and one trial."""

    algorithm: str
    test_env: str
    dataset: str | None
    selection: str
    trial: int


def _only(rows: list[LongRow], key: str, name: str) -> list[LongRow]:
    if name not in (names := [row[key] for row in rows]):
        raise unknown_name(f"--{key}", name, names)
    return [row for row in rows if row[key] == name]


def selected_in(sweep: Path, cell: Cell) -> tuple[Path, Path | None]:
    """Give the folder that the rule selects, and its checkpoint if that is not the last."""
    with warnings_kept():
        every = leaderboard(sweep, selection=cell.selection, show_hparams=True)
    rows = [row for row in every if AVERAGE not in (row["dataset"], row["test_env"])]
    datasets = sorted({row["dataset"] for row in rows})
    if len(datasets) > 1 and not cell.dataset:
        raise UserError(
            f"{sweep} has the datasets {abridged(datasets, 20)}. Name one in --dataset."
        )
    rows = _only(_only(rows, "dataset", cell.dataset or datasets[0]), "algorithm", cell.algorithm)
    [env] = env_numbers([cell.test_env], [row["test_env"] for row in rows], rows[0]["dataset"])
    if not (runs := {run["trial"]: run for run in rows[env]["selected"]}):
        raise UserError(f"That cell is empty: {rows[env]['note']}.")
    if cell.trial not in runs:
        raise UserError(f"That cell has the trials {abridged(runs)}. Name one in --trial.")
    folder, step = Path(runs[cell.trial]["folder"]), runs[cell.trial]["step"]
    result = read_finished(folder)
    if not result or result.last.source or step == result.last.step:
        return folder, None
    if not (checkpoint := folder / checkpoint_files.step_file(step)).is_file():
        raise UserError(
            f"That cell is step {step} of {folder}, whose weights were not kept. Export that "
            "folder for its last step, or train with --save_model_every_checkpoint."
        )
    return folder, checkpoint


def export(folder: Path, output: Path, data_dir: Path | None, checkpoint: Path | None) -> None:
    if not (result := read_finished(folder.absolute())):
        raise UserError(
            f"{folder} is no finished job. For a cell of a sweep, add --algorithm and --test_env."
        )
    finished.declare_recorded_folders([result])
    data_dir = finished.data_dir_of(result, data_dir)
    if not finished.is_of_a_file(result):
        with warnings_kept():
            require_data(result.job.dataset, data_dir)
    if result.last.source:
        source = network_behind(result, data_dir, checkpoint, resolve_device("auto"))
        head = head_folders.read_layer(result.folder)
    else:
        source = _own_network(result, data_dir, checkpoint)
        head = source.own_head
    classes = result.last.inputs.classes or _classes_now(source, result)
    model = model_of_source(source, head, list(classes))
    save_model(model, output)
