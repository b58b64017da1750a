"""`status`: how far a sweep is. It imports no torch, so that it answers at once."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from dare_domainbed.cluster.ledger import Ledger
from dare_domainbed.cluster.status import STATES, Survey, survey
from dare_domainbed.errors import UserError
from dare_domainbed.isolation import isolated
from dare_domainbed.probing.arguments import PathLike, as_path

FAILURES_SHOWN = 20


@dataclass(frozen=True)
class RunStatus:
    """How one run stands. A run is a training job with the heads on it, or heads alone."""

    name: str
    label: str
    state: str
    """One of "done", "running", "queued", "failed", "stopped" and "unknown"."""
    reason: str
    """Why it has failed, or why Slurm keeps it waiting."""
    logs: tuple[Path, ...]
    """The logs that explain a failure."""


@dataclass(frozen=True)
class SweepStatus:
    """How every run of a sweep stands."""

    counts: dict[str, int]
    """The number of runs in each state."""
    runs: list[RunStatus] = field(repr=False)
    failures: list[RunStatus]
    """The runs that have failed. Unless all were asked for, only the first few."""

    @classmethod
    def of(
        cls, found: Survey, labels: Mapping[str, str], all_failures: bool = False
    ) -> "SweepStatus":
        """Join the states that a survey has found with the runs' labels."""
        counts = dict.fromkeys(STATES, 0)
        runs = []
        for name, run in found.runs.items():
            counts[run.state] += 1
            runs.append(RunStatus(name, labels[name], run.state, run.reason, run.logs))
        failures = [run for run in runs if run.state == "failed"]
        return cls(counts, runs, failures if all_failures else failures[:FAILURES_SHOWN])

    @property
    def is_done(self) -> bool:
        """Whether every run has finished."""
        return self.counts["done"] == len(self.runs)


class SweepOutOfReachError(UserError):
    """Slurm does not answer, or the sweep has moved. What could be learnt is in `status`."""

    status: SweepStatus


def launched_sweep(folder: PathLike) -> Ledger:
    """Give the ledger of the sweep in `folder`, or refuse a folder that has none."""
    path = as_path("folder", folder)
    ledger = Ledger(path)
    if not path.is_dir() or not ledger.plan():
        raise UserError(f"No sweep has been launched in {path}. Give the sweep's output_dir.")
    return ledger


@isolated()
def status(folder: PathLike, *, all: bool = False) -> SweepStatus:
    """Find how far a sweep is, as `dare-domainbed status` does.

    Parameters
    ----------
    folder : the sweep's `output_dir`.
    all : list every run that has failed in `failures`, and not only the first 20.

    Returns
    -------
    SweepStatus
        It has the `counts` of each state, and `is_done`. Each of its `runs` and `failures` has a
        `label`, a `state`, a `reason` and `logs`.

    Examples
    --------
    >>> from dare_domainbed import status
    >>> found = status("runs")
    >>> found.counts["done"], found.failures
    (1, [])
    """
    ledger = launched_sweep(folder)
    plan = ledger.plan()
    found = survey(ledger, plan)
    labels = {name: run.label for name, run in plan.items()}
    result = SweepStatus.of(found, labels, all_failures=all)
    if not found.moved and not found.unreachable:
        return result
    error = SweepOutOfReachError(
        found.moved or f"{found.unreachable} The unknown runs may be alive; try again later."
    )
    error.status = result
    raise error
