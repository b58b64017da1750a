"""How a sweep that release 3 began goes on: under that release's digests and default hparams."""

from typing import Any

from dare_domainbed.heads.registry import CodeDigests, Searched, Space
from dare_domainbed.store.same_code import SameCode


def same_code(name: str, code: CodeDigests, stored: str) -> SameCode | None:
    """State that a stored digest is of this code, if release 3 would have said so."""
    if not stored or stored != code.of_release3:
        return None
    return SameCode(name, stored, (code.current,), has_old_defaults=True)


def parent_of(algorithms: Any, algorithm: type) -> str:
    """Give the name for which release 3 asked DomainBed's registry. That knows no added ones."""
    for base in algorithm.__mro__:
        if vars(algorithms).get(base.__name__) is base and base.__name__ in algorithms.ALGORITHMS:
            return base.__name__
    return "ERM"


def search_of(name: str, space: Space) -> Searched:
    """Give the hparams that release 3 laid over the parent's. Its LP-FT did not set freeze_bn."""
    if name == "LP-FT":
        return Searched({"probe_l2": (1e-3, None)})
    return Searched(space)
