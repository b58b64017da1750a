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

BEAT_SECONDS, LEASE_SECONDS = 5.0, 90.0
_SKEW_SECONDS = 300  # Slurm stops working well before its nodes' clocks differ by more.
_POLL_SECONDS = 0.2
_NO_FLOCK = (errno.ENOSYS, errno.ENOTSUP, errno.ENOLCK)


def this_node() -> str:
    """Two clusters may each have a node01, so Linux's id of this boot counts too."""
    boot = Path("/proc/sys/kernel/random/boot_id")
    return json_digest([os.uname().nodename, boot.exists() and boot.read_text()])[:12]


def _flock(file: IO[bytes], mode: int) -> bool | None:
    """None: this file system has no such locks."""
    try:
        fcntl.flock(file, mode | fcntl.LOCK_NB)
    except OSError as error:
        return None if error.errno in _NO_FLOCK else False
    return True


def _folder(path: Path) -> Path:
    return path.with_name(f"{path.name}.holder")


def _holders(path: Path) -> list[Path]:
    with suppress(FileNotFoundError):
        return [one for one in _folder(path).iterdir() if not one.name.startswith(".")]
    return []


def _is_known_dead(holder: Path, flocked: bool | None) -> bool:
    return bool(flocked) and holder.name.startswith(this_node())


def _now() -> bytes:
    return f"{time.time():020.3f}".encode()


def _age(beat: bytes) -> float:
    """A file's own times are its server's, whose clock may be far off."""
    with suppress(ValueError):
        return time.time() - float(beat)
    return 0.0


def is_held(path: Path) -> bool:
    with suppress(FileNotFoundError), path.open("rb") as file:
        if (flocked := _flock(file, fcntl.LOCK_SH)) is False:
            return True
        others = (one for one in _holders(path) if not _is_known_dead(one, flocked))
        return any(_age(one.read_bytes()) < LEASE_SECONDS for one in others)
    return False


@dataclass
class Lock:
    """A child that inherits `descriptor` holds the lock on this node for as long as it lives."""

    descriptor: int
    lost: threading.Event = field(default_factory=threading.Event)
    """Set if this process stood still for so long that another has taken over."""


def _take(path: Path, name: str) -> bool:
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


def _acquire(path: Path, file: IO[bytes], name: str, stopping: Callable[[], bool]) -> bool:
    since: dict[tuple[str, bytes], float] = {}  # By our own clock, since nodes' clocks differ.
    said = False
    while not stopping():
        if (flocked := _flock(file, fcntl.LOCK_EX)) is not False:
            for holder in _holders(path):
                with suppress(FileNotFoundError):
                    beat = holder.read_bytes()
                    long_ago = _age(beat) > LEASE_SECONDS + _SKEW_SECONDS
                    dead = long_ago or _is_known_dead(holder, flocked)
                    first = since.setdefault((holder.name, beat), time.monotonic())
                    if dead or time.monotonic() - first > LEASE_SECONDS:
                        holder.unlink()
            if not _holders(path) and _take(path, name):
                return True
        if not said:
            suggest(f"Waiting for another process, which holds {path}.")
            said = True
        time.sleep(_POLL_SECONDS)
    return False


def _beat(ours: Path, lock: Lock, released: threading.Event) -> None:
    while not released.wait(BEAT_SECONDS):
        try:
            with ours.open("r+b") as file:
                file.write(_now())
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ESTALE):
                return lock.lost.set()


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
        lock, released = Lock(file.fileno()), threading.Event()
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
