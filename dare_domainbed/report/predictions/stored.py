"""A finished job's predictions: as it stored them, or again from its layer and its features.

A `UserError` here says why they cannot be had, and how to get them, as the end of a sentence.
"""

from collections.abc import Iterable, Iterator
from functools import cache, lru_cache
from pathlib import Path
from typing import Literal

import numpy as np

from dare_domainbed.data.feature_files import reread_features
from dare_domainbed.data.features import Features
from dare_domainbed.data.stored_features import read_stored
from dare_domainbed.errors import UserError
from dare_domainbed.evaluation.predictions import Predictions
from dare_domainbed.files import file_digest
from dare_domainbed.heads.layer import Arrays
from dare_domainbed.progress import progress_bar
from dare_domainbed.report.boards.board import Scored, SplitKey
from dare_domainbed.report.predictions.splits import REFIT, JobPredictions, ScoredRows
from dare_domainbed.store import features as feature_store
from dare_domainbed.store import head_folders, own_outputs
from dare_domainbed.store.checkpoint_files import file_of, selected
from dare_domainbed.store.head_folders import HEAD_FILE, PREDICTIONS_FILE
from dare_domainbed.store.job import Job
from dare_domainbed.store.records import Part, Provenance, Record
from dare_domainbed.store.results import JobResult

NO_PROBABILITIES = {"no_probabilities": np.ones(1, bool)}
_ACCURACY_ALONE = "its records have accuracy alone"
_KEEP_THE_STEP = (
    "train with `launch` into a new output_dir, or with --save_model_every_checkpoint; or give "
    "--select_by this metric too, which takes the last step"
)


class NoStoredFeatures(UserError):
    """A training job's step has no features yet. `fit-heads` with `flags` would store them."""

    def __init__(self, flags: str) -> None:
        self.flags = flags
        super().__init__(self.worded("add its output to --input_dir"))

    def worded(self, last_step_of_remedy: str) -> str:
        """Give the message, for a caller that takes the new folder in its own way."""
        return (
            f"{_ACCURACY_ALONE}, and the selected step has no features; store them with "
            f"fit-heads {self.flags}, and {last_step_of_remedy}"
        )


def as_arrays(part: Part, predictions: Predictions, with_logits: bool) -> Arrays:
    """Give what a head's file of predictions holds for one split."""
    key = own_outputs.split_key(part)
    arrays = {}
    if with_logits:
        arrays[key] = predictions.logits
    else:
        confidence, likelihood = predictions.probabilities
        arrays[f"{key}.confidence"] = confidence.astype(np.float32)
        arrays[f"{key}.likelihood"] = likelihood.astype(np.float32)
    if not with_logits or not np.array_equal(predictions.predicted, predictions.logits.argmax(1)):
        arrays[f"{key}.predicted"] = predictions.predicted.astype(np.int32)
    return arrays


def _feature_files(sweep: Path) -> dict[str, Path]:
    """Give a sweep's feature files, by what a head's record or a checkpoint knows of each."""
    index = {}
    for path, origin in feature_store.origins_in(sweep).items():
        for class_balanced in (False, True):
            index[feature_store.origin_digest(origin, class_balanced)] = path
        if "averaged" not in origin:
            index[str(origin.get("weights"))] = path
    return index


def _users_file(source: Provenance, sweep: Path) -> Path:
    """Find a head's features file: where it was, or in or beside the sweep, as both may move."""
    recorded = Path(source.checkpoint)
    for path in (recorded, sweep / recorded.name, sweep.absolute().parent / recorded.name):
        if path.exists():
            return path
    raise UserError(f"{recorded} is gone; put it back, or into the sweep's folder")


def _read_features(path: Path, of_a_file: Provenance | None) -> Features | str:
    """Give the features, or why not, so that a failure too is met only once."""
    try:
        if of_a_file is None:
            return read_stored(path).features
        features = reread_features(path, of_a_file.columns, of_a_file.origin or "")
    except (UserError, OSError) as error:
        return str(error)
    return features or f"{path} has changed since; restore it, or run fit-heads on it again"


def _reading_order(split: Scored) -> tuple[object, ...]:
    """Give a key under which neighbours share each file, each division of it, and each layer."""
    source, job = split.record.source, split.record.job
    features = source.origin if source and source.origin else str(split.result.folder)
    return features, job.trial_seed, job.test_envs, id(split.record)


def _checkpoint_of(result: JobResult, record: Record) -> Path:
    """Give the checkpoint of a training job's step, if that is one that can have predictions."""
    is_last = record.step == result.last.step
    if record.is_stock_head:
        raise UserError(f"{_ACCURACY_ALONE}; fit this head on ERM's backbones with fit-heads")
    if not is_last and record.step != selected(result.records).step:
        raise UserError(
            f"{_ACCURACY_ALONE}, and predictions are kept only for a job's last step and for the "
            "one that train_domain selects by accuracy; give --select_by this metric too"
        )
    checkpoint = file_of(result, record)
    if not checkpoint.is_file() or not result.has_the_checkpoint:
        remedy = "restore its model.pkl" if is_last else _KEEP_THE_STEP
        raise UserError(f"{_ACCURACY_ALONE}, and the selected step's weights are gone; {remedy}")
    return checkpoint


def _flags_to_store(result: JobResult, record: Record) -> str:
    """Give the flags with which `fit-heads` extracts the features of this step."""
    flags = f"--backbones {record.job.algorithm}"
    if record.step != result.last.step:
        return f"{flags} --backbone_step selected"
    if record.step != selected(result.records).step:
        return f"{flags} --backbone_step last"
    return flags


class PredictionReader:
    """Finds features in the given sweeps. It keeps one file in memory: see `_reading_order`."""

    def __init__(self, sweeps: Iterable[Path] = ()) -> None:
        self._sweeps = list(sweeps)
        self._feature_files = cache(_feature_files)
        self._read_features = lru_cache(1)(_read_features)
        self._digest = cache(file_digest)
        self._old_layers: dict[Path, Arrays] = {}
        self._last_rows: tuple[object, ScoredRows] | None = None

    def _feature_file(self, key: str, nearby: Iterable[Path]) -> Path | None:
        for sweep in (*nearby, *self._sweeps):
            if key in self._feature_files(sweep):
                return self._feature_files(sweep)[key]
        return None

    def _rows(self, job: Job, path: Path, of_a_file: Provenance | None = None) -> ScoredRows:
        """Read a file of features, and split it as the job did."""
        split = job.trial_seed, job.test_envs, job.holdout_fraction, job.uda_holdout_fraction
        key = (path, of_a_file, split)
        if not self._last_rows or self._last_rows[0] != key:
            self._last_rows = None  # Free those before the next file is read.
            features = self._read_features(path, of_a_file)
            if isinstance(features, str):
                raise UserError(features)
            self._last_rows = key, ScoredRows(features, job)
        return self._last_rows[1]

    def features_of_step(self, result: JobResult, record: Record) -> Path | None:
        """Give the file that has the features of a training job's step, if there is one."""
        nearby = [result.folder.parent]
        checkpoint = file_of(result, record)
        # With no features anywhere, spare the hashing of a checkpoint.
        if not any(map(self._feature_files, (*nearby, *self._sweeps))) or not checkpoint.is_file():
            return None
        return self._feature_file(self._digest(checkpoint), nearby)

    def _own_output(
        self, checkpoint: Path, kind: Literal["layer", "logits"], features: Path
    ) -> Arrays | None:
        """Give a checkpoint's stored layer or logits. Look first in the sweep of `features`."""
        for sweep in (feature_store.sweep_of(features), checkpoint.parent.parent, *self._sweeps):
            path = own_outputs.path_of(sweep, self._digest(checkpoint), kind)
            if path.exists():
                return own_outputs.read(path)
        return None

    def _from_own_layer(self, record: Record, checkpoint: Path, features: Path) -> JobPredictions:
        rows = self._rows(record.job, features)
        layer = self._own_output(checkpoint, "layer", features) or self._old_layers.get(checkpoint)
        if not layer:
            from dare_domainbed.report.predictions import legacy  # It imports torch.

            layer = legacy.own_layer(checkpoint, record, rows.features.X.shape[1])
            self._old_layers[checkpoint] = layer
        return JobPredictions(record, rows, layer)

    def _from_own_logits(
        self, result: JobResult, record: Record, checkpoint: Path
    ) -> JobPredictions:
        """Take the logits of a last step, with the labels in the selected step's feature file."""
        features = self.features_of_step(result, selected(result.records))
        logits = self._own_output(checkpoint, "logits", features) if features else None
        if not features or not logits:
            raise NoStoredFeatures(_flags_to_store(result, record))
        return JobPredictions(record, self._rows(record.job, features), logits)

    def _of_training_job(self, result: JobResult, record: Record) -> JobPredictions:
        checkpoint = _checkpoint_of(result, record)
        features = self.features_of_step(result, record)
        if features:
            found = self._from_own_layer(record, checkpoint, features)
        else:
            found = self._from_own_logits(result, record, checkpoint)
        found.of((record.job.test_envs[0], "in"))  # This split can be checked against the record.
        return found

    def _rows_of_head(self, job: Job, source: Provenance, sweep: Path) -> ScoredRows:
        """Find the features that a linear head was fitted on."""
        if source.weights == "none":
            how_read = Provenance(origin=source.origin, columns=source.columns)
            return self._rows(job, _users_file(source, sweep), how_read)
        nearby = [sweep]
        if source.fine_tuned:
            nearby.append(Path(source.checkpoint).parent.parent)  # The backbone's sweep.
        path = self._feature_file(source.origin or "", nearby)
        if path is None:
            raise UserError(f"its features are gone from _dare/features; restore them, or {REFIT}")
        return self._rows(job, path)

    def _of_head(self, folder: Path, record: Record, source: Provenance) -> JobPredictions:
        sweep = folder.parent
        if (folder / PREDICTIONS_FILE).exists():
            labels = feature_store.rows_path(sweep, source.origin or "")
            if not labels.exists():
                raise UserError(f"its labels, {labels}, are gone; restore them, or {REFIT}")
            arrays = head_folders.read_predictions(folder)
            return JobPredictions(record, self._rows(record.job, labels), arrays)
        if record.uses_test_inputs or not (folder / HEAD_FILE).exists():
            raise UserError(f"it was fitted before such heads kept their predictions; {REFIT}")
        rows = self._rows_of_head(record.job, source, sweep)
        layer = head_folders.read_layer(folder)
        return JobPredictions(record, rows, layer.arrays, layer.config.normalizer)

    def read(self, result: JobResult, record: Record) -> JobPredictions:
        """Give the predictions of a head, or of one step of a training job."""
        if record.source:
            return self._of_head(result.folder, record, record.source)
        return self._of_training_job(result, record)

    def predict(self, wanted: Iterable[Scored]) -> Iterator[tuple[SplitKey, Predictions | str]]:
        """Yield each split's predictions once, or why there are none."""
        distinct = {split.key: split for split in wanted}
        ordered = sorted(distinct.values(), key=_reading_order)
        found = None
        for split in progress_bar(ordered, "Predictions", leave=False, unit="split"):
            try:
                if not found or found.record is not split.record:
                    found = self.read(split.result, split.record)
                yield split.key, found.of(split.part)
            except (UserError, OSError) as reason:
                yield split.key, str(reason).rstrip(".")
