"""The diagnosis of a finished sweep's own backbones."""

import os
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from dare_domainbed.checks.catalog import require
from dare_domainbed.checks.needs import Needs
from dare_domainbed.data.kinds import DEALT_AT_RANDOM
from dare_domainbed.diagnosis.arms import CHEATING_FULL, ERM, Case, Measures, run_arms
from dare_domainbed.diagnosis.study import Study, measure
from dare_domainbed.errors import UserError, unknown_name
from dare_domainbed.evaluation.source import FeatureSource
from dare_domainbed.files import STATE_FOLDER
from dare_domainbed.host import declarations
from dare_domainbed.host.checkpoints import BEFORE_2024
from dare_domainbed.host.weights import has_pretrained_backbone
from dare_domainbed.networks.extraction import best_device
from dare_domainbed.notices import warn
from dare_domainbed.pipeline import finished
from dare_domainbed.pipeline.data_folders import data_folders
from dare_domainbed.pipeline.plan import CHEATING_FOLDER
from dare_domainbed.progress import progress_bar
from dare_domainbed.report import fairness, variants
from dare_domainbed.report.collect import environment_names
from dare_domainbed.report.unlike import settings_of
from dare_domainbed.sources.checkpoint import CheckpointSource
from dare_domainbed.sources.pretrained import PretrainedSource
from dare_domainbed.store import provenance
from dare_domainbed.store.features import FeatureCache
from dare_domainbed.store.job import Job
from dare_domainbed.store.records import CHECKPOINT, RESULTS, Record
from dare_domainbed.store.results import JobResult, read_finished
from dare_domainbed.store.sweeps import read_sweeps

_OF_THE_HEAD = ("head", "dare_", "revision", "augmented_passes")


@dataclass(frozen=True)
class Request:
    """The flags of `diagnose --input_dir`."""

    inputs: Sequence[Path]
    data_dir: Path | None = None
    datasets: Collection[str] | None = None
    n_hparams: int = 20
    n_trials: int | None = None
    control: bool = True


def _is_pretrained(result: JobResult) -> bool:
    return bool(result.last.source and not result.last.source.fine_tuned)


def _of_the_backbone(settings: variants.Settings) -> variants.Settings:
    return {key: value for key, value in settings.items() if not key.startswith(_OF_THE_HEAD)}


def _backbone_settings(result: JobResult) -> variants.Settings:
    return _of_the_backbone(variants.settings(result))


def _validation(result: JobResult) -> tuple[float, int]:
    """Rank a backbone by the training domains at its last step, which is what model.pkl holds."""
    envs = set(range(result.last.n_envs)) - set(result.job.test_envs)
    return float(np.mean([result.last.accuracy(e, "out") for e in envs])), result.job.hparams_seed


def _cheating_jobs(sweeps: Collection[Path]) -> list[JobResult]:
    records = (path for sweep in sweeps for path in (sweep / CHEATING_FOLDER).glob(f"*/{RESULTS}"))
    results = (read_finished(path.parent) for path in sorted(records))
    return [one for one in results if one and (one.folder / CHECKPOINT).is_file()]


class _Diagnoser:
    """Fills one study. It keeps the sources that serve several held-out domains."""

    def __init__(self, request: Request, study: Study, cheating: Sequence[JobResult]) -> None:
        self.request, self.study, self.wants_control = request, study, request.control
        self.cheating = {result.job.trial_seed: result for result in cheating}
        # Features are kept only in a sweep that is ours: a stock one is left as it is.
        ours = (d for d in request.inputs if os.access(d / STATE_FOLDER, os.W_OK))
        self.cache = FeatureCache(next(ours, None), request.inputs)
        self._frozen: PretrainedSource | None = None
        self._cheater: CheckpointSource | None = None

    def _pretrained(self, record: Record, data_dir: Path | None) -> PretrainedSource:
        if not self._frozen:
            # The network is the one that the job began with, whatever today's defaults are.
            recorded = {**BEFORE_2024, **(record.hparams or {})}
            overrides = {**{key: recorded[key] for key in BEFORE_2024}, **record.job.overrides}
            self._frozen = PretrainedSource(record.job.dataset, overrides, data_dir, self.cache)
        return self._frozen

    def _case(self, job: Job, source: FeatureSource) -> Case:
        splits = job.holdout(source.features.domain).splits
        return Case(source, splits, job.test_envs[0], job.trial_seed, best_device())

    def _cheating_full(self, case: Case, honest: CheckpointSource) -> dict[str, float]:
        if not (result := self.cheating.get(case.trial)):
            self.study.notes.append(
                f"A trial has no finished {CHEATING_FULL} job. `launch` runs those for a spec with "
                "cheating = true."
            )
            return {}
        if not self._cheater or self._cheater.record is not result.last:
            self._cheater = CheckpointSource.of_result(result, honest.data_dir, self.cache)
        if self._cheater.data_digest != honest.data_digest:
            self.study.notes.append(f"No {CHEATING_FULL}: its job dealt the images out otherwise.")
            return {}
        return {CHEATING_FULL: case.score(self._cheater.own_head, self._cheater.features)}

    def _control(self, job: Job, honest: CheckpointSource) -> dict[str, float]:
        if (
            not has_pretrained_backbone(job.dataset, honest.hparams)
            or job.dataset in DEALT_AT_RANDOM
        ):
            self.study.notes.append("There is no control, since no pretrained backbone fits here.")
        elif self.wants_control:
            try:
                case = self._case(job, self._pretrained(honest.record, honest.data_dir))
            except UserError as error:
                warn(f"The pretrained control is left out. {error}")
                self.wants_control = False
                return {}
            return run_arms(case, self.request.n_hparams, curve=False).arms
        return {}

    def _measure(self, case: Case) -> Measures:
        [self.study.measures[case.test_env, case.trial]] = measure([case], self.request.n_hparams)
        return self.study.measures[case.test_env, case.trial]

    def add(self, result: JobResult) -> None:
        job, data_dir = result.job, finished.data_dir_of(result, self.request.data_dir)
        if _is_pretrained(result):
            self._measure(self._case(job, self._pretrained(result.last, data_dir)))
            return
        source = CheckpointSource.of_result(result, data_dir, self.cache)
        source.matches_its_job()
        measures = self._measure(case := self._case(job, source))
        measures.arms.update(
            {ERM: case.score(source.own_head), **self._cheating_full(case, source)}
        )
        measures.control = self._control(job, source)


def _experiments(results: Sequence[JobResult]) -> dict[str, list[JobResult]]:
    """Group the jobs by dataset, and within it by any setting in which their backbones differ."""
    by_dataset = defaultdict(list)
    every = settings_of(results, data_folders(results))
    for result, settings in zip(results, every, strict=True):
        by_dataset[result.job.dataset].append((result, _of_the_backbone(settings)))
    groups = defaultdict(list)
    for dataset, members in sorted(by_dataset.items()):
        telling = variants.differing(one for _, one in members) - {"route", "backbone_draws"}
        for result, one in members:
            groups[variants.label(dataset, one, telling)].append(result)
    return groups


def diagnose(request: Request) -> list[Study]:
    sweeps = read_sweeps(request.inputs, declarations.default_steps)
    single = [result for result in sweeps.results if len(result.job.test_envs) == 1]
    results = finished.with_checkpoints(filter(finished.is_erm, single), sweeps)
    results += filter(_is_pretrained, single)
    lack = "There is no finished ERM job with a checkpoint and one test env to diagnose."
    sweeps.require(results, lack)
    present = {result.job.dataset for result in results}
    for name in sorted(set(request.datasets or ()) - present):
        raise unknown_name("dataset in these runs:", name, present)
    results = [result for result in results if result.job.dataset in (request.datasets or present)]
    trials = sorted({result.job.trial_seed for result in results})[: request.n_trials]
    finished.declare_recorded_folders(results)
    for name, where in {
        (r.job.dataset, finished.data_dir_of(r, request.data_dir)) for r in results
    }:
        require(Needs([name], where), "heads")
    known, cheating = (
        provenance.of_results(results),
        _cheating_jobs({r.folder.parent for r in results}),
    )
    fairness.of_launches(results, known)

    studies = []
    for title, group in _experiments(results).items():
        dataset, settings = group[0].job.dataset, _backbone_settings(group[0])
        study = Study(title, environment_names(dataset, group, declarations.environments, known))
        alike = [
            r for r in cheating if r.job.dataset == dataset and _backbone_settings(r) == settings
        ]
        diagnoser = _Diagnoser(request, study, alike)
        ranked = (one for one in sorted(group, key=_validation) if one.job.trial_seed in trials)
        best = {(result.job.trial_seed, result.job.test_envs[0]): result for result in ranked}
        for key in progress_bar(sorted(best), f"Diagnosing {dataset}", leave=False):
            diagnoser.add(best[key])
        if absent := [
            name for env, name in enumerate(study.envs) if all(e != env for _, e in best)
        ]:
            study.notes.append(f"X: no finished job holds out {', '.join(absent)} alone.")
        studies += [study] if best else []
    return studies
