"""A sweep's statements that a stored digest or revision stands for code that has another now."""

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
    format: int = FORMAT


def _path(sweep: Path, name: str, stored: str) -> Path:
    return sweep / STATE_FOLDER / "same_code" / f"{json_digest([name, stored])}.json"


def read(sweep: Path, name: str, stored: str) -> SameCode | None:
    """Give what the sweep states of a stored digest, if anything."""
    path = _path(sweep, name, stored)
    try:
        statement = msgspec.json.decode(path.read_bytes(), type=SameCode)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except msgspec.DecodeError as error:
        raise UserError(f"{path} is damaged ({error}). Restore it, or remove it.") from error
    check_version(path, statement.format, FORMAT)
    return statement


def write(sweep: Path, statement: SameCode) -> None:
    path = _path(sweep, statement.name, statement.stored)
    write_text(path, msgspec.json.encode(statement).decode() + "\n")
