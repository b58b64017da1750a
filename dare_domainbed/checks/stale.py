"""Whether a sweep's finished jobs are still of the data and the weights that are there now."""

from collections.abc import Iterator
from functools import cache
from itertools import islice

from dare_domainbed.checks.context import Preflight
from dare_domainbed.host import job_data, own_algorithms
from dare_domainbed.host.hparams import default_hparams
from dare_domainbed.networks.names import local_weights_digest
from dare_domainbed.notices import Finding
from dare_domainbed.store import launches
from dare_domainbed.store.inputs import RecordedInputs
from dare_domainbed.store.results import JobResult, jobs_in


def _changes(context: Preflight, results: list[JobResult]) -> Iterator[tuple[str, str]]:
    """Each input is read once, and only if some finished job depends on it."""

    @cache
    def inputs(name: str) -> RecordedInputs:
        dataset = job_data.DatasetSpec(name, default_hparams("ERM", name), context.data_dir).build()
        return job_data.inputs_of(name, dataset, {}, context.data_dir)

    weights, facts = cache(local_weights_digest), launches.of_sweep(context.sweep)
    fingerprints = {name: cache(one.fingerprint) for name, one in context.listings.items() if one}
    networks = {*context.networks, context.overrides.get("timm_backbone")}
    for result in results:
        name, known, launch = result.job.dataset, result.last.inputs, facts.get(result.folder)
        if known.weights and known.network in networks and weights(known.network) != known.weights:
            yield f"The weights in {known.network} have changed", str(result.folder)
        added = own_algorithms.added(result.job.algorithm)
        if added and known.code not in ("", added.digest):
            yield f"The code of {result.job.algorithm} has changed", str(result.folder)
        if not (listing := context.listings.get(name)):
            continue
        if known.data and inputs(name).data != known.data:
            yield f"{name} now has {inputs(name).difference_from(known)}", str(result.folder)
        elif not known.data and launch and name in launch.images:
            same = name not in launch.contents or launch.contents[name] == fingerprints[name]()
            if not same or launch.images[name] != listing.counts():
                yield f"{name} now has other images", str(result.folder)


def finished_jobs(context: Preflight) -> Iterator[Finding]:
    """Training costs too much to be repeated unasked, and new jobs must not stand beside these."""
    results = [one for one in jobs_in(context.sweep) if one.folder.name in context.results]
    for change, folder in islice(_changes(context, results), 1) if results else ():
        yield Finding(
            "error",
            f"{change}, so finished jobs such as {folder} are out of date. For new results choose "
            "a new output_dir, or else restore what they were made from.",
        )
