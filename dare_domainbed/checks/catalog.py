"""Every check, and which of them each command makes. A check only gives its findings."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

from dare_domainbed import plugins
from dare_domainbed.checks import datasets, machine, smoke_tests, training
from dare_domainbed.checks.context import Preflight
from dare_domainbed.host import checkout, declarations
from dare_domainbed.notices import Finding, enforce
from dare_domainbed.store.launches import Launch, versions

Check = Callable[[Preflight], Iterable[Finding]]
_OF_DATA: list[Check] = [datasets.folders, datasets.shades]
# The cheap ones come first, since a launch stops at the first that fails.
_OF_JOBS = [training.algorithms, training.backbones, machine.slurm_request, *_OF_DATA]
_OF_STEPS = [smoke_tests.loop, smoke_tests.first_steps]
BEFORE_LAUNCH = [machine.local_gpu, training.checkpoints, *_OF_JOBS, training.weights, *_OF_STEPS]


def examine(context: Preflight, read_images: bool, fetch_weights: bool) -> Iterator[Finding]:
    """Give all that `doctor` finds. With no DomainBed, the later checks cannot be made."""
    yield from (*machine.libraries(context), *machine.gpu(context))
    yield from (found := machine.domainbed(context))
    later: list[Check] = [
        *_OF_JOBS,
        machine.slurm_presence,
        datasets.counts,
        *[datasets.images] * read_images,
        partial(training.weights, fetch=fetch_weights),
        *_OF_STEPS,
        partial(machine.registration, autoload=False),
    ]
    for check in later if found[0].level == "ok" else ():
        yield from check(context)


def require(context: Preflight, checks: Iterable[Check]) -> list[Finding]:
    """Refuse work that would fail."""
    findings = []
    for check in checks:
        enforce(found := list(check(context)))
        findings += found
    return findings


def facts_of(context: Preflight) -> Launch:
    """Give what lets the leaderboard warn of runs that differ in their machines or their data."""
    own, listings = declarations.own_datasets(), context.listings
    return Launch(
        checkout.commit(),
        versions("torch", "torchvision", "timm", "pillow"),
        {name: listing.counts() for name, listing in listings.items() if listing},
        {name: str(own[name]) for name in context.datasets if name in own},
        {name: one.fingerprint() for name, one in listings.items() if one and name in own},
        plugins.names(),
        plugins.folders(),
    )


def require_data(dataset: str, data_dir: str | Path | None) -> Launch:
    """Check a dataset that heads are to be fitted on."""
    context = Preflight([dataset], Path(data_dir) if data_dir else None)
    require(context, _OF_DATA)
    return facts_of(context)
