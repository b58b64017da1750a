"""A spec as runs: each is a training job and, for ERM, the heads on its backbone."""

import os
import sys
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, product

import msgspec

from dare_domainbed.cluster.ledger import MAX_RUNS, Run, Stage
from dare_domainbed.data.kinds import DEALT_AT_RANDOM
from dare_domainbed.errors import UserError
from dare_domainbed.files import STATE_FOLDER, json_digest
from dare_domainbed.host import declarations
from dare_domainbed.notices import warn
from dare_domainbed.pipeline import finished
from dare_domainbed.pipeline.spec import Spec
from dare_domainbed.pipeline.stages import training_stage
from dare_domainbed.store.job import Job, held_out_sets
from dare_domainbed.store.records import DONE
from dare_domainbed.store.search import Grid, HeadsStage, Search, one_draw_each

MAX_HEADS = 1_000_000
# Collectors read one level of a sweep, so jobs in here can never reach a leaderboard.
CHEATING_FOLDER = f"{STATE_FOLDER}/cheating"


@dataclass
class Plan:
    """A spec's runs, with the backbones of each kind and the heads counted."""

    runs: list[Run] = field(default_factory=list)
    backbones: Counter[str] = field(default_factory=Counter)
    n_heads: int = 0


def _last_step(job: Job) -> int | None:
    return job.last_step(declarations.default_steps(job.dataset))


class _Planner:
    """Builds a `Plan`."""

    def __init__(self, spec: Spec) -> None:
        self.spec, self.file, self.plan = spec, spec.file, Plan()
        self.pairs = "leave_one_out" in spec.file.selection
        self.n_envs = {name: declarations.n_environments(name) for name in spec.file.datasets}
        self.overrides = {name: spec.overrides_of(name) for name in spec.trained}
        self.erm_draws = spec.file.backbone_draws or spec.file.n_hparams
        seeds = self.erm_draws if spec.file.fine_tune else 1
        passes, keep = spec.file.augmented_passes, spec.file.keep_features
        self.search = Search(spec.rows, spec.file.n_hparams, seeds, passes, keep)

    def check_size(self) -> None:
        for name, count in self.n_envs.items():
            if self.pairs and count < 3:
                raise UserError(f"leave_one_out needs three domains, but {name} has {count}.")
        sets = sum(n * (n + 1) // 2 if self.pairs else n for n in self.n_envs.values())
        draws = sum(map(self.draws, self.spec.trained))
        for kind, each, limit in (
            ("training jobs", draws, MAX_RUNS),
            ("heads", len(self.spec.rows) * self.file.n_hparams, MAX_HEADS),
        ):
            if (count := sets * self.file.n_trials * each) > limit:
                raise UserError(f"The spec asks for {count:,} {kind}; the limit is {limit:,}.")

    def draws(self, algorithm: str) -> int:
        return self.erm_draws if algorithm == "ERM" else self.file.n_hparams

    def job(self, dataset: str, name: str, envs: Sequence[int], trial: int, draw: int) -> Job:
        rest = {k: getattr(self.file, k) for k in ("steps", "checkpoint_freq", "holdout_fraction")}
        return Job.swept(dataset, name, envs, trial, draw, overrides=self.overrides[name], **rest)

    def training_jobs(self) -> Iterator[tuple[Job, bool]]:
        """Give each job, and whether it cheats. Whole trials come first, for an early table."""
        for trial, (dataset, n_envs) in product(range(self.file.n_trials), self.n_envs.items()):
            for name in self.spec.trained:
                for draw, envs in product(
                    range(self.draws(name)), held_out_sets(n_envs, self.pairs)
                ):
                    yield self.job(dataset, name, envs, trial, draw), False
            if self.file.cheating and dataset in DEALT_AT_RANDOM:
                warn(
                    f"{dataset} gets no cheating-full network: each job deals its images out "
                    "anew, so one would have trained on the rows that others score."
                )
            elif self.file.cheating:  # A test env past the last one holds nothing out.
                yield self.job(dataset, "ERM", [n_envs], trial, 0), True

    def training_stage(self, folder: str, job: Job, last_step: int | None) -> Stage:
        places = {"data_dir": self.spec.data_dir, "output_dir": self.spec.output_dir / folder}
        argv = [sys.executable, "-u", "-m", "domainbed.scripts.train"]
        for key, value in {**job.as_args(), **places}.items():
            if value is not None and key != "uda_holdout_fraction":
                argv += [f"--{key}", *map(str, value if isinstance(value, list) else [value])]
        return training_stage(argv, folder, last_step)

    def head_folders(self, job: Job) -> list[str]:
        rows = self.search.folders(self.spec.output_dir, job, self.file.fine_tune)
        return [name for row in rows for name in row.values()]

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

    def heads_stage(self, source: str | Grid, folders: list[str]) -> Stage:
        self.plan.n_heads += len(folders)
        data_dir = str(self.spec.data_dir) if self.spec.data_dir else None
        told = msgspec.json.encode(
            HeadsStage(str(self.spec.output_dir), data_dir, source, self.search)
        )
        argv = [sys.executable, "-u", "-m", "dare_domainbed.pipeline.stage", told.decode()]
        return Stage(argv, [f"{folder}/{DONE}" for folder in folders])

    def add_fine_tuned(self) -> None:
        wanted = {
            os.path.join(CHEATING_FOLDER * cheats, job.name): (job, cheats)
            for job, cheats in self.training_jobs()
        }
        heads = {
            folder: self.head_folders(job)
            for folder, (job, cheats) in wanted.items()
            if self.spec.rows and job.algorithm == "ERM" and not cheats
        }
        moved = self.finished_elsewhere({*wanted, *chain.from_iterable(heads.values())}, heads)
        if self.search.earlier_counts:
            heads = {folder: self.head_folders(wanted[folder][0]) for folder in heads}
        for folder, (job, cheats) in wanted.items():
            kind, actual = "cheating-full" if cheats else job.algorithm, moved.get(folder, folder)
            # A folder that is not ours has been read already, and may end with another job.
            stages = [
                self.training_stage(actual, job, None if folder in moved else _last_step(job))
            ]
            stages += [self.heads_stage(actual, heads[folder])] if folder in heads else []
            envs = " ".join(map(str, job.test_envs))
            label = (
                f"dataset={job.dataset} algorithm={kind} test_envs={envs} "
                f"trial_seed={job.trial_seed} hparams_seed={job.hparams_seed}"
            )
            self.plan.backbones[kind] += 1
            self.plan.runs.append(Run(job.name, label, stages))

    def add_pretrained(self) -> None:
        for dataset, n_envs in self.n_envs.items():
            settings = self.file.n_trials, self.pairs, self.file.holdout_fraction
            grid = Grid(dataset, n_envs, self.spec.overrides, *settings)
            stage = self.heads_stage(
                grid, [f for job in grid.jobs() for f in self.head_folders(job)]
            )
            label = f"dataset={dataset} backbone={self.spec.overrides['timm_backbone']}"
            self.plan.runs.append(Run(json_digest(stage.markers), label, [stage]))


def plan(spec: Spec) -> Plan:
    planner = _Planner(spec)
    planner.check_size()
    if spec.file.fine_tune:
        planner.add_fine_tuned()
    else:
        planner.add_pretrained()
    return planner.plan
