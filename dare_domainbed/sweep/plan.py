"""A spec as runs: each is a training job and the heads on its backbone, or heads alone."""

import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path

import msgspec

from dare_domainbed.cluster.control import LocalOptions
from dare_domainbed.cluster.ledger import Context, Ledger, Run, Stage
from dare_domainbed.data.digits import DEALT_AT_RANDOM
from dare_domainbed.evaluation.source import FeatureSource
from dare_domainbed.files import json_digest
from dare_domainbed.heads import registry
from dare_domainbed.host import checkout, declarations
from dare_domainbed.networks.custom import HF, is_custom
from dare_domainbed.notices import warn
from dare_domainbed.probing import run as worker
from dare_domainbed.probing.builder import RequestBuilder
from dare_domainbed.probing.search import HeadRow
from dare_domainbed.sources.checkpoint import folder_keys_of
from dare_domainbed.store.job import Hparams, Job
from dare_domainbed.store.records import DONE
from dare_domainbed.store.results import jobs_in, one_draw_each
from dare_domainbed.store.sweeps import CHEATING_FOLDER
from dare_domainbed.sweep.launcher import Launcher, is_training, training_module, training_stage
from dare_domainbed.sweep.spec import Spec
from dare_domainbed.sweep.stored_heads import PlannedHeads
from dare_domainbed.sweep.variants import CHEATING_ROW
from dare_domainbed.toml_files import read_text


@dataclass
class Plan:
    """A spec's runs, and the training jobs and heads that they consist of."""

    rows: list[HeadRow]
    runs: list[Run] = field(default_factory=list)
    backbones: dict[str, list[Stage]] = field(default_factory=dict)
    """The training stages, by the name of their algorithm."""
    heads: list[PlannedHeads] = field(default_factory=list)
    untrained_sources: list[FeatureSource] = field(default_factory=list)
    """The features files and pretrained networks."""

    @property
    def n_heads(self) -> int:
        return sum(len(heads.folders()) for heads in self.heads)

    def unfinished_runs(self, ledger: Ledger, to_refit: Sequence[Path]) -> list[Run]:
        """Give the runs that have work left, if the heads `to_refit` count as missing."""
        markers_to_go = {f"{folder.name}/{DONE}" for folder in to_refit}
        unfinished = []
        for run in self.runs:
            loses_heads = not markers_to_go.isdisjoint(run.stages[-1].markers)
            if loses_heads or not all(map(ledger.is_finished, run.stages)):
                unfinished.append(run)
        return unfinished

    @property
    def own_heads(self) -> list[str]:
        """The heads of its rows that are the user's."""
        heads = dict.fromkeys(row.head for row in self.rows)
        return [head for head in heads if not registry.head_spec(head).is_built_in]

    def head_folders(self) -> set[str]:
        """Give the name of every head's folder."""
        names = set()
        for heads in self.heads:
            names.update(heads.folders())
        return names

    def outdated_heads(self, sweep: Path) -> list[Path]:
        """Give the stored heads whose features file or pretrained network has changed."""
        folders = []
        for source in self.untrained_sources:
            folders += worker.outdated_heads(source, sweep)
        return list(dict.fromkeys(folders))

    def launcher(self, spec: Spec, cluster: str) -> Launcher:
        """Give what checks the runs and starts the missing ones. Making it writes nothing."""
        preflight = replace(spec.preflight(cluster), results=self._folders_of_training_runs())
        on_cpu = spec.file.device == "cpu"
        options = preflight.slurm or LocalOptions(spec.workers, on_cpu)
        # `python -m` looks in the working folder first, which must not hold another checkout.
        context = Context(str(checkout.root()), _environment(spec))
        text = read_text(spec.path)
        return Launcher(
            preflight,
            context,
            options,
            spec.name,
            spec.step_choice,
            text,
            self.own_heads,
            spec.trained_variants,
        )

    def _folders_of_training_runs(self) -> set[str]:
        """Give the folders of the training jobs, and of the heads on them."""
        folders: set[str] = set()
        for run in self.runs:
            if is_training(run.stages[0]):
                for stage in run.stages:
                    folders.update(map(os.path.dirname, stage.markers))
        return folders


def _environment(spec: Spec) -> dict[str, str]:
    """Give the variables of the spec's workers."""
    environment = checkout.worker_environment()
    if spec.file.device == "cpu":
        environment["CUDA_VISIBLE_DEVICES"] = ""
    networks = [name for group in spec.job_groups() for name in group.networks]
    if any(is_custom(name) and not name.startswith(HF) for name in networks):
        environment["PYTHONPATH"] += os.pathsep + os.getcwd()  # The user's module may be here.
    return environment


def _last_step(job: Job) -> int | None:
    return job.last_step(declarations.default_steps(job.dataset))


@dataclass(frozen=True)
class _TrainingJob:
    """A job that the spec asks for."""

    job: Job
    gets_heads: bool = False
    cheats: bool = False
    """Whether it trains on every domain, for the diagnosis."""

    @property
    def folder(self) -> str:
        """Its own folder, relative to the sweep."""
        if self.cheats:
            return os.path.join(CHEATING_FOLDER, self.job.name)
        return self.job.name

    @property
    def algorithm(self) -> str:
        return CHEATING_ROW if self.cheats else self.job.algorithm


def _builder_for(spec: Spec) -> RequestBuilder:
    """Give what makes the requests for a spec's heads."""
    return RequestBuilder.for_rows(
        spec.output_dir,
        spec.rows,
        n_hparams=max((row.n_hparams for row in spec.rows), default=0),
        augmented_passes=spec.file.augmented_passes,
        keep_features=spec.file.keep_features,
    )


def _overrides(spec: Spec, row: str, network: str) -> Hparams:
    """Give the whole `--hparams` of one row's jobs."""
    if network:
        return {**spec.overrides_of(row), "timm_backbone": network}
    return spec.overrides_of(row)


def _job(
    spec: Spec, dataset: str, row: str, envs: Sequence[int], trial: int, draw: int, given: Hparams
) -> Job:
    """Make the job as DomainBed's sweep script would. A variant gets its parent's seed."""
    of_parent = Job.swept(
        dataset,
        spec.parent_of(row),
        envs,
        trial,
        draw,
        overrides=given,
        steps=spec.file.steps,
        checkpoint_freq=spec.file.checkpoint_freq,
        holdout_fraction=spec.file.holdout_fraction,
    )
    return replace(of_parent, algorithm=row)


class _Planner:
    """Builds a `Plan`."""

    def __init__(self, spec: Spec) -> None:
        self.spec = spec
        self.file = spec.file
        self.held_out = {}
        for name in spec.file.datasets:
            self.held_out[name] = spec.on(name).split_plan.held_out(name)
        self.builder = _builder_for(spec)
        self.own_builders = {name: _builder_for(part) for name, part in spec.per_dataset.items()}
        self.plan = Plan(self.builder.search.rows)

    def _builder_on(self, dataset: str) -> RequestBuilder:
        return self.own_builders.get(dataset, self.builder)

    def add_untrained(self) -> None:
        """Add a run for each features file, and for each pretrained network on each dataset."""
        spec = self.spec
        requests = self.builder.on_files(spec.features, self.file.columns(), spec.split_plan)
        if not self.file.fine_tune:
            for dataset in self.file.datasets:
                part = spec.on(dataset)
                requests += self._builder_on(dataset).on_pretrained(
                    [dataset], part.networks, part.overrides, part.split_plan, spec.data_dir
                )
        for request in requests:
            source, jobs = request.open()
            spec.check_size(len(jobs) // self.file.n_trials)
            fine_tuned = bool(source.seen_domains)
            heads = PlannedHeads.named(request, jobs, fine_tuned, source.folder_keys)
            stage = _heads_stage([heads])
            label = f"dataset={jobs[0].dataset} source={source.description}"
            self.plan.untrained_sources.append(source)
            self.plan.heads.append(heads)
            self.plan.runs.append(Run(json_digest(stage.markers), label, [stage]))

    def add_fine_tuned(self) -> None:
        """Add a run for each training job, with the heads on it."""
        wanted = list(self._training_jobs())
        moved = self._scan_sweep(wanted)
        for training in wanted:
            job = training.job
            folder = moved.get(training.folder, training.folder)
            # A folder that is not ours has been read already, and may end with another job.
            last_step = None if training.folder in moved else _last_step(job)
            argv = self._training_command(training, folder)
            stages = [training_stage(argv, folder, last_step, self.file.resume)]
            heads = self._heads_on(training, folder, stages[0])
            if any(on_weights.folders() for on_weights in heads):
                self.plan.heads += heads
                stages.append(_heads_stage(heads))
            self.plan.backbones.setdefault(training.algorithm, []).append(stages[0])
            self.plan.runs.append(Run(job.name, self._label(training), stages))

    def _training_jobs(self) -> Iterator[_TrainingJob]:
        """Give each job. Whole trials come first, so that there is a table early."""
        for trial, dataset in product(range(self.file.n_trials), self.held_out):
            for network in self.spec.on(dataset).networks or [""]:
                yield from self._jobs_of_trial(trial, dataset, network)

    def _jobs_of_trial(self, trial: int, dataset: str, network: str) -> Iterator[_TrainingJob]:
        """Give one trial's jobs on one dataset and network. No `network` is DomainBed's own."""
        spec = self.spec.on(dataset)
        for row in spec.trained:
            overrides = _overrides(spec, row, network)
            for draw, envs in product(range(spec.n_draws(row)), self.held_out[dataset]):
                job = _job(spec, dataset, row, envs, trial, draw, overrides)
                yield _TrainingJob(job, gets_heads=row in spec.backbones)
        if self.file.cheating and dataset in DEALT_AT_RANDOM:
            warn(
                f"{dataset} gets no cheating-full network: each job deals its images out "
                "anew, so one would have trained on the rows that others score."
            )
        elif self.file.cheating:
            # A test env past the last one holds nothing out.
            envs = (declarations.n_environments(dataset),)
            job = _job(spec, dataset, "ERM", envs, trial, 0, _overrides(spec, "ERM", network))
            yield _TrainingJob(job, cheats=True)

    def _scan_sweep(self, wanted: Sequence[_TrainingJob]) -> dict[str, str]:
        """Find finished work in folders that another launcher, or an earlier spec, has named.

        Give the folder of each job that is found, by the folder that we would have given it. The
        search learns under which numbers of backbones heads were stored.
        """
        our_names = {training.job.name for training in wanted}
        for training in wanted:
            for heads in self._heads_on(training, training.folder):
                our_names.update(heads.folders())
        need_a_checkpoint = {training.folder for training in wanted if training.gets_heads}
        moved: dict[str, str] = {}
        other_heads = []
        for parent in ("", CHEATING_FOLDER):
            for result in jobs_in(self.spec.output_dir / parent, skipped=our_names):
                if result.last.source:
                    other_heads.append(result)
                    continue
                ours = os.path.join(parent, result.job.name)
                lacks_checkpoint = ours in need_a_checkpoint and not result.has_the_checkpoint
                if result.reaches(_last_step(result.job)) and not lacks_checkpoint:
                    moved.setdefault(ours, os.path.join(parent, result.folder.name))
        earlier_counts = sorted(one_draw_each(other_heads))
        for builder in (self.builder, *self.own_builders.values()):
            builder.search.earlier_counts = earlier_counts
        return moved

    def _heads_on(
        self, training: _TrainingJob, folder: str, stage: Stage | None = None
    ) -> list[PlannedHeads]:
        """Give the heads on each kind of weights of the job that `stage` trains in `folder`."""
        if not training.gets_heads:
            return []
        job = training.job
        requests = self._builder_on(job.dataset).on_job(
            job.dataset,
            self.spec.output_dir / folder,
            self.spec.weights,
            backbone_seeds=self.spec.n_draws(job.algorithm),
            data_dir=self.spec.data_dir,
        )
        heads = []
        for request, weights in zip(requests, self.spec.weights, strict=True):
            keys = folder_keys_of(weights)
            heads.append(PlannedHeads.named(request, [job], True, keys, training=stage))
        return heads

    def _wrapper_options(self, training: _TrainingJob) -> list[str]:
        """Give the options of `host.training.wrapper`: the weights to keep, and how to run."""
        kept = set(self.spec.weights) if training.gets_heads else set()
        choice = self.spec.step_choice
        # A cheating job is scored at its last step, since its selection sees the scored rows.
        if choice and choice.keeps_selected and not training.cheats:
            kept.add("selected")  # For `export`, and for heads that are asked for later.
        beside_the_last = [weights for weights in ("selected", "averaged") if weights in kept]
        return beside_the_last + self.file.wrapper_options()

    def _training_command(self, training: _TrainingJob, folder: str) -> list[str]:
        """Give the command that trains a job into `folder`."""
        flags = dict(training.job.as_args())
        del flags["uda_holdout_fraction"]  # No spec sets it.
        flags["data_dir"] = self.spec.data_dir
        flags["output_dir"] = self.spec.output_dir / folder
        argv = [sys.executable, "-u", "-m", *training_module(self._wrapper_options(training))]
        for name, value in flags.items():
            if isinstance(value, list):
                argv += [f"--{name}", *map(str, value)]
            elif value is not None:
                argv += [f"--{name}", str(value)]
        return argv

    def _label(self, training: _TrainingJob) -> str:
        """Describe a run for `status`."""
        job = training.job
        envs = "none" if training.cheats else " ".join(map(str, job.test_envs))
        label = (
            f"dataset={job.dataset} algorithm={training.algorithm} test_envs={envs} "
            f"trial_seed={job.trial_seed} hparams_seed={job.hparams_seed}"
        )
        if len(self.spec.on(job.dataset).networks) > 1:
            label += f" backbone={job.overrides['timm_backbone']}"
        return label


def _heads_stage(planned: Sequence[PlannedHeads]) -> Stage:
    """Give the stage that fits these heads."""
    argv = [sys.executable, "-u", "-m", worker.MODULE]
    markers = []
    for heads in planned:
        argv.append(msgspec.json.encode(heads.request).decode())
        markers += [f"{folder}/{DONE}" for folder in heads.folders()]
    return Stage(argv, markers)


def plan(spec: Spec) -> Plan:
    """Turn a spec into runs, finished ones too. Nothing is written."""
    planner = _Planner(spec)
    spec.check_size(sum(map(len, planner.held_out.values())))
    planner.add_untrained()
    if spec.file.fine_tune:
        planner.add_fine_tuned()
    return planner.plan
