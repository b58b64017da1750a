"""Packing a folder into an archive, and unpacking the records of one that may come from anyone."""

import os
import re
import stat
import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec

from dare_domainbed.errors import UserError
from dare_domainbed.files import check_version
from dare_domainbed.report.archives.manifest import FORMAT, MANIFEST, Manifest
from dare_domainbed.store.records import RESULTS

# DomainBed's whole published protocol would be some 120,000 files, with 2 GB of records.
MAX_FILES = 1_000_000
MAX_ZIP_BYTES = 2 << 30
MAX_UNPACKED_BYTES = 8 << 30
MAX_FILE_BYTES = 256 << 20
# Python unpacks the other methods without regard to the size that a member states.
_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
_ENCRYPTED = 1  # A bit of a member's flags.
_READABLE_FILE = (stat.S_IFREG | 0o644) << 16
# What zipfile and msgspec raise for bytes that they cannot make sense of.
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, ValueError, OSError)


class _Version(msgspec.Struct):
    format: int


@dataclass(frozen=True)
class Unpacked:
    """An archive's sweeps, as ordinary folders."""

    folder: Path
    shown_as: Path
    """What messages and reports call that folder."""
    manifest: Manifest

    @property
    def roots(self) -> list[Path]:
        return [self.folder / sweep for sweep in self.manifest.sweeps]

    def restore_ages(self) -> None:
        """Give the records times in the order of those that they had."""
        for age, jobs in enumerate(self.manifest.jobs_by_age):
            for job in jobs:
                os.utime(self.folder / job / RESULTS, (age, age))


def is_archive(place: Path) -> bool:
    """Say whether a place that a user named is meant as an archive, whole or not."""
    return place.is_file() and (place.suffix.lower() == ".zip" or zipfile.is_zipfile(place))


def _require_within(file: Path, what: str, size: int, limit: int) -> None:
    if size > limit:
        raise UserError(
            f"{file} is too large for an archive: it has {size:,} {what}, and the limit is "
            f"{limit:,}. Archive fewer sweeps at a time."
        )


def _require_small(file: Path, members: Sequence[zipfile.ZipInfo]) -> None:
    sizes = [member.file_size for member in members]
    _require_within(file, "files", len(members), MAX_FILES)
    _require_within(file, "bytes when unpacked", sum(sizes), MAX_UNPACKED_BYTES)
    _require_within(file, "bytes in one file", max(sizes, default=0), MAX_FILE_BYTES)


def _pointing_outside(file: Path, name: str) -> UserError:
    return UserError(
        f"{file} is refused, since its member {name!r} points outside the archive. Ask for one "
        "that `dare-domainbed archive` wrote."
    )


def _require_inside(file: Path, name: str) -> None:
    if re.match(r"[/\\]|[A-Za-z]:", name) or ".." in re.split(r"[/\\]", name):
        raise _pointing_outside(file, name)


def _require_plain_members(file: Path, members: Sequence[zipfile.ZipInfo]) -> None:
    for member in members:
        _require_inside(file, member.filename)
        if stat.S_ISLNK(member.external_attr >> 16):
            raise _pointing_outside(file, member.filename)
        if member.compress_type not in _METHODS or member.flag_bits & _ENCRYPTED:
            raise _damaged(file, f"{member.filename!r} is encrypted, or packed in an unusual way")


def _damaged(file: Path, why: object) -> UserError:
    return UserError(f"{file} is damaged ({why}). Copy it again, or ask for a new archive.")


def _read(file: Path, opened: zipfile.ZipFile, name: str) -> bytes:
    """Give a member's content, and never more of it than its stated size."""
    try:
        member = opened.getinfo(name)
    except KeyError:
        raise _damaged(file, f"it lacks {name!r}") from None
    try:
        with opened.open(member) as content:
            return content.read(member.file_size + 1)
    except _DAMAGE as error:
        raise _damaged(file, error) from error


def _read_manifest(file: Path, opened: zipfile.ZipFile) -> Manifest:
    if MANIFEST not in opened.namelist():
        raise UserError(
            f"{file} has no {MANIFEST}, so `dare-domainbed archive` did not write it. If it holds "
            "a sweep, unzip it and give that folder."
        )
    content = _read(file, opened, MANIFEST)
    try:
        check_version(file, msgspec.json.decode(content, type=_Version).format, FORMAT)
        manifest = msgspec.json.decode(content, type=Manifest)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise _damaged(file, f"{MANIFEST}: {error}") from error
    for name in manifest.sweeps:
        _require_inside(file, name)
    for jobs in manifest.jobs_by_age:
        for name in jobs:
            _require_inside(file, name)
    if len(set(manifest.files)) < len(manifest.files):
        raise _damaged(file, f"{MANIFEST} lists a file twice")
    return manifest


def unpack(file: Path, folder: Path) -> Unpacked:
    """Check a whole archive, and write its sweeps into `folder`. Its code is not written."""
    _require_within(file, "bytes", file.stat().st_size, MAX_ZIP_BYTES)
    with file.open("rb") as stream:
        try:
            opened = zipfile.ZipFile(stream)
        except _DAMAGE as error:
            raise _damaged(file, error) from error
        _require_small(file, opened.infolist())
        _require_plain_members(file, opened.infolist())
        manifest = _read_manifest(file, opened)
        checksum = manifest.start_checksum()
        for name in manifest.files:
            content = _read(file, opened, name)
            checksum.update(content)
            if name.partition("/")[0] in manifest.sweeps:
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_bytes(content)
    if checksum.hexdigest() != manifest.checksum:
        raise _damaged(file, "its files do not match its checksum")
    unpacked = Unpacked(folder, file, manifest)
    unpacked.restore_ages()
    return unpacked


def _add(opened: zipfile.ZipFile, name: str, content: bytes) -> None:
    member = zipfile.ZipInfo(name)  # It has a fixed date, so that one sweep gives one file.
    member.external_attr = _READABLE_FILE
    opened.writestr(member, content, zipfile.ZIP_DEFLATED)


def pack(folder: Path, manifest: Manifest, temporary: Path, file: Path) -> None:
    """Write every file of `folder` and the manifest to `temporary`, which will become `file`."""
    names = []
    for path in sorted(folder.rglob("*")):
        if path.is_file():
            names.append(path.relative_to(folder).as_posix())
    manifest = msgspec.structs.replace(manifest, files=names)
    checksum = manifest.start_checksum()
    with zipfile.ZipFile(temporary, "w") as opened:
        for name in names:
            content = (folder / name).read_bytes()
            checksum.update(content)
            _add(opened, name, content)
        manifest.checksum = checksum.hexdigest()
        _add(opened, MANIFEST, msgspec.json.format(msgspec.json.encode(manifest), indent=1))
        _require_small(file, opened.infolist())
        _require_plain_members(file, opened.infolist())
    _require_within(file, "bytes", temporary.stat().st_size, MAX_ZIP_BYTES)
