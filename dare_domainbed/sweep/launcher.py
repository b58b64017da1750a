"""Launching runs: the checks, the record of what they ran on, and the submission."""

import os
import tempfile
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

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
from dare_domainbed.host import code_names
from dare_domainbed.host.training.resume.saving import RESTARTING
from dare_domainbed.notices import suggest, warn
from dare_domainbed.store import launches
from dare_domainbed.store.checkpoint_files import AVERAGED
from dare_domainbed.store.launches import LaunchedCode
from dare_domainbed.store.records import CHECKPOINT, DONE, RESULTS
from dare_domainbed.sweep.backbone_step import StepChoice, record_choice
from dare_domainbed.sweep.editing.code_copy import take_copy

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
    spec_text: str = ""
    heads: Sequence[str] = ()
    """The user's own heads among those that the runs fit."""
    variants: dict[str, dict[str, Any]] = field(default_factory=dict)
    """What each variant of an algorithm fixes, for the launch's record."""

    def __post_init__(self) -> None:
        self.ledger = Ledger(self.preflight.sweep)
        self.context.environment[NEEDS_GPU] = "1" if self.preflight.gpu else ""
        self.context.environment[plugins.COPY_VARIABLE] = ""
        self._copy = take_copy(self.ledger.sweep)  # Now, since the checks may take minutes.
        self._checked: Preflight | None = None

    def check_finished_jobs(self, gone: Collection[str] = ()) -> None:
        """Refuse if finished jobs, but for those `gone`, were made from other data or weights."""
        staying = set(self.preflight.results) - set(gone)
        catalog.require(replace(self.preflight, results=staying), [stale.finished_jobs])

    def work_of(self, runs: Sequence[Run], ledger: Ledger) -> Preflight:
        """Describe for the checks what these runs have left to do."""
        training = [run.stages[0] for run in runs if is_training(run.stages[0])]
        awaiting_heads = []
        for stage in training:
            if ledger.is_finished(stage):
                awaiting_heads.append((ledger.sweep / stage.markers[0]).parent)
        trains = len(awaiting_heads) < len(training)
        return replace(self.preflight, awaiting_heads=awaiting_heads, trains=trains)

    def check(self, runs: Sequence[Run], ledger: Ledger | None = None) -> Preflight:
        """Refuse if these runs would fail, and give what was checked. A launch checks only once.

        A `ledger` shows the sweep as it will be when they start.
        """
        if self._checked:
            return self._checked
        preflight = self.work_of(runs, ledger or self.ledger)
        suggest("Checking the data and the code, which may take a minute.")
        restarting: list[str] = []
        for finding in catalog.require(preflight, catalog.BEFORE_LAUNCH):
            if isinstance(finding, CannotResume):
                restarting += finding.algorithms
        # With neither, the sweep script has just shown that a fresh process works.
        if self.owner or plugins.names():
            self._check_fresh_process(preflight)
        restarting += [name for name, parent in preflight.variants.items() if parent in restarting]
        self.context.environment[RESTARTING] = ",".join(restarting)
        self._checked = preflight
        return preflight

    def _check_fresh_process(self, preflight: Preflight) -> None:
        """Check that a job gets today's code, from the copy of the plugins if there is one."""
        faults = []
        if self._copy:
            digests = {code.name: code.digest for code in self._code.values()}
            with tempfile.TemporaryDirectory() as folder:
                copy_folders = self._copy.write(Path(folder))
                found = machine.registration(preflight, copy_folders=copy_folders, digests=digests)
            faults = [finding.text for finding in found if finding.level == "error"]
            if not faults:
                return
        catalog.require(preflight, [machine.registration])
        if faults:
            self._copy = None
            warn(
                "A copy of the plugins does not load as they do, so the jobs run the files "
                f"themselves. Do not edit them until the jobs have started. {faults[0]}"
            )

    @cached_property
    def _code(self) -> dict[str, LaunchedCode]:
        """The code of each trained row, and of each head of the user's."""
        variants = self.preflight.variants
        found = {}
        for row in (*self.preflight.algorithms, *variants, *self.heads):
            code = code_names.launched_code(variants.get(row, row))
            if code:
                found[row] = code
        return found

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
        """Check the runs, and keep in the sweep what they are about to run, and to run on."""
        sweep = self.ledger.sweep
        facts = catalog.facts_of(self.check(runs))
        facts.code = self._code
        facts.variants = self.variants
        if self.spec_text:
            facts.spec = launches.store_spec(sweep, self.spec_text)
        if self._copy:
            folders = self._copy.write(sweep)
            self.context.environment[plugins.COPY_VARIABLE] = os.pathsep.join(map(str, folders))
            facts.code_copy = self._copy.place
            facts.copy_folders = [os.path.relpath(folder, sweep) for folder in folders]
        if self.step_choice:
            record_choice(sweep, self.step_choice)
        launches.record(sweep, facts, self._unfinished_folders(runs))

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
