"""`--redo`: which results and runs go when some rows are to be made again. Nothing is written."""

import os
import shutil
import time
import uuid
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from dare_domainbed.arguments import check_choice
from dare_domainbed.cluster.status import ALIVE
from dare_domainbed.errors import UserError
from dare_domainbed.files import STATE_FOLDER
from dare_domainbed.heads import registry
from dare_domainbed.probing.request import OnJob
from dare_domainbed.sources.checkpoint import folder_keys_of, name_of_features
from dare_domainbed.store import features, own_outputs, same_code
from dare_domainbed.store.results import JobResult
from dare_domainbed.sweep.editing.earlier_specs import all_stale_jobs
from dare_domainbed.sweep.editing.setting_aside import Redo
from dare_domainbed.sweep.editing.stale import SweepContents, heads_on
from dare_domainbed.sweep.launcher import is_training
from dare_domainbed.sweep.plan import Plan
from dare_domainbed.sweep.spec import Spec
from dare_domainbed.sweep.stored_heads import PlannedHeads, RowOnJob
from dare_domainbed.sweep.variants import CHEATING_ROW

_KINDS_OF_WEIGHTS = ("last", "selected", "averaged")


def _names_of_heads(heads: PlannedHeads, on_job: RowOnJob) -> set[str]:
    """Give the names that call for these heads: their row's, and their head's if they vary it."""
    prefix = ""
    if isinstance(heads.request.source, OnJob):
        if heads.request.source.weights == "averaged":
            prefix = f"{on_job.job.algorithm}-avg+"
        elif on_job.job.algorithm != "ERM":
            prefix = f"{on_job.job.algorithm}+"
    label, head = on_job.row.label, on_job.row.head
    return {label, head, prefix + label, prefix + head}


def _experiment(result: JobResult) -> tuple[str, str]:
    """Give what is equal for the jobs of one row on one dataset, in any trial and draw."""
    anywhere = replace(result.job, test_envs=(), trial_seed=0, hparams_seed=0, seed=None)
    source = result.last.source
    return anywhere.name, f"{source.weights} {source.backbone}" if source else ""


def _with_the_rest_of_their_rows(folders: set[Path], results: Sequence[JobResult]) -> set[Path]:
    """Add the trials and draws that an earlier spec asked for, or old and new would share a row."""
    experiments = set()
    for result in results:
        if result.folder in folders:
            experiments.add((result.folder.parent, _experiment(result)))
    found = set(folders)
    for result in results:
        if (result.folder.parent, _experiment(result)) in experiments:
            found.add(result.folder)
    return found


class _RowsToRedo:
    """Finds what the rows `names` consist of in a sweep."""

    def __init__(
        self, names: Sequence[str], spec: Spec, planned: Plan, contents: SweepContents
    ) -> None:
        self.names = {registry.ALIASES.get(name, name) for name in names}
        self.spec = spec
        self.planned = planned
        self.contents = contents
        self.sweep = contents.sweep

    def check_names(self) -> None:
        """Refuse a name that is no row of the spec."""
        valid = {*self.planned.backbones, *self.spec.algorithms}
        for heads in self.planned.heads:
            for on_job in heads.rows:
                valid |= _names_of_heads(heads, on_job)
        for name in sorted(self.names):
            check_choice("row in --redo:", name, valid)

    def backbones(self) -> set[Path]:
        """Give the folders of the training jobs that go."""
        folders: set[Path] = set()
        for row, stages in self.planned.backbones.items():
            parent = "ERM" if row == CHEATING_ROW else self.spec.parent_of(row)
            if row in self.names or parent in self.names:
                folders.update((self.sweep / stage.markers[0]).parent for stage in stages)
        folders = _with_the_rest_of_their_rows(folders, self.contents.training_jobs)
        for job in all_stale_jobs(self.spec, self.planned, self.contents):
            if job.row in self.names or job.algorithm in self.names:
                folders.add(job.folder)
        for result in self.contents.training_jobs:
            if result.folder in folders and result.shares_folder:
                raise UserError(
                    f"{result.folder} holds several jobs, so --redo cannot set one aside. Move "
                    "that folder away, and launch again."
                )
        return folders

    def named_heads(self) -> set[Path]:
        """Give the folders of the heads that are named themselves, of any revision."""
        folders: set[Path] = set()
        their_heads = set()
        for heads in self.planned.heads:
            for on_job in heads.rows:
                if not self.names.isdisjoint(_names_of_heads(heads, on_job)):
                    folders.update(self.sweep / name for name in on_job.folders)
                    their_heads.add(on_job.row.head)
        if not folders:
            return folders
        folders = _with_the_rest_of_their_rows(folders, self.contents.heads)
        for result in self.contents.heads:
            source = result.last.source
            assert source
            is_named = source.head in self.names or result.job.algorithm in self.names
            if not is_named or source.head not in their_heads:
                continue
            if not self.contents.is_current(str(source.head), source.revision):
                folders.add(result.folder)
        return folders

    def heads_on(self, backbones: set[Path]) -> set[Path]:
        """Give the folders of the heads on these backbones, also those that a live run will fit."""
        folders = {result.folder for result in heads_on(self.contents, backbones)}
        for run in self.contents.ledger.plan().values():
            its_folders = [(self.sweep / marker).parent for marker in run.markers]
            if its_folders and its_folders[0] in backbones:
                folders.update(its_folders[1:])
        return folders

    def caches_of(self, backbones: set[Path]) -> Iterator[Path]:
        """Give these jobs' features and outputs. New code may give others on the same weights."""
        names = set()
        for result in self.contents.training_jobs:
            if result.folder in backbones:
                for weights in _KINDS_OF_WEIGHTS:
                    names.add(name_of_features(result.job, folder_keys_of(weights)))
        yield from features.files_named(self.sweep, names)
        for head in heads_on(self.contents, backbones):
            if head.last.source and head.last.source.sha256:
                yield own_outputs.path_of(self.sweep, head.last.source.sha256, "layer")

    def statements_about(self, gone: Collection[Path]) -> Iterator[Path]:
        """Give the `--keep` statements that no result needs any more. They may have been wrong."""
        for statement in same_code.statements_in(self.sweep):
            if not statement.kept or statement.name not in self.names:
                continue
            remaining = []
            for result in (*self.contents.training_jobs, *self.contents.heads):
                source = result.last.source
                name = source.head if source else result.job.parent
                if name == statement.name and result.folder not in gone:
                    remaining.append(result)
            if not remaining:
                yield same_code.path_of(self.sweep, statement.name, statement.stored)

    def runs_of(self, backbones: set[Path], heads: set[Path]) -> tuple[list[str], list[str]]:
        """Give the runs to stop at once, and those to stop once they have trained."""
        ledger = self.contents.ledger
        planned = {run.name: run for run in self.planned.runs}
        at_once = []
        after_training = []
        for name, stored in ledger.plan().items():
            markers = list(stored.markers)
            if name in planned:
                markers += planned[name].stages[-1].markers
            folders = {(self.sweep / marker).parent for marker in markers}
            if not folders.isdisjoint(backbones):
                at_once.append(name)
            elif name in planned and not folders.isdisjoint(heads):
                first = planned[name].stages[0]
                is_running = self.contents.runs.runs[name].state == "running"
                if is_running and is_training(first) and not ledger.is_finished(first):
                    after_training.append(name)
                else:
                    at_once.append(name)
            elif not folders.isdisjoint(heads) and not stored.last_steps:
                at_once.append(name)  # It fits heads of an earlier revision, and trains nothing.
        return at_once, after_training


def _new_destination() -> str:
    stamp = time.strftime("%Y%m%d-%H%M%S")
    return f"{STATE_FOLDER}/replaced/redo-{stamp}-{uuid.uuid4().hex[:4]}"


def redo_of_heads(heads: Sequence[JobResult]) -> Redo:
    """Plan to set these stored heads aside, and to stop no run."""
    rows = Counter(sorted(head.job.algorithm for head in heads))
    paths = [head.folder.name for head in heads]
    return Redo(list(rows), _new_destination(), paths, [], [], [], dict(rows))


def plan_redo(names: Sequence[str], spec: Spec, planned: Plan, contents: SweepContents) -> Redo:
    """Find what `--redo` of these rows stops and sets aside: theirs, their variants' and heads'."""
    to_redo = _RowsToRedo(names, spec, planned, contents)
    to_redo.check_names()
    backbones = to_redo.backbones()
    heads = to_redo.named_heads() | to_redo.heads_on(backbones)
    at_once, after_training = to_redo.runs_of(backbones, heads)
    states = contents.runs.runs
    if any(states[name].state == "unknown" for name in at_once) and shutil.which("squeue"):
        raise UserError(f"{contents.runs.unreachable} Runs may be alive, so nothing was redone.")

    rows = Counter(
        sorted(contents.row_of(job) for job in contents.training_jobs if job.folder in backbones)
    )
    rows.update(sorted(head.job.algorithm for head in contents.heads if head.folder in heads))
    paths = [*sorted(heads), *to_redo.caches_of(backbones), *sorted(backbones)]
    paths += to_redo.statements_about(backbones | heads)
    asked_for = {run.name for run in planned.runs}
    return Redo(
        names=list(names),
        destination=_new_destination(),
        paths=[os.path.relpath(path, contents.sweep) for path in dict.fromkeys(paths)],
        runs=at_once,
        runs_after_training=after_training,
        runs_to_forget=[name for name in at_once if name not in asked_for],
        rows=dict(rows),
        n_live_runs=sum(states[name].state in ALIVE for name in at_once),
    )
