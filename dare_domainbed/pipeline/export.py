"""From a job's folder to a model file that needs no DomainBed."""

from pathlib import Path

from dare_domainbed.checks.catalog import require_data
from dare_domainbed.errors import UserError
from dare_domainbed.host import job_data
from dare_domainbed.networks.export import save_model
from dare_domainbed.notices import warn, warnings_kept
from dare_domainbed.pipeline import finished
from dare_domainbed.sources.catalog import network_behind
from dare_domainbed.sources.checkpoint import CheckpointSource
from dare_domainbed.sources.network import NetworkSource
from dare_domainbed.store import checkpoint_files, head_folders
from dare_domainbed.store.features import FeatureCache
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
            CheckpointSource(result, source.data_dir, FeatureCache(), path=path).load()
        elif recorded != source.data_digest:
            raise UserError(
                f"{result.job.dataset} is no longer what this head was fitted on, so the names of "
                "its classes are not known. Give that data, or fit the head again."
            )
    return job_data.class_names(source.dataset)


def export(folder: Path, output: Path, data_dir: Path | None, checkpoint: Path | None) -> None:
    if output.exists():
        raise UserError(f"{output} exists, and will not be overwritten. Choose another name.")
    if not (result := read_finished(folder.absolute())):
        raise UserError(f"{folder} is no finished job. `collect --show_hparams` names the folders.")
    finished.declare_recorded_folders([result])
    data_dir = finished.data_dir_of(result, data_dir)
    if not finished.is_of_a_file(result):
        with warnings_kept():
            require_data(result.job.dataset, data_dir)
    if result.last.source:
        source = network_behind(result, data_dir, checkpoint)
        head = head_folders.read_layer(result.folder)
    else:
        source = _own_network(result, data_dir, checkpoint)
        head = source.own_head
    classes = result.last.inputs.classes or _classes_now(source, result)
    model = source.portable(head, list(classes))
    save_model(model, output)
