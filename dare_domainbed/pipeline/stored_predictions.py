"""A finished job's predictions: from its stored logits, or from its layer and its features."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from dare_domainbed.data.feature_files import read_features, read_stored
from dare_domainbed.data.features import Features
from dare_domainbed.data.splits import Holdout, split_domains
from dare_domainbed.errors import UserError
from dare_domainbed.evaluation.predictions import Predictions
from dare_domainbed.files import file_digest
from dare_domainbed.notices import warnings_kept
from dare_domainbed.store import features as feature_store
from dare_domainbed.store import head_folders
from dare_domainbed.store.checkpoint_files import file_of
from dare_domainbed.store.head_folders import PREDICTIONS_FILE
from dare_domainbed.store.records import Record, accuracy_key
from dare_domainbed.store.results import JobResult, read_finished

Part = tuple[int, str]
_REFIT = "run fit-heads again with a new --output_dir, and keep the features"
_STOCK = (
    "its records have accuracy alone; store its features with fit-heads (--backbones for its "
    "algorithm, --backbone_step selected for an earlier step), and add that folder to --input_dir"
)
# Another library's rounding may flip a prediction or two.
_FLIPS, _FLIPPED_SHARE = 1, 0.002


class Unavailable(UserError):
    """A job's predictions cannot be had. The message says why, and how to get them."""


@dataclass(frozen=True)
class JobPredictions:
    """One record's scored rows, and the way to their logits."""

    features: Features
    rows: Mapping[Part, np.ndarray]
    logits: Callable[[Part], np.ndarray]
    record: Record

    def of(self, part: Part) -> Predictions:
        found = Predictions(self.logits(part), self.features.y[self.rows[part]])
        recorded = self.record.accuracies.get(accuracy_key(*part))
        # A training job validates on augmented images, so only its test envs can be compared.
        if recorded is not None and (self.record.source or part[0] in self.record.job.test_envs):
            count = len(found.labels)
            if abs(found.accuracy() - recorded) * count > _FLIPS + _FLIPPED_SHARE * count:
                raise Unavailable(
                    f"its stored features do not give its recorded accuracy; {_REFIT}"
                )
        return found


def _own_layer(checkpoint: Path) -> Mapping[str, np.ndarray]:
    from dare_domainbed.host.checkpoints import own_head  # It imports torch.

    return vars(own_head(checkpoint))


class PredictionReader:
    """Finds features in the given sweeps, and keeps those that it used last."""

    def __init__(self, sweeps: Iterable[Path]) -> None:
        self._sweeps = list(sweeps)
        self._index = cache(self._index_of)
        self._read = lru_cache(maxsize=4)(self._read_file)
        self._scored = lru_cache(maxsize=64)(self._scored_rows)
        self._digest, self._own_layer = cache(file_digest), cache(_own_layer)

    @staticmethod
    def _index_of(sweep: Path) -> dict[str, Path]:
        """Map what records and checkpoints know of a feature file to that file."""
        index = {}
        for path, origin in feature_store.origins_in(sweep).items():
            index.update({feature_store.origin_digest(origin, one): path for one in (False, True)})
            index.update({} if "averaged" in origin else {str(origin["weights"]): path})
        return index

    @staticmethod
    def _read_file(path: Path, users_digest: str | None = None) -> Features:
        if users_digest is None:
            return read_stored(path)
        with warnings_kept():  # They were given when the heads were fitted.
            features = read_features(path).features
        if features.checksum() != users_digest:
            raise Unavailable(f"{path} has changed since its heads were fitted; restore it")
        return features

    def _scored_rows(
        self, where: tuple[Path, str | None], *split: Any
    ) -> Mapping[Part, np.ndarray]:
        trial, fraction, envs, uda = split
        splits = split_domains(self._read(*where).domain, trial, fraction, envs, uda)
        return Holdout(splits, envs).scored()

    def _find(self, key: str | None, result: JobResult, lack: str) -> Path:
        nearby = [result.folder.parent]
        if (source := result.last.source) and source.fine_tuned:
            nearby.append(Path(source.checkpoint).parent.parent)
        for sweep in (*nearby, *self._sweeps):
            if path := self._index(sweep).get(key or ""):
                return path
        raise Unavailable(lack)

    def _locate(
        self, result: JobResult, record: Record
    ) -> tuple[Path, str | None, Callable[[], Mapping[str, np.ndarray]]]:
        """Give the file of the rows, the checksum that a user's must have, and the job's arrays."""
        if not (source := record.source):
            if (
                not (checkpoint := file_of(result, record)).is_file()
                or not result.has_the_checkpoint
            ):
                raise Unavailable(_STOCK)
            path = self._find(self._digest(checkpoint), result, _STOCK)
            return path, None, lambda: self._own_layer(checkpoint)
        if (stored := result.folder / PREDICTIONS_FILE).exists():
            path = feature_store.rows_path(result.folder.parent, source.origin or "")
            return path, None, lambda: head_folders.read_arrays(stored)
        if record.uses_test_inputs or not (result.folder / head_folders.HEAD_FILE).exists():
            raise Unavailable(
                "its head kept no predictions: they are too large, or it is of release 1"
            )
        layer = partial(head_folders.read_layer, result.folder)
        if source.weights == "none":
            return Path(source.checkpoint), source.origin, layer
        return self._find(source.origin, result, f"its features are gone; {_REFIT}"), None, layer

    def read(self, result: JobResult, record: Record) -> JobPredictions:
        try:
            path, digest, load = self._locate(result, record)
            features, arrays, job = self._read(path, digest), load(), record.job
        except UserError as error:
            raise Unavailable(str(error).rstrip(".")) from error
        split = job.trial_seed, job.holdout_fraction, job.test_envs, job.uda_holdout_fraction
        rows = self._scored((path, digest), *split)

        def logits(part: Part) -> np.ndarray:
            if "weight" not in arrays:
                return arrays[f"env{part[0]}_{part[1]}"]
            return features.X[rows[part]] @ arrays["weight"].T + arrays["bias"]

        return JobPredictions(features, rows, logits, record)


@dataclass(frozen=True)
class StoredPredictions:
    """A job's logits on each row that is scored: every out split, and the test envs' in splits."""

    logits: np.ndarray
    y: np.ndarray
    domain: np.ndarray
    split: np.ndarray
    row_names: np.ndarray
    class_names: Sequence[str]
    domain_names: Sequence[str]


def load_predictions(job_dir: str | os.PathLike) -> StoredPredictions:
    """Give the predictions of a head, or of a training job whose last features are stored beside it."""
    if not (result := read_finished(Path(job_dir).expanduser().absolute())):
        raise UserError(
            f"{job_dir} is no finished job. `collect --show_hparams` names the folders."
        )
    try:
        found = PredictionReader([]).read(result, result.last)
        logits = np.concatenate([found.of(part).logits for part in found.rows])
    except Unavailable as reason:
        raise UserError(f"{job_dir} has no predictions: {reason}.") from reason
    rows = (
        replace(found.features, X=found.features.X[:, :0])
        .with_row_names()
        .take(np.concatenate(list(found.rows.values())))
    )
    split = np.repeat([name for _, name in found.rows], list(map(len, found.rows.values())))
    assert rows.row_names is not None
    return StoredPredictions(
        logits, rows.y, rows.domain, split, rows.row_names, rows.class_names, rows.domain_names
    )
