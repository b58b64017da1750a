"""A sweep's statements that a stored digest or revision stands for code that has another now."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from dare_domainbed.errors import UserError
from dare_domainbed.files import STATE_FOLDER, check_version, json_digest, write_text

FORMAT = 1


class SameCode(msgspec.Struct, frozen=True):
    """Results of the head or algorithm `name` that record `stored` are of these `digests`."""

    name: str
    stored: str
    digests: tuple[str, ...]
    has_old_defaults: bool = False
    """Whether those results have the hparams that release 3 gave."""
    kept: tuple[str, ...] = ()
    """Those of the digests for which the user has said so, with `--keep`."""
    format: int = FORMAT


_assumed: dict[Path, SameCode] = {}


def _folder(sweep: Path) -> Path:
    return sweep / STATE_FOLDER / "same_code"


def path_of(sweep: Path, name: str, stored: str) -> Path:
    return _folder(sweep) / f"{json_digest([name, stored])}.json"


def _read_file(path: Path) -> SameCode | None:
    """Give the statement in a file, or the one that is assumed in its place."""
    if path in _assumed:
        return _assumed[path]
    try:
        statement = msgspec.json.decode(path.read_bytes(), type=SameCode)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except msgspec.DecodeError as error:
        raise UserError(f"{path} is damaged ({error}). Restore it, or remove it.") from error
    check_version(path, statement.format, FORMAT)
    return statement


def read(sweep: Path, name: str, stored: str) -> SameCode | None:
    """Give what the sweep states of a stored digest, if anything."""
    return _read_file(path_of(sweep, name, stored))


def statements_in(sweep: Path) -> list[SameCode]:
    """Give all that a sweep states."""
    paths = {path for path in _assumed if path.parent == _folder(sweep)}
    with suppress(OSError):  # A job may stand in a folder that is not ours to read.
        paths.update(_folder(sweep).glob("[!.]*.json"))
    return list(filter(None, map(_read_file, sorted(paths))))


def equivalents(statements: Iterable[SameCode], name: str, digest: str) -> set[str]:
    """Give a digest, and all that a chain of statements makes the same code as it."""
    links = [{each.stored, *each.digests} for each in statements if each.name == name]
    found = {digest}
    for _ in links:  # No chain is longer than the number of its links.
        for link in links:
            if not link.isdisjoint(found):
                found |= link
    return found


def write(sweep: Path, statement: SameCode) -> None:
    path = path_of(sweep, statement.name, statement.stored)
    write_text(path, msgspec.json.encode(statement).decode() + "\n")


@contextmanager
def assumed(sweep: Path, statements: Sequence[SameCode]) -> Iterator[None]:
    """Let the block read the sweep as if it had these statements, which are not yet written."""
    by_path = {path_of(sweep, each.name, each.stored): each for each in statements}
    _assumed.update(by_path)
    try:
        yield
    finally:
        for path in by_path:
            _assumed.pop(path, None)
