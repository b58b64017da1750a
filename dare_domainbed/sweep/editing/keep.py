"""`--keep`: the user's statement that an edit changed no result."""

import json
from collections.abc import Iterable, Sequence

import msgspec

from dare_domainbed.arguments import check_choice
from dare_domainbed.errors import UserError
from dare_domainbed.heads import registry
from dare_domainbed.host import code_names
from dare_domainbed.notices import abridged, warn
from dare_domainbed.store import launches, same_code
from dare_domainbed.store.job import Hparams
from dare_domainbed.store.launches import LaunchedCode
from dare_domainbed.store.results import JobResult
from dare_domainbed.store.same_code import SameCode
from dare_domainbed.sweep.editing.stale import SweepContents
from dare_domainbed.sweep.spec import Spec


def _drawn_today(name: str, result: JobResult) -> Hparams:
    """Give the hparams that a stored job or head would get from today's code."""
    job = result.job
    if result.last.source:
        drawn = registry.head_spec(name).of_draw(job.hparams_seed, job.trial_seed)
    else:
        drawn = code_names.hparams_drawn_for(job)
    return json.loads(json.dumps({**drawn, **job.overrides}))  # As a record would hold them.


def _changed_hparams(
    contents: SweepContents, now: LaunchedCode, stored: str, results: Iterable[JobResult]
) -> set[str]:
    """Give the hparams that the code of the digest `stored` drew otherwise than today's does."""
    same = same_code.equivalents(same_code.statements_in(contents.sweep), now.name, stored)
    for launch in launches.all_of(contents.sweep):
        for then in launch.code.values():
            if then.name == now.name and then.digest in same:
                keys = then.draws.keys() | now.draws.keys()
                return {key for key in keys if then.draws.get(key) != now.draws.get(key)}
    # No launch has noted that code's draws, so only its records can show them.
    changed = set()
    for result in results:
        recorded = result.last.hparams or {}
        for key, value in _drawn_today(now.name, result).items():
            if key in now.draws and recorded.get(key) != value:
                changed.add(key)
    return changed


def _stale_by_digest(contents: SweepContents, name: str, spec: Spec) -> dict[str, list[JobResult]]:
    """Give the stale digests of an algorithm or a head, each with the results that have it."""
    found: dict[str, list[JobResult]] = {}
    if name not in spec.algorithms:
        revision = contents.edited_revision(name)
        return {revision: contents.heads_of_revision(name, revision)} if revision else {}
    for job in contents.stale_jobs([name]):
        results = found.setdefault(job.digest, [])
        if job.result:
            results.append(job.result)
    return found


def _statements_for(contents: SweepContents, name: str, spec: Spec) -> list[SameCode]:
    """State that each stale digest of `name` is of today's code, or refuse to."""
    stale = _stale_by_digest(contents, name, spec)
    now = code_names.launched_code(name)
    if not stale or now is None:
        warn(f"No result of {name} is stale, so --keep {name} changes nothing.")
        return []
    statements = []
    for stored, results in stale.items():
        changed = _changed_hparams(contents, now, stored, results)
        if changed:
            raise UserError(
                f"--keep {name} is refused, since the edit has changed its draws, in "
                f"{abridged(sorted(changed))}. One row would mix two searches. Restore the search "
                f"space, or add in its place:\n--redo {name}"
            )
        earlier = same_code.read(contents.sweep, name, stored) or SameCode(name, stored, ())
        statement = msgspec.structs.replace(
            earlier, digests=(*earlier.digests, now.digest), kept=(*earlier.kept, now.digest)
        )
        statements.append(statement)
    return statements


def statements_to_keep(spec: Spec, names: Sequence[str], redone: Sequence[str]) -> list[SameCode]:
    """Give what `--keep` is to record for these rows. A variant stands for its parent's code."""
    if not names:
        return []
    contents = SweepContents(spec.output_dir)
    rows = [*spec.trained, *(row.label for row in spec.rows)]
    valid = {*rows, *map(spec.parent_of, rows)}
    for name in names:
        check_choice("row in --keep:", name, valid)
    statements = []
    for name in dict.fromkeys(map(spec.parent_of, names)):
        if name in redone:
            raise UserError(f"{name} cannot be both kept and redone. Choose --keep or --redo.")
        statements += _statements_for(contents, name, spec)
    return statements
