"""Launching, following and cancelling a sweep."""

import shutil
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field

from dare_domainbed.cluster import local, scheduler, slurm
from dare_domainbed.cluster.ledger import MAX_RUNS, Context, Ledger, Planned, Run
from dare_domainbed.cluster.options import SlurmOptions
from dare_domainbed.cluster.status import ALIVE, Survey, survey
from dare_domainbed.errors import UserError
from dare_domainbed.notices import warn
from dare_domainbed.progress import progress_bar

_LONGEST_PAUSE_SECONDS = 30
_CANCEL_SECONDS = 120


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
        return (
            f"Slurm's submit limit left {len(self.left):,} run(s) out ({self.limit}). What it "
            "accepted stays queued. Run the same command again when the queue has room, or pack "
            "more runs into a task with runs_per_task."
        )


def plan_of(runs: Sequence[Run]) -> dict[str, Planned]:
    if len(runs) > MAX_RUNS:
        raise UserError(f"The sweep has {len(runs):,} runs; the limit is {MAX_RUNS:,}.")
    return {
        run.name: Planned(
            run.label,
            [marker for stage in run.stages for marker in stage.markers],
            last_steps={k: v for stage in run.stages for k, v in stage.last_steps.items()},
        )
        for run in runs
    }


def _check_alive(
    found: Survey, plan: Mapping[str, Planned], wanted: Collection[str], starting_for: str
) -> None:
    if found.moved:
        raise UserError(found.moved)
    alive = [name for name, run in found.runs.items() if run.state in ALIVE]
    if starting_for and any(not plan[name].owner for name in alive):
        raise UserError(
            "Jobs of DomainBed's own sweep script are alive in this folder, and might be trained "
            "twice. Launch once they have ended, and they will count."
        )
    if outdated := sum(found.runs[name].outdated for name in alive if name in wanted):
        warn(
            f"{outdated:,} live run(s) were submitted before the spec grew. Launch again once they "
            "have ended, to add the rest."
        )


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
            plan = ledger.plan()
            for name, planned in wanted.items():
                planned.owner = owner or plan.get(name, planned).owner
                plan[name] = planned
            found = survey(ledger, plan)
            # A sweep that has moved to a machine with no Slurm has no jobs to run beside.
            if found.unreachable and (isinstance(options, SlurmOptions) or shutil.which("squeue")):
                raise UserError(f"{found.unreachable} Runs may be alive, so nothing was launched.")
            states = [found.runs[run.name].state for run in runs]
            missing = [r for r, s in zip(runs, states, strict=True) if s not in ("done", *ALIVE)]
            counts = states.count("done"), sum(state in ALIVE for state in states)
            _check_alive(found, plan, wanted, starting_for=owner if missing else "")
            if missing:
                before_starting(missing)
            if missing and isinstance(options, SlurmOptions) and not topping_up:
                slurm.refuse_strays(ledger, options)
            # Runs that an edited spec no longer asks for must not stay failed for ever.
            for name in plan.keys() - wanted.keys() if owner else ():
                if plan[name].owner == owner and found.runs[name].state not in ("done", *ALIVE):
                    del plan[name]
            ledger.save_plan(plan)
            if not missing:
                return Launched(*counts, 0)
            if isinstance(options, SlurmOptions):
                jobs, left, limit = slurm.submit(
                    ledger, missing, context, options, found.slurm_jobs, topping_up
                )
                return Launched(*counts, len(missing) - len(left), jobs, left, limit)
            submission = pool.enter_context(local.hold(ledger, missing, context))
        local.run_pool(ledger, submission, options.workers, options.on_cpu)
    return Launched(*counts, len(missing))


def follow(
    ledger: Ledger,
    runs: Sequence[Run],
    left: Sequence[Run],
    top_up: Callable[[Sequence[Run]], Launched],
) -> Survey:
    """Wait until no run is alive. Runs `left` over by a submit limit go in as room appears."""
    plan, started, most_alive = plan_of(runs), time.monotonic(), 0
    cancellations, found = ledger.cancellations(), survey(ledger, plan)
    if found.counts()["done"] == len(plan):
        return found
    with progress_bar(total=len(plan), desc="Runs", unit="run") as progress:
        while True:
            counts = found.counts()
            progress.update(counts["done"] - progress.n)
            progress.set_postfix(
                {state: n for state, n in counts.items() if state != "done"}, refresh=False
            )
            alive = sum(counts[state] for state in (*ALIVE, "unknown"))
            if ledger.cancellations() != cancellations:
                left = []
            if left and not found.unreachable and (alive < most_alive or not alive):
                launched = top_up(left)
                left, alive = launched.left, alive + launched.n_started
            elif not alive:
                return found
            most_alive = max(most_alive, alive)
            time.sleep(min(1 + (time.monotonic() - started) / 20, _LONGEST_PAUSE_SECONDS))
            found = survey(ledger, plan)


def cancel(ledger: Ledger) -> int:
    """Stop this sweep's jobs, wait until they have gone, and give the number of live runs."""
    with ledger.lock():
        ledger.mark_cancelled()
        found = survey(ledger, ledger.plan())
        for token in found.pools:
            local.cancel(ledger, token)
        if found.unreachable:
            raise UserError(f"{found.unreachable} No Slurm job was cancelled.")
        scheduler.cancel(found.slurm_jobs)
    n_alive = sum(found.counts()[state] for state in ALIVE)
    jobs, pools, deadline = found.slurm_jobs, found.pools, time.monotonic() + _CANCEL_SECONDS
    while (found.slurm_jobs & jobs or found.pools & pools) and time.monotonic() < deadline:
        time.sleep(1)
        found = survey(ledger, ledger.plan())
    return n_alive
