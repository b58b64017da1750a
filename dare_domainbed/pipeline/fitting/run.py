"""Adding heads to a finished sweep, to pretrained backbones, or to features files."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path

import msgspec

from dare_domainbed.checks.catalog import require
from dare_domainbed.checks.context import Preflight
from dare_domainbed.checks.machine import versions
from dare_domainbed.data.columns import Columns
from dare_domainbed.errors import UserError, unknown_name
from dare_domainbed.evaluation.source import FeatureSource
from dare_domainbed.experiments.grouping import settings_of
from dare_domainbed.files import json_digest
from dare_domainbed.heads import registry
from dare_domainbed.host import declarations
from dare_domainbed.notices import warn
from dare_domainbed.pipeline import finished
from dare_domainbed.pipeline.data_folders import data_folders
from dare_domainbed.pipeline.fitting.request import SplitPlan, check_stems
from dare_domainbed.pipeline.fitting.write import fit_source, retire_outdated
from dare_domainbed.progress import progress_bar
from dare_domainbed.sources.catalog import OF_A_JOB, of_grid
from dare_domainbed.sources.file import FileSource
from dare_domainbed.store import launches
from dare_domainbed.store.features import FeatureCache
from dare_domainbed.store.job import Hparams, Job
from dare_domainbed.store.launches import Launch
from dare_domainbed.store.results import JobResult
from dare_domainbed.store.search import HeadRow, Search, one_draw_each
from dare_domainbed.store.sweeps import Sweeps, read_sweeps


@dataclass
class Outcome:
    """What a command has fitted, and what it could not."""

    n_backbones: int = 0
    n_heads: int = 0
    problems: list[str] = field(default_factory=list)

    def fit(
        self, source: FeatureSource, jobs: list[Job], search: Search, sweep: Path, facts: Launch
    ) -> None:
        written, problems = fit_source(source, jobs, search, sweep)
        self.problems += [" ".join(problems)] if problems else []
        if written:
            launches.record(sweep, facts, written)
        self.n_backbones += 1
        self.n_heads += len(written)


def head_row(label: str, head: str, hparams: Hparams) -> HeadRow:
    """Make a row that fixes those of `hparams` which its head has."""
    registry.check_row_name(label)
    head_spec = registry.head_spec(head)
    if head_spec.revision and label in declarations.builtin_algorithms():
        raise UserError(f"Your head {label} would pass for DomainBed's own {label}. Rename it.")
    fixed = {key: value for key, value in hparams.items() if key in head_spec.space}
    head_spec.build(fixed)
    fixed = {key: "inf" if value == float("inf") else value for key, value in fixed.items()}
    return HeadRow(
        registry.ALIASES.get(label, label),
        registry.ALIASES.get(head, head),
        fixed,
        head_spec.revision,
    )


def head_rows(algorithms: Iterable[str], hparams: Hparams) -> list[HeadRow]:
    rows = {row.label: row for row in (head_row(name, name, hparams) for name in algorithms)}
    valid = {key for row in rows.values() for key in registry.head_spec(row.head).space}
    for key in sorted(hparams.keys() - valid):
        raise unknown_name(f"hparam of {', '.join(rows)}:", key, valid)
    return list(rows.values())


@dataclass(frozen=True)
class Backbones:
    """The jobs of finished sweeps that get heads, and which of their weights."""

    inputs: Sequence[Path]
    algorithms: Sequence[str]
    weights: Sequence[str]
    data_dir: Path | None


def _chosen_jobs(sweeps: Sweeps, asked: Backbones) -> list[JobResult]:
    trained = [one for one in sweeps.results if not one.last.source and not one.last.is_stock_head]
    passed_over = Counter(
        one.job.algorithm for one in trained if one.job.algorithm not in asked.algorithms
    )
    if passed_over:
        listed = ", ".join(f"{count} of {name}" for name, count in sorted(passed_over.items()))
        warn(f"Jobs passed over: {listed}. --backbones names the algorithms that get heads.")
    results = finished.with_checkpoints(finished.trained_by(asked.algorithms, trained), sweeps)
    absent = [name for name in asked.algorithms if not finished.trained_by([name], results)]
    lack = f"There is no finished {' or '.join(absent)} job with a checkpoint to fit heads on."
    sweeps.require([] if absent else results, lack)
    return results


def fit_on_sweeps(asked: Backbones, output: Path, search: Search) -> Outcome:
    sweeps = read_sweeps(asked.inputs, declarations.default_steps)
    results = _chosen_jobs(sweeps, asked)
    finished.declare_recorded_folders(results)
    # Unfinished jobs count too, so that finishing them later moves no draw to another backbone.
    every = finished.trained_by(asked.algorithms, [*sweeps.results, *sweeps.unfinished])
    experiment, seeds, namesakes = {}, defaultdict(set), defaultdict(set)
    for result, one in zip(every, settings_of(every, data_folders(every)), strict=True):
        experiment[id(result)] = key = json_digest([result.job.dataset, one])
        seeds[result.job.algorithm, key].add(result.job.hparams_seed)
        namesakes[result.job.name].add(key)
    data = {(one.job.dataset, finished.data_dir_of(one, asked.data_dir)) for one in results}
    facts = {(name, where): require(Preflight([name], where), "heads") for name, where in data}

    outcome, cache = Outcome(), FeatureCache(output, asked.inputs)
    search.earlier_counts = sorted(one_draw_each(finished.jobs_in(output)))
    distinct = {(one.job.name, experiment[id(one)]): one for one in reversed(results)}
    for (name, key), result in progress_bar(distinct.items(), "Backbones", unit="job"):
        job, where = result.job, finished.data_dir_of(result, asked.data_dir)
        here = msgspec.structs.replace(search, backbone_seeds=sorted(seeds[job.algorithm, key]))
        # A job's name leaves out a fork's own flags, so two experiments may share one.
        variant = [key] if len(namesakes[name]) > 1 else []
        for weights in asked.weights if here.draws_on(job.hparams_seed) else ():
            try:
                source = OF_A_JOB[weights].of_result(result, where, cache, *variant)
                outcome.fit(source, [job], here, output, facts[job.dataset, where])
            except UserError as error:
                outcome.problems.append(str(error))
    return outcome


def fit_on_pretrained(
    needs: Preflight, output: Path, search: Search, split_plan: SplitPlan
) -> Outcome:
    facts, outcome = require(needs, "heads"), Outcome()
    cells = product(dict.fromkeys(needs.datasets), dict.fromkeys(needs.networks))
    for grid in [
        split_plan.on_network(dataset, name, needs.overrides, output) for dataset, name in cells
    ]:
        try:
            source = of_grid(grid, needs.data_dir, FeatureCache(output))
            outcome.fit(source, grid.jobs(), search, output, facts)
        except UserError as error:
            outcome.problems.append(str(error))
    return outcome


def fit_on_files(
    files: Sequence[Path], columns: Columns, output: Path, search: Search, split_plan: SplitPlan
) -> Outcome:
    check_stems(files)
    facts, outcome = Launch(None, versions("dare-domainbed", "torch"), {}), Outcome()
    for source in (FileSource(file, columns) for file in dict.fromkeys(files)):
        retire_outdated([source], output)
        outcome.fit(source, split_plan.on_file(source).jobs(), search, output, facts)
    return outcome
