"""Whether a sweep's finished jobs are still of the data and the weights that are there now."""

import os
from collections.abc import Iterator
from functools import cache

from dare_domainbed.checks.context import Preflight
from dare_domainbed.data.image_folders import Listing
from dare_domainbed.host import code_names, job_data, own_algorithms
from dare_domainbed.host.hparams import default_hparams
from dare_domainbed.networks.names import local_weights_digest
from dare_domainbed.notices import Finding
from dare_domainbed.store import launches
from dare_domainbed.store.inputs import RecordedInputs
from dare_domainbed.store.results import JobResult, jobs_in
from dare_domainbed.store.sweeps import CHEATING_FOLDER


class _Present:
    """Compares jobs with their inputs as they are now. Each is read once, and only if needed."""

    def __init__(self, context: Preflight) -> None:
        self._context = context
        self._launches = launches.of_sweep(context.sweep)
        self._weights = cache(local_weights_digest)
        self._inputs = cache(self._read_inputs)
        self._fingerprints: dict[str, str] = {}
        self._networks = set()
        for group in context.of_each_group():
            self._networks.update([*group.networks, group.overrides.get("timm_backbone")])

    def _read_inputs(self, name: str) -> RecordedInputs:
        data_dir = self._context.data_dir
        dataset = job_data.DatasetSpec(name, default_hparams("ERM", name), data_dir).build()
        return job_data.inputs_of(name, dataset, {}, data_dir)

    def _change_of_weights(self, result: JobResult) -> str | None:
        recorded = result.last.inputs
        if not recorded.weights or recorded.network not in self._networks:
            return None
        if self._weights(recorded.network) == recorded.weights:
            return None
        return f"The weights in {recorded.network} have changed"

    def _differs_from_launch(self, name: str, listing: Listing, launch: launches.Launch) -> bool:
        if launch.images[name] != listing.counts():
            return True
        if name not in launch.contents:
            return False
        if name not in self._fingerprints:
            self._fingerprints[name] = listing.fingerprint()
        return launch.contents[name] != self._fingerprints[name]

    def _change_of_data(self, result: JobResult) -> str | None:
        name, recorded = result.job.dataset, result.last.inputs
        listing = self._context.listings.get(name)
        if not listing:
            return None
        if recorded.identifies_data:
            now = self._inputs(name)
            if now.data == recorded.data:
                return None
            return f"{name} now has {now.difference_from(recorded)}"
        launch = self._launches.get(result.folder)
        if launch and name in launch.images and self._differs_from_launch(name, listing, launch):
            return f"{name} now has other images"
        return None

    def change(self, result: JobResult) -> str | None:
        """Say what has changed since a job finished, if anything."""
        return self._change_of_weights(result) or self._change_of_data(result)


def _finished(context: Preflight) -> list[JobResult]:
    """Give the finished ones among the jobs and heads that are asked for, cheating jobs too."""
    found = []
    for parent in ("", CHEATING_FOLDER):
        for result in jobs_in(context.sweep / parent):
            if os.path.join(parent, result.folder.name) in context.results:
                found.append(result)
    return found


def finished_jobs(context: Preflight) -> Iterator[Finding]:
    """Refuse to go on beside jobs that are out of date. Training is never repeated unasked."""
    results = _finished(context)
    if not results:
        return
    present = _Present(context)
    for result in results:
        change = present.change(result)
        if change:
            yield Finding(
                "error",
                f"{change}, so finished jobs such as {result.folder} are out of date. For new "
                "results choose a new output_dir, or give their rows to launch's --redo. Or else "
                "restore what they were made from.",
            )
            return


def remember_code(context: Preflight) -> None:
    """Record in the sweep which of its stored digests are of today's code under another digest."""
    added = {name: own_algorithms.added(name) for name in context.algorithms}
    if not any(added.values()):
        return
    stored = {(result.job.parent, result.last.inputs.code) for result in _finished(context)}
    for name, digest in stored:
        spec = added.get(name)
        if spec:
            statement = code_names.match(context.sweep, name, spec.digests, digest)
            code_names.remember(context.sweep, statement)
