"""From a job's folder, or a cell of a sweep, to a model file that needs no DomainBed."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from dare_domainbed.arguments import (
    PathLike,
    as_optional_path,
    as_path,
    as_texts,
    as_whole_number,
    check_choice,
)
from dare_domainbed.checks.catalog import require_data
from dare_domainbed.devices import resolve_device
from dare_domainbed.errors import UserError, unknown_name
from dare_domainbed.files import require_new_file
from dare_domainbed.host import checkout, job_data
from dare_domainbed.isolation import isolated
from dare_domainbed.model.model_file import TRAINING_ROWS, ExportedModel, save_model
from dare_domainbed.model.portable import model_of_source
from dare_domainbed.notices import abridged, warn, warnings_kept
from dare_domainbed.report.boards.board import AVERAGE, RULES
from dare_domainbed.report.leaderboard import leaderboard
from dare_domainbed.report.render.document import LongRow
from dare_domainbed.sources import finished
from dare_domainbed.sources.averaged import AveragedSource
from dare_domainbed.sources.catalog import network_behind
from dare_domainbed.sources.checkpoint import CheckpointSource
from dare_domainbed.sources.head_check import check_head
from dare_domainbed.sources.network import NetworkSource
from dare_domainbed.sources.recorded_plugins import RecordedPlugins
from dare_domainbed.store import checkpoint_files, head_folders
from dare_domainbed.store.features import FeatureCache
from dare_domainbed.store.job import env_numbers
from dare_domainbed.store.records import CHECKPOINT, Record, accuracy_key
from dare_domainbed.store.results import JobResult, read_finished

MAX_TRIAL = 10_000


@dataclass(frozen=True)
class ExportResult:
    """What `export` wrote, and what it was made from."""

    output: Path
    model: ExportedModel = field(repr=False)
    """What `load_model(output)` gives."""
    job_dir: Path
    """The folder of the head or of the training job."""
    checkpoint: Path | None
    """The file of the network's weights, unless it was never fine-tuned or is a mean of several."""
    step: int | None
    """The training step of those weights, if they are known to be of one."""
    recorded_accuracies: dict[str, float]
    """The accuracy that the job recorded on each held-out domain's in split, by its name."""


def _rows_with(rows: list[LongRow], column: str, name: str) -> list[LongRow]:
    """Keep the rows that have `name` in this column, or refuse a name that none has."""
    names = [row[column] for row in rows]
    if name not in names:
        raise unknown_name(f"--{column}", name, names)
    return [row for row in rows if row[column] == name]


def _leaderboard_cell(
    sweep: Path, selection: str, dataset: str | None, algorithm: str, test_env: str | int
) -> LongRow:
    """Give the cell of a sweep's leaderboard that has these names."""
    check_choice("selection rule", selection, RULES)
    with warnings_kept():
        every = leaderboard(sweep, selection=selection, show_hparams=True)
    rows = [row for row in every if AVERAGE not in (row["dataset"], row["test_env"])]
    datasets = sorted({row["dataset"] for row in rows})
    if len(datasets) > 1 and not dataset:
        raise UserError(
            f"{sweep} has the datasets {abridged(datasets, 20)}. Name one in --dataset."
        )
    dataset = dataset or datasets[0]
    rows = _rows_with(rows, "dataset", dataset)
    rows = _rows_with(rows, "algorithm", algorithm)
    [env] = env_numbers([test_env], [row["test_env"] for row in rows], dataset)
    return rows[env]


def _selected_run(cell: LongRow, trial: int) -> tuple[Path, int]:
    """Give the folder and the step that a cell's rule selects in one trial."""
    runs = {run["trial"]: run for run in cell["selected"]}
    if not runs:
        raise UserError(f"That cell is empty: {cell['note']}.")
    if trial not in runs:
        raise UserError(f"That cell has the trials {abridged(runs)}. Name one in --trial.")
    return Path(runs[trial]["folder"]), runs[trial]["step"]


def _checkpoint_at(result: JobResult, step: int | None) -> Path:
    """Give the file of a job's step, by default the selected one, or refuse if it was not kept."""
    by_step = {record.step: record for record in result.records}
    if step is None:
        step = checkpoint_files.selected(result.records).step
    if step not in by_step:
        raise UserError(f"A later job has overwritten that run's weights in {result.folder}.")
    file = checkpoint_files.file_of(result, by_step[step])
    if file.is_file():
        return file
    if step == result.last.step:
        raise UserError(f"{file} is not there. If it has moved, name its place with --checkpoint.")
    raise UserError(
        f"The leaderboard reports step {step} of {result.folder}, whose weights were not kept. "
        f"For the last step, which scores otherwise, add --checkpoint {result.folder / CHECKPOINT}."
        " To keep the selected step, train with `launch` or --save_model_every_checkpoint."
    )


def _own_network(result: JobResult, data_dir: Path | None, checkpoint: Path) -> CheckpointSource:
    """Give a training job's network. Where the data allows, it must repeat the job's record."""
    if result.shares_folder:
        warn(
            f"{result.folder} holds several jobs. The last to finish is exported: "
            f"{result.job.as_args()}."
        )
    device = resolve_device("auto")
    if checkpoint.resolve() == (result.folder / checkpoint_files.AVERAGED).resolve():
        # No step scored the mean, and its batch norm is yet to be estimated.
        return AveragedSource(result, data_dir, FeatureCache(), device=device)
    source = CheckpointSource(result, data_dir, FeatureCache(), path=checkpoint, device=device)
    if not source.has_other_data():
        source.check_accuracy()
    return source


def _class_names(source: NetworkSource, result: JobResult) -> list[str]:
    """Give the recorded names of the classes, or else the folder's if its labels are the same."""
    known = result.last.inputs
    if known.classes:
        return list(known.classes)
    if not job_data.is_of_files(source.dataset):
        return job_data.class_names(source.dataset)
    if known.identifies_data and known.data != source.data_digest:
        raise UserError(
            f"{result.job.dataset} is no longer what this head was fitted on, so the names of "
            "its classes are not known. Give that data, or fit the head again."
        )
    return job_data.class_names(source.dataset)


def _record_of(source: NetworkSource, result: JobResult) -> Record | None:
    """Give the record of what is exported. A job has none of its mean, or of weights elsewhere."""
    if result.last.source:
        return result.last
    if not isinstance(source, CheckpointSource) or isinstance(source, AveragedSource):
        return None
    records = source.training_records()
    return records[0] if len(records) == 1 else None


def _step_of(record: Record) -> int | None:
    """Give the training step of a record's network, unless that is a mean or was never trained."""
    source = record.source
    if source is None:
        return record.step
    if not source.fine_tuned or source.weights == "averaged":
        return None
    return record.step if source.step is None else source.step


def _test_accuracies(record: Record, source: NetworkSource) -> dict[str, float]:
    """Give a record's accuracy on each held-out domain, by the domain's name."""
    names = record.inputs.domains or job_data.domain_names(source.dataset)
    accuracies = {}
    for env in record.job.test_envs:
        if env < len(names) and accuracy_key(env, "in") in record.accuracies:
            accuracies[names[env]] = record.accuracy(env, "in")
    return accuracies


def _export_job(
    folder: Path,
    step: int | None,
    output: Path,
    data_dir: Path | None,
    checkpoint: Path | None,
    allow: list[str],
) -> ExportResult:
    """Export a head, or a training job at `step`. A `checkpoint` takes the place of that step."""
    result = read_finished(folder.absolute())
    if result is None:
        raise UserError(
            f"{folder} is no finished job. For a cell of a sweep, add --algorithm and --test_env."
        )
    finished.declare_recorded_datasets([result])
    if not result.last.source:
        RecordedPlugins().load(result.last, [result.folder])
    data_dir = finished.data_dir_of(result, data_dir)
    if not finished.is_of_a_file(result):
        with warnings_kept():
            require_data(result.job.dataset, data_dir)
    source: NetworkSource
    if result.last.source:
        source = network_behind(result, data_dir, checkpoint, resolve_device("auto"))
        head = head_folders.read_layer(result.folder)
        if isinstance(source, CheckpointSource):
            check_head(source, result.last, head)
    else:
        source = _own_network(result, data_dir, checkpoint or _checkpoint_at(result, step))
        head = source.own_head
    model = model_of_source(source, head, _class_names(source, result))
    record = _record_of(source, result)
    accuracies = _test_accuracies(record, source) if record else {}
    save_model(model, output, allow)
    files = source.files if isinstance(source, CheckpointSource) else []
    return ExportResult(
        output,
        model,
        result.folder,
        checkpoint=files[0] if len(files) == 1 else None,
        step=_step_of(record) if record else None,
        recorded_accuracies=accuracies,
    )


@isolated()
def export(
    job_dir: PathLike,
    *,
    output: PathLike,
    data_dir: PathLike | None = None,
    checkpoint: PathLike | None = None,
    algorithm: str | None = None,
    test_env: str | int | None = None,
    dataset: str | None = None,
    selection: str | None = None,
    trial: int | None = None,
    allow: str | Sequence[str] = (),
) -> ExportResult:
    """Save a head with its backbone, or a trained network, as a model that needs no DomainBed.

    A training job is exported at the step that its leaderboard row reports, with the network that
    its `predict` used. If that step was not kept, the job is refused. So is a job or a head on
    a trained network that does not repeat its recorded test accuracy.

    Parameters
    ----------
    job_dir : str or Path
        The folder of a head or of a training job. With `algorithm` and `test_env`, a sweep's.
    output : str or Path
        A new .safetensors file. One that exists is never replaced.
    data_dir : str or Path, optional
        Where the data is, if it has moved.
    checkpoint : str or Path, optional
        For a training job, the weights to take in place of the selected step's. For a head, where
        its backbone's checkpoint has moved to.
    algorithm : str, optional
        The cell's row, as `collect` prints it.
    test_env : str or int, optional
        The cell's held-out domain, by name or by number.
    dataset : str, optional
        The cell's dataset, if the sweep has several.
    selection : {"train_domain", "leave_one_out", "oracle"}, default "train_domain"
        The rule that selects the cell's run.
    trial : int, default 0
        The trial whose run is taken.
    allow : str or list of str
        "training-rows" exports a head of an earlier version, although it holds training rows.

    Returns
    -------
    ExportResult
        The `output` file and its `model`, with the `job_dir`, the `checkpoint` and the `step`
        behind them, and the `recorded_accuracies` by held-out domain.

    Examples
    --------
    >>> from dare_domainbed import export, load_model
    >>> result = export("runs", algorithm="DARE", test_env=0, output="dare.safetensors")
    >>> load_model(result.output).classes[:3]
    ['0', '1', '2']
    """
    checkout.root()
    folder = as_path("job_dir", job_dir)
    output = as_path("output", output)
    data_dir = as_optional_path("data_dir", data_dir)
    checkpoint = as_optional_path("checkpoint", checkpoint)
    allowed = as_texts("--allow", allow)
    for code in allowed:
        check_choice("code of --allow", code, [TRAINING_ROWS])
    require_new_file(output)
    step = None
    if algorithm is not None and test_env is not None:
        trial = as_whole_number("trial", 0 if trial is None else trial, 0, MAX_TRIAL)
        cell = _leaderboard_cell(folder, selection or "train_domain", dataset, algorithm, test_env)
        folder, step = _selected_run(cell, trial)
    elif any(value is not None for value in (algorithm, test_env, dataset, selection, trial)):
        raise UserError("To name a cell, give both --algorithm and --test_env.")
    return _export_job(folder, step, output, data_dir, checkpoint, allowed)
