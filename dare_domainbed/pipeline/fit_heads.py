"""Adding heads to a finished ERM sweep, or to a pretrained backbone."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from dare_domainbed.checks.catalog import require
from dare_domainbed.checks.needs import Needs
from dare_domainbed.errors import UserError, unknown_name
from dare_domainbed.evaluation.source import FeatureSource
from dare_domainbed.files import json_digest
from dare_domainbed.heads import catalog
from dare_domainbed.host import declarations
from dare_domainbed.pipeline import finished
from dare_domainbed.pipeline.data_folders import data_folders
from dare_domainbed.pipeline.head_jobs import fit_source
from dare_domainbed.progress import progress_bar
from dare_domainbed.report.unlike import settings_of
from dare_domainbed.sources.checkpoint import CheckpointSource
from dare_domainbed.sources.pretrained import PretrainedSource
from dare_domainbed.store import provenance
from dare_domainbed.store.features import FeatureCache
from dare_domainbed.store.job import Hparams, Job
from dare_domainbed.store.provenance import Provenance
from dare_domainbed.store.search import Grid, HeadRow, Search, one_draw_each
from dare_domainbed.store.sweeps import read_sweeps


@dataclass
class Outcome:
    """What a command has fitted, and what it could not."""

    n_backbones: int = 0
    n_heads: int = 0
    problems: list[str] = field(default_factory=list)

    def fit(
        self, source: FeatureSource, jobs: list[Job], search: Search, sweep: Path, facts: Provenance
    ) -> None:
        written, problems = fit_source(source, jobs, search, sweep)
        self.problems += [" ".join(problems)] if problems else []
        if written:
            provenance.record(sweep, facts, written)
        self.n_backbones += 1
        self.n_heads += len(written)


def head_row(label: str, head: str, hparams: Hparams) -> HeadRow:
    """Make a row that fixes those of `hparams` which its head has."""
    catalog.check_row_name(label)
    recipe = catalog.recipe(head)
    if recipe.revision and label in declarations.builtin_algorithms():
        raise UserError(f"Your head {label} would pass for DomainBed's own {label}. Rename it.")
    fixed = {key: value for key, value in hparams.items() if key in recipe.space}
    recipe.build(fixed)
    fixed = {key: "inf" if value == float("inf") else value for key, value in fixed.items()}
    return HeadRow(
        catalog.ALIASES.get(label, label), catalog.ALIASES.get(head, head), fixed, recipe.revision
    )


def head_rows(algorithms: Iterable[str], hparams: Hparams) -> list[HeadRow]:
    rows = {row.label: row for row in (head_row(name, name, hparams) for name in algorithms)}
    valid = {key for row in rows.values() for key in catalog.recipe(row.head).space}
    for key in sorted(hparams.keys() - valid):
        raise unknown_name(f"hparam of {', '.join(rows)}:", key, valid)
    return list(rows.values())


def fit_on_sweeps(
    inputs: Sequence[Path], output: Path, search: Search, data_dir: Path | None
) -> Outcome:
    sweeps = read_sweeps(inputs, declarations.default_steps)
    results = finished.with_checkpoints(filter(finished.is_erm, sweeps.results), sweeps)
    sweeps.require(results, "There is no finished ERM job with a checkpoint to fit heads on.")
    finished.declare_recorded_folders(results)
    # Unfinished jobs count too, so that finishing them later moves no draw to another backbone.
    every = list(filter(finished.is_erm, [*sweeps.results, *sweeps.unfinished]))
    experiment, seeds, namesakes = {}, defaultdict(set), defaultdict(set)
    for result, one in zip(every, settings_of(every, data_folders(every)), strict=True):
        experiment[id(result)] = key = json_digest([result.job.dataset, one])
        seeds[key].add(result.job.hparams_seed)
        namesakes[result.job.name].add(key)
    data = {(one.job.dataset, finished.data_dir_of(one, data_dir)) for one in results}
    facts = {(name, where): require(Needs([name], where), "heads") for name, where in data}

    outcome, cache = Outcome(), FeatureCache(output, inputs)
    search.earlier_counts = sorted(one_draw_each(finished.jobs_in(output)))
    distinct = {(one.job.name, experiment[id(one)]): one for one in reversed(results)}
    for (name, key), result in progress_bar(distinct.items(), "Backbones", unit="job"):
        here = msgspec.structs.replace(search, backbone_seeds=sorted(seeds[key]))
        if here.draws_on(result.job.hparams_seed):
            where = finished.data_dir_of(result, data_dir)
            # A job's name leaves out a fork's own flags, so two experiments may share one.
            variant = [key] if len(namesakes[name]) > 1 else []
            try:
                source = CheckpointSource.of_result(result, where, cache, *variant)
                outcome.fit(source, [result.job], here, output, facts[result.job.dataset, where])
            except UserError as error:
                outcome.problems.append(str(error))
    return outcome


def fit_on_pretrained(
    needs: Needs, output: Path, search: Search, n_trials: int, pairs: bool
) -> Outcome:
    facts, outcome = require(needs, "heads"), Outcome()
    for dataset in dict.fromkeys(needs.datasets):
        grid = Grid(dataset, declarations.n_environments(dataset), needs.overrides, n_trials, pairs)
        source = PretrainedSource(dataset, needs.overrides, needs.data_dir, FeatureCache(output))
        outcome.fit(source, grid.jobs(), search, output, facts)
    return outcome
