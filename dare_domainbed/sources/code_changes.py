"""Whether the code that rebuilds a job's network is the code that trained it."""

from pathlib import Path
from typing import Literal

from dare_domainbed import plugins
from dare_domainbed.host import checkout_code, code_names, declarations, own_algorithms
from dare_domainbed.store import launches
from dare_domainbed.store.records import Record, has_users_algorithm

# "unknown" is for a fork's algorithm of which neither the job nor its launch kept a digest.
CodeState = Literal["same", "changed", "unknown"]

_launches_of = plugins.cached_in_call(launches.of_sweep)


def _digest_at_launch(folder: Path, algorithm: str) -> str:
    """Give the digest that the launch of the job in `folder` noted for an algorithm, if any."""
    launch = _launches_of(folder.parent).get(folder)
    if launch is None:
        return ""
    for code in launch.code.values():
        if code.name == algorithm:
            return code.digest
    return ""


def code_state(record: Record, folder: Path) -> CodeState:
    """Compare today's algorithm with the one that trained in `folder`. `record` may be a head's."""
    name = record.trained_by
    stored = record.inputs.code
    if has_users_algorithm(record):
        added = own_algorithms.spec_of(name)
        today = added.digests if added else None
    elif name in declarations.builtin_algorithms():
        if not stored and checkout_code.is_upstreams(name):  # Its jobs record no digest.
            return "same"
        stored = stored or _digest_at_launch(folder, name)
        today = code_names.digests_of(name)
    else:
        today = None
    if today is None:  # It is one of ours, or one that cannot be built, which is said then.
        return "same"
    if not stored:
        return "unknown"
    return "same" if code_names.match(folder.parent, name, today, stored) else "changed"
