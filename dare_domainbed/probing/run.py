"""Carrying out a request.

A launched run's worker is this module, with requests as JSON for its arguments. Queued tasks name
it, so it must keep its name.
"""

import sys
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec
import torch

from dare_domainbed.devices import require_gpu_if_asked_for, resolve_device
from dare_domainbed.errors import UserError
from dare_domainbed.evaluation.source import FeatureSource
from dare_domainbed.host import code_names
from dare_domainbed.notices import plain_warnings
from dare_domainbed.probing.fitting import Fitting
from dare_domainbed.probing.request import OnJob, Request
from dare_domainbed.probing.search import HeadRow
from dare_domainbed.store import head_folders, launches
from dare_domainbed.store.results import jobs_in

MODULE = "dare_domainbed.probing.run"


class Outcome(NamedTuple):
    """What became of a request."""

    written: list[str]
    """The names of the new heads' folders."""
    problem: str
    """Why some heads are missing, if any are."""


def _require_current_revisions(rows: Sequence[HeadRow], sweep: Path) -> None:
    """Refuse a revision that its head's code no longer has."""
    for row in rows:
        if not code_names.is_current_revision(sweep, row.head, row.revision):
            raise UserError(f"The head {row.head} has changed since the launch. Launch again.")


def record_revisions(rows: Sequence[HeadRow], sweep: Path) -> None:
    """Note in the sweep that each row's revision is the one last asked for."""
    for row in rows:
        launches.record_revision(sweep, row.head, row.revision)
        code_names.remember_revision(sweep, row.head, row.revision)


def outdated_heads(source: FeatureSource, sweep: Path) -> list[Path]:
    """Give the heads of what this source was before."""
    return [head.folder for head in jobs_in(sweep) if source.outdates(head.last)]


def retire_outdated(source: FeatureSource, sweep: Path) -> None:
    """Set those heads aside, so that they are fitted again."""
    head_folders.retire(outdated_heads(source, sweep))


def carry_out(
    request: Request, device: torch.device, refit: Collection[Path] = (), queued: bool = False
) -> Outcome:
    """Fit the request's missing heads, and also those of its heads that are in `refit`.

    A `queued` request may be of older code than has been asked for since.
    """
    sweep = Path(request.sweep)
    try:
        source, jobs = request.open(device)
        _require_current_revisions(request.search.rows, sweep)
        if not queued:
            record_revisions(request.search.rows, sweep)
        if not isinstance(request.source, OnJob):  # Also the heads that are not asked for now.
            retire_outdated(source, sweep)
        fitting = Fitting(source, request.search, sweep, device, refit).run(jobs)
    except UserError as error:
        return Outcome([], str(error))
    return Outcome(fitting.written, " ".join(dict.fromkeys(fitting.problems)))


def _work(arguments: Sequence[str]) -> None:
    """Carry out every request, and then fail if any has left heads missing."""
    require_gpu_if_asked_for()
    requests = [msgspec.json.decode(text, type=Request) for text in arguments]
    problems = []
    for request in requests:
        outcome = carry_out(request, resolve_device("auto"), queued=True)
        if outcome.problem:
            problems.append(outcome.problem)
    if problems:
        raise UserError("\n".join(problems))


if __name__ == "__main__":
    try:
        with plain_warnings():
            _work(sys.argv[1:])
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")
