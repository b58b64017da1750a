"""`status`: how far a sweep is. It imports no torch, so that it answers at once."""

import sys
import time
from typing import TextIO

from dare_domainbed.arguments import PathLike, as_path
from dare_domainbed.cluster.ledger import Ledger
from dare_domainbed.cluster.preparing import is_being_launched
from dare_domainbed.cluster.status import Survey, survey
from dare_domainbed.errors import UserError
from dare_domainbed.isolation import isolated
from dare_domainbed.notices import suggest
from dare_domainbed.watching.logs import printable
from dare_domainbed.watching.overview import SweepStatus, overview
from dare_domainbed.watching.progress import Sightings
from dare_domainbed.watching.screen import screen

_PAUSE_SECONDS = 2
_PAUSE_SECONDS_ON_SLURM = 10  # Each look asks the controller, which a whole site shares.
_PAUSE_PER_LOOK = 10  # A slow look earns a longer pause, so that watching loads no login node.


class SweepOutOfReachError(UserError):
    """Slurm does not answer, or the sweep has moved. What could be learnt is in `status`."""

    status: SweepStatus


def launched_sweep(folder: PathLike) -> Ledger:
    """Give the ledger of the sweep in `folder`, or refuse a folder that has none."""
    path = as_path("folder", folder)
    if path.is_file():
        raise UserError(f"{path} is a file. Give the sweep's folder, which is a spec's output_dir.")
    ledger = Ledger(path)
    if not path.is_dir() or not ledger.plan():
        if is_being_launched(ledger):
            raise UserError(f"The launch in {path} is still making its checks. Try again soon.")
        raise UserError(f"No sweep has been launched in {path}. Give the sweep's output_dir.")
    return ledger


def _look(folder: PathLike, all_failures: bool, sightings: Sightings) -> tuple[SweepStatus, Survey]:
    """Give the sweep's status, and the survey that it rests on."""
    ledger = launched_sweep(folder)
    plan = ledger.plan()
    found = survey(ledger, plan)
    return overview(ledger, plan, found, all_failures, sightings), found


def _require_in_reach(result: SweepStatus, found: Survey) -> None:
    if found.moved or found.unreachable:
        unknown = f"{found.unreachable} The unknown runs may be alive; try again later."
        error = SweepOutOfReachError(printable(found.moved or unknown))
        error.status = result
        raise error


def _wait_for_the_launch(folder: PathLike) -> None:
    """Wait while a launch is under way and no run is alive, since it may be about to start some."""
    ledger = Ledger(as_path("folder", folder))
    has_said_so = False
    while is_being_launched(ledger):
        if ledger.plan() and not _look(folder, False, {})[0].has_ended:
            return
        if not has_said_so:
            suggest("A launch is under way. Waiting for its runs.")
            has_said_so = True
        time.sleep(_PAUSE_SECONDS)


def watch_sweep(folder: PathLike, stream: TextIO, all_failures: bool) -> SweepStatus:
    """Show a sweep on `stream` until no run is alive, and give its last status."""
    _wait_for_the_launch(folder)
    sightings: Sightings = {}
    started = time.monotonic()
    result, found = _look(folder, all_failures, sightings)
    _require_in_reach(result, found)
    if result.has_ended:
        return result
    with screen(stream) as display:
        while not result.has_ended:
            display.show(result)
            on_slurm = found.slurm_jobs or found.unreachable
            pause = _PAUSE_SECONDS_ON_SLURM if on_slurm else _PAUSE_SECONDS
            time.sleep(max(pause, _PAUSE_PER_LOOK * (time.monotonic() - started)))
            started = time.monotonic()
            result, found = _look(folder, all_failures, sightings)
            if result.has_ended:  # A `--redo` may have cancelled the runs, to start them again.
                _wait_for_the_launch(folder)
                result, found = _look(folder, all_failures, sightings)
            if found.moved:  # A Slurm that has answered once is waited for.
                _require_in_reach(result, found)
    return result


@isolated()
def status(folder: PathLike, *, all: bool = False, watch: bool = False) -> SweepStatus:
    """Find how far a sweep is, as `dare-domainbed status` does. It gives no test accuracy.

    Parameters
    ----------
    folder : the sweep's `output_dir`.
    all : list every run that has failed in `failures`, and not only the first 20.
    watch : show the sweep's progress on stderr, and return only once no run is alive.

    Returns
    -------
    SweepStatus
        It has the `counts` of each state, `is_done`, `seconds_left` and `data_wait`. Its `runs`,
        and those that are `running`, `diverged`, `stalled` or `failures`, each have a `label`, a
        `state`, a `reason`, an `error` and `logs`. A running one has its `progress`: the `step`,
        `steps_per_second`, `loss`, `validation` and `seconds_left`. What is unknown is None.

    Examples
    --------
    >>> from dare_domainbed import status
    >>> found = status("runs")
    >>> found.counts["done"], found.failures
    (1, [])
    >>> [(run.label, run.progress.step) for run in found.running]
    []
    """
    if watch:
        return watch_sweep(folder, sys.stderr, all_failures=all)
    result, found = _look(folder, all_failures=all, sightings={})
    _require_in_reach(result, found)
    return result
