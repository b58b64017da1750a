"""A save on disk: JSON and tensors in torch's archive, whose checksums show any damage."""

import json
import textwrap
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
import torch

from dare_domainbed.cluster.saves import save_file, saved_steps
from dare_domainbed.files import atomic_path, check_version, remove_partials_in
from dare_domainbed.host.training.resume.graph import Snapshot
from dare_domainbed.notices import warn

FORMAT = 1


class Header(msgspec.Struct, omit_defaults=True):
    """What a save holds beside the algorithm's state."""

    step: int
    job: dict[str, Any]
    """All that must be the same for a job to go on from it."""
    records: str
    batches: list[list[list[int]]]
    """For each loader, the rows that it has drawn and not yet given."""
    positions: list[int] = []
    """For each of the fast loader's streams, the batches or passes that it has given."""


def write(folder: Path, header: Header, snapshot: Snapshot) -> None:
    """Write a save. Only the one before it stays, so there are never more than two."""
    for step in saved_steps(folder)[:-1]:
        save_file(folder, step).unlink()
    content = {
        "format": FORMAT,
        "header": msgspec.json.encode(header).decode(),
        "graph": json.dumps(snapshot.graph),
        "tensors": snapshot.tensors,
    }
    with atomic_path(save_file(folder, header.step)) as temporary, temporary.open("wb") as file:
        torch.save(content, file)


def _read_header(path: Path, file: BinaryIO) -> tuple[int, Header | None]:
    """Give a save's format, and its header unless that format is newer than ours."""
    damaged = zipfile.ZipFile(file).testzip()
    if damaged:
        raise ValueError(f"the checksum of {damaged} is wrong")
    content = torch.load(path, map_location="meta", weights_only=True)
    if content["format"] > FORMAT:
        return content["format"], None
    return content["format"], msgspec.json.decode(content["header"], type=Header)


def sound_headers(folder: Path) -> Iterator[Header]:
    """Give them newest first. A damaged save is removed, so that it cannot pass for progress."""
    remove_partials_in(folder)
    for step in reversed(saved_steps(folder)):
        path = save_file(folder, step)
        with path.open("rb") as file:  # A file that cannot be opened is not thereby damaged.
            try:
                version, header = _read_header(path, file)
            except Exception as error:  # A damaged archive can raise almost anything.
                warn(f"{path} is damaged, and is dropped: {textwrap.shorten(str(error), 200)}")
                path.unlink()
                continue
        check_version(path, version, FORMAT)
        assert header
        yield header


def read_snapshot(folder: Path, step: int) -> Snapshot:
    content = torch.load(save_file(folder, step), weights_only=True)
    return Snapshot(json.loads(content["graph"]), content["tensors"])
