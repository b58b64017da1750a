"""Launching a spec: the quick checks, the record of what it ran on, and the submission."""

import os
from collections.abc import Sequence
from itertools import chain

from dare_domainbed.allocation import NEEDS_GPU
from dare_domainbed.checks.catalog import require
from dare_domainbed.cluster import control, local
from dare_domainbed.cluster.ledger import Context, Ledger, Run
from dare_domainbed.cluster.status import Survey
from dare_domainbed.host import checkout
from dare_domainbed.host.training.resume.saving import RESTARTING
from dare_domainbed.networks.custom import HF, is_custom
from dare_domainbed.pipeline.fitting.write import retire_outdated
from dare_domainbed.pipeline.sweep.plan import Plan
from dare_domainbed.pipeline.sweep.spec import Spec
from dare_domainbed.pipeline.sweep.stale import refuse_stale_training
from dare_domainbed.sources.catalog import of_grid
from dare_domainbed.store import launches
from dare_domainbed.store.features import FeatureCache


class Launcher:
    """Starts and follows a spec's runs on one kind of cluster."""

    def __init__(self, spec: Spec, cluster: str) -> None:
        self.spec, self.ledger, self.needs = spec, Ledger(spec.output_dir), spec.preflight(cluster)
        on_cpu = spec.file.device == "cpu"
        self.options = self.needs.slurm or control.LocalOptions(spec.workers, on_cpu)
        # `python -m` looks in the working folder first, which must not hold another checkout.
        self.context = Context(str(checkout.root()), checkout.worker_environment())
        has_gpu = cluster == "local" and not on_cpu and bool(local.gpus())
        self.needs.gpu = cluster == "local" and (has_gpu or spec.file.device == "cuda")
        self.context.environment[NEEDS_GPU] = "1" if has_gpu or spec.file.device == "cuda" else ""
        if on_cpu:
            self.context.environment["CUDA_VISIBLE_DEVICES"] = ""
        if any(is_custom(name) and not name.startswith(HF) for name in spec.networks):
            # This process may have found the user's module there.
            self.context.environment["PYTHONPATH"] += os.pathsep + os.getcwd()

    def _check_and_record(self, runs: Sequence[Run]) -> None:
        sweep, is_finished = self.ledger.sweep, self.ledger.is_finished
        trained = filter(is_finished, (run.stages[0] for run in runs if len(run.stages) > 1))
        self.needs.awaiting_heads = [(sweep / stage.markers[0]).parent for stage in trained]
        unfinished = (
            os.path.dirname(marker)
            for stage in chain.from_iterable(run.stages for run in runs)
            for marker in stage.markers
            if not (is_finished(stage) if stage.appends_to else self.ledger.exist([marker]))
        )
        self.needs.trains = any(
            run.stages[0].appends_to and not is_finished(run.stages[0]) for run in runs
        )
        launches.record(sweep, require(self.needs, "launch"), unfinished)
        self.context.environment[RESTARTING] = ",".join(self.needs.restarting)

    def launch(self, planned: Plan) -> control.Launched:
        runs, sweep = planned.runs, self.ledger.sweep
        trained = (run for run in runs if run.stages[0].appends_to)
        markers = (marker for run in trained for stage in run.stages for marker in stage.markers)
        refuse_stale_training(self.needs, set(map(os.path.dirname, markers)))
        grids = planned.grids if sweep.exists() else ()
        retire_outdated(
            [of_grid(grid, self.spec.data_dir, FeatureCache()) for grid in grids], sweep
        )
        return control.launch(
            self.ledger, runs, self.context, self.options, self._check_and_record, self.spec.name
        )

    def follow(self, runs: Sequence[Run], left: Sequence[Run]) -> Survey:
        def top_up(more: Sequence[Run]) -> control.Launched:
            return control.launch(self.ledger, more, self.context, self.options, topping_up=True)

        return control.follow(self.ledger, runs, left, top_up)
