"""Carrying out all the requests of one `fit_heads`, and summing up what came of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch

from dare_domainbed.checks.catalog import require_data
from dare_domainbed.errors import UserError
from dare_domainbed.probing.fitting import Fitting
from dare_domainbed.probing.refitting import RecipeCheck, is_of_an_earlier_recipe
from dare_domainbed.probing.request import OnFile, OnJob, Request
from dare_domainbed.probing.run import Outcome, carry_out
from dare_domainbed.progress import progress_bar
from dare_domainbed.sources.recorded_plugins import RecordedPlugins
from dare_domainbed.store import launches
from dare_domainbed.store.launches import Launch
from dare_domainbed.store.results import JobResult, jobs_in, read_finished

_PROBLEMS_SHOWN = 5


@dataclass(frozen=True)
class FittedHeads:
    """What `fit_heads` has done."""

    output_dir: Path
    new_heads: list[Path]
    """The folder of each head that this call has fitted."""
    n_sources: int
    """How many backbones or features files have heads now."""


class HeadsMissingError(UserError):
    """Some heads could not be fitted. The others were, and are in `fitted`."""

    fitted: FittedHeads


def _check_data(requests: Sequence[Request]) -> list[Launch]:
    """Check each dataset once, before any work. Give what each request's heads will run on."""
    checked = cache(require_data)
    facts = []
    for request in requests:
        if isinstance(request.source, OnFile):
            facts.append(Launch(None, launches.versions("torch"), {}))
        else:
            facts.append(checked(request.source.dataset, request.data_dir))
    return facts


def _backbone_of(request: Request) -> JobResult | None:
    """Give the training job that a request's heads stand on, if there is one."""
    if not isinstance(request.source, OnJob):
        return None
    return read_finished(Path(request.source.folder))


def _add_heads_of(request: Request, check: RecipeCheck, sweep: Path, device: torch.device) -> None:
    """Show the `check` each head that a request asks for."""
    source, jobs = request.open(device)
    fitting = Fitting(source, request.search, sweep)
    for job in jobs:
        for row, folders in fitting.rows_on(job):
            for folder in folders.values():
                stands = not fitting.needs_fitting(folder)
                check.add(request, job, row, folder, stands=stands)


def _heads_to_refit(
    requests: Sequence[Request], sweep: Path, device: torch.device, plugins: RecordedPlugins
) -> set[Path]:
    """Find the stored heads that would share a row with heads of a newer recipe."""
    if not any(is_of_an_earlier_recipe(head) for head in jobs_in(sweep)):
        return set()  # Nearly always, and then no source is opened twice.
    check = RecipeCheck()
    for request in requests:
        try:
            with plugins.loaded_for(_backbone_of(request)):
                _add_heads_of(request, check, sweep, device)
        except UserError:
            continue  # It gets no heads. Carrying it out will say why.
    return set(check.heads_to_refit())


def _carry_out_with_its_code(
    request: Request, device: torch.device, refit: set[Path], plugins: RecordedPlugins
) -> Outcome:
    """Carry out a request, with the plugins that trained its backbone."""
    try:
        with plugins.loaded_for(_backbone_of(request)):
            return carry_out(request, device, refit)
    except UserError as error:  # A plugin that fails must not cost the other backbones their heads.
        return Outcome([], str(error))


def carry_out_all(requests: Sequence[Request], sweep: Path, device: torch.device) -> FittedHeads:
    """Carry out every request that can be, and then raise if some could not."""
    work = list(zip(requests, _check_data(requests), strict=True))
    plugins = RecordedPlugins()
    refit = _heads_to_refit(requests, sweep, device, plugins)
    new_heads = []
    n_sources = 0
    problems = []
    for request, facts in progress_bar(work, "Backbones", leave=False):
        outcome = _carry_out_with_its_code(request, device, refit, plugins)
        if outcome.written:
            launches.record(sweep, facts, outcome.written)
            new_heads += [sweep / name for name in outcome.written]
        if outcome.written or not outcome.problem:
            n_sources += 1
        if outcome.problem:
            problems.append(outcome.problem)
    fitted = FittedHeads(sweep, new_heads, n_sources)
    if not problems:
        return fitted
    error = HeadsMissingError(_summary_of(problems, requests))
    error.fitted = fitted
    raise error


def _summary_of(problems: Sequence[str], requests: Sequence[Request]) -> str:
    """Word the problems as one message. Each may end with flags to add, so each has its lines."""
    if len(requests) == 1:
        return problems[0]
    sources = "features file(s)" if isinstance(requests[0].source, OnFile) else "backbone(s)"
    distinct = list(dict.fromkeys(problems))
    heading = f"{len(problems):,} {sources} lack heads"
    if len(distinct) > _PROBLEMS_SHOWN:
        heading += f", for these reasons and {len(distinct) - _PROBLEMS_SHOWN:,} more"
    return "\n".join([f"{heading}:", *distinct[:_PROBLEMS_SHOWN]])
