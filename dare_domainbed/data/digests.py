"""Digests of many files, remembered by their sizes and times so that unchanged data is quick."""

import hashlib
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from dare_domainbed.files import cache_folder, file_digest, json_digest, write_text

_READERS = 8
_DIGEST_BYTES = 32

Labelled = Sequence[tuple[str, int]]


def _stamps(files: Labelled) -> str:
    # A copy can set the time of modification back, but not that of the last change.
    stats = ((path, label, os.stat(path)) for path, label in files)
    return json_digest([[path, int(label), s.st_size, s.st_ctime_ns] for path, label, s in stats])


def _contents(files: Labelled) -> bytes:
    lines = (f"{file_digest(Path(path))} {label}" for path, label in files)
    return hashlib.sha256("\n".join(lines).encode()).digest()


def files_digest(files: Labelled) -> bytes:
    """Hash each file's content and label, in order. Their paths do not count."""
    shares = [files[start::_READERS] for start in range(_READERS)]
    with ThreadPoolExecutor(_READERS) as pool:
        note = cache_folder() / "digests" / json_digest(list(pool.map(_stamps, shares)))
        with suppress(OSError, ValueError):
            if len(known := bytes.fromhex(note.read_text())) == _READERS * _DIGEST_BYTES:
                return known
        digest = b"".join(pool.map(_contents, shares))
    with suppress(OSError):  # A node's home may be read-only.
        write_text(note, digest.hex())
    return digest
