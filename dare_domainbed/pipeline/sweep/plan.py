"""A spec as runs: each is a training job and the heads on its backbone, or heads alone."""

import os
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, product
from typing import Any

import msgspec

from dare_domainbed.cluster.ledger import MAX_RUNS, Run, Stage
from dare_domainbed.data.columns import Columns
from dare_domainbed.data.digits import DEALT_AT_RANDOM
from dare_domainbed.errors import UserError
from dare_domainbed.files import STATE_FOLDER, json_digest
from dare_domainbed.host import declarations
from dare_domainbed.notices import warn
from dare_domainbed.pipeline import finished
from dare_domainbed.pipeline.sweep.spec import Spec
from dare_domainbed.pipeline.sweep.storage import Shape, Storage
from dare_domainbed.pipeline.sweep.training_command import training_module, training_stage
from dare_domainbed.sources.checkpoint import variant_of
from dare_domainbed.sources.file import FileSource
from dare_domainbed.store.checkpoint_files import is_averaged
from dare_domainbed.store.job import Job, held_out_sets
from dare_domainbed.store.records import DONE
from dare_domainbed.store.search import Grid, HeadsStage, Search, one_draw_each

MAX_HEADS = 1_000_000
# Collectors read one level of a sweep, so jobs in here can never reach a leaderboard.
CHEATING_FOLDER = f"{STATE_FOLDER}/cheating"


@dataclass
class Plan:
    """A spec's runs, with its training jobs by kind, and its heads counted."""

    runs: list[Run] = field(default_factory=list)
    backbones: dict[str, list[Stage]] = field(default_factory=dict)
    grids: list[Grid] = field(default_factory=list)
    n_heads: int = 0
    sources: list[tuple[Sequence[Job], Search, Shape | None]] = field(default_factory=list)
    """Each source of features, with the jobs that it serves; and for a file, its shape."""

    def storage(self) -> Storage:
        total = Storage()
        for source in self.sources:
            total.add_source(*source)
        return total


def _last_step(job: Job) -> int | None:
    return job.last_step(declarations.default_steps(job.dataset))


class _Planner:
    """Builds a `Plan`."""

    def __init__(self, spec: Spec) -> None:
        self.spec, self.file, self.split_plan, self.plan = spec, spec.file, spec.split_plan, Plan()
        self.envs = {name: self.split_plan.envs_of(name) for name in spec.file.datasets}
        self.overrides = {name: spec.overrides_of(name) for name in spec.trained}
        n_hparams = max((row.n_hparams for row in spec.rows), default=0)
        self.search = Search(
            spec.rows, n_hparams, 1, spec.file.augmented_passes, spec.file.keep_features
        )

    def check_size(self, envs: Mapping[str, tuple[int, list[int]]], sources: int) -> None:
        for name, (count, _) in envs.items():
            if self.split_plan.pairs and count < 3:
                raise UserError(f"leave_one_out needs three domains, but {name} has {count}.")
        sets = sum(
            len(list(held_out_sets(n, self.split_plan.pairs, only))) for n, only in envs.values()
        )
        for kind, each, limit in (
            ("training jobs", sum(map(self.spec.n_draws, self.spec.trained)), MAX_RUNS),
            ("heads", sources * sum(row.n_hparams for row in self.spec.rows), MAX_HEADS),
        ):
            if (
                count := sets * self.file.n_trials * each * max(len(self.spec.networks), 1)
            ) > limit:
                raise UserError(f"The spec asks for {count:,} {kind}; the limit is {limit:,}.")

    def job(self, dataset: str, network: str, name: str, *slot: Any) -> Job:
        rest = {k: getattr(self.file, k) for k in ("steps", "checkpoint_freq", "holdout_fraction")}
        overrides = {**self.overrides[name], **({"timm_backbone": network} if network else {})}
        return Job.swept(dataset, name, *slot, overrides=overrides, **rest)

    def training_jobs(self) -> Iterator[tuple[Job, bool]]:
        """Give each job, and whether it cheats. Whole trials come first, for an early table."""
        for trial, dataset, network in product(
            range(self.file.n_trials), self.envs, self.spec.networks or [""]
        ):
            n_envs, only = self.envs[dataset]
            for name in self.spec.trained:
                held_out = held_out_sets(n_envs, self.split_plan.pairs, only)
                for draw, envs in product(range(self.spec.n_draws(name)), held_out):
                    yield self.job(dataset, network, name, envs, trial, draw), False
            if self.file.cheating and dataset in DEALT_AT_RANDOM:
                warn(
                    f"{dataset} gets no cheating-full network: each job deals its images out "
                    "anew, so one would have trained on the rows that others score."
                )
            elif self.file.cheating:  # A test env past the last one holds nothing out.
                yield self.job(dataset, network, "ERM", [n_envs], trial, 0), True

    def check_averaging(self) -> None:
        for dataset in self.envs if self.file.average_weights else ():
            last = (self.file.steps or declarations.default_steps(dataset) or 0) - 1
            every = self.file.checkpoint_freq or declarations.default_checkpoint_freq(dataset)
            if every and last >= 0 and not is_averaged((last - 1) // every * every, last):
                raise UserError(
                    f"{dataset} would have one checkpoint to average. Lower checkpoint_freq."
                )

    def training_stage(
        self, folder: str, job: Job, last_step: int | None, has_heads: bool
    ) -> Stage:
        places = {"data_dir": self.spec.data_dir, "output_dir": self.spec.output_dir / folder}
        kept = [weights for weights in self.spec.weights if weights != "last" and has_heads]
        argv = [sys.executable, "-u", "-m", *training_module([*kept, *self.file.options()])]
        for key, value in {**job.as_args(), **places}.items():
            if value is not None and key != "uda_holdout_fraction":
                argv += [f"--{key}", *map(str, value if isinstance(value, list) else [value])]
        return training_stage(argv, folder, last_step, self.file.resume)

    def search_on(self, job: Job) -> Search:
        return msgspec.structs.replace(self.search, backbone_seeds=self.spec.n_draws(job.algorithm))

    def head_folders(self, search: Search, job: Job, fine_tuned: bool, *variant: str) -> list[str]:
        rows = search.folders(self.spec.output_dir, job, fine_tuned, *variant)
        return [name for row in rows for name in row.values()]

    def heads_on(self, job: Job) -> list[str]:
        variants = map(variant_of, self.spec.weights)
        return [
            f for one in variants for f in self.head_folders(self.search_on(job), job, True, *one)
        ]

    def finished_elsewhere(self, ours: set[str], need_heads: Collection[str]) -> dict[str, str]:
        """Find finished jobs in folders that another launcher, or an earlier spec, has named."""
        found: dict[str, str] = {}
        heads = []
        for inside in ("", CHEATING_FOLDER):
            names = {
                os.path.basename(folder) for folder in ours if os.path.dirname(folder) == inside
            }
            for result in finished.jobs_in(self.spec.output_dir / inside, skipped=names):
                wanted = os.path.join(inside, result.job.name)
                if result.last.source:
                    heads.append(result)
                elif result.reaches(_last_step(result.job)) and (
                    result.has_the_checkpoint or wanted not in need_heads
                ):
                    found.setdefault(wanted, os.path.join(inside, result.folder.name))
        self.search.earlier_counts = sorted(one_draw_each(heads))
        return found

    def heads_stage(self, source: str | Grid, search: Search, folders: list[str]) -> Stage:
        self.plan.n_heads += len(folders)
        data_dir = str(self.spec.data_dir) if self.spec.data_dir else None
        told = HeadsStage(str(self.spec.output_dir), data_dir, source, search, self.spec.weights)
        argv = [sys.executable, "-u", "-m", "dare_domainbed.pipeline.sweep.heads_worker"]
        return Stage(
            [*argv, msgspec.json.encode(told).decode()], [f"{folder}/{DONE}" for folder in folders]
        )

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
            kind, actual = "cheating-full" if cheats else job.algorithm, moved.get(folder, folder)
            # A folder that is not ours has been read already, and may end with another job.
            last_step = None if folder in moved else _last_step(job)
            stages = [self.training_stage(actual, job, last_step, folder in heads)]
            if heads.get(folder):
                self.plan.sources += [([job], self.search_on(job), None)] * len(self.spec.weights)
                stages.append(self.heads_stage(actual, self.search_on(job), heads[folder]))
            envs = " ".join(map(str, job.test_envs))
            label = (
                f"dataset={job.dataset} algorithm={kind} test_envs={envs} "
                f"trial_seed={job.trial_seed} hparams_seed={job.hparams_seed}"
            )
            several = (
                f" backbone={job.overrides['timm_backbone']}" if self.spec.networks[1:] else ""
            )
            self.plan.backbones.setdefault(kind, []).append(stages[0])
            self.plan.runs.append(Run(job.name, label + several, stages))

    def add_grid(self, grid: Grid, label: str, file: FileSource | None = None) -> None:
        variant: tuple[str, ...] = ()
        fine_tuned, shape = False, None
        if file:
            (n_rows, width), n_classes = file.features.X.shape, file.features.n_classes
            fine_tuned, variant = bool(file.seen_domains), file.variant
            shape = Shape(n_rows, n_classes, width, grid.n_envs)
        self.plan.grids.append(grid)
        self.plan.sources.append((grid.jobs(), self.search, shape))
        folders = [
            f
            for job in grid.jobs()
            for f in self.head_folders(self.search, job, fine_tuned, *variant)
        ]
        stage = self.heads_stage(grid, self.search, folders)
        self.plan.runs.append(
            Run(json_digest(stage.markers), f"dataset={grid.dataset} {label}", [stage])
        )


def plan(spec: Spec) -> Plan:
    planner = _Planner(spec)
    planner.check_size(planner.envs, max(len(spec.backbones), 1) * len(spec.weights))
    planner.check_averaging()
    columns = Columns(tuple(spec.file.ignore_columns), tuple(spec.file.feature_columns))
    for source in (FileSource(path, columns) for path in spec.features):
        grid = spec.split_plan.on_file(source)
        planner.check_size({grid.dataset: (grid.n_envs, grid.test_envs)}, 1)
        planner.add_grid(grid, f"features={grid.file}", source)
    if spec.file.fine_tune:
        planner.add_fine_tuned()
    for dataset, network in () if spec.file.fine_tune else product(planner.envs, spec.networks):
        planner.add_grid(
            spec.split_plan.on_network(dataset, network, spec.overrides, spec.output_dir),
            f"backbone={network}",
        )
    return planner.plan
