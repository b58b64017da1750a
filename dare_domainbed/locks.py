"""A lock that holds between nodes, also where `flock` holds on one node only, or on none.

Beside the file that is flocked lies a folder, with one file that is named for the holder. A rename
fills the folder only while it is empty. The holder writes the time in it while it lives.

filelock's lease is no substitute: it takes a live lock from a node of the same name, and keeps one
whose folder has moved.
"""

import errno
import fcntl
import os
import shutil
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from dare_domainbed.files import json_digest
from dare_domainbed.notices import suggest

BEAT_SECONDS = 5.0
LEASE_SECONDS = 90.0
_SKEW_SECONDS = 300  # Slurm stops working well before its nodes' clocks differ by more.
_POLL_SECONDS = 0.2
# Any other error means that flock does not work here. Cray's DVS, for one, answers 524.
_HELD_BY_ANOTHER = (errno.EAGAIN, errno.EACCES)


def this_node() -> str:
    """Give a name for this machine, until it boots again."""
    # Two clusters may each have a node01, so Linux's id of this boot counts too.
    boot = Path("/proc/sys/kernel/random/boot_id")
    return json_digest([os.uname().nodename, boot.exists() and boot.read_text()])[:12]


def _flock(file: IO[bytes], mode: int) -> bool | None:
    """Try to lock the file, and say whether that worked. Give None where flock does not work."""
    try:
        fcntl.flock(file, mode | fcntl.LOCK_NB)
    except OSError as error:
        return False if error.errno in _HELD_BY_ANOTHER else None
    return True


def _folder(path: Path) -> Path:
    return path.with_name(f"{path.name}.holder")


def _holders(path: Path) -> list[Path]:
    """Give the files of the lock's holders: one, or none if it is free."""
    try:
        return [file for file in _folder(path).iterdir() if not file.name.startswith(".")]
    except FileNotFoundError:
        return []


def _is_known_dead(holder: Path, flocked: bool | None) -> bool:
    """Say whether the holder was on this node, where its flock would keep us out if it lived."""
    return bool(flocked) and holder.name.startswith(this_node())


def _now() -> bytes:
    return f"{time.time():020.3f}".encode()


def _age(beat: bytes) -> float | None:
    """Give the seconds since a holder wrote this time, or None if it is no time."""
    try:
        return time.time() - float(beat)
    except ValueError:
        return None


def _is_renewed(holder: Path) -> bool:
    """Say whether the holder has written its time within the lease."""
    age = _age(holder.read_bytes())
    if age is not None:
        return age < LEASE_SECONDS
    # A node that crashed may have left the file empty. A file's own times are its server's, whose
    # clock may be off, so they serve only here.
    return time.time() - holder.stat().st_mtime < LEASE_SECONDS + _SKEW_SECONDS


def is_held(path: Path) -> bool:
    """Say whether a live process holds the lock, on this node or on another."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        flocked = _flock(file, fcntl.LOCK_SH)
        if flocked is False:
            return True
        for holder in _holders(path):
            if not _is_known_dead(holder, flocked) and _is_renewed(holder):
                return True
    return False


@dataclass
class Lock:
    """A child that inherits `descriptor` holds the lock on this node for as long as it lives."""

    descriptor: int
    lost: threading.Event = field(default_factory=threading.Event)
    """Set if this process stood still for so long that another has taken over."""


def _take(path: Path, name: str) -> bool:
    """Try to become the holder under this `name`, and say whether that worked."""
    draft = path.with_name(f".{name}")
    draft.mkdir()
    try:
        (draft / name).write_bytes(_now())
        with suppress(OSError):  # BeeGFS renames no folder over another, even an empty one.
            _folder(path).rmdir()
        draft.rename(_folder(path))
    except OSError as error:
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
            raise
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return (_folder(path) / name).exists()


def _remove_dead_holders(
    path: Path, flocked: bool | None, first_seen: dict[tuple[str, bytes], float]
) -> None:
    """Remove each holder that is known to be dead, or whose time has stood still for a lease.

    `first_seen` notes when we first read each time, by our own clock, since nodes' clocks differ.
    """
    for holder in _holders(path):
        with suppress(FileNotFoundError):
            beat = holder.read_bytes()
            long_ago = (_age(beat) or 0) > LEASE_SECONDS + _SKEW_SECONDS
            since = first_seen.setdefault((holder.name, beat), time.monotonic())
            stood_still = time.monotonic() - since > LEASE_SECONDS
            if long_ago or stood_still or _is_known_dead(holder, flocked):
                holder.unlink()


def _acquire(path: Path, file: IO[bytes], name: str, stopping: Callable[[], bool]) -> bool:
    """Wait until the lock is ours, and give True; or until `stopping`, and give False."""
    first_seen: dict[tuple[str, bytes], float] = {}
    said = False
    while not stopping():
        flocked = _flock(file, fcntl.LOCK_EX)
        if flocked is not False:
            _remove_dead_holders(path, flocked, first_seen)
            if not _holders(path) and _take(path, name):
                return True
        if not said:
            suggest(f"Waiting for another process, which holds {path}.")
            said = True
        time.sleep(_POLL_SECONDS)
    return False


def _beat(ours: Path, lock: Lock, released: threading.Event) -> None:
    """Write the time in our file until the lock is released, or until that file has gone."""
    while not released.wait(BEAT_SECONDS):
        try:
            with ours.open("r+b") as file:
                file.write(_now())
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ESTALE):
                lock.lost.set()
                return


@contextmanager
def locked(
    path: Path, stopping: Callable[[], bool] = lambda: False, children_write: bool = False
) -> Iterator[Lock | None]:
    """Wait for the lock. Give None if `stopping` ends the wait.

    Unless `children_write`, a child that is left over, such as a loader's worker, does not keep it.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    ours = _folder(path) / f"{this_node()}-{uuid.uuid4().hex}"
    with path.open("ab") as file:
        if not _acquire(path, file, ours.name, stopping):
            yield None
            return
        lock = Lock(file.fileno())
        released = threading.Event()
        heart = threading.Thread(target=_beat, args=(ours, lock, released), daemon=True)
        heart.start()
        try:
            yield lock
        finally:
            released.set()
            heart.join()
            with suppress(OSError):
                ours.unlink()
                ours.parent.rmdir()
            if not children_write:
                _flock(file, fcntl.LOCK_UN)
