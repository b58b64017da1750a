"""Writing files so that a reader, or a kill, never meets half of one; and naming by content."""

import glob
import hashlib
import itertools
import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from dare_domainbed.errors import UserError

# What the product keeps inside a sweep's folder that is not a DomainBed job.
STATE_FOLDER = "_dare"
# With our additions, the name of a temporary file must still fit in 255 bytes.
_NAME_CHARACTERS = 48
_BLOCK_BYTES = 1 << 20


def cache_folder() -> Path:
    """Give the place of what can be computed again, and so may be removed at any time.

    For a user with no home it raises OSError, as the use of a folder that cannot be reached does.
    """
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "dare-domainbed")
    folder = Path(os.environ.get("DARE_DOMAINBED_CACHE") or usual)
    try:
        return folder.expanduser()
    except RuntimeError as error:
        raise FileNotFoundError(f"The cache {folder} lies in a home that is not known.") from error


def _taken(path: Path) -> UserError:
    return UserError(f"{path} exists, and will not be overwritten. Choose another name.")


def require_new_file(file: Path) -> None:
    """Refuse a bad destination before the work, not after it."""
    if os.path.lexists(file):
        raise _taken(file)
    folder = next(above for above in file.absolute().parents if os.path.exists(above))
    if not folder.is_dir() or not os.access(folder, os.W_OK | os.X_OK):
        raise UserError(
            f"{file} cannot be written, since {folder} is no folder that you may write."
        )


def _move_to_free_name(temporary: Path, path: Path) -> None:
    """Move a file into place, unless the name is taken. Of two writers at once, one is refused."""
    with suppress(OSError):  # The name is taken, or this file system has no hard links.
        os.link(temporary, path)
        return
    try:
        path.touch(exist_ok=False)
    except FileExistsError:
        raise _taken(path) from None
    try:
        temporary.replace(path)
    except OSError:
        path.unlink()  # It is our own empty file, and would refuse the next try.
        raise


@contextmanager
def atomic_path(path: Path, *, overwrite: bool = True) -> Iterator[Path]:
    """Yield a temporary name beside `path`, and move it into place if the block succeeds.

    Without `overwrite`, a file that has appeared at `path` by then is kept, and this one refused.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name[:_NAME_CHARACTERS]}.{uuid.uuid4().hex}.partial")
    try:
        temporary.touch()
        mode = temporary.stat().st_mode
        yield temporary
        temporary.chmod(mode)  # safetensors makes files that colleagues cannot read.
        with temporary.open("rb+") as written:
            os.fsync(written.fileno())
        if overwrite:
            temporary.replace(path)
        else:
            _move_to_free_name(temporary, path)
    except OSError as error:
        raise OSError(f"{path} cannot be written: {error.strerror or error}.") from error
    finally:
        temporary.unlink(missing_ok=True)


def remove_partials(path: Path) -> None:
    """Remove what killed writers of `path` left. The caller must hold a lock on it."""
    for partial in path.parent.glob(f".{glob.escape(path.name[:_NAME_CHARACTERS])}.*.partial"):
        partial.unlink(missing_ok=True)


def remove_partials_in(folder: Path) -> None:
    """Remove what killed writers left in a folder that only the caller writes to."""
    for partial in folder.glob(".*.partial"):
        partial.unlink()


def write_text(path: Path, text: str) -> None:
    """Write the file whole or not at all, as UTF-8."""
    with atomic_path(path) as temporary:
        temporary.write_bytes(text.encode("utf-8", "backslashreplace"))


def set_aside(path: Path) -> None:
    """Rename `path`, if it exists, to the first free `NAME.1`, `NAME.2` and so on."""
    if not path.exists():
        return
    for number in itertools.count(1):
        kept = path.with_name(f"{path.name}.{number}")
        if not kept.exists():
            path.rename(kept)
            return


def check_version(path: Path, found: int, newest: int) -> None:
    """Refuse a file whose format is newer than the `newest` that this release reads."""
    if found > newest:
        raise UserError(f"{path} is from a newer dare-domainbed. Upgrade to read it.")


def file_digest(path: Path) -> str:
    """Give the SHA-256 of a file's content, in hex."""
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(_BLOCK_BYTES):
            digest.update(block)
    return digest.hexdigest()


def json_digest(value: Any) -> str:
    """Give 32 hex digits that depend on the content of `value` alone."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]
