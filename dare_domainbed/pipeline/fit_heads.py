"""Adding heads to a finished ERM sweep, or to a pretrained backbone."""

import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from dare_domainbed.errors import UserError, unknown_name
from dare_domainbed.heads import catalog
from dare_domainbed.host import declarations, preflight
from dare_domainbed.pipeline import sources
from dare_domainbed.pipeline.backbones import Backbone
from dare_domainbed.pipeline.head_jobs import fit_backbone
from dare_domainbed.pipeline.jobs import HeadRow, Pretrained, Search, job_name
from dare_domainbed.progress import progress_bar
from dare_domainbed.report import provenance, variants
from dare_domainbed.report.records import Run
from dare_domainbed.report.sweeps import read_sweeps

MAX_DRAWS = 10_000
MAX_AUGMENTED_PASSES = 100


@dataclass
class Outcome:
    n_backbones: int = 0
    n_heads: int = 0
    problems: list[str] = field(default_factory=list)


def head_row(label: str, head: str, hparams: Mapping[str, Any]) -> HeadRow:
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


def head_rows(algorithms: Iterable[str], hparams: Mapping[str, Any]) -> list[HeadRow]:
    rows = {row.label: row for row in (head_row(name, name, hparams) for name in algorithms)}
    valid = {key for row in rows.values() for key in catalog.recipe(row.head).space}
    for key in sorted(hparams.keys() - valid):
        raise unknown_name(f"hparam of {', '.join(rows)}:", key, valid)
    return list(rows.values())


def _experiment(run: Run) -> tuple[Any, ...]:
    return run.args["dataset"], *sorted(variants.settings(run).items())


def fit_on_sweeps(
    inputs: Sequence[Path], output: Path, search: Search, data_dir: Path | None
) -> Outcome:
    sweeps = read_sweeps(inputs)
    runs = sources.with_checkpoints(filter(sources.is_erm, sweeps.runs), sweeps)
    if not runs:
        wanted = "There is no finished ERM job with a checkpoint to fit heads on."
        raise UserError(" ".join([wanted, *sources.warnings_of(sweeps)]))
    for warning in sources.warnings_of(sweeps):
        warnings.warn(warning, stacklevel=2)
    sources.declare_recorded_folders(runs)
    # Unfinished jobs count too, so that finishing them later moves no draw to another backbone.
    seeds = defaultdict(set)
    for run in filter(sources.is_erm, [*sweeps.runs, *sweeps.unfinished]):
        seeds[_experiment(run)].add(run.args["hparams_seed"])
    data = {(run.args["dataset"], sources.data_dir_of(run, data_dir)) for run in runs}
    facts = {(name, where): preflight.checked_facts([name], where) for name, where in data}

    outcome = Outcome()
    distinct = {job_name(run.args): run for run in reversed(runs)}
    for run in progress_bar(distinct.values(), "Backbones", unit="job"):
        here = msgspec.structs.replace(search, backbone_seeds=sorted(seeds[_experiment(run)]))
        if not here.draws_on(run.args["hparams_seed"]):
            continue
        where = sources.data_dir_of(run, data_dir)
        try:
            written = fit_backbone(Backbone.of_run(run, where), [run.args], here, output, inputs)
        except UserError as error:
            outcome.problems.append(str(error))
            continue
        if written:
            provenance.record(output, facts[run.args["dataset"], where], written)
        outcome.n_backbones += 1
        outcome.n_heads += len(written)
    return outcome


def fit_on_pretrained(
    datasets: Sequence[str],
    overrides: Mapping[str, Any],
    output: Path,
    search: Search,
    data_dir: Path | None,
    n_trials: int,
    pairs: bool,
) -> Outcome:
    facts, outcome = preflight.checked_facts(datasets, data_dir), Outcome()
    for dataset in dict.fromkeys(datasets):
        n_envs = declarations.n_environments(dataset)
        settings = Pretrained(dataset, n_envs, dict(overrides), n_trials, pairs).settings()
        written = fit_backbone(Backbone.pretrained(settings[0], data_dir), settings, search, output)
        if written:
            provenance.record(output, facts, written)
        outcome.n_backbones += 1
        outcome.n_heads += len(written)
    return outcome
