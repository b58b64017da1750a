"""One name for the digests that `--keep` has declared to be the same code."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from dare_domainbed.store import same_code
from dare_domainbed.store.launches import of_results, revisions_in
from dare_domainbed.store.results import JobResult


def _head_and_revision(result: JobResult) -> tuple[str, str]:
    """Give the head of a job of either route, and the revision that it recorded."""
    source = result.last.source
    if source:
        return source.head or "", source.revision or result.last.fit.revision
    return result.job.algorithm, result.last.fit.revision


def _noted_digests(results: Sequence[JobResult]) -> dict[int, str]:
    """Give, by the `id` of each result with no digest, the one that its network's launch noted."""
    if not any(result.last.inputs.code_is_the_checkouts for result in results):
        return {}  # All are upstream's, or are not known to differ.
    launches = of_results(results)
    noted = {}
    for result in results:
        source = result.last.source
        if result.last.inputs.code or (source and not source.fine_tuned):
            continue
        folder = result.folder
        if source:
            folder = folder.parent / Path(source.checkpoint).parent.name
        launch = launches.get(folder)
        if launch is None:
            continue
        for code in launch.code.values():
            if code.name == result.last.trained_by:
                noted[id(result)] = code.digest
    return noted


class KeptCode:
    """Gives each result the digest that stands for its code among these results."""

    def __init__(self, results: Sequence[JobResult]) -> None:
        self._standing_for: dict[tuple[str, str], str] = {}
        self._noted = _noted_digests(results)
        sweeps = {result.folder.parent for result in results}
        statements = []
        for sweep in sweeps:
            statements += [each for each in same_code.statements_in(sweep) if each.kept]
        if not statements:
            return
        present = defaultdict(set)
        for result in results:
            present[result.last.trained_by].add(self._digest_of(result))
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

    def _digest_of(self, result: JobResult) -> str:
        return result.last.inputs.code or self._noted.get(id(result), "")

    def code_of(self, result: JobResult) -> str:
        """Give the digest of the algorithm that trained its network, if that is known."""
        digest = self._digest_of(result)
        if not digest:
            return ""
        return self._standing_for.get((result.last.trained_by, digest), digest)

    def revision_of(self, result: JobResult) -> str:
        head, revision = _head_and_revision(result)
        return self._standing_for.get((head, revision), revision)
