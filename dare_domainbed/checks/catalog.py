"""Every check, and which of them each command makes.

A check is a function from a `Preflight` to its findings, and changes nothing. To add one, write it
in the module for its subject, and name it in one list here: `_OF_RESOURCES` if another machine
could pass where this one fails, `_OF_STEPS` if it builds a network, and else `_OF_JOBS`. Wrap it in
`_of_each_group` if it reads the hparams or the networks.
"""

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


def _of_each_group(check: Check) -> Check:
    """Make a check of hparams and networks for each group of jobs, and give each finding once."""

    def of_groups(context: Preflight) -> Iterator[Finding]:
        given = set()
        for group in context.of_each_group():
            for finding in check(group):
                if finding not in given:
                    given.add(finding)
                    yield finding

    return of_groups


# `launch`, `doctor` and `fit-heads` make these.
_OF_DATA: list[Check] = [datasets.folders, datasets.pixel_depth]
# `launch` and `doctor` make the next three lists. Only the last takes long.
_OF_JOBS: list[Check] = [_of_each_group(training.algorithms), training.variants]
_OF_RESOURCES: list[Check] = [
    machine.tensorboard,
    _of_each_group(machine.loader),
    machine.slurm_request,
    *_OF_DATA,
]
_OF_STEPS: list[Check] = [
    smoke_tests.training_loop,
    _of_each_group(smoke_tests.first_steps),
    _of_each_group(smoke_tests.backbones),
]
# A launch makes these in turn, and stops at the first check that fails.
OF_THE_WORK: list[Check] = [training.checkpoints, *_OF_JOBS]
OF_THIS_MACHINE: list[Check] = [
    machine.local_gpu,
    *_OF_RESOURCES,
    _of_each_group(training.weights),
]
BEFORE_LAUNCH: list[Check] = [*OF_THE_WORK, *OF_THIS_MACHINE, *_OF_STEPS]


def examine(context: Preflight, read_images: bool, fetch_weights: bool) -> Iterator[Finding]:
    """Give all that `doctor` finds."""
    yield from machine.libraries(context)
    yield from machine.gpu(context)
    [of_domainbed] = machine.domainbed(context)
    yield of_domainbed
    if of_domainbed.level != "ok":  # The other checks need it.
        return
    checks: list[Check] = [*_OF_JOBS, *_OF_RESOURCES, machine.slurm_presence, datasets.counts]
    if read_images:
        checks.append(datasets.images)
    checks.append(_of_each_group(partial(training.weights, fetch=fetch_weights)))
    checks += _OF_STEPS
    checks.append(partial(machine.registration, autoload=False))
    for check in checks:
        yield from check(context)


def require(context: Preflight, checks: Iterable[Check]) -> list[Finding]:
    """Make these checks in turn, refuse the work at the first error, and give the findings."""
    findings = []
    for check in checks:
        found = list(check(context))
        enforce(found)
        findings += found
    return findings


def facts_of(context: Preflight) -> Launch:
    """Give what lets the leaderboard warn of runs that differ in their machines or their data."""
    own = declarations.own_datasets()
    counts, fingerprints = {}, {}
    for name, listing in context.listings.items():
        if listing:
            counts[name] = listing.counts()
        if listing and name in own:
            fingerprints[name] = listing.fingerprint()
    return Launch(
        commit=checkout.commit(),
        versions=versions("torch", "torchvision", "timm", "pillow"),
        images=counts,
        folders={name: str(own[name]) for name in context.datasets if name in own},
        contents=fingerprints,
        plugins=plugins.names(),
        plugin_folders=plugins.folders(),
    )


def require_data(dataset: str, data_dir: str | Path | None) -> Launch:
    """Check a dataset that heads are to be fitted on, and give its facts."""
    context = Preflight([dataset], Path(data_dir) if data_dir else None)
    require(context, _OF_DATA)
    return facts_of(context)
