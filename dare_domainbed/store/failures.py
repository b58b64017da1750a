"""Why a row's heads could not be fitted, kept until they are, for the leaderboard to say."""

import json
from contextlib import suppress
from pathlib import Path

import msgspec

from dare_domainbed.files import STATE_FOLDER, write_text

FORMAT = 1


class Failure(msgspec.Struct):
    """One row, for one trial and held-out set."""

    dataset: str
    algorithm: str
    test_envs: list[int]
    reason: str
    format: int = FORMAT


def _folder(sweep: Path) -> Path:
    return sweep / STATE_FOLDER / "failures"


def record(head_folder: Path, failure: Failure | None) -> None:
    """Note the outcome under the name of the row's first head. None is a success."""
    path = _folder(head_folder.parent) / f"{head_folder.name}.json"
    if failure:
        write_text(path, json.dumps(msgspec.to_builtins(failure)))
    else:
        path.unlink(missing_ok=True)


def of_sweep(sweep: Path) -> dict[Path, Failure]:
    found = {}
    for path in sorted(_folder(sweep).glob("[!.]*.json")):
        with suppress(OSError, ValueError):  # Its cell is still empty, and says so.
            found[path] = msgspec.json.decode(path.read_bytes(), type=Failure)
    return found
