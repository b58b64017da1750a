"""A finished job's predictions: as it stored them, or again from its layer and its features.

A `UserError` here says why they cannot be had, and how to get them, as the end of a sentence.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path

import numpy as np

from dare_domainbed.data.feature_files import reread_features
from dare_domainbed.data.features import Features
from dare_domainbed.errors import UserError
from dare_domainbed.evaluation.predictions import Predictions
from dare_domainbed.files import file_digest
from dare_domainbed.heads.feature_map import FeatureMap
from dare_domainbed.heads.layer import Arrays
from dare_domainbed.heads.normalizing import Normalizer, normalized
from dare_domainbed.progress import progress_bar
from dare_domainbed.report.boards.board import Scored, SplitKey
from dare_domainbed.store import features as feature_store
from dare_domainbed.store import head_folders
from dare_domainbed.store.checkpoint_files import file_of, selected
from dare_domainbed.store.head_folders import HEAD_FILE, PREDICTIONS_FILE
from dare_domainbed.store.job import Job
from dare_domainbed.store.records import Part, Provenance, Record, accuracy_key
from dare_domainbed.store.results import JobResult

NO_PROBABILITIES = {"no_probabilities": np.ones(1, bool)}
_REFIT = "run fit-heads again with a new --output_dir"
_ALONE = "its records have accuracy alone"
_STORE = "store them with fit-heads --backbones {}, and add its output to --input_dir"
_KEEP = (
    'train with --save_model_every_checkpoint, or backbone_step = "selected" in a spec; or give '
    "--select_by this metric too, which takes the last step"
)
# Rounding on another device or in another library flips a few predictions.
_FLIPS, _FLIPPED_SHARE = 1, 0.005


def _key(part: Part) -> str:
    return f"env{part[0]}_{part[1]}"


def as_arrays(part: Part, predictions: Predictions, with_logits: bool) -> Arrays:
    """Give what a head's file of predictions holds for one split."""
    predicted = {f"{_key(part)}.predicted": predictions.predicted.astype(np.int32)}
    if with_logits:
        follows = np.array_equal(predictions.predicted, predictions.logits.argmax(1))
        return {_key(part): predictions.logits, **({} if follows else predicted)}
    confidence, likelihood = predictions.probabilities
    return {
        **predicted,
        f"{_key(part)}.confidence": confidence.astype(np.float32),
        f"{_key(part)}.likelihood": likelihood.astype(np.float32),
    }


class ScoredRows:
    """Features, and the rows of each split that a selection rule may read."""

    def __init__(self, features: Features, job: Job) -> None:
        self.features, self.parts = features, job.holdout(features.domain).scored()
        self._X: dict[tuple[Part, Normalizer | None], np.ndarray] = {}

    def X(self, part: Part, normalizer: Normalizer | None) -> np.ndarray:
        # Gathering the rows takes longer than a head's product with them.
        if (key := (part, normalizer)) not in self._X:
            self._X[key] = normalized(self.features.X[self.parts[part]], normalizer)
        return self._X[key]


@dataclass(frozen=True)
class JobPredictions:
    """One record's rows, and its layer or its stored predictions."""

    record: Record
    rows: ScoredRows
    arrays: Arrays
    normalizer: Normalizer | None = None

    def _unchecked(self, part: Part) -> Predictions:
        features, arrays, key = self.rows.features, self.arrays, _key(part)
        labels = features.y[self.rows.parts[part]]
        logits = arrays.get(key, np.empty((len(labels), 0)))
        if feature_map := FeatureMap.stored(arrays):
            logits = feature_map.scores(self.rows.X(part, None), arrays["weight"], arrays["bias"])
        elif "weight" in arrays:
            with np.errstate(all="ignore"):  # A backbone may have diverged.
                logits = self.rows.X(part, self.normalizer) @ arrays["weight"].T + arrays["bias"]
        has_probabilities = NO_PROBABILITIES.keys().isdisjoint(arrays)
        found = Predictions(logits, labels, features.class_names, has_probabilities)
        if not logits.size or f"{key}.predicted" in arrays:
            found.predicted = arrays[f"{key}.predicted"]
        if not logits.size:
            found.probabilities = arrays[f"{key}.confidence"], arrays[f"{key}.likelihood"]
        return found

    def of(self, part: Part) -> Predictions:
        """Give them only if they have the accuracy that the record has."""
        try:
            found = self._unchecked(part)
            accuracy, count = found.accuracy(), len(found.probabilities[0])
        except (LookupError, ValueError, ZeroDivisionError) as error:
            raise UserError(f"its stored files do not fit one another; {_REFIT}") from error
        # A training job validates on augmented images, so only its test envs can be compared.
        if self.record.source or part[0] in self.record.job.test_envs:
            recorded = self.record.accuracies.get(accuracy_key(*part), accuracy)
            if abs(accuracy - recorded) * count > _FLIPS + _FLIPPED_SHARE * count:
                raise UserError(f"its stored files do not give its recorded accuracy; {_REFIT}")
        return found


def _own_layer(checkpoint: Path) -> Arrays:
    from dare_domainbed.host.backbones.trained import own_head  # It imports torch.

    return own_head(checkpoint).arrays


def _index(sweep: Path) -> dict[str, Path]:
    """Map what records and checkpoints know of a feature file to that file."""
    index = {}
    for path, origin in feature_store.origins_in(sweep).items():
        index.update({feature_store.origin_digest(origin, one): path for one in (False, True)})
        index.update({} if "averaged" in origin else {str(origin.get("weights")): path})
    return index


def _users_file(source: Provenance, sweep: Path) -> Path:
    """Look where it was, and then in and beside the sweep, since both may have moved."""
    recorded = Path(source.checkpoint)
    for path in (recorded, sweep / recorded.name, sweep.absolute().parent / recorded.name):
        if path.exists():
            return path
    raise UserError(f"{recorded} is gone; put it back, or into the sweep's folder")


def _read(path: Path, of_a_file: Provenance | None) -> Features | str:
    """Give the features, or why not, so that a failure too is met only once."""
    try:
        if of_a_file is None:
            return feature_store.read(path)[0]
        features = reread_features(path, of_a_file.columns, of_a_file.origin or "")
    except (UserError, OSError) as error:
        return str(error)
    return features or f"{path} has changed since; restore it, or run fit-heads on it again"


def _reading_order(split: Scored) -> tuple[object, ...]:
    """In this order, neighbours share each file, each division into splits, and each layer."""
    source, job = split.record.source, split.record.job
    features = (source and source.origin) or str(split.result.folder)
    return features, job.trial_seed, job.test_envs, id(split.record)


class PredictionReader:
    """Finds features in the given sweeps. It keeps one file in memory: see `_reading_order`."""

    def __init__(self, sweeps: Iterable[Path] = ()) -> None:
        self._sweeps = list(sweeps)
        self._index, self._read = cache(_index), lru_cache(1)(_read)
        self._digest, self._own_layer = cache(file_digest), cache(_own_layer)
        self._last: tuple[object, ScoredRows] | None = None

    def _find(self, key: str | None, nearby: Iterable[Path], lack: str) -> Path:
        for sweep in (*nearby, *self._sweeps):
            if path := self._index(sweep).get(key or ""):
                return path
        raise UserError(lack)

    def _rows(self, job: Job, path: Path, of_a_file: Provenance | None = None) -> ScoredRows:
        split = job.trial_seed, job.test_envs, job.holdout_fraction, job.uda_holdout_fraction
        if not self._last or self._last[0] != (path, of_a_file, split):
            self._last = None
            if isinstance(features := self._read(path, of_a_file), str):
                raise UserError(features)
            self._last = (path, of_a_file, split), ScoredRows(features, job)
        return self._last[1]

    def _of_training_job(self, result: JobResult, record: Record) -> JobPredictions:
        checkpoint, is_last = file_of(result, record), record.step == result.last.step
        if record.is_stock_head:
            raise UserError(f"{_ALONE}; fit this head on ERM's backbones with fit-heads")
        if not is_last and record.step != selected(result.records).step:
            raise UserError(
                f"{_ALONE}, and features are stored only for a job's last step and for the one "
                "that train_domain selects by accuracy; use one of those rules"
            )
        if not checkpoint.is_file() or not result.has_the_checkpoint:
            remedy = "restore its model.pkl" if is_last else _KEEP
            raise UserError(f"{_ALONE}, and the selected step's weights are gone; {remedy}")
        flags = record.job.algorithm + ("" if is_last else " --backbone_step selected")
        lack = f"{_ALONE}, and the selected step has no features; {_STORE.format(flags)}"
        sweeps = [result.folder.parent]
        # With no features anywhere, spare the hashing of a checkpoint.
        any_stored = any(map(self._index, (*sweeps, *self._sweeps)))
        path = self._find(self._digest(checkpoint) if any_stored else None, sweeps, lack)
        found = JobPredictions(record, self._rows(record.job, path), self._own_layer(checkpoint))
        found.of((record.job.test_envs[0], "in"))
        return found

    def _of_head(self, folder: Path, record: Record, source: Provenance) -> JobPredictions:
        job, sweep = record.job, folder.parent
        if (folder / PREDICTIONS_FILE).exists():
            if not (path := feature_store.rows_path(sweep, source.origin or "")).exists():
                raise UserError(f"its labels, {path}, are gone; restore them, or {_REFIT}")
            arrays = head_folders.read_predictions(folder)
            return JobPredictions(record, self._rows(job, path), arrays)
        if record.uses_test_inputs or not (folder / HEAD_FILE).exists():
            raise UserError(f"it was fitted before such heads kept their predictions; {_REFIT}")
        if source.weights == "none":
            how_read = Provenance(origin=source.origin, columns=source.columns)
            rows = self._rows(job, _users_file(source, sweep), how_read)
        else:
            nearby = [sweep, *[Path(source.checkpoint).parent.parent] * source.fine_tuned]
            lack = f"its features are gone from _dare/features; restore them, or {_REFIT}"
            rows = self._rows(job, self._find(source.origin, nearby, lack))
        layer = head_folders.read_layer(folder)
        return JobPredictions(record, rows, layer.arrays, layer.config.normalizer)

    def read(self, result: JobResult, record: Record) -> JobPredictions:
        if record.source:
            return self._of_head(result.folder, record, record.source)
        return self._of_training_job(result, record)

    def predict(self, wanted: Iterable[Scored]) -> Iterator[tuple[SplitKey, Predictions | str]]:
        """Yield each split's predictions once, or why there are none."""
        ordered, found = sorted({one.key: one for one in wanted}.values(), key=_reading_order), None
        for split in progress_bar(ordered, "Predictions", leave=False, unit="split"):
            try:
                if not found or found.record is not split.record:
                    found = self.read(split.result, split.record)
                yield split.key, found.of(split.part)
            except (UserError, OSError) as reason:
                yield split.key, str(reason).rstrip(".")
