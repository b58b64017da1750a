"""Letting `status` know of a launch that is under way, before its runs are in the ledger."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from dare_domainbed.cluster.ledger import Ledger
from dare_domainbed.locks import is_held, locked


def _lock_file(ledger: Ledger, name: str) -> Path:
    return ledger.folder / f"launching-{name}.lock"


@contextmanager
def announced(ledger: Ledger) -> Iterator[None]:
    """Mark a launch as under way. Each has a lock of its own, so that none waits for another."""
    path = _lock_file(ledger, uuid.uuid4().hex)
    try:
        with locked(path):
            yield
    finally:
        path.unlink(missing_ok=True)


def is_being_launched(ledger: Ledger) -> bool:
    """Say whether a launch is under way. One that was killed counts no longer than its lock."""
    return any(is_held(path) for path in ledger.folder.glob(_lock_file(ledger, "*").name))
