"""The digest under which a sweep knows the current code of a head or an algorithm.

That is the code's own digest, unless the sweep already has results of this code under another. New
results then record that one too, so that all share a row, their folders' names and their saves.
"""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path

from dare_domainbed.heads import registry
from dare_domainbed.heads.registry import CodeDigests
from dare_domainbed.host import legacy
from dare_domainbed.host.training import train_script
from dare_domainbed.store import launches, same_code
from dare_domainbed.store.records import Record
from dare_domainbed.store.results import read_folder
from dare_domainbed.store.same_code import SameCode

_SCRIPTS_LOG = "out.txt"  # Only a training job's folder has one.


def match(sweep: Path, name: str, code: CodeDigests, stored: str) -> SameCode | None:
    """Give the statement that a `stored` digest is of this code, or None if it is of other code."""
    if stored == code.current:
        return SameCode(name, stored, (stored,))
    statement = same_code.read(sweep, name, stored) or legacy.same_code(name, code, stored)
    return statement if statement and code.current in statement.digests else None


def remember(sweep: Path, statement: SameCode | None) -> None:
    """Keep a statement in the sweep, so that today's digest judges every later edit."""
    if statement is None or statement.digests == (statement.stored,):
        return
    if same_code.read(sweep, statement.name, statement.stored) is None:
        same_code.write(sweep, statement)


def _first_match(sweep: Path, name: str, code: CodeDigests, stored: Iterable[str]) -> SameCode:
    seen = {""}
    for digest in stored:
        statement = None if digest in seen else match(sweep, name, code, digest)
        if statement:
            return statement
        seen.add(digest)
    return SameCode(name, code.current, (code.current,))


def _folders_in(sweep: Path) -> Iterator[Path]:
    with suppress(OSError):  # A sweep may not exist yet.
        for name in sorted(os.listdir(sweep)):
            yield sweep / name


def _records_in(folders: Iterable[Path]) -> Iterator[Record]:
    """Give each job's last record, also of a job that is unfinished."""
    for folder in folders:
        with suppress(OSError):  # A job may stand beside folders that are not ours to read.
            for result in read_folder(folder).jobs:
                yield result.last


def _stored_revisions(sweep: Path, head: str) -> Iterator[str]:
    yield launches.revisions_in(sweep).get(head, "")  # Its heads may still be queued.
    for record in _records_in(_folders_in(sweep)):
        if record.source and record.source.head == head:
            yield record.source.revision


def revision_in(sweep: Path, head: str) -> str:
    """Give the revision that a head's results have in this sweep."""
    spec = registry.head_spec(head)
    if spec.version is not None:
        return spec.version
    return _first_match(sweep, head, spec.digests, _stored_revisions(sweep, head)).stored


def is_current_revision(sweep: Path, head: str, revision: str) -> bool:
    """Say whether a revision that this sweep has stored or queued is of the head's code now."""
    return match(sweep, head, registry.head_spec(head).digests, revision) is not None


def remember_revision(sweep: Path, head: str, revision: str) -> None:
    remember(sweep, match(sweep, head, registry.head_spec(head).digests, revision))


def of_running_job(name: str, code: CodeDigests) -> SameCode:
    """Give the digest that DomainBed's training script is to record for its algorithm or head.

    It goes by the job's own earlier records, and then by the jobs in the folders beside its own.
    """
    args = train_script.variables().get("args")
    if getattr(args, "algorithm", None) != name or not hasattr(args, "output_dir"):
        return SameCode(name, code.current, (code.current,))
    job = Path(os.path.abspath(args.output_dir))  # type: ignore[union-attr]
    beside = (folder for folder in _folders_in(job.parent) if os.path.isfile(folder / _SCRIPTS_LOG))
    records = _records_in(chain([job], beside))
    stored = (
        record.inputs.code or record.fit.revision
        for record in records
        if record.job.algorithm == name and not record.source
    )
    statement = _first_match(job.parent, name, code, stored)
    with suppress(OSError):  # The job needs to write only in its own folder.
        remember(job.parent, statement)
    return statement
