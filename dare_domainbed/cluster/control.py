"""Launching, following and cancelling a sweep."""

import shutil
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cache

from dare_domainbed.cluster import local, scheduler, slurm
from dare_domainbed.cluster.ledger import MAX_RUNS, Context, Ledger, Planned, Run
from dare_domainbed.cluster.options import SlurmOptions
from dare_domainbed.cluster.status import ALIVE, Survey, survey
from dare_domainbed.errors import UserError
from dare_domainbed.notices import suggest, warn
from dare_domainbed.progress import progress_bar

# The pause between two looks at the queue starts at a second, and grows by this share of the wait.
_PAUSE_GROWTH = 0.05
_LONGEST_PAUSE_SECONDS = 30
_CANCEL_SECONDS = 120
_DONE_OR_ALIVE = ("done", *ALIVE)


@dataclass(frozen=True)
class LocalOptions:
    """How a pool on this machine runs."""

    workers: int | None = None
    on_cpu: bool = False


@dataclass(frozen=True)
class Launched:
    """What a launch found and started. A submit `limit` may have `left` runs out."""

    n_done: int
    n_alive: int
    n_started: int
    jobs: list[str] = field(default_factory=list)
    left: list[Run] = field(default_factory=list)
    limit: str = ""

    def summary(self) -> str:
        ids = f" as Slurm job(s) {', '.join(self.jobs)}" if self.jobs else ""
        return (
            f"{self.n_started:,} run(s) launched{ids}; {self.n_done:,} were done "
            f"earlier, and {self.n_alive:,} were already queued or running."
        )

    def advice(self) -> str:
        """Say what to do about the runs that a submit limit left out."""
        return (
            f"Slurm's submit limit left {len(self.left):,} run(s) out ({self.limit}). What it "
            "accepted stays queued. Run the same command again when the queue has room, or pack "
            "more runs into a task with runs_per_task."
        )


def plan_of(runs: Sequence[Run]) -> dict[str, Planned]:
    """Give what the ledger keeps of each run, by its name."""
    if len(runs) > MAX_RUNS:
        raise UserError(f"The sweep has {len(runs):,} runs; the limit is {MAX_RUNS:,}.")
    plan = {}
    for run in runs:
        planned = Planned(run.label, markers=[])
        for stage in run.stages:
            planned.markers += stage.markers
            planned.last_steps.update(stage.last_steps)
        plan[run.name] = planned
    return plan


def _extended_plan(ledger: Ledger, wanted: Mapping[str, Planned], owner: str) -> dict[str, Planned]:
    """Give the sweep's plan with the `wanted` runs added. With no `owner`, each keeps its own."""
    plan = ledger.plan()
    for name, planned in wanted.items():
        planned.owner = owner or plan.get(name, planned).owner
        plan[name] = planned
    return plan


def _require_known_queue(found: Survey, options: SlurmOptions | LocalOptions) -> None:
    """Refuse to launch while runs may be alive that we cannot see, or that write elsewhere."""
    # A sweep that has moved to a machine with no Slurm has no jobs to run beside.
    if found.unreachable and (isinstance(options, SlurmOptions) or shutil.which("squeue")):
        raise UserError(f"{found.unreachable} Runs may be alive, so nothing was launched.")
    if found.moved:
        raise UserError(found.moved)


def _refuse_live_stock_jobs(found: Survey, plan: Mapping[str, Planned]) -> None:
    """Refuse to start a spec's runs beside live ones that no spec has asked for."""
    for name, run in found.runs.items():
        if run.state in ALIVE and not plan[name].owner:
            raise UserError(
                "Jobs of DomainBed's own sweep script are alive in this folder, and might be "
                "trained twice. Launch once they have ended, and they will count."
            )


def refuse_conflicts(
    found: Survey, ledger: Ledger, options: SlurmOptions | LocalOptions, starts_runs: bool
) -> None:
    """Refuse, as a spec's launch does, for what is or may be alive. Nothing is written."""
    _require_known_queue(found, options)
    if starts_runs:
        _refuse_live_stock_jobs(found, ledger.plan())


def _warn_of_outdated_runs(found: Survey, wanted: Collection[str]) -> None:
    """Warn if live runs will do less than is `wanted` of them now."""
    runs = [found.runs[name] for name in wanted]
    n_outdated = sum(run.outdated for run in runs if run.state in ALIVE)
    if n_outdated:
        warn(
            f"{n_outdated:,} live run(s) were submitted before the spec grew. Launch again once "
            "they have ended, to add the rest."
        )


def _forget_unwanted_runs(
    plan: dict[str, Planned], wanted: Collection[str], found: Survey, owner: str
) -> None:
    """Drop the runs that an edited spec no longer asks for, or they would stay failed for ever."""
    for name in plan.keys() - set(wanted):
        if plan[name].owner == owner and found.runs[name].state not in _DONE_OR_ALIVE:
            del plan[name]


def launch(
    ledger: Ledger,
    runs: Sequence[Run],
    context: Context,
    options: SlurmOptions | LocalOptions,
    before_starting: Callable[[Sequence[Run]], None] = lambda runs: None,
    owner: str = "",
    topping_up: bool = False,
) -> Launched:
    """Start the runs that are neither finished nor alive. A local pool is waited for."""
    wanted = plan_of(runs)
    with ExitStack() as pool:
        with ledger.lock():
            plan = _extended_plan(ledger, wanted, owner)
            found = survey(ledger, plan)
            _require_known_queue(found, options)
            missing = [run for run in runs if found.runs[run.name].state not in _DONE_OR_ALIVE]
            n_done = sum(found.runs[run.name].state == "done" for run in runs)
            n_alive = len(runs) - len(missing) - n_done
            if missing and owner:
                _refuse_live_stock_jobs(found, plan)
            _warn_of_outdated_runs(found, wanted)
            if missing:
                before_starting(missing)
            if missing and isinstance(options, SlurmOptions) and not topping_up:
                slurm.refuse_strays(ledger, options)
            if owner:
                _forget_unwanted_runs(plan, wanted, found, owner)
            ledger.save_plan(plan)
            if not missing:
                return Launched(n_done, n_alive, n_started=0)
            if isinstance(options, SlurmOptions):
                jobs, left, limit = slurm.submit(
                    ledger, missing, context, options, found.slurm_jobs, topping_up
                )
                return Launched(n_done, n_alive, len(missing) - len(left), jobs, left, limit)
            # The pool counts as alive before the ledger is unlocked, and runs after.
            submission = pool.enter_context(local.hold(ledger, missing, context))
        local.run_pool(ledger, submission, options.workers, options.on_cpu)
    return Launched(n_done, n_alive, len(missing))


def follow(
    ledger: Ledger,
    runs: Sequence[Run],
    left: Sequence[Run],
    top_up: Callable[[Sequence[Run]], Launched],
) -> Survey:
    """Wait until no run is alive. Runs `left` over by a submit limit go in as room appears."""
    plan = plan_of(runs)
    cancellations = ledger.cancellations()
    found = survey(ledger, plan)
    if found.counts()["done"] == len(plan):
        return found
    started = time.monotonic()
    most_alive = 0
    # Nothing that we do can end these waits, so the user hears of each, once.
    explain = cache(suggest)
    with progress_bar(total=len(plan), desc="Runs", unit="run") as progress:
        while True:
            counts = found.counts()
            progress.update(counts.pop("done", 0) - progress.n)
            progress.set_postfix(dict(counts), refresh=False)
            n_alive = sum(counts[state] for state in (*ALIVE, "unknown"))
            if ledger.cancellations() != cancellations:
                left = []
            if found.unreachable:
                explain(f"{found.unreachable} Waiting for it; Ctrl-C leaves the jobs as they are.")
            may_have_room = n_alive < most_alive or not n_alive
            if left and may_have_room and not found.unreachable:
                launched = top_up(left)
                left = launched.left
                n_alive += launched.n_started
                if left and not n_alive:
                    explain("Slurm's submit limit lets no run in. Waiting for room in the queue.")
            elif not n_alive:
                return found
            most_alive = max(most_alive, n_alive)
            waited = time.monotonic() - started
            time.sleep(min(1 + _PAUSE_GROWTH * waited, _LONGEST_PAUSE_SECONDS))
            found = survey(ledger, plan)


def cancel(ledger: Ledger) -> int:
    """Stop this sweep's jobs, wait until they have gone, and give the number of live runs."""
    with ledger.lock():
        ledger.mark_cancelled()
        before = survey(ledger, ledger.plan())
        for token in before.pools:
            local.cancel(ledger, token)
        if before.unreachable:
            raise UserError(f"{before.unreachable} No Slurm job was cancelled.")
        scheduler.cancel(before.slurm_jobs)
    deadline = time.monotonic() + _CANCEL_SECONDS
    now = before
    while now.slurm_jobs & before.slurm_jobs or now.pools & before.pools:
        if time.monotonic() >= deadline:
            break
        time.sleep(1)
        now = survey(ledger, ledger.plan())
    counts = before.counts()
    return sum(counts[state] for state in ALIVE)
