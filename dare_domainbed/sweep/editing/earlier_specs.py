"""Results that have the name of one of the spec's rows, though the spec has since changed it."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from dare_domainbed.cluster.status import ALIVE
from dare_domainbed.heads import registry
from dare_domainbed.loading.choice import FAST, LOADER, asks_for_fast
from dare_domainbed.store.job import Job
from dare_domainbed.store.results import JobResult, jobs_in
from dare_domainbed.sweep.editing.stale import StaleJob, SweepContents
from dare_domainbed.sweep.plan import Plan
from dare_domainbed.sweep.spec import Spec


def _planned_folders(planned: Plan, sweep: Path) -> set[Path]:
    folders: set[Path] = set()
    for stages in planned.backbones.values():
        folders.update((sweep / stage.markers[0]).parent for stage in stages)
    return folders


def _of_other_variants(spec: Spec, planned: Plan, contents: SweepContents) -> Iterator[StaleJob]:
    """Give the finished and live jobs for which a variant's name stood for other hparams."""
    variants = spec.trained_variants
    if not variants:
        return
    asked_for = _planned_folders(planned, contents.sweep)
    finished = {result.folder: result for result in contents.training_jobs if result.finished}
    rows = {folder: row for folder, (_, row) in contents.run_of_folder.items()}
    rows.update({folder: result.job.algorithm for folder, result in finished.items()})
    for folder, row in rows.items():
        launch = contents.launches.get(folder)
        if row not in variants or folder in asked_for or launch is None:
            continue
        if launch.variants.get(row, variants[row]) == variants[row]:
            continue
        if folder in finished or contents.state_of(folder) in ALIVE:
            change = f"[variants.{row}] has changed"
            yield StaleJob(folder, row, spec.parent_of(row), "", finished.get(folder), change)


def _with_the_other_loader(job: Job) -> Job:
    overrides = {key: value for key, value in job.overrides.items() if key != LOADER}
    if not asks_for_fast(job.overrides):
        overrides[LOADER] = FAST
    return replace(job, overrides=overrides)


def _of_the_other_loader(planned: Plan, contents: SweepContents) -> Iterator[StaleJob]:
    """Give the finished jobs that would be trained again only because the loader differs."""
    asked_for = _planned_folders(planned, contents.sweep)
    for result in contents.training_jobs:
        if not result.finished or result.folder in asked_for:
            continue
        twin = result.folder.with_name(_with_the_other_loader(result.job).name)
        if twin in asked_for and not twin.exists():
            line = f'loader = "{FAST}"'
            change = f"The spec has gained {line}"
            if asks_for_fast(result.job.overrides):
                change = f"The spec has lost {line}"
            row = contents.row_of(result)
            yield StaleJob(result.folder, row, result.job.parent, "", result, change)


def all_stale_jobs(spec: Spec, planned: Plan, contents: SweepContents) -> list[StaleJob]:
    """Give the training jobs that an edit of the spec, or else of the code, has made stale."""
    if not spec.trained:
        return []
    by_folder = {job.folder: job for job in contents.stale_jobs(spec.algorithms)}
    for job in _of_other_variants(spec, planned, contents):
        by_folder[job.folder] = job
    for job in _of_the_other_loader(planned, contents):
        by_folder[job.folder] = job
    return list(by_folder.values())


def heads_of_other_variants(spec: Spec, contents: SweepContents) -> list[JobResult]:
    """Give the stored heads for which a variant's name stood for another head or other hparams."""
    if all(row.label == row.head for row in spec.rows):
        return []
    datasets = {*spec.file.datasets, *(path.stem for path in spec.features)}
    found = []
    for result in jobs_in(contents.sweep, skipped=contents.known_heads):
        job, source = result.job, result.last.source
        if source is None or job.dataset not in datasets:
            continue
        fixed = {
            key: job.overrides[key] for key in job.overrides if key.startswith(registry.PREFIXES)
        }
        for row in spec.on(job.dataset).rows:
            has_its_name = row.label in (job.algorithm, job.algorithm.partition("+")[2])
            is_variant = row.label != row.head
            if is_variant and has_its_name and (source.head, fixed) != (row.head, row.fixed):
                found.append(result)
    return found
