"""Fitting a search's heads on one source, and writing each as an ordinary DomainBed job."""

import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np

from dare_domainbed.data.splits import Holdout
from dare_domainbed.devices import chosen_device
from dare_domainbed.evaluation.evaluate import Draws, Evaluation, evaluate
from dare_domainbed.evaluation.source import FeatureSource
from dare_domainbed.files import STATE_FOLDER
from dare_domainbed.heads import registry
from dare_domainbed.host.hparams import check_linear_head
from dare_domainbed.locks import locked
from dare_domainbed.pipeline import finished
from dare_domainbed.pipeline.predictions.stored import NO_PROBABILITIES, as_arrays
from dare_domainbed.progress import progress_bar
from dare_domainbed.store import failures, features, head_folders
from dare_domainbed.store.failures import Failure
from dare_domainbed.store.inputs import Inputs
from dare_domainbed.store.job import Job
from dare_domainbed.store.records import Provenance, Record, accuracy_key
from dare_domainbed.store.search import HeadRow, Search

Wanted = Sequence[tuple[HeadRow, Mapping[int, Path]]]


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


def _fit_rows(
    source: FeatureSource,
    provenance: Provenance,
    inputs: Inputs,
    job: Job,
    wanted: Wanted,
    keeps_features: bool,
) -> Iterator[str]:
    """Yield what went wrong: a row that cannot be fitted must not cost the others."""
    # All of a row's draws are solved together, also if some exist, so that a resumed sweep rounds
    # exactly as an undisturbed one does.
    searches = []
    for row, folders in wanted:
        drawn = (registry.head_spec(row.head).of_draw(draw, job.trial_seed) for draw in folders)
        searches.append(
            Draws(
                row.head, [{**source.hparams, **one, **row.fixed} for one in drawn], job.trial_seed
            )
        )
    holdout = job.holdout(source.features.domain)
    evaluations = evaluate(source, holdout, searches, chosen_device(), provenance.augmented_passes)
    inherited = {k: v for k, v in job.overrides.items() if not k.startswith(registry.PREFIXES)}
    for row, folders in wanted:
        evaluation, adapts = evaluations.pop(0), registry.head_spec(row.head).adapts
        first, label = next(iter(folders.values())), source.row_prefix + row.label
        try:
            # A layer and its features give the logits again. Any other head must keep its own.
            again = keeps_features and not adapts
            keep = [not (again and one.is_layer) for one in evaluation.predictors]
            accuracies, predictions = _score(evaluation, holdout, source.features.n_classes, keep)
        except Exception as error:  # Out of memory, a failed factorisation, a user's own code.
            kind = "" if isinstance(error, ValueError) else f"{type(error).__name__}: "
            reason = textwrap.shorten(f"{kind}{error}", 400)
            failures.record(first, Failure(job.dataset, label, list(job.test_envs), reason))
            yield f"{label} cannot be fitted: {reason}"
            continue
        if any(keep) and not (path := features.rows_path(first.parent, source.digest)).exists():
            features.save(path, source.features.without_X(), {})
        of_row = replace(job, algorithm=label, overrides={**inherited, **row.fixed})
        for at, (draw, folder) in enumerate(folders.items()):
            record = Record(
                replace(of_row, hparams_seed=draw),
                source.step,
                accuracies[at],
                len(holdout.splits),
                evaluation.draws.hparams[at],
                source.epoch,
                str(source.data_dir) if source.data_dir else None,
                msgspec.structs.replace(provenance, head=row.head, revision=row.revision),
                uses_test_inputs=adapts,
                inputs=inputs,
                fit=evaluation.fit(at),
            )
            if not folder.exists():
                head_folders.write(folder, record, evaluation.predictors[at].layer, predictions[at])
        failures.record(first, None)


def retire_outdated(sources: Sequence[FeatureSource], sweep: Path) -> None:
    """Set aside the heads of what these sources were before, so that they are fitted again."""
    heads = (one for one in finished.jobs_in(sweep) if one.last.source) if sources else ()
    head_folders.retire([h.folder for h in heads if any(s.outdates(h.last) for s in sources)])


def fit_source(
    source: FeatureSource, jobs: Sequence[Job], search: Search, sweep: Path
) -> tuple[list[str], list[str]]:
    """Fit what is missing for each job's trial and held-out set. Give new folders, and problems."""
    check_linear_head(search.rows[0].label, source.hparams)
    locks = sweep / STATE_FOLDER / "locks"
    locks.mkdir(parents=True, exist_ok=True)
    written, provenance, inputs = [], None, None
    problems: list[str] = []
    with locked(locks / f"{source.name}.lock"):
        for job in progress_bar(jobs, "Heads", leave=False):
            wanted, missing = [], []
            named = search.folders(sweep, job, bool(source.seen_domains), *source.variant)
            for row, names in zip(search.rows, named, strict=True):
                folders = {draw: sweep / name for draw, name in names.items()}
                absent = [
                    f for f in folders.values() if not head_folders.is_current(f, source.digest)
                ]
                wanted += [(row, folders)] if absent else []
                missing += absent
            if wanted:
                provenance = provenance or msgspec.structs.replace(
                    source.provenance(),
                    backbone_draws=len(search.seeds),
                    diverged=source.features.have_diverged() or source.features.have_collapsed(),
                    class_balanced=source.class_balanced,
                    augmented_passes=search.augmented_passes,
                )
                inputs = inputs or source.recorded_inputs()
                head_folders.retire([path for path in missing if path.exists()])
                keeps_features = search.keep_features and source.can_be_reread
                problems += _fit_rows(source, provenance, inputs, job, wanted, keeps_features)
                written += [path.name for path in missing if path.exists()]
        if not search.keep_features:
            source.discard_features(search.augmented_passes)
    return written, list(dict.fromkeys(problems))
