"""The diagnosis of a finished sweep's own backbones."""

import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from dare_domainbed.checks.catalog import require_data
from dare_domainbed.data.digits import DEALT_AT_RANDOM
from dare_domainbed.data.splits import Holdout
from dare_domainbed.diagnosis.arms import CHEATING_FULL, ERM, HeldOutCase, Scores, run_arms
from dare_domainbed.diagnosis.arrays import encoded_source, run_cases
from dare_domainbed.diagnosis.backbones import (
    FROZEN,
    Backbone,
    backbones_in,
    by_title,
    training_settings,
)
from dare_domainbed.diagnosis.study import Study
from dare_domainbed.errors import UserError, unknown_name
from dare_domainbed.evaluation.source import FeatureSource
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
from dare_domainbed.sources.file import FileSource
from dare_domainbed.sources.recorded_plugins import RecordedPlugins
from dare_domainbed.store import launches, same_code
from dare_domainbed.store.features import FeatureCache
from dare_domainbed.store.job import Job
from dare_domainbed.store.records import CHECKPOINT, RESULTS
from dare_domainbed.store.results import JobResult, read_finished
from dare_domainbed.store.sweeps import CHEATING_FOLDER, read_sweeps


@dataclass(frozen=True)
class SweepOptions:
    """The flags of `diagnose --input_dir`."""

    input_dirs: Sequence[Path]
    data_dir: Path | None
    datasets: Collection[str]
    n_hparams: int
    n_trials: int | None
    with_control: bool
    device: torch.device


def _cheating_jobs(sweeps: Collection[Path]) -> list[JobResult]:
    """Give the finished jobs of these sweeps that trained on every domain."""
    found = []
    for sweep in sorted(sweeps):
        for records in sorted((sweep / CHEATING_FOLDER).glob(f"*/{RESULTS}")):
            result = read_finished(records.parent)
            if result and (result.folder / CHECKPOINT).is_file():
                found.append(result)
    return found


def _had_the_same_inputs(cheating: JobResult, honest: JobResult) -> bool:
    """Say whether two jobs agree in each digest of data, weights and code that both recorded."""
    first, second = cheating.last.inputs, honest.last.inputs
    if first.data and second.data and first.data != second.data:
        return False
    if first.weights and second.weights and first.weights != second.weights:
        return False
    if not first.code or not second.code:
        return True
    statements = same_code.statements_in(honest.folder.parent)
    return first.code in same_code.equivalents(statements, honest.job.parent, second.code)


def _features_file_of(head: JobResult) -> FileSource:
    """Open the file that a head was fitted on, as it was read then."""
    provenance = head.last.source
    assert provenance
    file = Path(provenance.checkpoint)
    if not file.exists():
        raise UserError(f"{file} is gone. Name its new place with `diagnose --features`.")
    source = FileSource(file, provenance.columns, sweep=head.folder.parent)
    if source.digest != provenance.origin:
        raise UserError(f"{file} has changed since its heads were fitted. Fit them anew.")
    return source


class _Diagnoser:
    """Fills one study. It keeps the sources that serve several held-out domains."""

    def __init__(self, options: SweepOptions, study: Study, cheating: Sequence[JobResult]) -> None:
        self.options = options
        self.study = study
        self.wants_control = options.with_control
        self.cheating = cheating
        # Features are kept only in a sweep that is ours: a stock one is left as it is.
        ours = [sweep for sweep in options.input_dirs if os.access(sweep / STATE_FOLDER, os.W_OK)]
        self.cache = FeatureCache(ours[0] if ours else None, options.input_dirs)
        self._frozen: FeatureSource | None = None
        self._cheater: CheckpointSource | None = None

    def _frozen_source(self, result: JobResult, data_dir: Path | None) -> FeatureSource:
        """Give the source of a head that no job trained, or the network that a job began with."""
        if self._frozen is None and finished.is_of_a_file(result):
            self._frozen = _features_file_of(result)
        if self._frozen is None:
            # The job's own hparams decide the network, whatever today's defaults are.
            recorded = {**BEFORE_2024, **(result.last.hparams or {})}
            overrides = {key: recorded[key] for key in BEFORE_2024}
            overrides.update(result.job.overrides)
            self._frozen = sources.pretrained(
                result.job.dataset, overrides, data_dir, self.cache, device=self.options.device
            )
        return self._frozen

    def _case(self, job: Job, source: FeatureSource) -> HeldOutCase:
        splits = job.holdout(source.features.domain).splits
        test_env = job.test_envs[0]
        encoded = encoded_source(source, Holdout(splits, [test_env]))
        return HeldOutCase(encoded, splits, test_env, job.trial_seed, self.options.device)

    def _cheating_full(self, case: HeldOutCase, honest: CheckpointSource) -> float | None:
        """Score the trial's network that saw every domain, or note why there is none.

        It is taken at its last step, since its selected one was chosen on the rows that are scored.
        """
        of_trial = [result for result in self.cheating if result.job.trial_seed == case.trial]
        if not of_trial:
            self.study.notes.append(
                f"A trial has no finished {CHEATING_FULL} job. `launch` runs those for a spec with "
                "cheating = true."
            )
            return None
        alike = [result for result in of_trial if _had_the_same_inputs(result, honest.result)]
        if not alike:
            self.study.notes.append(
                f"No {CHEATING_FULL}: its job was trained from other weights, data or code than "
                f"{ERM}. `launch --redo {CHEATING_FULL}` trains it again."
            )
            return None
        result = alike[-1]
        if not self._cheater or self._cheater.record is not result.last:
            self._cheater = CheckpointSource(
                result, honest.data_dir, self.cache, device=self.options.device
            )
        if self._cheater.data_digest != honest.data_digest:
            self.study.notes.append(f"No {CHEATING_FULL}: its job dealt the images out otherwise.")
            return None
        return case.score(self._cheater.own_head, self._cheater.features)

    def _control(self, result: JobResult, honest: CheckpointSource) -> dict[str, float]:
        """Run the arms on a job's network as it was before fine-tuning, if there is such a one."""
        dataset = result.job.dataset
        if dataset in DEALT_AT_RANDOM or not has_pretrained_backbone(dataset, honest.hparams):
            self.study.notes.append("There is no control, since no pretrained backbone fits here.")
            return {}
        if not self.wants_control:
            return {}
        try:
            case = self._case(result.job, self._frozen_source(result, honest.data_dir))
        except UserError as error:
            warn(f"The pretrained control is left out. {error}")
            self.wants_control = False
            return {}
        return run_arms(case, self.options.n_hparams, curve=False).arms

    def _run(self, case: HeldOutCase) -> Scores:
        [scores] = run_cases([case], self.options.n_hparams)
        self.study.scores[case.test_env, case.trial] = scores
        return scores

    def add(self, backbone: Backbone) -> None:
        """Run every arm on one backbone, for its own held-out domain and trial."""
        result = backbone.result
        data_dir = finished.data_dir_of(result, self.options.data_dir)
        if backbone.weights == FROZEN:
            self._run(self._case(result.job, self._frozen_source(result, data_dir)))
            return
        source_class = sources.OF_A_JOB[backbone.weights]
        source = source_class(result, data_dir, self.cache, device=self.options.device)
        case = self._case(result.job, source)
        scores = self._run(case)
        scores.arms[ERM] = case.score(source.own_head)
        if not backbone.is_main:
            self.study.notes.append(f"The arm {ERM} is this backbone's own head.")
            return
        self.study.notes.append(
            f"{ERM} and the heads share one network, at its {backbone.weights} step."
        )
        cheating_score = self._cheating_full(case, source)
        if cheating_score is not None:
            scores.arms[CHEATING_FULL] = cheating_score
        scores.control = self._control(result, source)


def _find_backbones(options: SweepOptions) -> list[Backbone]:
    """Give the backbones of the datasets that were asked for, once their data is found sound."""
    sweeps = read_sweeps(options.input_dirs, declarations.default_steps)
    backbones = backbones_in(sweeps)
    lack = "There is no finished ERM job with a checkpoint and one test env to diagnose."
    sweeps.require([backbone.result for backbone in backbones], lack)
    present = {backbone.result.job.dataset for backbone in backbones}
    for name in sorted(options.datasets):
        if name not in present:
            raise unknown_name("dataset in these runs:", name, present)
    wanted = options.datasets or present
    backbones = [backbone for backbone in backbones if backbone.result.job.dataset in wanted]

    results = [backbone.result for backbone in backbones]
    finished.declare_recorded_datasets([*results, *sweeps.results])
    places = set()
    for result in results:
        if not finished.is_of_a_file(result):
            places.add((result.job.dataset, finished.data_dir_of(result, options.data_dir)))
    for dataset, data_dir in places:
        require_data(dataset, data_dir)
    return backbones


def _best_draws(backbones: Sequence[Backbone], trials: Collection[int]) -> list[Backbone]:
    """Give the best backbone of each trial and held-out domain, in that order."""
    best = {}
    for backbone in sorted(backbones, key=Backbone.validation):
        job = backbone.result.job
        if job.trial_seed in trials:
            best[job.trial_seed, job.test_envs] = backbone
    return [best[key] for key in sorted(best)]


def _trained_alike(cheating: Sequence[JobResult], honest: JobResult) -> list[JobResult]:
    """Give those of the cheating jobs that have the dataset and the settings of an honest one."""
    settings = training_settings(honest)
    alike = []
    for result in cheating:
        if result.job.dataset == honest.job.dataset and training_settings(result) == settings:
            alike.append(result)
    return alike


def study_sweeps(options: SweepOptions) -> list[Study]:
    """Give a study for each dataset and kind of backbone in the sweeps."""
    backbones = _find_backbones(options)
    results = [backbone.result for backbone in backbones]
    trials = sorted({result.job.trial_seed for result in results})[: options.n_trials]
    cheating = _cheating_jobs({result.folder.parent for result in results})
    names = DomainNames(declarations.environments, launches.of_results(results))
    warnings.of_launches(results, names.launches)

    plugins = RecordedPlugins()
    studies = []
    for title, group in by_title(backbones).items():
        chosen = _best_draws(group, trials)
        if not chosen:
            continue
        first = group[0].result
        study = Study(title, names.columns([backbone.result for backbone in group]))
        diagnoser = _Diagnoser(options, study, _trained_alike(cheating, first))
        for backbone in progress_bar(chosen, f"Diagnosing {first.job.dataset}", leave=False):
            with plugins.loaded_for(None if backbone.weights == FROZEN else backbone.result):
                diagnoser.add(backbone)
        tested = {env for env, _ in study.scores}
        untested = [name for env, name in enumerate(study.envs) if env not in tested]
        if untested:
            study.notes.append(f"No finished job has {abridged(untested)} as its test domain.")
        studies.append(study)
    return studies
