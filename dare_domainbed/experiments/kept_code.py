"""One name for the digests that `--keep` has declared to be the same code."""

from collections import defaultdict
from collections.abc import Sequence

from dare_domainbed.store import same_code
from dare_domainbed.store.launches import revisions_in
from dare_domainbed.store.results import JobResult


def _head_and_revision(result: JobResult) -> tuple[str, str]:
    """Give the head of a job of either route, and the revision that it recorded."""
    source = result.last.source
    if source:
        return source.head or "", source.revision or result.last.fit.revision
    return result.job.algorithm, result.last.fit.revision


class KeptCode:
    """Gives each result the digest that stands for its code among these results."""

    def __init__(self, results: Sequence[JobResult]) -> None:
        self._standing_for: dict[tuple[str, str], str] = {}
        sweeps = {result.folder.parent for result in results}
        statements = []
        for sweep in sweeps:
            statements += [each for each in same_code.statements_in(sweep) if each.kept]
        if not statements:
            return
        present = defaultdict(set)
        for result in results:
            present[result.last.trained_by].add(result.last.inputs.code)
            head, revision = _head_and_revision(result)
            present[head].add(revision)
        asked_for: set[tuple[str, str]] = set()
        for sweep in sweeps:
            asked_for.update(revisions_in(sweep).items())
        for name, digests in present.items():
            for digest in digests:
                same = same_code.equivalents(statements, name, digest) & digests
                # The revision that was last asked for has the claim to the bare name.
                preferred = [other for other in same if (name, other) in asked_for]
                self._standing_for[name, digest] = min(preferred or same)

    def code_of(self, result: JobResult) -> str:
        """Give the digest of the algorithm that trained its network, if it recorded one."""
        digest = result.last.inputs.code
        if not digest:
            return ""
        return self._standing_for.get((result.last.trained_by, digest), digest)

    def revision_of(self, result: JobResult) -> str:
        head, revision = _head_and_revision(result)
        return self._standing_for.get((head, revision), revision)
