"""The diagnosis of a finished sweep's own backbones."""

import os
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from dare_domainbed.checks.catalog import require_data
from dare_domainbed.data.digits import DEALT_AT_RANDOM
from dare_domainbed.devices import CPU
from dare_domainbed.diagnosis.arms import CHEATING_FULL, ERM, Case, Scores, run_arms
from dare_domainbed.diagnosis.arrays import run_cases
from dare_domainbed.diagnosis.study import Study
from dare_domainbed.errors import UserError, unknown_name
from dare_domainbed.evaluation.source import FeatureSource
from dare_domainbed.experiments.grouping import settings_of
from dare_domainbed.experiments.settings import (
    Settings,
    differing,
    full_label,
    grouped,
    own_settings,
)
from dare_domainbed.files import STATE_FOLDER
from dare_domainbed.host import declarations
from dare_domainbed.host.backbones.pretrained import has_pretrained_backbone
from dare_domainbed.host.backbones.trained import BEFORE_2024
from dare_domainbed.notices import abridged, warn
from dare_domainbed.progress import progress_bar
from dare_domainbed.report.boards import warnings
from dare_domainbed.report.boards.domains import DomainNames
from dare_domainbed.sources import catalog as sources
from dare_domainbed.sources import finished
from dare_domainbed.sources.checkpoint import CheckpointSource
from dare_domainbed.sources.data_folders import data_folders
from dare_domainbed.sources.file import FileSource
from dare_domainbed.store import checkpoint_files, launches
from dare_domainbed.store.features import FeatureCache
from dare_domainbed.store.job import Job
from dare_domainbed.store.records import CHECKPOINT, RESULTS, Record
from dare_domainbed.store.results import JobResult, read_finished
from dare_domainbed.store.sweeps import CHEATING_FOLDER, Sweeps, read_sweeps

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
    device: torch.device = CPU


@dataclass(frozen=True)
class _Backbone:
    """A training job and which of its weights; or, with "none", any head on a frozen source."""

    result: JobResult
    weights: str = "last"

    @property
    def unusual(self) -> Settings:
        """What sets it apart from ERM's last step, which the diagnosis is about by default."""
        trained_by = "ERM" if self.weights == "none" else self.result.job.algorithm
        own = {"algorithm": trained_by, "weights": self.weights}
        return {key: value for key, value in own.items() if value not in ("ERM", "last", "none")}

    def validation(self) -> tuple[float, int]:
        """Rank it by the training domains, at the step that it stands for."""
        records = self.result.records
        record = checkpoint_files.selected(records) if self.weights == "selected" else records[-1]
        return checkpoint_files.validation_accuracy(record), self.result.job.hparams_seed


def _backbones(sweeps: Sweeps) -> list[_Backbone]:
    """Give ERM's jobs, and whatever else the sweeps' heads were fitted on."""
    single = [result for result in sweeps.results if len(result.job.test_envs) == 1]
    erm = finished.with_checkpoints(finished.trained_by(["ERM"], single), sweeps)
    found, behind = list(map(_Backbone, erm)), set()
    for head in single:
        if (provenance := head.last.source) and (
            not provenance.fine_tuned or finished.is_of_a_file(head)
        ):
            found.append(_Backbone(head, "none"))
        elif provenance and (file := provenance.find_checkpoint(head.folder)):
            behind.add((file.parent, provenance.weights))
    for folder, weights in sorted(behind):
        if (result := read_finished(folder)) and (backbone := _Backbone(result, weights)).unusual:
            found.append(backbone)
    return found


def _of_the_backbone(settings: Settings) -> Settings:
    return {key: value for key, value in settings.items() if not key.startswith(_OF_THE_HEAD)}


def _backbone_settings(result: JobResult) -> Settings:
    return _of_the_backbone(own_settings(result))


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
        self._frozen: FeatureSource | None = None
        self._cheater: CheckpointSource | None = None

    def _pretrained(self, record: Record, data_dir: Path | None) -> FeatureSource:
        if not self._frozen and record.source and record.source.weights == "none":
            if not (file := Path(record.source.checkpoint)).exists():
                raise UserError(f"{file} is gone. Name its new place with `diagnose --features`.")
            self._frozen = FileSource(file, record.source.columns)
            if self._frozen.digest != record.source.origin:
                raise UserError(f"{file} has changed since its heads were fitted. Fit them anew.")
        if not self._frozen:
            # The network is the one that the job began with, whatever today's defaults are.
            recorded = {**BEFORE_2024, **(record.hparams or {})}
            overrides = {**{key: recorded[key] for key in BEFORE_2024}, **record.job.overrides}
            self._frozen = sources.pretrained(
                record.job.dataset, overrides, data_dir, self.cache, device=self.request.device
            )
        return self._frozen

    def _case(self, job: Job, source: FeatureSource) -> Case:
        splits = job.holdout(source.features.domain).splits
        return Case(source, splits, job.test_envs[0], job.trial_seed, self.request.device)

    def _cheating_full(self, case: Case, honest: CheckpointSource) -> dict[str, float]:
        if not (result := self.cheating.get(case.trial)):
            self.study.notes.append(
                f"A trial has no finished {CHEATING_FULL} job. `launch` runs those for a spec with "
                "cheating = true."
            )
            return {}
        if not self._cheater or self._cheater.record is not result.last:
            self._cheater = CheckpointSource(
                result, honest.data_dir, self.cache, device=self.request.device
            )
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

    def _run(self, case: Case) -> Scores:
        [self.study.scores[case.test_env, case.trial]] = run_cases([case], self.request.n_hparams)
        return self.study.scores[case.test_env, case.trial]

    def add(self, backbone: _Backbone) -> None:
        result = backbone.result
        job, data_dir = result.job, finished.data_dir_of(result, self.request.data_dir)
        if backbone.weights == "none":
            self._run(self._case(job, self._pretrained(result.last, data_dir)))
            return
        source = sources.OF_A_JOB[backbone.weights](
            result, data_dir, self.cache, device=self.request.device
        )
        scores = self._run(case := self._case(job, source))
        scores.arms[ERM] = case.score(source.own_head)
        if backbone.unusual:
            self.study.notes.append(f"The arm {ERM} is this backbone's own head.")
        else:
            scores.arms.update(self._cheating_full(case, source))
            scores.control = self._control(job, source)


def _experiments(backbones: Sequence[_Backbone]) -> dict[str, list[_Backbone]]:
    """Group them by dataset, and within it by any setting in which they differ."""
    results = [backbone.result for backbone in backbones]
    settings = map(_of_the_backbone, settings_of(results, data_folders(results)))
    pairs = zip(backbones, settings, strict=True)
    by_dataset = grouped((one.result.job.dataset, (one, own)) for one, own in pairs)
    groups = defaultdict(list)
    for dataset, members in sorted(by_dataset.items()):
        distinguishing = differing(one for _, one in members) - {"route", "backbone_draws"}
        for backbone, one in members:
            shown = distinguishing | backbone.unusual.keys()
            groups[full_label(dataset, {**one, **backbone.unusual}, shown)].append(backbone)
    return groups


def diagnose(request: Request) -> list[Study]:
    sweeps = read_sweeps(request.inputs, declarations.default_steps)
    backbones = _backbones(sweeps)
    lack = "There is no finished ERM job with a checkpoint and one test env to diagnose."
    sweeps.require([backbone.result for backbone in backbones], lack)
    present = {backbone.result.job.dataset for backbone in backbones}
    if unknown := set(request.datasets or ()) - present:
        raise unknown_name("dataset in these runs:", min(unknown), present)
    backbones = [
        one for one in backbones if one.result.job.dataset in (request.datasets or present)
    ]
    results = [backbone.result for backbone in backbones]
    trials = sorted({result.job.trial_seed for result in results})[: request.n_trials]
    finished.declare_recorded_folders([*results, *sweeps.results])
    with_images = (result for result in results if not finished.is_of_a_file(result))
    for name, where in {
        (r.job.dataset, finished.data_dir_of(r, request.data_dir)) for r in with_images
    }:
        require_data(name, where)
    known = launches.of_results(results)
    cheating = _cheating_jobs({result.folder.parent for result in results})
    warnings.of_launches(results, known)

    studies = []
    for title, group in _experiments(backbones).items():
        members = [backbone.result for backbone in group]
        dataset, settings = members[0].job.dataset, _backbone_settings(members[0])
        study = Study(title, DomainNames(declarations.environments, known).columns(members))
        alike = [
            r for r in cheating if r.job.dataset == dataset and _backbone_settings(r) == settings
        ]
        diagnoser = _Diagnoser(request, study, alike)
        ranked = ((one.result.job, one) for one in sorted(group, key=_Backbone.validation))
        best = {
            (job.trial_seed, *job.test_envs): one for job, one in ranked if job.trial_seed in trials
        }
        for key in progress_bar(sorted(best), f"Diagnosing {dataset}", leave=False):
            diagnoser.add(best[key])
        held_out = {env for _, env in best}
        if others := [name for env, name in enumerate(study.envs) if env not in held_out]:
            study.notes.append(f"No finished job has {abridged(others)} as its test domain.")
        studies += [study] if best else []
    return studies
