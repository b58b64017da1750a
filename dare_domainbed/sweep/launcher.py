"""Launching runs: the checks, the record of what they ran on, and the submission."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace

from dare_domainbed import plugins
from dare_domainbed.allocation import NEEDS_GPU
from dare_domainbed.checks import catalog, machine, stale
from dare_domainbed.checks.context import Preflight
from dare_domainbed.checks.smoke_tests import CannotResume
from dare_domainbed.cluster import control
from dare_domainbed.cluster.ledger import Context, Ledger, Run, Stage
from dare_domainbed.cluster.options import SlurmOptions
from dare_domainbed.cluster.saves import SAVES
from dare_domainbed.cluster.status import Survey
from dare_domainbed.host.training.resume.saving import RESTARTING
from dare_domainbed.store import launches
from dare_domainbed.store.checkpoint_files import AVERAGED
from dare_domainbed.store.records import CHECKPOINT, DONE, RESULTS
from dare_domainbed.sweep.backbone_step import StepChoice, record_choice

SCRIPT = "domainbed.scripts.train"


def training_module(options: Sequence[str]) -> list[str]:
    """Give what follows `python -m`. With none of the wrapper's options, it is the script."""
    if not options:
        return [SCRIPT]
    return ["dare_domainbed.host.training.wrapper", ",".join(options)]


def training_stage(argv: list[str], folder: str, last_step: int | None, resumes: bool) -> Stage:
    """Describe a command that trains the job in `folder`, and the files that it writes there."""
    done = f"{folder}/{DONE}"
    return Stage(
        argv,
        markers=[done],
        appends_to=f"{folder}/{RESULTS}",
        last_step=last_step,
        overwrites=[done, f"{folder}/{CHECKPOINT}", f"{folder}/{AVERAGED}"],
        saves=f"{folder}/{SAVES}",
        resumes=resumes,
    )


def is_training(stage: Stage) -> bool:
    """Say whether a stage trains a network. Any other fits heads."""
    return stage.appends_to is not None


@dataclass
class Launcher:
    """Starts and follows runs."""

    preflight: Preflight
    context: Context
    options: SlurmOptions | control.LocalOptions
    owner: str = ""
    """The name of the runs' spec. It is empty if DomainBed's sweep script made them."""
    step_choice: StepChoice | None = None
    """What to record in the sweep, if this is its first launch."""

    def __post_init__(self) -> None:
        self.ledger = Ledger(self.preflight.sweep)
        self.context.environment[NEEDS_GPU] = "1" if self.preflight.gpu else ""
        self._checked: Preflight | None = None

    def check_finished_jobs(self) -> None:
        """Refuse if finished jobs were made from other data, weights or code than today's."""
        catalog.require(self.preflight, [stale.finished_jobs])
        stale.remember_code(self.preflight)

    def check(self, runs: Sequence[Run]) -> Preflight:
        """Refuse if these runs would fail, and give what was checked. A launch checks only once."""
        if self._checked:
            return self._checked
        training = [run.stages[0] for run in runs if is_training(run.stages[0])]
        awaiting_heads = []
        for stage in training:
            if self.ledger.is_finished(stage):
                awaiting_heads.append((self.ledger.sweep / stage.markers[0]).parent)
        preflight = replace(
            self.preflight,
            awaiting_heads=awaiting_heads,
            trains=len(awaiting_heads) < len(training),
        )
        checks = list(catalog.BEFORE_LAUNCH)
        if (
            self.owner or plugins.names()
        ):  # Otherwise the sweep script has just shown that it works.
            checks.append(machine.registration)
        restarting: list[str] = []
        for finding in catalog.require(preflight, checks):
            if isinstance(finding, CannotResume):
                restarting += finding.algorithms
        self.context.environment[RESTARTING] = ",".join(restarting)
        self._checked = preflight
        return preflight

    def launch(self, runs: Sequence[Run]) -> control.Launched:
        """Check and start those of the runs that are neither finished nor alive."""
        return control.launch(
            self.ledger, runs, self.context, self.options, self._before_starting, self.owner
        )

    def follow(self, runs: Sequence[Run], left: Sequence[Run]) -> Survey:
        """Wait until no run is alive, and submit those that were `left` out as room appears."""

        def top_up(more: Sequence[Run]) -> control.Launched:
            return control.launch(self.ledger, more, self.context, self.options, topping_up=True)

        return control.follow(self.ledger, runs, left, top_up)

    def _before_starting(self, runs: Sequence[Run]) -> None:
        """Check the runs, and record in the sweep what they are about to run on."""
        facts = catalog.facts_of(self.check(runs))
        if self.step_choice:
            record_choice(self.ledger.sweep, self.step_choice)
        launches.record(self.ledger.sweep, facts, self._unfinished_folders(runs))

    def _unfinished_folders(self, runs: Sequence[Run]) -> list[str]:
        """Give the folders of the jobs and heads that these runs will write."""
        markers = []
        for run in runs:
            for stage in run.stages:
                if not is_training(stage):
                    markers += [path for path in stage.markers if not self.ledger.exist([path])]
                elif not self.ledger.is_finished(stage):
                    markers += stage.markers
        return [os.path.dirname(marker) for marker in markers]
