"""Fitting the missing heads on one source, and writing each as an ordinary DomainBed job."""

import textwrap
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import msgspec
import numpy as np
import torch

from dare_domainbed.data.splits import Holdout
from dare_domainbed.data.stored_features import save_stored
from dare_domainbed.devices import CPU
from dare_domainbed.errors import UserError
from dare_domainbed.evaluation.evaluate import Draws, Evaluation, evaluate
from dare_domainbed.evaluation.source import FeatureSource
from dare_domainbed.files import STATE_FOLDER, write_text
from dare_domainbed.heads import registry
from dare_domainbed.locks import locked
from dare_domainbed.probing.legacy import lacks_its_prior
from dare_domainbed.probing.search import HeadRow, Search
from dare_domainbed.progress import progress_bar
from dare_domainbed.report.predictions.stored import NO_PROBABILITIES, as_arrays
from dare_domainbed.store import features, head_folders
from dare_domainbed.store.inputs import FitSummary
from dare_domainbed.store.job import Job
from dare_domainbed.store.records import Provenance, Record, accuracy_key

FoldersByDraw = Mapping[int, Path]
_LONGEST_REASON = 400  # Characters. Some libraries put whole arrays into their errors.


@dataclass
class _HeadScores:
    """One head's accuracy on every split, and the predictions that its folder must keep."""

    keeps_predictions: bool
    accuracies: dict[str, float] = field(default_factory=dict)
    predictions: dict[str, np.ndarray] = field(default_factory=dict)


def _score(
    evaluation: Evaluation, holdout: Holdout, n_classes: int, layers_suffice: bool
) -> list[_HeadScores]:
    """Score each draw. If `layers_suffice`, a head that is a layer keeps no predictions."""
    of_draws = []
    for predictor in evaluation.predictors:
        of_draws.append(_HeadScores(keeps_predictions=not (layers_suffice and predictor.is_layer)))
    scored = holdout.scored()
    n_scored_rows = sum(len(rows) for rows in scored.values())
    with_logits = head_folders.keeps_logits(n_scored_rows, n_classes)
    for env, split in enumerate(holdout.splits):
        predicted = evaluation.predict(env, split.in_rows, split.out_rows)
        for scores, of_both_splits in zip(of_draws, predicted, strict=True):
            for name, predictions in zip(("in", "out"), of_both_splits, strict=True):
                scores.accuracies[accuracy_key(env, name)] = predictions.accuracy()
                if scores.keeps_predictions and (env, name) in scored:
                    scores.predictions.update(as_arrays((env, name), predictions, with_logits))
    for scores, predictor in zip(of_draws, evaluation.predictors, strict=True):
        if not predictor.has_probabilities:
            scores.predictions.update(NO_PROBABILITIES)
    return of_draws


def _summary_of_fit(evaluation: Evaluation, index: int) -> FitSummary:
    """Say how one draw's fit went, and whether its head scaled the features up."""
    scale = getattr(evaluation.predictors[index].head, "feature_scale_", 1)
    summary = evaluation.fit_summary(index)
    return msgspec.structs.replace(summary, could_rescale=True, was_rescaled=bool(scale != 1))


def _reason_for(error: Exception) -> str:
    kind = "" if isinstance(error, ValueError) else f"{type(error).__name__}: "
    return textwrap.shorten(f"{kind}{error}", _LONGEST_REASON)


@dataclass
class Fitting:
    """The heads of one search on one source: those that were `written`, and what went wrong."""

    source: FeatureSource
    search: Search
    sweep: Path
    device: torch.device = CPU
    refit: Collection[Path] = ()
    """Folders whose heads are set aside and fitted again, though they are of this source."""
    written: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)

    def run(self, jobs: Sequence[Job]) -> "Fitting":
        """Fit what is missing for each job's trial and held-out set."""
        if self.source.hparams.get("nonlinear_classifier"):
            raise UserError("Heads are linear, so nonlinear_classifier must be false.")
        with locked(self.sweep / STATE_FOLDER / "locks" / f"{self.source.name}.lock"):
            for job in progress_bar(jobs, "Heads", leave=False):
                self._fit_missing(job)
            if not self.search.keep_features:
                self.source.discard_features(self.search.augmented_passes)
        return self

    def rows_on(self, job: Job) -> list[tuple[HeadRow, FoldersByDraw]]:
        """Give each row, with the folders of its heads for this job's trial and held-out set."""
        fine_tuned = bool(self.source.seen_domains)
        names = self.search.folders(self.sweep, job, fine_tuned, *self.source.folder_keys)
        rows: list[tuple[HeadRow, FoldersByDraw]] = []
        for row, by_draw in zip(self.search.rows, names, strict=True):
            rows.append((row, {draw: self.sweep / name for draw, name in by_draw.items()}))
        return rows

    def needs_fitting(self, folder: Path) -> bool:
        """Say whether the head of this folder is missing, damaged or out of date."""
        if folder in self.refit or not head_folders.is_current(folder, self.source.digest):
            return True
        return lacks_its_prior(folder, lambda: self.source)

    def _fit_missing(self, job: Job) -> None:
        """Fit each row that lacks a head on this job."""
        wanted = []
        outdated: list[Path] = []
        for row, folders in self.rows_on(job):
            to_fit = [folder for folder in folders.values() if self.needs_fitting(folder)]
            if to_fit:
                wanted.append((row, folders))
                outdated += filter(Path.exists, to_fit)
        if not wanted:
            return
        holdout = job.holdout(self.source.features.domain)
        draws = [self._draws(job, row, folders) for row, folders in wanted]
        evaluations = evaluate(
            self.source, holdout, draws, self.device, self.search.augmented_passes
        )
        head_folders.retire(outdated)
        for row, folders in wanted:
            # Taking each from the list frees its heads before the next row is fitted.
            self._write_row_or_failure(job, row, folders, evaluations.pop(0))

    def _draws(self, job: Job, row: HeadRow, folders: FoldersByDraw) -> Draws:
        """Give the hparams of all of a row's draws, also of those that exist.

        They are solved together, so that a resumed sweep rounds exactly as an undisturbed one does.
        """
        spec = registry.head_spec(row.head)
        hparams = []
        for draw in folders:
            hparams.append(
                {**self.source.hparams, **spec.of_draw(draw, job.trial_seed), **row.fixed}
            )
        return Draws(row.head, hparams, job.trial_seed)

    def _write_row_or_failure(
        self, job: Job, row: HeadRow, folders: FoldersByDraw, evaluation: Evaluation
    ) -> None:
        """Write the row's heads, or else note why it has none."""
        failure = None
        try:
            self._write_row(job, row, folders, evaluation)
        except OSError:
            raise
        except Exception as error:  # A row that cannot be fitted must not cost the others.
            label = self.source.row_prefix + row.label
            reason = _reason_for(error)
            failure = head_folders.Failure(job.dataset, label, list(job.test_envs), reason)
            self.problems.append(f"{label} cannot be fitted: {reason}")
        first_folder = next(iter(folders.values()))
        head_folders.record_outcome(first_folder, failure)

    def _write_row(
        self, job: Job, row: HeadRow, folders: FoldersByDraw, evaluation: Evaluation
    ) -> None:
        """Score the row's draws, and write those whose folders do not exist."""
        source = self.source
        adapts = registry.head_spec(row.head).adapts
        # A layer and its features give the logits again. Any other head must keep its own.
        layers_suffice = self.search.keep_features and source.can_be_reread and not adapts
        holdout = job.holdout(source.features.domain)
        scores = _score(evaluation, holdout, source.features.n_classes, layers_suffice)
        if any(of_draw.keeps_predictions for of_draw in scores):
            self._store_labels()
        first_folders: dict[int, Path] = {}  # Draws that are alike share one fit, and so one file.
        for index, (draw, folder) in enumerate(folders.items()):
            if folder.exists():
                continue
            record = Record(
                self._job_of_head(job, row, draw),
                step=source.step,
                accuracies=scores[index].accuracies,
                n_envs=len(holdout.splits),
                hparams=evaluation.draws.hparams[index],
                epoch=source.epoch,
                data_dir=str(source.data_dir) if source.data_dir else None,
                source=msgspec.structs.replace(
                    self._provenance, head=row.head, revision=row.revision
                ),
                uses_test_inputs=adapts,
                inputs=source.recorded_inputs,
                fit=_summary_of_fit(evaluation, index),
            )
            predictor = evaluation.predictors[index]
            twin = first_folders.setdefault(id(predictor), folder)
            head_folders.write(folder, record, predictor.layer, scores[index].predictions, twin)
            self.written.append(folder.name)
            if evaluation.encoding:  # What the head's layer takes in place of the columns.
                encoding = msgspec.json.encode(evaluation.encoding).decode()
                write_text(folder / "encoding.json", encoding)

    def _store_labels(self) -> None:
        """Store each row's class and domain, which stored predictions are scored against."""
        path = features.rows_path(self.sweep, self.source.digest)
        if not path.exists():
            save_stored(path, self.source.features.without_X(), {})

    def _job_of_head(self, backbone: Job, row: HeadRow, draw: int) -> Job:
        """Give the job that a head's record states: its backbone's, with its own name and draw."""
        overrides = {}
        for key, value in backbone.overrides.items():
            if not key.startswith(registry.PREFIXES):
                overrides[key] = value
        overrides.update(row.fixed)
        algorithm = self.source.row_prefix + row.label
        return replace(backbone, algorithm=algorithm, overrides=overrides, hparams_seed=draw)

    @cached_property
    def _provenance(self) -> Provenance:
        """What every head on this source records of it."""
        rows = self.source.features
        provenance = self.source.provenance()
        # A table's empty cells are NaN too, but it has no network that could have diverged.
        has_network = provenance.weights != "none"
        return msgspec.structs.replace(
            provenance,
            backbone_draws=len(self.search.seeds),
            diverged=has_network and (rows.have_diverged() or rows.have_collapsed()),
            class_balanced=self.source.class_balanced,
            augmented_passes=self.search.augmented_passes,
        )
