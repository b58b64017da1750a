"""A spec as runs: each is a training job and the heads on its backbone, or heads alone."""

import os
import sys
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import chain, product
from pathlib import Path
from typing import Any

import msgspec

from dare_domainbed.cluster.control import LocalOptions
from dare_domainbed.cluster.ledger import Context, Run, Stage
from dare_domainbed.data.digits import DEALT_AT_RANDOM
from dare_domainbed.errors import UserError
from dare_domainbed.evaluation.source import FeatureSource
from dare_domainbed.files import json_digest
from dare_domainbed.host import checkout, declarations
from dare_domainbed.networks.custom import HF, is_custom
from dare_domainbed.notices import warn
from dare_domainbed.probing.priors import lacks_its_prior
from dare_domainbed.probing.request import OnFile, OnJob, OnPretrained, Request
from dare_domainbed.probing.run import retire_outdated
from dare_domainbed.probing.search import Search
from dare_domainbed.sources.checkpoint import folder_keys_of
from dare_domainbed.store import head_folders, launches
from dare_domainbed.store.job import Job
from dare_domainbed.store.records import DONE
from dare_domainbed.store.results import jobs_in, one_draw_each
from dare_domainbed.store.sweeps import CHEATING_FOLDER
from dare_domainbed.sweep.launcher import Launcher, training_module, training_stage
from dare_domainbed.sweep.spec import Spec


@dataclass
class Plan:
    """A spec's runs, with its training jobs by name, and its heads counted."""

    runs: list[Run] = field(default_factory=list)
    backbones: dict[str, list[Stage]] = field(default_factory=dict)
    n_heads: int = 0
    searches: list[tuple[FeatureSource | None, Sequence[Job], Search]] = field(default_factory=list)
    """One for each source of features. That of a job that is yet to be trained is None."""
    heads: list[tuple[Request, list[str]]] = field(default_factory=list)
    """The folders of each run's heads, with a request that has their labels."""

    def launcher(self, spec: Spec, cluster: str) -> Launcher:
        """Heads of a source that has changed are set aside first, so that they count as missing."""
        for source, _, _ in self.searches:
            if source:
                retire_outdated(source, spec.output_dir)
        head_folders.retire([one for heads in self.heads for one in _lacking_a_prior(*heads)])
        for row in spec.rows:
            launches.record_revision(spec.output_dir, row.head, row.revision)
        trained = (run for run in self.runs if run.stages[0].appends_to)
        markers = (marker for run in trained for stage in run.stages for marker in stage.markers)
        preflight = replace(spec.preflight(cluster), results=set(map(os.path.dirname, markers)))
        environment, on_cpu = checkout.worker_environment(), spec.file.device == "cpu"
        if on_cpu:
            environment["CUDA_VISIBLE_DEVICES"] = ""
        if any(is_custom(name) and not name.startswith(HF) for name in spec.networks):
            environment["PYTHONPATH"] += os.pathsep + os.getcwd()  # The user's module may be here.
        options = preflight.slurm or LocalOptions(spec.workers, on_cpu)
        # `python -m` looks in the working folder first, which must not hold another checkout.
        return Launcher(
            preflight,
            Context(str(checkout.root()), environment),
            options,
            spec.name,
            spec.step_choice,
        )


def _lacking_a_prior(request: Request, names: list[str]) -> Iterator[Path]:
    source = cache(lambda: request.open()[0])
    with suppress(UserError):  # The backbone or the data is missing, which the launch deals with.
        yield from (f for name in names if lacks_its_prior(f := Path(request.sweep, name), source))


def _last_step(job: Job) -> int | None:
    return job.last_step(declarations.default_steps(job.dataset))


class _Planner:
    """Builds a `Plan`."""

    def __init__(self, spec: Spec) -> None:
        self.spec, self.file, self.plan = spec, spec.file, Plan()
        self.held_out = {name: spec.split_plan.held_out(name) for name in spec.file.datasets}
        self.overrides = {name: spec.overrides_of(name) for name in spec.trained}
        n_hparams = max((row.n_hparams for row in spec.rows), default=0)
        self.search = Search(
            spec.rows, n_hparams, 1, spec.file.augmented_passes, spec.file.keep_features
        )

    def job(self, dataset: str, network: str, name: str, *slot: Any) -> Job:
        rest = {k: getattr(self.file, k) for k in ("steps", "checkpoint_freq", "holdout_fraction")}
        overrides = {**self.overrides[name], **({"timm_backbone": network} if network else {})}
        return Job.swept(dataset, name, *slot, overrides=overrides, **rest)

    def training_jobs(self) -> Iterator[tuple[Job, bool]]:
        """Give each job, and whether it cheats. Whole trials come first, for an early table."""
        for trial, dataset, network in product(
            range(self.file.n_trials), self.held_out, self.spec.networks or [""]
        ):
            for name in self.spec.trained:
                for draw, envs in product(range(self.spec.n_draws(name)), self.held_out[dataset]):
                    yield self.job(dataset, network, name, envs, trial, draw), False
            if self.file.cheating and dataset in DEALT_AT_RANDOM:
                warn(
                    f"{dataset} gets no cheating-full network: each job deals its images out "
                    "anew, so one would have trained on the rows that others score."
                )
            elif self.file.cheating:  # A test env past the last one holds nothing out.
                envs = (declarations.n_environments(dataset),)
                yield self.job(dataset, network, "ERM", envs, trial, 0), True

    def training_stage(
        self, folder: str, job: Job, last_step: int | None, has_heads: bool
    ) -> Stage:
        places = {"data_dir": self.spec.data_dir, "output_dir": self.spec.output_dir / folder}
        kept = [weights for weights in self.spec.weights if weights != "last" and has_heads]
        if (
            self.spec.step_choice
            and self.spec.step_choice.keeps_selected
            and "selected" not in kept
        ):
            kept.insert(0, "selected")
        argv = [sys.executable, "-u", "-m", *training_module([*kept, *self.file.options()])]
        for key, value in {**job.as_args(), **places}.items():
            if value is not None and key != "uda_holdout_fraction":
                argv += [f"--{key}", *map(str, value if isinstance(value, list) else [value])]
        return training_stage(argv, folder, last_step, self.file.resume)

    def search_on(self, job: Job) -> Search:
        return msgspec.structs.replace(self.search, backbone_seeds=self.spec.n_draws(job.algorithm))

    def head_folders(
        self, search: Search, job: Job, fine_tuned: bool, *folder_keys: str
    ) -> list[str]:
        rows = search.folders(self.spec.output_dir, job, fine_tuned, *folder_keys)
        return [name for row in rows for name in row.values()]

    def heads_on(self, job: Job) -> list[str]:
        search, keys = self.search_on(job), map(folder_keys_of, self.spec.weights)
        return [name for one in keys for name in self.head_folders(search, job, True, *one)]

    def finished_elsewhere(self, ours: set[str], need_heads: Collection[str]) -> dict[str, str]:
        """Find finished jobs in folders that another launcher, or an earlier spec, has named."""
        found: dict[str, str] = {}
        heads = []
        for inside in ("", CHEATING_FOLDER):
            names = {
                os.path.basename(folder) for folder in ours if os.path.dirname(folder) == inside
            }
            for result in jobs_in(self.spec.output_dir / inside, skipped=names):
                wanted = os.path.join(inside, result.job.name)
                if result.last.source:
                    heads.append(result)
                elif result.reaches(_last_step(result.job)) and (
                    result.has_the_checkpoint or wanted not in need_heads
                ):
                    found.setdefault(wanted, os.path.join(inside, result.folder.name))
        self.search.earlier_counts = sorted(one_draw_each(heads))
        return found

    def request(self, source: OnFile | OnPretrained | OnJob, search: Search) -> Request:
        data_dir = str(self.spec.data_dir) if self.spec.data_dir else None
        return Request(str(self.spec.output_dir), search, source, data_dir)

    def heads_stage(self, requests: Sequence[Request], folders: list[str]) -> Stage:
        self.plan.n_heads += len(folders)
        self.plan.heads.append((requests[0], folders))
        argv = [sys.executable, "-u", "-m", "dare_domainbed.probing.run"]
        argv += [msgspec.json.encode(request).decode() for request in requests]
        return Stage(argv, [f"{folder}/{DONE}" for folder in folders])

    def add_fine_tuned(self) -> None:
        wanted = {
            os.path.join(CHEATING_FOLDER * cheats, job.name): (job, cheats)
            for job, cheats in self.training_jobs()
        }
        heads = {
            folder: self.heads_on(job)
            for folder, (job, cheats) in wanted.items()
            if job.algorithm in self.spec.backbones and not cheats
        }
        moved = self.finished_elsewhere({*wanted, *chain.from_iterable(heads.values())}, heads)
        if self.search.earlier_counts:
            heads = {folder: self.heads_on(wanted[folder][0]) for folder in heads}
        for folder, (job, cheats) in wanted.items():
            name, actual = "cheating-full" if cheats else job.algorithm, moved.get(folder, folder)
            # A folder that is not ours has been read already, and may end with another job.
            last_step = None if folder in moved else _last_step(job)
            stages = [self.training_stage(actual, job, last_step, folder in heads)]
            if heads.get(folder):
                search, place = self.search_on(job), str(self.spec.output_dir / actual)
                sources = (OnJob(job.dataset, place, one) for one in self.spec.weights)
                requests = [self.request(source, search) for source in sources]
                self.plan.searches += [(None, [job], search)] * len(requests)
                stages.append(self.heads_stage(requests, heads[folder]))
            envs = " ".join(map(str, job.test_envs))
            label = (
                f"dataset={job.dataset} algorithm={name} test_envs={envs} "
                f"trial_seed={job.trial_seed} hparams_seed={job.hparams_seed}"
            )
            several = (
                f" backbone={job.overrides['timm_backbone']}" if self.spec.networks[1:] else ""
            )
            self.plan.backbones.setdefault(name, []).append(stages[0])
            self.plan.runs.append(Run(job.name, label + several, stages))

    def add_untrained(self, origin: OnFile | OnPretrained) -> None:
        source, jobs = (request := self.request(origin, self.search)).open()
        self.spec.check_size(len(jobs) // self.file.n_trials)
        seen, keys = bool(source.seen_domains), source.folder_keys
        folders = [f for job in jobs for f in self.head_folders(self.search, job, seen, *keys)]
        stage = self.heads_stage([request], folders)
        label = f"dataset={jobs[0].dataset} source={source.description}"
        self.plan.searches.append((source, jobs, self.search))
        self.plan.runs.append(Run(json_digest(stage.markers), label, [stage]))


def plan(spec: Spec) -> Plan:
    planner = _Planner(spec)
    spec.check_size(sum(map(len, planner.held_out.values())))
    for origin in spec.untrained:
        planner.add_untrained(origin)
    if spec.file.fine_tune:
        planner.add_fine_tuned()
    return planner.plan
