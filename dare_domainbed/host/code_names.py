"""The digest under which a sweep knows the current code of a head or an algorithm.

That is the code's own digest, unless the sweep already has results of this code under another. New
results then record that one too, so that all share a row, their folders' names and their saves.
"""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path

from dare_domainbed.cluster.saves import SAVES, saved_steps
from dare_domainbed.data.splits import seed_hash
from dare_domainbed.errors import UserError
from dare_domainbed.heads import registry
from dare_domainbed.heads.registry import CodeDigests
from dare_domainbed.host import checkout_code, declarations, legacy, modules, own_algorithms
from dare_domainbed.host.hparams import is_our_head
from dare_domainbed.host.training import train_script
from dare_domainbed.store import launches, same_code
from dare_domainbed.store.job import Hparams, Job
from dare_domainbed.store.launches import LaunchedCode
from dare_domainbed.store.records import Record
from dare_domainbed.store.results import read_folder
from dare_domainbed.store.same_code import SameCode

_SCRIPTS_LOG = "out.txt"  # Only a training job's folder has one.


def digests_of(name: str) -> CodeDigests | None:
    """Give the digests of an algorithm's or a head's code as it is now, if the name has any."""
    added = own_algorithms.added(name)
    if added:
        return added.digests
    if registry.is_head(name) and not _is_the_checkouts(name):
        return registry.head_spec(name).digests
    if _is_the_checkouts(name):
        return CodeDigests(checkout_code.digest(name))
    return None


def _is_the_checkouts(name: str) -> bool:
    try:
        return name in declarations.builtin_algorithms()
    except UserError:  # Heads on a features file need no DomainBed.
        return False


def launched_code(name: str) -> LaunchedCode | None:
    """Describe an algorithm's or a head's code and search space, for a launch's record."""
    code = digests_of(name)
    if code is None:
        return None
    added = own_algorithms.added(name)
    draws = {}
    if added or _is_the_checkouts(name):
        base = added.base if added else name
        keys = checkout_code.hparams_named(base)
        draws = checkout_code.digests_of_draws(checkout_code.first_draws(base), keys)
    if added or not _is_the_checkouts(name):
        search = added.search if added else registry.head_spec(name)
        draws.update(checkout_code.digests_of_draws(search.first_draws(), search.space))
    return LaunchedCode(name, code.current, draws)


def hparams_drawn_for(job: Job) -> Hparams:
    """Give the hparams that the training script would draw for a job today."""
    hparams_registry = modules.load("hparams_registry")
    if job.hparams_seed == 0:
        return hparams_registry.default_hparams(job.parent, job.dataset)
    seed = seed_hash(job.hparams_seed, job.trial_seed)
    return hparams_registry.random_hparams(job.parent, job.dataset, seed)


def match(sweep: Path, name: str, code: CodeDigests, stored: str) -> SameCode | None:
    """Give the statement that a `stored` digest is of this code, or None if it is of other code."""
    if stored == code.current:
        return SameCode(name, stored, (stored,))
    statement = same_code.read(sweep, name, stored) or legacy.same_code(name, code, stored)
    if statement and code.current in statement.digests:
        return statement
    if code.current in same_code.equivalents(same_code.statements_in(sweep), name, stored):
        return statement or SameCode(name, stored, (code.current,))
    return None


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
    if spec.is_built_in:
        return spec.revision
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
    running = train_script.job()
    if running is None or running.parent != name or not hasattr(args, "output_dir"):
        return SameCode(name, code.current, (code.current,))
    job = Path(os.path.abspath(args.output_dir))  # type: ignore[union-attr]
    beside = (folder for folder in _folders_in(job.parent) if os.path.isfile(folder / _SCRIPTS_LOG))
    records = _records_in(chain([job], beside))
    stored = (
        record.inputs.code or record.fit.revision
        for record in records
        if record.job.parent == name and not record.source
    )
    statement = _first_match(job.parent, name, code, stored)
    with suppress(OSError):  # The job needs to write only in its own folder.
        remember(job.parent, statement)
    return statement


def of_running_forks_job(name: str) -> str:
    """Give the digest that a job is to record for one of the checkout's algorithms, if any."""
    args = train_script.variables().get("args")
    if not hasattr(args, "output_dir") or not _is_the_checkouts(name):
        return ""
    job = Path(os.path.abspath(args.output_dir))  # type: ignore[union-attr]
    code = CodeDigests(checkout_code.digest(name))
    if saved_steps(job / SAVES) and not any(record.inputs.code for record in _records_in([job])):
        # It was begun with no digest, and its saves state that. A launch may know its code.
        launch = launches.of_sweep(job.parent).get(job)
        noted = launch.code.get(args.algorithm) if launch else None  # type: ignore[union-attr]
        if noted is None or match(job.parent, name, code, noted.digest):
            return ""
    is_kept = any(statement.name == name for statement in same_code.statements_in(job.parent))
    if checkout_code.is_upstreams(name) and not is_kept:
        return ""
    return of_running_job(name, code).stored


def revision_of_running_job() -> str | None:
    """Give the revision of the user's head that the running job fits, if it fits one."""
    running = train_script.job()
    if running is None or not is_our_head(running.algorithm):
        return None
    spec = registry.head_spec(running.algorithm)
    return None if spec.is_built_in else of_running_job(running.algorithm, spec.digests).stored
