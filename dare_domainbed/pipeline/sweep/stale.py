"""Whether a sweep's finished jobs are still of the data and the weights that are there now."""

from collections.abc import Collection, Iterator
from functools import cache
from pathlib import Path

from dare_domainbed.checks.context import Preflight
from dare_domainbed.data.manifests import list_own
from dare_domainbed.errors import UserError
from dare_domainbed.host import declarations, job_data
from dare_domainbed.host.hparams import default_hparams
from dare_domainbed.networks.names import local_weights_digest
from dare_domainbed.pipeline import finished
from dare_domainbed.store import launches
from dare_domainbed.store.inputs import Inputs
from dare_domainbed.store.launches import Launch
from dare_domainbed.store.results import JobResult


class _Now:
    """The inputs as they are. Each is read once, and only if some finished job depends on it."""

    def __init__(self, data_dir: Path | None) -> None:
        self.data_dir = data_dir
        self.inputs, self.fingerprint = cache(self._inputs), cache(self._fingerprint)
        self.weights = cache(local_weights_digest)

    def folder(self, dataset: str) -> Path | None:
        folder = declarations.image_folder(dataset, self.data_dir)
        return folder if folder and folder.exists() else None

    def _inputs(self, dataset: str) -> Inputs:
        built = job_data.DatasetSpec(dataset, default_hparams("ERM", dataset), self.data_dir)
        return job_data.inputs_of(dataset, built.build(), {}, self.data_dir)

    def _fingerprint(self, folder: Path) -> tuple[list[int], str]:
        listing = list_own(folder)
        return sorted(listing.counts().values()), listing.fingerprint()

    def changes(self, result: JobResult, launch: Launch | None) -> Iterator[str]:
        name, known = result.job.dataset, result.last.inputs
        network = result.job.overrides.get("timm_backbone")
        if known.weights and network == known.network and self.weights(network) != known.weights:
            yield f"The weights in {network} have changed"
        if not (folder := self.folder(name)):
            return
        if known.data and self.inputs(name).data != known.data:
            yield f"{name} now has {self.inputs(name).unlike(known)}"
        elif not known.data and launch and name in launch.images:
            sizes, content = self.fingerprint(folder)
            same = launch.contents.get(name, content) == content
            if not same or sorted(launch.images[name].values()) != sizes:
                yield f"{name} now has other images"


def refuse_stale_training(needs: Preflight, folders: Collection[str]) -> None:
    """Training costs too much to be repeated unasked, and new jobs must not stand beside these."""
    now, facts = _Now(needs.data_dir), launches.of_sweep(needs.sweep)
    for result in finished.jobs_in(needs.sweep):
        changes = now.changes(result, facts.get(result.folder))
        if result.folder.name in folders and (change := next(changes, None)):
            raise UserError(
                f"{change}, so finished jobs such as {result.folder} are out of date. For new "
                "results choose a new output_dir, or else restore what they were made from."
            )
