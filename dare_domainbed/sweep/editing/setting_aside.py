"""Carrying out a `--redo` so that a kill at any moment loses nothing and mixes nothing.

What is to be done is written down first. Every step can be repeated, and the next launch repeats
them all if that file is still there.
"""

import os
from collections.abc import Iterable
from pathlib import Path

import msgspec

from dare_domainbed.cluster import withdrawing
from dare_domainbed.cluster.ledger import Ledger
from dare_domainbed.errors import UserError
from dare_domainbed.files import STATE_FOLDER, check_version, set_aside, write_text

FORMAT = 1


class Redo(msgspec.Struct):
    """The runs to stop, and what to set aside. Paths are relative to the sweep."""

    names: list[str]
    destination: str
    paths: list[str]
    """In the order in which they move: heads go before their backbones. Some may not exist."""
    runs: list[str]
    runs_after_training: list[str]
    """These are training a backbone that stays, and stop when that is done."""
    runs_to_forget: list[str]
    """Those of the runs that the spec does not ask for."""
    rows: dict[str, int]
    """The number of each row's jobs that are set aside."""
    n_live_runs: int = 0
    format: int = FORMAT


class LedgerWithout(Ledger):
    """Reads a sweep as it will be once some of its folders have gone."""

    def __init__(self, sweep: Path, folders: Iterable[str]) -> None:
        super().__init__(sweep)
        self.gone = set(folders)

    def exist(self, markers: Iterable[str]) -> bool:
        markers = list(markers)
        return self.gone.isdisjoint(map(os.path.dirname, markers)) and super().exist(markers)


def _path(sweep: Path) -> Path:
    return sweep / STATE_FOLDER / "redo.json"


def interrupted(sweep: Path) -> Redo | None:
    """Give the `--redo` that was begun in this sweep and not finished, if any."""
    path = _path(sweep)
    if not path.is_file():
        return None
    try:
        redo = msgspec.json.decode(path.read_bytes(), type=Redo)
    except msgspec.DecodeError as error:
        raise UserError(
            f"{path} is damaged ({error}). Move it away, and launch with that --redo again."
        ) from error
    check_version(path, redo.format, FORMAT)
    for name in (redo.destination, *redo.paths):
        if os.path.isabs(name) or os.pardir in Path(name).parts:
            raise UserError(f"{path} names {name}, which is outside the sweep. Move it away.")
    return redo


def _finish(ledger: Ledger) -> None:
    """Do what the sweep's file says, if it has one. The caller holds the ledger's lock."""
    redo = interrupted(ledger.sweep)
    if redo is None:
        return
    if redo.runs:  # A launch that waits for room in the queue would submit their old code.
        ledger.mark_cancelled()
    withdrawing.withdraw(ledger, redo.runs, redo.runs_after_training)
    destination = ledger.sweep / redo.destination
    destination.mkdir(parents=True, exist_ok=True)
    for name in redo.paths:
        if os.path.lexists(ledger.sweep / name):
            kept = destination / name
            kept.parent.mkdir(parents=True, exist_ok=True)
            set_aside(kept)
            (ledger.sweep / name).rename(kept)
    forgotten = set(redo.runs_to_forget)
    if forgotten:
        plan = ledger.plan()
        ledger.save_plan({name: run for name, run in plan.items() if name not in forgotten})
    _path(ledger.sweep).rename(destination / "redo.json")


def finish_interrupted(ledger: Ledger) -> None:
    """Finish a `--redo` that was killed while it stopped runs and moved folders."""
    if _path(ledger.sweep).is_file():
        with ledger.lock():
            _finish(ledger)


def carry_out(ledger: Ledger, redo: Redo) -> None:
    """Stop the runs, and move the results out of the sweep's way."""
    with ledger.lock():
        _finish(ledger)
        write_text(_path(ledger.sweep), msgspec.json.encode(redo).decode() + "\n")
        _finish(ledger)
