"""Which training job a head was fitted on, going by the records of the two.

A head's record repeats its backbone's arguments and hparams. So the two find each other also when
the sweep has moved, or its checkpoints and paths are gone.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from pathlib import Path

from dare_domainbed.store import checkpoint_files
from dare_domainbed.store.job import SETTINGS
from dare_domainbed.store.records import Record
from dare_domainbed.store.results import JobResult

LAST, SELECTED = "last", "selected"  # The steps of a job that heads can be fitted on.
HEAD_PREFIXES = ("dare_", "head_")  # Of the hparams that a head draws for itself.


def step_under(head: JobResult) -> str | None:
    """Give `LAST` or `SELECTED` for a head on one step of a training job, and otherwise None."""
    source = head.last.source
    if source and source.fine_tuned and source.weights in (LAST, SELECTED):
        return source.weights
    return None


def record_at(result: JobResult, step: str) -> Record:
    """Give a training job's record of its last step, or of its selected one."""
    if step == SELECTED:
        return checkpoint_files.selected(result.records)
    return result.last


def _inherited_arguments(result: JobResult) -> Hashable:
    """Give what a head has in common with its backbone, whatever the head is."""
    job = result.job
    settings = repr([getattr(job, key) for key in SETTINGS])
    return job.dataset, job.test_envs, job.trial_seed, repr(job.seed), settings, result.last.step


def _is_named_for(algorithm: str, head: JobResult) -> bool:
    """Say whether a head's name fits a backbone's algorithm: CORAL+DARE, or for ERM just DARE."""
    name = head.job.algorithm
    if algorithm != "ERM":
        return name.startswith(f"{algorithm}+")
    assert head.last.source
    return not name.endswith(f"+{head.last.source.head}")


def _could_carry(backbone: JobResult, head: JobResult) -> bool:
    """Say whether the rest of the two records agree too."""
    if not _is_named_for(backbone.job.algorithm, head):
        return False
    if backbone.job.flags != head.job.flags:
        return False
    if backbone.last.inputs.code != head.last.inputs.code:
        return False
    if len({backbone.last.inputs.data, head.last.inputs.data} - {""}) > 1:
        return False
    inherited = head.last.hparams or {}
    for key, value in (backbone.last.hparams or {}).items():
        if not key.startswith(HEAD_PREFIXES) and inherited.get(key) != value:
            return False
    source = head.last.source
    assert source
    if source.weights == SELECTED:
        return source.step == record_at(backbone, SELECTED).step
    return True


class Backbones:
    """The training jobs among some results, ready to be looked up by their heads."""

    def __init__(self, results: Iterable[JobResult]) -> None:
        self._by_arguments: dict[Hashable, list[JobResult]] = defaultdict(list)
        for result in results:
            if not result.last.source:
                self._by_arguments[_inherited_arguments(result)].append(result)

    def of(self, head: JobResult) -> JobResult | None:
        """Give the job on one of whose steps this head was fitted, if it is among these."""
        source = head.last.source
        if not source or not step_under(head):
            return None
        alike = self._by_arguments.get(_inherited_arguments(head), [])
        candidates = [backbone for backbone in alike if _could_carry(backbone, head)]
        recorded_folder = Path(source.checkpoint).parent

        def likeness(backbone: JobResult) -> tuple[bool, ...]:
            # One job may have been run twice. Then the name of its folder decides.
            return (
                backbone.job.algorithm != "ERM",
                backbone.folder.absolute() == recorded_folder,
                backbone.folder.name == recorded_folder.name,
            )

        return max(candidates, key=likeness, default=None)
