"""Launching a spec: the quick checks, the record of what it ran on, and the submission."""

import os
import warnings
from collections.abc import Sequence

from dare_domainbed.cluster import control
from dare_domainbed.cluster.ledger import Context, Ledger, Run
from dare_domainbed.cluster.status import Survey
from dare_domainbed.errors import UserError
from dare_domainbed.findings import enforce, some
from dare_domainbed.host import checkout, preflight
from dare_domainbed.host.checkpoints import CHECKPOINT
from dare_domainbed.host.data_checks import check_dataset
from dare_domainbed.host.weight_cache import check_weights
from dare_domainbed.pipeline.spec import Spec
from dare_domainbed.report import provenance


class Launcher:
    def __init__(self, spec: Spec, cluster: str) -> None:
        self.spec, self.ledger = spec, Ledger(spec.output_dir)
        self.options = spec.slurm if cluster == "slurm" else control.LocalOptions(spec.workers)
        # `python -m` looks in the working folder first, which must not hold another checkout.
        self.context = Context(str(checkout.root()), checkout.worker_environment())

    def _check_checkpoints(self, runs: Sequence[Run]) -> None:
        trained = (run.stages[0].markers[0] for run in runs if len(run.stages) > 1)
        folders = (
            self.ledger.sweep / os.path.dirname(m) for m in trained if self.ledger.exist([m])
        )
        if bare := [folder for folder in folders if not (folder / CHECKPOINT).is_file()]:
            raise UserError(
                f"Heads are missing on {len(bare):,} finished ERM job(s) with no {CHECKPOINT}: "
                f"{some(bare, 3)}. Restore the files, or move the folders away to train them again."
            )

    def _warn_of_changed_data(self) -> None:
        """Finished jobs count by their settings, so say if the data is no longer what they saw."""
        launches = provenance.of_sweep(self.ledger.sweep, [])
        finished = {id(one): one for job, one in launches.items() if (job / "done").is_file()}
        for dataset in self.spec.keys.datasets:
            before = [one.images[dataset] for one in finished.values() if dataset in one.images]
            listing = check_dataset(dataset, self.spec.data_dir).listing if before else None
            if listing and (other := next((c for c in before if c != listing.counts()), None)):
                warnings.warn(
                    f"{dataset} now has the images {listing.counts()}, but finished jobs here saw "
                    f"{other}. They are not run again: for new results, choose a new output_dir.",
                    stacklevel=2,
                )

    def _check_and_record(self, runs: Sequence[Run]) -> None:
        spec = self.spec
        self._check_checkpoints(runs)
        if self.options is spec.slurm:
            enforce([preflight.check_slurm(spec.output_dir, spec.slurm)])
        facts = preflight.checked_facts(
            spec.keys.datasets, spec.data_dir, spec.keys.holdout_fraction
        )
        enforce(f for name in spec.keys.datasets for f in check_weights(name, spec.overrides))
        enforce([preflight.check_registration(self.context.environment)])
        markers = (marker for run in runs for stage in run.stages for marker in stage.markers)
        unfinished = (os.path.dirname(m) for m in markers if not self.ledger.exist([m]))
        provenance.record(spec.output_dir, facts, unfinished)

    def launch(self, runs: Sequence[Run]) -> control.Launched:
        self._warn_of_changed_data()
        return control.launch(
            self.ledger, runs, self.context, self.options, self._check_and_record, self.spec.name
        )

    def follow(self, runs: Sequence[Run], left: Sequence[Run]) -> Survey:
        def top_up(more: Sequence[Run]) -> control.Launched:
            return control.launch(self.ledger, more, self.context, self.options)

        return control.follow(self.ledger, runs, left, top_up)
