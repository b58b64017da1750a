"""From a job's folder to a model file that needs no DomainBed."""

from pathlib import Path

import safetensors.numpy

from dare_domainbed.backbone.export import save_model
from dare_domainbed.errors import UserError
from dare_domainbed.findings import enforce
from dare_domainbed.heads.layers import Layer
from dare_domainbed.host import job_data
from dare_domainbed.host.checkpoints import CHECKPOINT, Trained, portable
from dare_domainbed.host.data_checks import check_dataset
from dare_domainbed.pipeline import sources
from dare_domainbed.pipeline.backbones import Backbone
from dare_domainbed.pipeline.head_jobs import HEAD_FILE
from dare_domainbed.report.records import RESULTS, Run, read_run


def _shared_route(run: Run, data_dir: Path | None, moved_to: Path | None) -> tuple[Backbone, Layer]:
    source = run.last["source"]
    if run.last.get("uses_test_inputs"):
        raise UserError(
            f"{run.args['algorithm']} is whitened anew for each target, so it has no fixed head."
        )
    if source["fine_tuned"]:
        recorded = Path(source["checkpoint"])
        beside = run.folder.parent / recorded.parent.name / CHECKPOINT
        checkpoint = moved_to or (recorded if recorded.is_file() else beside)
        if not checkpoint.is_file():
            raise UserError(
                f"{moved_to or recorded} is not there. Name its place with --checkpoint."
            )
        backbone = Backbone(run.args, run.last["hparams"], data_dir, checkpoint)
    else:
        backbone = Backbone.pretrained(run.args, data_dir)
    if backbone.weights_digest != source["sha256"]:
        raise UserError(
            f"The weights in {source['checkpoint']} are not those the head was fitted on."
        )
    try:
        arrays = safetensors.numpy.load_file(run.folder / HEAD_FILE)
        return backbone, Layer(arrays["weight"], arrays["bias"])
    except (safetensors.SafetensorError, KeyError) as error:
        raise UserError(f"{run.folder / HEAD_FILE} is damaged: {error}") from error


def export(folder: Path, output: Path, data_dir: Path | None, checkpoint: Path | None) -> None:
    if output.exists():
        raise UserError(f"{output} exists, and will not be overwritten. Choose another name.")
    if not (folder / RESULTS).is_file() or not (run := read_run(folder.absolute())).finished:
        raise UserError(f"{folder} is no finished job. `collect --show_hparams` names the folders.")
    sources.declare_recorded_folders([run])
    data_dir = sources.data_dir_of(run, data_dir)
    enforce(f for f in check_dataset(run.args["dataset"], data_dir).findings if f.level == "error")
    if "source" in run.last:
        backbone, head = _shared_route(run, data_dir, checkpoint)
    elif sources.is_erm(run) or run.is_stock_head:
        backbone = Backbone.of_run(run, data_dir)
        head = backbone.trained.head
    else:
        raise UserError(f"Only ERM and the heads can be exported, not {run.args['algorithm']}.")
    classes = job_data.class_names(backbone.dataset)
    if len(classes) != len(head.bias):
        raise UserError(
            f"The head has {len(head.bias)} classes, but the data now has {len(classes)}."
        )
    trained = Trained(backbone.featurizer, head, tuple(backbone.dataset.input_shape))
    save_model(portable(trained, backbone.hparams.get("timm_input_size"), classes), output)
