"""What a dry run finds: the work that a launch would start."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from dare_domainbed.checks import catalog
from dare_domainbed.cluster import control, slurm
from dare_domainbed.cluster.ledger import Run
from dare_domainbed.cluster.local import worker_environments
from dare_domainbed.cluster.options import SlurmOptions
from dare_domainbed.cluster.status import ALIVE
from dare_domainbed.errors import UserError
from dare_domainbed.host.training import smoke_test
from dare_domainbed.notices import warnings_kept
from dare_domainbed.sweep.editing.changes import Changes
from dare_domainbed.sweep.editing.setting_aside import LedgerWithout
from dare_domainbed.sweep.launcher import Launcher, is_training
from dare_domainbed.sweep.plan import Plan
from dare_domainbed.sweep.spec import Spec
from dare_domainbed.sweep.stored_heads import heads_to_refit

_SAVES_KEPT = 2  # A job keeps its last save, and the one before.


@dataclass(frozen=True)
class SaveSizes:
    """The room that the saves of unfinished jobs take, if the spec has `resume`."""

    megabytes_per_job: float
    """Of the largest network that could be built here. It is 0 if none could."""
    jobs_at_once: int
    covers_every_network: bool

    def __str__(self) -> str:
        if not self.megabytes_per_job:
            return "of unknown size, since no network could be built here"
        text = (
            f"about {self.megabytes_per_job:,.0f} MB for each job until it is done, so "
            f"{self.megabytes_per_job * self.jobs_at_once:,.0f} MB with {self.jobs_at_once:,} "
            "under way"
        )
        if not self.covers_every_network:
            text += ", not counting a network that could not be built here"
        return text


@dataclass(frozen=True)
class DryRun:
    """What a launch would do. As text, it is what `launch --dry_run` prints."""

    output_dir: Path
    backbones_to_train: dict[str, int]
    """The number of training jobs that would start, of each row."""
    backbones_to_reuse: dict[str, int]
    backbone_step: str | None
    """The step of the training jobs that heads are fitted on, if any are."""
    n_heads: int
    """All the heads that the spec asks for, finished ones too."""
    n_heads_to_fit: int
    n_heads_to_refit: int
    """The stored heads that would be set aside, so that their rows keep to one recipe."""
    n_runs: int
    n_done: int
    n_alive: int
    n_slurm_tasks: int | None
    batch_script: str | None
    saves: SaveSizes | None
    changes: list[str]
    """What would happen to stored results and live runs, in sentences."""
    refusal: str
    """Why the launch would be refused. It is empty if it would not."""
    refusal_is_of_this_machine: bool
    """Whether that is for lack of what another machine may have, such as the data or Slurm."""

    def __str__(self) -> str:
        lines = [
            f"Backbones to train: {_counted(self.backbones_to_train)}",
            f"Heads to fit: {self.n_heads_to_fit:,}",
        ]
        if self.n_slurm_tasks is None:
            lines.append(f"Local runs: {self.n_runs - self.n_done - self.n_alive:,}")
        else:
            lines.append(f"Slurm tasks: {self.n_slurm_tasks:,}")
        lines.append(
            f"Output: {self.output_dir} ({self.n_done:,} of {self.n_runs:,} runs are done)"
        )
        if self.n_alive:
            lines.append(f"Already queued or running: {self.n_alive:,}")
        if self.backbones_to_reuse:
            lines.append(f"Backbones to reuse: {_counted(self.backbones_to_reuse)}")
        if self.backbone_step:
            lines.append(f"Heads stand on the {self.backbone_step} step of their backbone")
        if self.n_heads_to_refit:
            lines.append(f"Heads of an earlier recipe to fit again: {self.n_heads_to_refit:,}")
        if self.saves:
            lines.append(f"Saves: {self.saves}")
        lines += self.changes
        if self.batch_script:
            lines += ["", self.batch_script]
        if self.refusal and self.refusal_is_of_this_machine:
            lines += ["", f"On this machine the launch would be refused. {self.refusal}"]
        elif self.refusal:
            lines += ["", f"The launch would be refused. {self.refusal}"]
        return "\n".join(lines)


def _counted(counts: Mapping[str, int]) -> str:
    """Give the total, and then each name's count in brackets."""
    if not counts:
        return "0"
    listed = ", ".join(f"{count:,} {name}" for name, count in counts.items())
    return f"{sum(counts.values()):,} ({listed})"


def _save_sizes(spec: Spec, n_jobs: int, cluster: str) -> SaveSizes:
    """Build each algorithm on each network, to learn the size of its saves."""
    sizes = []
    for group in spec.job_groups():
        shapes = {dataset: smoke_test.usual_shape(dataset) for dataset in group.datasets}
        for case in smoke_test.cases(group.algorithms, shapes, group.networks, group.overrides):
            averages = spec.file.average_weights and case.algorithm in group.backbones
            sizes.append(smoke_test.save_bytes(case, averages) or 0)
    if cluster == "local":
        most_at_once = len(worker_environments(spec.workers))
    else:
        most_at_once = spec.slurm.max_concurrent or n_jobs
    return SaveSizes(
        megabytes_per_job=_SAVES_KEPT * max(sizes, default=0) / 1e6,
        jobs_at_once=min(most_at_once, n_jobs),
        covers_every_network=all(sizes),
    )


def _refusal(launcher: Launcher, changes: Changes, to_start: Sequence[Run]) -> tuple[str, bool]:
    """Make the launch's checks. Give any refusal, and whether it holds only for this machine."""
    runs = changes.contents.runs
    work = launcher.work_of(to_start, changes.ledger)
    is_of_this_machine = False
    try:
        changes.refuse_stale_jobs()
        launcher.check_finished_jobs(changes.ledger.gone)
        is_of_this_machine = bool(runs.unreachable)
        control.refuse_conflicts(runs, launcher.ledger, launcher.options, bool(to_start))
        is_of_this_machine = False
        if to_start:
            with warnings_kept():  # The launch's whole list of checks gives them again.
                catalog.require(work, catalog.OF_THE_WORK)
                is_of_this_machine = True
                catalog.require(work, catalog.OF_THIS_MACHINE)
                is_of_this_machine = False
            launcher.check(to_start, changes.ledger)
        if to_start and isinstance(launcher.options, SlurmOptions):
            slurm.refuse_strays(launcher.ledger, launcher.options)
    except UserError as error:
        return str(error), is_of_this_machine
    return "", False


def _live_runs(changes: Changes) -> set[str]:
    """Give the runs that are queued or running, and that the launch would leave so."""
    states = changes.contents.runs.runs
    alive = {name for name, run in states.items() if run.state in ALIVE}
    for redo in changes.redos:
        alive -= set(redo.runs)
    return alive


def describe(
    spec: Spec, planned: Plan, cluster: str, launcher: Launcher, changes: Changes
) -> DryRun:
    """Compare the plan with what the sweep's folder holds. Nothing is written."""
    to_refit = heads_to_refit(planned.heads, changes.ledger)
    replaced = [folder.name for folder in (*to_refit, *planned.outdated_heads(spec.output_dir))]
    ledger = LedgerWithout(spec.output_dir, [*changes.ledger.gone, *replaced])
    unfinished = planned.unfinished_runs(ledger, ())
    alive = _live_runs(changes)
    to_start = [run for run in unfinished if run.name not in alive]

    starting = {run.stages[0].markers[0] for run in to_start}
    to_train: Counter[str] = Counter()
    to_reuse: Counter[str] = Counter()
    for algorithm, stages in planned.backbones.items():
        for stage in stages:
            if ledger.is_finished(stage):
                to_reuse[algorithm] += 1
            elif stage.markers[0] in starting:
                to_train[algorithm] += 1
    n_heads_to_fit = 0
    for run in to_start:
        if not is_training(run.stages[-1]):
            n_heads_to_fit += sum(not ledger.exist([marker]) for marker in run.stages[-1].markers)

    n_tasks = None
    batch_script = None
    if cluster == "slurm":
        n_tasks = len(slurm.pack(to_start, spec.slurm))
        if n_tasks:
            batch_script = slurm.batch_script(spec.output_dir, spec.slurm, n_tasks)
    saves = None
    if spec.file.resume and to_train:
        saves = _save_sizes(spec, to_train.total(), cluster)
    refusal, is_of_this_machine = _refusal(launcher, changes, to_start)
    return DryRun(
        output_dir=spec.output_dir,
        backbones_to_train=dict(to_train),
        backbones_to_reuse=dict(to_reuse),
        backbone_step=spec.backbone_step if spec.backbones else None,
        n_heads=planned.n_heads,
        n_heads_to_fit=n_heads_to_fit,
        n_heads_to_refit=len(to_refit),
        n_runs=len(planned.runs),
        n_done=len(planned.runs) - len(unfinished),
        n_alive=len(unfinished) - len(to_start),
        n_slurm_tasks=n_tasks,
        batch_script=batch_script,
        saves=saves,
        changes=changes.sentences(is_dry_run=True),
        refusal=refusal,
        refusal_is_of_this_machine=is_of_this_machine,
    )
