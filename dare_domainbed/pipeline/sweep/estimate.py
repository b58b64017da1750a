"""What a dry run says of the training jobs: those that are finished, and the others' saves."""

from collections import Counter

from dare_domainbed.cluster.ledger import Ledger
from dare_domainbed.cluster.local import worker_environments
from dare_domainbed.host.training import smoke_test
from dare_domainbed.pipeline.sweep.plan import Plan
from dare_domainbed.pipeline.sweep.spec import Spec


def backbones(ledger: Ledger, planned: Plan) -> tuple[Counter[str], Counter[str]]:
    """Count by kind those to train, and those to reuse."""
    every = Counter({kind: len(stages) for kind, stages in planned.backbones.items()})
    finished = {k: sum(map(ledger.is_finished, stages)) for k, stages in planned.backbones.items()}
    return every - Counter(finished), +Counter(finished)


def counted(kinds: Counter[str]) -> str:
    listed = ", ".join(f"{count:,} {kind}" for kind, count in kinds.items())
    return f"{kinds.total():,}" + (f" ({listed})" if listed else "")


def saves(spec: Spec, n_jobs: int, cluster: str) -> str:
    """A job keeps two saves."""
    shapes = {dataset: smoke_test.usual_shape(dataset) for dataset in spec.file.datasets}
    sizes = [
        smoke_test.save_bytes(case, spec.file.average_weights and case.algorithm in spec.backbones)
        for case in smoke_test.cases(spec.trained, shapes, spec.networks, spec.overrides)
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
