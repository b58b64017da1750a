"""What a dry run finds: the work that a launch would start."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from dare_domainbed.cluster import slurm
from dare_domainbed.cluster.ledger import Ledger
from dare_domainbed.cluster.local import worker_environments
from dare_domainbed.host.training import smoke_test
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
    """The number of unfinished training jobs of each algorithm."""
    backbones_to_reuse: dict[str, int]
    backbone_step: str | None
    """The step of the training jobs that heads are fitted on, if any are."""
    n_heads: int
    """All the heads that the spec asks for, finished ones too."""
    n_heads_to_refit: int
    """The stored heads that would be set aside, so that their rows keep to one recipe."""
    n_runs: int
    n_done: int
    n_slurm_tasks: int | None
    batch_script: str | None
    saves: SaveSizes | None

    def __str__(self) -> str:
        lines = [
            f"Backbones to train: {_counted(self.backbones_to_train)}",
            f"Heads to fit: {self.n_heads:,}",
        ]
        if self.n_slurm_tasks is None:
            lines.append(f"Local runs: {self.n_runs:,}")
        else:
            lines.append(f"Slurm tasks: {self.n_slurm_tasks:,}")
        lines.append(
            f"Output: {self.output_dir} ({self.n_done:,} of {self.n_runs:,} runs are done)"
        )
        if self.backbones_to_reuse:
            lines.append(f"Backbones to reuse: {_counted(self.backbones_to_reuse)}")
        if self.backbone_step:
            lines.append(f"Heads stand on the {self.backbone_step} step of their backbone")
        if self.n_heads_to_refit:
            lines.append(f"Heads of an earlier recipe to fit again: {self.n_heads_to_refit:,}")
        if self.saves:
            lines.append(f"Saves: {self.saves}")
            lines.append(
                "Resuming: not tried here; doctor and launch name any algorithm that cannot"
            )
        if self.batch_script:
            lines += ["", self.batch_script]
        return "\n".join(lines)


def _counted(counts: Mapping[str, int]) -> str:
    """Give the total, and then each name's count in brackets."""
    if not counts:
        return "0"
    listed = ", ".join(f"{count:,} {name}" for name, count in counts.items())
    return f"{sum(counts.values()):,} ({listed})"


def _save_sizes(spec: Spec, n_jobs: int, cluster: str) -> SaveSizes:
    """Build each algorithm on each network, to learn the size of its saves."""
    shapes = {dataset: smoke_test.usual_shape(dataset) for dataset in spec.file.datasets}
    sizes = []
    for case in smoke_test.cases(spec.trained, shapes, spec.networks, spec.overrides):
        averages = spec.file.average_weights and case.algorithm in spec.backbones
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


def describe(spec: Spec, planned: Plan, cluster: str) -> DryRun:
    """Compare the plan with what the sweep's folder holds. Nothing is written."""
    ledger = Ledger(spec.output_dir)
    to_train: Counter[str] = Counter()
    to_reuse: Counter[str] = Counter()
    for algorithm, stages in planned.backbones.items():
        for stage in stages:
            if ledger.is_finished(stage):
                to_reuse[algorithm] += 1
            else:
                to_train[algorithm] += 1
    to_refit = heads_to_refit(planned.heads, ledger)
    n_tasks = None
    batch_script = None
    if cluster == "slurm":
        n_tasks = len(slurm.pack(planned.runs, spec.slurm))
        batch_script = slurm.batch_script(spec.output_dir, spec.slurm, n_tasks)
    saves = None
    if spec.file.resume and to_train:
        saves = _save_sizes(spec, to_train.total(), cluster)
    return DryRun(
        output_dir=spec.output_dir,
        backbones_to_train=dict(to_train),
        backbones_to_reuse=dict(to_reuse),
        backbone_step=spec.backbone_step if spec.backbones else None,
        n_heads=planned.n_heads,
        n_heads_to_refit=len(to_refit),
        n_runs=len(planned.runs),
        n_done=len(planned.runs) - len(planned.unfinished_runs(ledger, to_refit)),
        n_slurm_tasks=n_tasks,
        batch_script=batch_script,
        saves=saves,
    )
