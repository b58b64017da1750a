"""Carrying out a request, and writing each head as an ordinary DomainBed job.

A launched run's worker is this module, with requests as JSON for its arguments.
"""

import sys
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import msgspec
import numpy as np
import torch

from dare_domainbed.data.splits import Holdout
from dare_domainbed.devices import require_gpu_if_asked_for, resolve_device
from dare_domainbed.errors import UserError
from dare_domainbed.evaluation.evaluate import Draws, Evaluation, evaluate
from dare_domainbed.evaluation.source import FeatureSource
from dare_domainbed.files import STATE_FOLDER, write_text
from dare_domainbed.heads import registry
from dare_domainbed.locks import locked
from dare_domainbed.notices import plain_warnings
from dare_domainbed.probing.priors import lacks_its_prior
from dare_domainbed.probing.request import OnJob, Request
from dare_domainbed.probing.search import HeadRow, Search
from dare_domainbed.progress import progress_bar
from dare_domainbed.report.predictions.stored import NO_PROBABILITIES, as_arrays
from dare_domainbed.store import features, head_folders
from dare_domainbed.store.job import Job
from dare_domainbed.store.records import Provenance, Record, accuracy_key
from dare_domainbed.store.results import jobs_in

Folders = Mapping[int, Path]  # By draw.


def _score(
    evaluation: Evaluation, holdout: Holdout, n_classes: int, keep: Sequence[bool]
) -> tuple[list[dict[str, float]], list[dict[str, np.ndarray]]]:
    """Give each draw's accuracies; and, if it is to `keep` them, its predictions as arrays."""
    accuracies: list[dict[str, float]] = [{} for _ in keep]
    kept: list[dict[str, np.ndarray]] = [{} for _ in keep]
    scored = holdout.scored()
    whole = head_folders.keeps_logits(sum(map(len, scored.values())), n_classes)
    for env, split in enumerate(holdout.splits):
        for draw, pair in enumerate(evaluation.predict(env, split.in_rows, split.out_rows)):
            for name, predictions in zip(("in", "out"), pair, strict=True):
                accuracies[draw][accuracy_key(env, name)] = predictions.accuracy()
                if keep[draw] and (env, name) in scored:
                    kept[draw].update(as_arrays((env, name), predictions, whole))
    for arrays, predictor in zip(kept, evaluation.predictors, strict=True):
        if not predictor.has_probabilities:
            arrays.update(NO_PROBABILITIES)
    return accuracies, kept


@dataclass
class Fitting:
    """The heads of one search on one source: those that were `written`, and what went wrong."""

    source: FeatureSource
    search: Search
    sweep: Path
    device: torch.device
    written: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)

    @cached_property
    def _provenance(self) -> Provenance:
        rows = self.source.features
        return msgspec.structs.replace(
            self.source.provenance(),
            backbone_draws=len(self.search.seeds),
            diverged=rows.have_diverged() or rows.have_collapsed(),
            class_balanced=self.source.class_balanced,
            augmented_passes=self.search.augmented_passes,
        )

    def _write_row(self, job: Job, row: HeadRow, folders: Folders, evaluation: Evaluation) -> None:
        source, adapts = self.source, registry.head_spec(row.head).adapts
        # A layer and its features give the logits again. Any other head must keep its own.
        again = self.search.keep_features and source.can_be_reread and not adapts
        keep = [not (again and one.is_layer) for one in evaluation.predictors]
        holdout = job.holdout(source.features.domain)
        accuracies, predictions = _score(evaluation, holdout, source.features.n_classes, keep)
        if any(keep) and not (path := features.rows_path(self.sweep, source.digest)).exists():
            features.save(path, source.features.without_X(), {})
        inherited = {k: v for k, v in job.overrides.items() if not k.startswith(registry.PREFIXES)}
        job = replace(
            job, algorithm=source.row_prefix + row.label, overrides={**inherited, **row.fixed}
        )
        firsts: dict[int, Path] = {}  # Draws that are alike share one fit, and so one file.
        for at, (draw, folder) in enumerate(folders.items()):
            record = Record(
                replace(job, hparams_seed=draw),
                source.step,
                accuracies[at],
                len(holdout.splits),
                evaluation.draws.hparams[at],
                source.epoch,
                str(source.data_dir) if source.data_dir else None,
                msgspec.structs.replace(self._provenance, head=row.head, revision=row.revision),
                uses_test_inputs=adapts,
                inputs=source.recorded_inputs,
                fit=evaluation.fit(at),
            )
            if not folder.exists():
                predictor = evaluation.predictors[at]
                first = firsts.setdefault(id(predictor), folder)
                head_folders.write(folder, record, predictor.layer, predictions[at], first)
                self.written.append(folder.name)
                if evaluation.encoding:  # What the head's layer takes in place of the columns.
                    text = msgspec.json.encode(evaluation.encoding).decode()
                    write_text(folder / "encoding.json", text)

    def _draws(self, job: Job, row: HeadRow, folders: Folders) -> Draws:
        # All of a row's draws are solved together, also if some exist, so that a resumed sweep
        # rounds exactly as an undisturbed one does.
        drawn = (registry.head_spec(row.head).of_draw(draw, job.trial_seed) for draw in folders)
        hparams = [{**self.source.hparams, **one, **row.fixed} for one in drawn]
        return Draws(row.head, hparams, job.trial_seed)

    def _is_stale(self, folder: Path) -> bool:
        is_current = head_folders.is_current(folder, self.source.digest)
        return not is_current or lacks_its_prior(folder, lambda: self.source)

    def _fit_missing(self, job: Job) -> None:
        source, wanted = self.source, []
        outdated: list[Path] = []
        named = self.search.folders(self.sweep, job, bool(source.seen_domains), *source.folder_keys)
        for row, names in zip(self.search.rows, named, strict=True):
            folders = {draw: self.sweep / name for draw, name in names.items()}
            if stale := list(filter(self._is_stale, folders.values())):
                wanted.append((row, folders))
                outdated += filter(Path.exists, stale)
        if not wanted:
            return
        holdout, searches = (
            job.holdout(source.features.domain),
            [self._draws(job, *w) for w in wanted],
        )
        evaluations = evaluate(source, holdout, searches, self.device, self.search.augmented_passes)
        head_folders.retire(outdated)
        for row, folders in wanted:
            label, failure = source.row_prefix + row.label, None
            try:
                self._write_row(job, row, folders, evaluations.pop(0))
            except OSError:
                raise
            except Exception as error:  # A row that cannot be fitted must not cost the others.
                name = "" if isinstance(error, ValueError) else f"{type(error).__name__}: "
                reason = textwrap.shorten(f"{name}{error}", 400)
                failure = head_folders.Failure(job.dataset, label, list(job.test_envs), reason)
                self.problems.append(f"{label} cannot be fitted: {reason}")
            head_folders.record_outcome(next(iter(folders.values())), failure)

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


def retire_outdated(source: FeatureSource, sweep: Path) -> None:
    """Set aside the heads of what this source was before, so that they are fitted again."""
    head_folders.retire([one.folder for one in jobs_in(sweep) if source.outdates(one.last)])


def carry_out(request: Request, device: torch.device) -> tuple[list[str], str]:
    """Give the folders of the new heads, and what went wrong."""
    try:
        source, jobs = request.open(device)
        request.search.record_revisions(Path(request.sweep))
        if not isinstance(request.source, OnJob):  # Also the heads that are not asked for now.
            retire_outdated(source, Path(request.sweep))
        fitting = Fitting(source, request.search, Path(request.sweep), device).run(jobs)
    except UserError as error:
        return [], str(error)
    return fitting.written, " ".join(dict.fromkeys(fitting.problems))


if __name__ == "__main__":
    try:
        with plain_warnings():
            require_gpu_if_asked_for()
            requests = [msgspec.json.decode(text, type=Request) for text in sys.argv[1:]]
            if problems := " ".join(
                carry_out(request, resolve_device("auto"))[1] for request in requests
            ).strip():
                raise UserError(problems)
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")
