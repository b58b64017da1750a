"""Which networks of some finished sweeps are diagnosed, and under which titles."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

from dare_domainbed.experiments.backbones import (
    HEAD_PREFIXES,
    LAST,
    SELECTED,
    Backbones,
    record_at,
)
from dare_domainbed.experiments.grouping import settings_of
from dare_domainbed.experiments.settings import Settings, differing, full_label, own_settings
from dare_domainbed.sources import finished
from dare_domainbed.sources.data_folders import data_folders
from dare_domainbed.store import checkpoint_files
from dare_domainbed.store.results import JobResult, read_finished
from dare_domainbed.store.sweeps import Sweeps

FROZEN = "none"  # The `weights` of a source that no job of the sweep trained.
_HEAD_SETTINGS = ("head", "revision", "recipe", "augmented_passes")


@dataclass(frozen=True)
class Backbone:
    """A training job and which of its weights; or, with `FROZEN`, any head on a frozen source."""

    result: JobResult
    weights: str
    is_main: bool = False
    """Whether it is ERM at the step that its heads stand on, which the diagnosis is about."""

    def title_settings(self) -> Settings:
        """Give what its title must say, to tell it from the main backbone."""
        if self.is_main or self.weights == FROZEN:
            return {}
        if self.result.job.algorithm == "ERM":
            return {"weights": self.weights}
        if self.weights == LAST:
            return {"algorithm": self.result.job.algorithm}
        return {"algorithm": self.result.job.algorithm, "weights": self.weights}

    def validation(self) -> tuple[float, int]:
        """Rank it by the training domains, at the step that it stands for."""
        record = record_at(self.result, self.weights)
        return checkpoint_files.validation_accuracy(record), self.result.job.hparams_seed


def _without_the_heads(settings: Settings) -> Settings:
    kept = {}
    for key, value in settings.items():
        if key not in _HEAD_SETTINGS and not key.startswith(HEAD_PREFIXES):
            kept[key] = value
    return kept


def training_settings(result: JobResult) -> Settings:
    """Give the settings of a job that decide its network."""
    return _without_the_heads(own_settings(result))


def _is_on_a_frozen_source(result: JobResult) -> bool:
    source = result.last.source
    return source is not None and (not source.fine_tuned or finished.is_of_a_file(result))


def _under_heads(results: Sequence[JobResult]) -> list[Backbone]:
    """Give each training job and weights that a head among these was fitted on, once."""
    in_the_sweeps = Backbones(results)
    read_job = cache(read_finished)
    found = {}
    for head in results:
        source = head.last.source
        if not source or _is_on_a_frozen_source(head):
            continue
        job = in_the_sweeps.of(head)
        if not job:
            checkpoint = source.find_checkpoint(head.folder)
            job = read_job(checkpoint.parent) if checkpoint else None
        if job and _has_its_weights(job, source.weights):
            found[job.folder, source.weights] = Backbone(job, source.weights)
    return [found[key] for key in sorted(found)]


def _has_its_weights(result: JobResult, weights: str) -> bool:
    checkpoint = checkpoint_files.file_of(result, record_at(result, weights))
    return result.has_the_checkpoint and checkpoint.is_file()


def _main_step(jobs: Sequence[JobResult], under_heads: Sequence[Backbone]) -> str:
    """Choose the step at which one experiment's ERM jobs are diagnosed.

    It is the selected one if every job kept that, unless their heads all stand on the last.
    """
    folders = {job.folder for job in jobs}
    steps = {backbone.weights for backbone in under_heads if backbone.result.folder in folders}
    if LAST in steps and SELECTED not in steps:
        return LAST
    if all(_has_its_weights(job, SELECTED) for job in jobs):
        return SELECTED
    return LAST


def backbones_in(sweeps: Sweeps) -> list[Backbone]:
    """Give ERM's jobs with one test env, and whatever else the sweeps' heads were fitted on."""
    results = [result for result in sweeps.results if len(result.job.test_envs) == 1]
    under_heads = _under_heads(results)
    erm_jobs = finished.with_checkpoints(finished.trained_by(["ERM"], results), sweeps)
    known = {job.folder for job in erm_jobs}
    for backbone in under_heads:  # Heads may have been given without their backbones' sweep.
        job = backbone.result
        is_new = job.job.algorithm == "ERM" and job.folder not in known
        if is_new and backbone.weights in (LAST, SELECTED):
            erm_jobs.append(job)
            known.add(job.folder)

    experiments = defaultdict(list)
    for job, settings in zip(erm_jobs, settings_of(erm_jobs, data_folders(erm_jobs)), strict=True):
        experiments[job.job.dataset, frozenset(settings.items())].append(job)
    found = []
    for jobs in experiments.values():
        step = _main_step(jobs, under_heads)
        found += [Backbone(job, step, is_main=True) for job in jobs]

    main = {(backbone.result.folder, backbone.weights) for backbone in found}
    for result in filter(_is_on_a_frozen_source, results):
        found.append(Backbone(result, FROZEN))
    for backbone in under_heads:
        if (backbone.result.folder, backbone.weights) not in main:
            found.append(backbone)
    return found


def by_title(backbones: Sequence[Backbone]) -> dict[str, list[Backbone]]:
    """Group backbones by dataset, and within it by any setting in which they differ."""
    results = [backbone.result for backbone in backbones]
    all_settings = settings_of(results, data_folders(results))
    by_dataset = defaultdict(list)
    for backbone, settings in zip(backbones, all_settings, strict=True):
        by_dataset[backbone.result.job.dataset].append((backbone, _without_the_heads(settings)))

    groups = defaultdict(list)
    for dataset in sorted(by_dataset):
        members = by_dataset[dataset]
        keys = differing(settings for _, settings in members) - {"route", "backbone_draws"}
        for backbone, settings in members:
            unusual = backbone.title_settings()
            title = full_label(dataset, {**settings, **unusual}, keys | unusual.keys())
            groups[title].append(backbone)
    return groups
