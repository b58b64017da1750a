"""Every check, and which of them each command makes."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from dare_domainbed.checks import datasets, machine, smoke_tests, training
from dare_domainbed.checks.context import Preflight
from dare_domainbed.host import checkout, declarations
from dare_domainbed.notices import Finding, enforce
from dare_domainbed.store.launches import Launch

Check = Callable[[Preflight], Iterable[Finding]]
# The cheap ones come first, since a launch stops at the first that fails.
CHECKS: dict[Check, str] = {
    machine.libraries: "doctor",
    machine.gpu: "doctor",
    machine.local_gpu: "launch",
    machine.domainbed: "doctor",
    training.algorithms: "stock",
    training.backbones: "doctor launch",
    training.checkpoints: "launch",
    machine.slurm_request: "doctor launch stock",
    machine.slurm_presence: "doctor",
    datasets.folders: "doctor launch stock heads",
    datasets.shades: "doctor launch stock heads",
    datasets.counts: "doctor",
    datasets.images: "doctor",
    training.weights: "doctor launch stock",
    smoke_tests.loop: "doctor launch stock",
    smoke_tests.first_steps: "doctor launch stock",
    machine.registration: "doctor launch",
}


def _of(occasion: str) -> Sequence[Check]:
    return [check for check, occasions in CHECKS.items() if occasion in occasions.split()]


def examine(preflight: Preflight) -> Iterator[Finding]:
    """Give all that `doctor` finds. With no DomainBed, the later checks cannot be made."""
    for check in _of("doctor"):
        for finding in check(preflight):
            yield finding
            if check is machine.domainbed and finding.level == "error":
                return


def require(preflight: Preflight, occasion: str) -> Launch:
    """Refuse work that would fail. Else give what lets the leaderboard warn of unlike runs."""
    for check in _of(occasion):
        enforce(check(preflight))
    own = declarations.own_datasets()
    return Launch(
        checkout.commit(),
        machine.versions("dare-domainbed", "torch", "torchvision", "timm", "pillow"),
        {name: listing.counts() for name, listing in preflight.listings.items() if listing},
        {name: str(own[name]) for name in preflight.datasets if name in own},
        {
            name: one.fingerprint()
            for name, one in preflight.listings.items()
            if one and name in own
        },
    )
