"""A spec as runs: each is a training job and, for ERM, the heads on its backbone."""

import os
import sys
import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain, product
from pathlib import Path

import msgspec

from dare_domainbed.cluster.ledger import MAX_RUNS, Run, Stage
from dare_domainbed.errors import UserError
from dare_domainbed.files import STATE_FOLDER, json_digest
from dare_domainbed.host import declarations
from dare_domainbed.host.job_data import is_dealt_at_random
from dare_domainbed.pipeline import jobs
from dare_domainbed.pipeline.jobs import Args, Order, Pretrained, Search, job_name
from dare_domainbed.pipeline.spec import Spec
from dare_domainbed.report.records import RESULTS, read_run

MAX_HEADS = 1_000_000
# Collectors read one level of a sweep, so jobs in here can never reach a leaderboard.
CHEATING_FOLDER = f"{STATE_FOLDER}/cheating"


@dataclass
class Plan:
    runs: list[Run] = field(default_factory=list)
    backbones: Counter[str] = field(default_factory=Counter)
    n_heads: int = 0


def _finished_elsewhere(sweep: Path, inside: str, ours: set[str]) -> dict[str, str]:
    """Find finished jobs in folders that another launcher named, such as the stock sweep."""
    found: dict[str, str] = {}
    for name in sorted(os.listdir(sweep / inside)) if (sweep / inside).is_dir() else ():
        folder = os.path.join(inside, name)
        finished = (sweep / folder / file for file in ("done", RESULTS))
        if folder not in ours and all(map(os.path.isfile, finished)):
            run = read_run(sweep / folder)
            if run.finished and "source" not in run.last:
                found.setdefault(os.path.join(inside, job_name(run.args)), folder)
    return found


class _Planner:
    def __init__(self, spec: Spec) -> None:
        self.spec, self.keys, self.plan = spec, spec.keys, Plan()
        self.pairs = "leave_one_out" in spec.keys.selection
        self.n_envs = {name: declarations.n_environments(name) for name in spec.keys.datasets}
        self.overrides = {name: spec.overrides_of(name) for name in spec.trained}
        self.erm_draws = spec.keys.backbone_draws or spec.keys.n_hparams
        seeds = list(range(self.erm_draws if spec.keys.fine_tune else 1))
        passes, keep = spec.keys.augmented_passes, spec.keys.keep_features
        self.search = Search(spec.rows, spec.keys.n_hparams, seeds, passes, keep)

    def check_size(self) -> None:
        for name, count in self.n_envs.items():
            if self.pairs and count < 3:
                raise UserError(f"leave_one_out needs three domains, but {name} has {count}.")
        sets = sum(n * (n + 1) // 2 if self.pairs else n for n in self.n_envs.values())
        draws = sum(map(self.draws, self.spec.trained))
        for kind, each, limit in (
            ("training jobs", draws, MAX_RUNS),
            ("heads", len(self.spec.rows) * self.keys.n_hparams, MAX_HEADS),
        ):
            if (count := sets * self.keys.n_trials * each) > limit:
                raise UserError(f"The spec asks for {count:,} {kind}; the limit is {limit:,}.")

    def draws(self, algorithm: str) -> int:
        return self.erm_draws if algorithm == "ERM" else self.keys.n_hparams

    def train_args(
        self, dataset: str, algorithm: str, envs: list[int], trial: int, draw: int
    ) -> Args:
        names = ("steps", "checkpoint_freq", "holdout_fraction")
        settings = {name: getattr(self.keys, name) for name in names}
        return jobs.train_args(
            dataset, algorithm, envs, trial, draw, self.overrides[algorithm], **settings
        )

    def training_jobs(self) -> Iterator[tuple[str, Args]]:
        """Whole trials come first, so that a sweep that is cut short still gives a table."""
        for trial, (dataset, n_envs) in product(range(self.keys.n_trials), self.n_envs.items()):
            for algorithm in self.spec.trained:
                held_out = jobs.held_out_sets(n_envs, self.pairs)
                for draw, envs in product(range(self.draws(algorithm)), held_out):
                    yield "", self.train_args(dataset, algorithm, envs, trial, draw)
            if self.keys.cheating and is_dealt_at_random(dataset):
                warnings.warn(
                    f"{dataset} gets no cheating-full network: each job deals its images out "
                    "anew, so one would have trained on the rows that others score.",
                    stacklevel=2,
                )
            elif self.keys.cheating:  # A test env past the last one holds nothing out.
                yield CHEATING_FOLDER, self.train_args(dataset, "ERM", [n_envs], trial, 0)

    def training_stage(self, folder: str, args: Args) -> Stage:
        places = {"data_dir": self.spec.data_dir, "output_dir": self.spec.output_dir / folder}
        argv = [sys.executable, "-u", "-m", "domainbed.scripts.train"]
        for key, value in {**args, **places}.items():
            if value is not None and key != "uda_holdout_fraction":
                argv += [f"--{key}", *map(str, value if isinstance(value, list) else [value])]
        return Stage(argv, [f"{folder}/done"], f"{folder}/{RESULTS}")

    def head_folders(self, args: Args) -> list[str]:
        rows = self.search.folders(args, self.keys.fine_tune)
        return [name for row in rows for name in row.values()]

    def heads_stage(self, source: str | Pretrained, folders: list[str]) -> Stage:
        self.plan.n_heads += len(folders)
        data_dir = str(self.spec.data_dir) if self.spec.data_dir else None
        order = msgspec.json.encode(Order(str(self.spec.output_dir), data_dir, source, self.search))
        argv = [sys.executable, "-u", "-m", "dare_domainbed.pipeline.stage", order.decode()]
        return Stage(argv, [f"{folder}/done" for folder in folders])

    def add_fine_tuned(self) -> None:
        wanted = {
            os.path.join(inside, job_name(args)): args for inside, args in self.training_jobs()
        }
        heads = {
            folder: self.head_folders(args)
            for folder, args in wanted.items()
            if self.spec.rows and args["algorithm"] == "ERM" and CHEATING_FOLDER not in folder
        }
        ours = {*wanted, *chain.from_iterable(heads.values())}
        sweep = self.spec.output_dir
        moved = _finished_elsewhere(sweep, "", ours) | _finished_elsewhere(
            sweep, CHEATING_FOLDER, ours
        )
        for folder, args in wanted.items():
            kind = "cheating-full" if CHEATING_FOLDER in folder else args["algorithm"]
            actual = moved.get(folder, folder)
            stages = [self.training_stage(actual, args)]
            if folder in heads:
                stages.append(self.heads_stage(actual, heads[folder]))
            envs = " ".join(map(str, args["test_envs"]))
            label = (
                f"dataset={args['dataset']} algorithm={kind} test_envs={envs} "
                f"trial_seed={args['trial_seed']} hparams_seed={args['hparams_seed']}"
            )
            self.plan.backbones[kind] += 1
            self.plan.runs.append(Run(os.path.basename(folder), label, stages))

    def add_pretrained(self) -> None:
        for dataset, n_envs in self.n_envs.items():
            settings = self.keys.n_trials, self.pairs, self.keys.holdout_fraction
            source = Pretrained(dataset, n_envs, self.spec.overrides, *settings)
            folders = [name for args in source.settings() for name in self.head_folders(args)]
            stage = self.heads_stage(source, folders)
            label = f"dataset={dataset} backbone={self.spec.overrides['timm_backbone']}"
            self.plan.runs.append(Run(json_digest(stage.markers), label, [stage]))


def plan(spec: Spec) -> Plan:
    planner = _Planner(spec)
    planner.check_size()
    if spec.keys.fine_tune:
        planner.add_fine_tuned()
    else:
        planner.add_pretrained()
    return planner.plan
