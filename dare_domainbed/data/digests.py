"""Digests of many files, remembered by their sizes and times so that unchanged data is quick."""

import hashlib
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from dare_domainbed.files import cache_folder, file_digest, json_digest, write_text

# Each reader hashes its own share of the files, so stored digests depend on this number.
_READERS = 8
_DIGEST_BYTES = 32

LabelledFiles = Sequence[tuple[str, int]]


def _stamps_digest(files: LabelledFiles) -> str:
    """Hash each file's path, label, size and time, which change whenever its content does."""
    stamps = []
    for path, label in files:
        status = os.stat(path)
        # A copy can set the time of modification back, but not that of the last change.
        stamps.append([path, int(label), status.st_size, status.st_ctime_ns])
    return json_digest(stamps)


def _contents_digest(files: LabelledFiles) -> bytes:
    lines = [f"{file_digest(Path(path))} {label}" for path, label in files]
    return hashlib.sha256("\n".join(lines).encode()).digest()


def _remembered(stamps: str) -> bytes | None:
    """Give the digest that the cache holds for these stamps, if it can be read whole."""
    try:
        digest = bytes.fromhex((cache_folder() / "digests" / stamps).read_text())
    except (OSError, ValueError):
        return None
    return digest if len(digest) == _READERS * _DIGEST_BYTES else None


def _remember(stamps: str, digest: bytes) -> None:
    with suppress(OSError):  # The cache may be closed, read-only, or on a stale mount.
        write_text(cache_folder() / "digests" / stamps, digest.hex())


def files_digest(files: LabelledFiles) -> bytes:
    """Hash each file's content and label, in order. Their paths do not count."""
    shares = [files[start::_READERS] for start in range(_READERS)]
    with ThreadPoolExecutor(_READERS) as pool:
        stamps = json_digest(list(pool.map(_stamps_digest, shares)))
        digest = _remembered(stamps)
        if digest is None:
            digest = b"".join(pool.map(_contents_digest, shares))
            _remember(stamps, digest)
    return digest
