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
    return ["dare_domainbed.host.training.wrapper", ",".join(options)] if options else [SCRIPT]


def training_stage(argv: list[str], folder: str, last_step: int | None, resumes: bool) -> Stage:
    names = RESULTS, SAVES, DONE, CHECKPOINT, AVERAGED
    records, saves, done, *weights = (f"{folder}/{name}" for name in names)
    return Stage(argv, [done], records, last_step, [done, *weights], saves, resumes)


@dataclass
class Launcher:
    """Starts and follows runs. The `owner` is their spec, unless DomainBed's script made them."""

    preflight: Preflight
    context: Context
    options: SlurmOptions | control.LocalOptions
    owner: str = ""
    step_choice: StepChoice | None = None

    def __post_init__(self) -> None:
        self.ledger = Ledger(self.preflight.sweep)
        self.context.environment[NEEDS_GPU] = "1" if self.preflight.gpu else ""

    def _check_and_record(self, runs: Sequence[Run]) -> None:
        sweep, is_finished = self.ledger.sweep, self.ledger.is_finished
        training = [run.stages[0] for run in runs if run.stages[0].appends_to]
        trained = [(sweep / stage.markers[0]).parent for stage in training if is_finished(stage)]
        context = replace(
            self.preflight, awaiting_heads=trained, trains=len(trained) < len(training)
        )
        afresh = bool(self.owner or plugins.names())
        checks = [*catalog.BEFORE_LAUNCH, *[machine.registration] * afresh]
        unable = (one for one in catalog.require(context, checks) if isinstance(one, CannotResume))
        self.context.environment[RESTARTING] = ",".join(n for one in unable for n in one.algorithms)
        unfinished = (
            os.path.dirname(marker)
            for run in runs
            for stage in run.stages
            for marker in stage.markers
            if not (is_finished(stage) if stage.appends_to else self.ledger.exist([marker]))
        )
        if self.step_choice:
            record_choice(sweep, self.step_choice)
        launches.record(sweep, catalog.facts_of(context), unfinished)

    def launch(self, runs: Sequence[Run]) -> control.Launched:
        catalog.require(self.preflight, [stale.finished_jobs])
        return control.launch(
            self.ledger, runs, self.context, self.options, self._check_and_record, self.owner
        )

    def follow(self, runs: Sequence[Run], left: Sequence[Run]) -> Survey:
        def top_up(more: Sequence[Run]) -> control.Launched:
            return control.launch(self.ledger, more, self.context, self.options, topping_up=True)

        return control.follow(self.ledger, runs, left, top_up)
