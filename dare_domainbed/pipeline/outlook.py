"""What a dry run says of the training jobs: those that are finished, and the others' saves."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from dare_domainbed.cluster.ledger import Ledger, Run
from dare_domainbed.cluster.local import worker_environments
from dare_domainbed.host import trial
from dare_domainbed.pipeline.spec import Spec


def _fields(run: Run) -> dict[str, str]:
    return dict(word.split("=", 1) for word in run.label.split(" ", 2)[:2])


@dataclass
class Backbones:
    """Training jobs, counted by algorithm."""

    to_train: Counter[str]
    to_reuse: Counter[str]


def backbones(spec: Spec, runs: Sequence[Run]) -> Backbones:
    ledger, found = Ledger(spec.output_dir), Backbones(Counter(), Counter())
    for run in (run for run in runs if run.stages[0].appends_to):
        counts = found.to_reuse if ledger.is_finished(run.stages[0]) else found.to_train
        counts[_fields(run)["algorithm"]] += 1
    return found


def counted(kinds: Counter[str]) -> str:
    listed = ", ".join(f"{count:,} {kind}" for kind, count in kinds.items())
    return f"{kinds.total():,}" + (f" ({listed})" if listed else "")


def saves(spec: Spec, n_jobs: int, cluster: str) -> str:
    """A job keeps two saves."""
    shapes = {dataset: trial.usual_shape(dataset) for dataset in spec.file.datasets}
    sizes = [
        trial.save_bytes(case, spec.file.average_weights and case.algorithm in spec.backbones)
        for case in trial.cases(spec.trained, shapes, spec.networks, spec.overrides)
    ]
    if not (each := 2 * max(filter(None, sizes), default=0) / 1e6):
        return "Saves: of unknown size, since no network could be built here"
    cap = (
        len(worker_environments(spec.workers)) if cluster == "local" else spec.slurm.max_concurrent
    )
    at_once = min(cap or n_jobs, n_jobs)
    return (
        f"Saves: about {each:,.0f} MB for each job until it is done, so {each * at_once:,.0f} MB "
        f"with {at_once:,} under way"
    ) + ("" if all(sizes) else ", not counting a network that could not be built here")
