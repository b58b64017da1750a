"""What a sweep's jobs ran on: the commit, library versions, data counts and heads' revisions."""

import importlib.metadata
import json
import platform
import time
import uuid
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import msgspec

from dare_domainbed import __version__
from dare_domainbed.files import STATE_FOLDER, json_digest, write_text
from dare_domainbed.notices import warn
from dare_domainbed.store.results import JobResult

FORMAT = 1


class LaunchedCode(msgspec.Struct, frozen=True):
    """The code of an algorithm or a head, as a launch found it."""

    name: str
    digest: str
    draws: dict[str, str]
    """A digest of each hparam's default and first draws."""


class Launch(msgspec.Struct):
    """The facts of one launch."""

    commit: str | None
    versions: dict[str, str]
    images: dict[str, dict[str, int]]
    """dataset -> domain -> count, for the datasets that are folders of images."""
    folders: dict[str, str] = {}
    """Where the user's own datasets lay."""
    contents: dict[str, str] = {}
    """A fingerprint of each of those folders."""
    plugins: list[str] = []
    plugin_folders: list[str] = []
    spec: str = ""
    """The stored copy of its spec. This path and the next ones are relative to the sweep."""
    code_copy: str = ""
    """The stored copy of the plugins, which its jobs run."""
    copy_folders: list[str] = []
    """The folders of that copy from which modules are imported."""
    code: dict[str, LaunchedCode] = {}
    """By the name of each row that is trained, and of each head of the user's."""
    variants: dict[str, dict[str, Any]] = {}
    """What each variant of an algorithm fixed, with its parent under `variant_of`."""
    jobs: list[str] = []
    format: int = FORMAT


def versions(*packages: str) -> dict[str, str]:
    """Give the versions of Python, of this package and of the `packages`."""
    # Ours is that of the code, since an editable install's metadata may be older.
    found = {name: importlib.metadata.version(name) for name in packages}
    return {"python": platform.python_version(), "dare-domainbed": __version__, **found}


def record(sweep: Path, facts: Launch, jobs: Iterable[str]) -> None:
    """Add a file for this launch. A later one wins for the jobs that it runs again."""
    name = f"{time.time_ns()}-{uuid.uuid4().hex[:8]}.json"
    content = msgspec.to_builtins(msgspec.structs.replace(facts, jobs=sorted(jobs)))
    write_text(sweep / STATE_FOLDER / "provenance" / name, json.dumps(content) + "\n")


def store_spec(sweep: Path, text: str) -> str:
    """Keep a spec's text in the sweep, and give its path from there."""
    path = f"{STATE_FOLDER}/specs/{json_digest(text)}.toml"
    if not (sweep / path).exists():
        write_text(sweep / path, text)
    return path


def all_of(sweep: Path) -> list[Launch]:
    """Give a sweep's launches, oldest first."""
    found = []
    for path in sorted((sweep / STATE_FOLDER / "provenance").glob("[0-9]*.json")):
        try:
            found.append(msgspec.convert(json.loads(path.read_bytes()), Launch))
        except (OSError, ValueError):
            warn(f"The unreadable provenance file {path} is skipped.")
    return found


def of_sweep(sweep: Path) -> dict[Path, Launch]:
    """Give the launch that last started each job, by the job's folder. The newest come last."""
    known: dict[Path, Launch] = {}
    for launch in all_of(sweep):
        for job in launch.jobs:
            known.pop(sweep / job, None)
            known[sweep / job] = launch
    return known


def of_results(results: Sequence[JobResult]) -> dict[Path, Launch]:
    """Give the same for every sweep in which one of the results lies."""
    known = {}
    for sweep in sorted({result.folder.parent for result in results}):
        known.update(of_sweep(sweep))
    return known


def record_revision(sweep: Path, head: str, revision: str) -> None:
    """Note which revision of a head was last asked for, if it has one."""
    if revision:
        write_text(sweep / STATE_FOLDER / "revisions" / head, revision)


def revisions_in(sweep: Path) -> dict[str, str]:
    """Give the revision of each user's head that was last asked for."""
    files = (sweep / STATE_FOLDER / "revisions").glob("[!.]*")
    return {file.name: file.read_text("utf-8") for file in files}
