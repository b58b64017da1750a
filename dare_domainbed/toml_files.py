"""Reading the TOML files that users type, with errors that name the file and the key."""

import codecs
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from dare_domainbed.errors import UserError, unknown_name

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

MAX_BYTES = 1 << 20
# The curly quotes and the hard space that word processors put in.
_TYPOGRAPHIC = "\u201c\u201d\u2018\u2019\u00a0"
Struct = TypeVar("Struct", bound=msgspec.Struct)


def read_text(path: Path) -> str:
    """Give the text of a file in UTF-8 or UTF-16, with plain line ends."""
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from error
    if len(raw) > MAX_BYTES:
        raise UserError(f"{path} is larger than the limit of {MAX_BYTES:,} bytes.")
    wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = raw.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line}, is not UTF-8. Save the file as UTF-8.") from error
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_toml(path: Path) -> dict[str, Any]:
    """Give the content of a TOML file, or say what is wrong with it."""
    text = read_text(path)
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        message = f"{path} is not valid TOML: {error}."
        typographic = [character for character in _TYPOGRAPHIC if character in text]
        if typographic:
            message += f" It holds {typographic[0]!a}; type plain quotes and spaces."
        raise UserError(message) from error


def convert(table: Mapping[str, Any], kind: type[Struct], where: str) -> Struct:
    """Give a table as a `kind`, or refuse an unknown key or a wrong value."""
    for key in table:
        if key not in kind.__struct_fields__:
            raise unknown_name(f"key in {where}:", key, kind.__struct_fields__)
    try:
        return msgspec.convert(table, kind)
    except msgspec.ValidationError as error:
        raise UserError(f"In {where}: {str(error).replace('$.', '')}.") from error


def resolve_path(text: str, start: Path) -> Path:
    """Expand `~` and `$NAME`, and read a relative path from the folder `start`."""
    expanded = os.path.expanduser(os.path.expandvars(text))
    if not text.strip() or "\0" in text or expanded.startswith(("$", "~")):
        raise UserError(f"The path {text!r} is empty, or starts with an unknown name.")
    return Path(os.path.normpath(start.resolve() / expanded))
