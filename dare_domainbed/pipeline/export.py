"""From a job's folder to a model file that needs no DomainBed."""

from pathlib import Path

from dare_domainbed.checks import datasets
from dare_domainbed.checks.needs import Needs
from dare_domainbed.errors import UserError
from dare_domainbed.evaluation.predictors import Layer
from dare_domainbed.host import job_data
from dare_domainbed.host.checkpoints import Trained, portable
from dare_domainbed.networks.export import save_model
from dare_domainbed.notices import enforce, warn
from dare_domainbed.pipeline import finished
from dare_domainbed.sources.checkpoint import CheckpointSource
from dare_domainbed.sources.network import NetworkSource
from dare_domainbed.sources.pretrained import PretrainedSource
from dare_domainbed.store import head_folders
from dare_domainbed.store.features import FeatureCache
from dare_domainbed.store.records import CHECKPOINT, Lineage
from dare_domainbed.store.results import JobResult, read_finished


def _backbone_of_head(
    result: JobResult, lineage: Lineage, data_dir: Path | None, moved_to: Path | None
) -> NetworkSource:
    if not lineage.fine_tuned:
        if moved_to:
            raise UserError(
                f"This head's backbone is {lineage.checkpoint}, so it takes no --checkpoint."
            )
        return PretrainedSource(result.job.dataset, result.job.overrides, data_dir, FeatureCache())
    checkpoint = moved_to or lineage.find_checkpoint(result.folder)
    if not checkpoint or not checkpoint.is_file():
        raise UserError(
            f"{moved_to or lineage.checkpoint} is not there. Name its place with --checkpoint."
        )
    return CheckpointSource(result.last, checkpoint, data_dir, FeatureCache())


def export(folder: Path, output: Path, data_dir: Path | None, checkpoint: Path | None) -> None:
    if output.exists():
        raise UserError(f"{output} exists, and will not be overwritten. Choose another name.")
    if not (result := read_finished(folder.absolute())):
        raise UserError(f"{folder} is no finished job. `collect --show_hparams` names the folders.")
    finished.declare_recorded_folders([result])
    job, data_dir = result.job, finished.data_dir_of(result, data_dir)
    enforce(f for f in datasets.folders(Needs([job.dataset], data_dir)) if f.level == "error")
    if result.last.uses_test_inputs:
        raise UserError(
            f"{job.algorithm} is whitened anew for each target, so it has no fixed head."
        )
    if lineage := result.last.source:
        source = _backbone_of_head(result, lineage, data_dir, checkpoint)
        if source.weights_digest != lineage.sha256:
            raise UserError(f"The weights in {source.description} are not those of the head.")
        if not (result.folder / head_folders.HEAD_FILE).exists():
            raise UserError(
                f"{folder} has no {head_folders.HEAD_FILE}: only a linear head has one."
            )
        head = Layer(*head_folders.read_layer(result.folder))
    elif finished.is_erm(result) or result.last.is_stock_head:
        path = checkpoint or result.folder / CHECKPOINT
        source = CheckpointSource(result.last, path, data_dir, FeatureCache())
        if result.shares_folder:
            warn(f"{folder} holds several jobs. This is the last to finish, with {job.as_args()}.")
        head = source.own_head
    else:
        raise UserError(f"Only ERM and the heads can be exported, not {job.algorithm}.")
    classes = job_data.class_names(source.dataset)
    if len(classes) != len(head.bias):
        raise UserError(
            f"The head has {len(head.bias)} classes, but the data now has {len(classes)}."
        )
    trained = Trained(source.featurizer, head, tuple(source.dataset.input_shape))
    save_model(portable(trained, source.hparams.get("timm_input_size"), classes), output)
