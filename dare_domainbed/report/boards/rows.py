"""Sorting jobs into the rows of a leaderboard, and keeping the rows that the user asks for."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from dare_domainbed.errors import UserError, unknown_name
from dare_domainbed.experiments.backbones import LAST, SELECTED, record_at
from dare_domainbed.experiments.grouping import settings_of
from dare_domainbed.experiments.settings import (
    BACKBONE,
    Settings,
    algorithm_name,
    differing,
    distinguishing_keys,
    full_label,
)
from dare_domainbed.garbage import uncollected
from dare_domainbed.report.boards.labels import short_label, short_labels
from dare_domainbed.store.head_folders import Failure
from dare_domainbed.store.records import Record
from dare_domainbed.store.results import JobResult
from dare_domainbed.store.sweeps import Sweeps

Slot = tuple[int, int, frozenset[int]]  # A job's trial, draw and test envs.


def _step_suffix(step: str | None) -> str:
    return f" ({step} step)" if step else ""


def split_step(label: str) -> tuple[str, str | None]:
    """Split a label such as `ERM (last step)` into its backbone's label and its step, if any."""
    for step in (LAST, SELECTED):
        if label.endswith(_step_suffix(step)):
            return label.removesuffix(_step_suffix(step)), step
    return label, None


@dataclass
class Entry:
    """The jobs of one row in one table."""

    table: str
    """The dataset's name, with its domains if its runs recorded different ones."""
    dataset: str
    algorithm: str
    label: str
    settings: Settings
    distinguishing: set[str]
    """The settings in which its algorithm's rows differ."""
    results: dict[Slot, JobResult] = field(default_factory=dict)
    unfinished: list[JobResult] = field(default_factory=list)
    failed: list[Failure] = field(default_factory=list)
    uses_test_inputs: bool = False
    """Whether any job of the row does, on any dataset."""
    step: str | None = None
    """If it is "last" or "selected", the rules see only that step of each job."""

    @property
    def long_label(self) -> str:
        label = full_label(self.algorithm, self.settings, self.distinguishing)
        return label + _step_suffix(self.step)

    @property
    def freezes_by_design(self) -> bool:
        """Whether batch norm was frozen as a part of LP-FT, or of a subclass of it."""
        hparams = self.all_results()[0].last.hparams or {}
        is_lp_ft = self.algorithm.partition("+")[0] == "LP-FT" or "probe_l2" in hparams
        return is_lp_ft and self.settings["freeze_bn"] == "true"

    def is_called(self, name: str) -> bool:
        return algorithm_name(name) in (self.label, self.long_label)

    def at_step(self, step: str) -> "Entry":
        """Give the row of the same jobs at their "last" or their "selected" step."""
        return replace(self, label=self.label + _step_suffix(step), step=step)

    def candidates(self, result: JobResult) -> list[Record]:
        """Give the records of one of its jobs that a rule may choose among."""
        if self.step:
            return [record_at(result, self.step)]
        return result.records

    def label_beside_backbone(self, others: Iterable["Entry"]) -> str:
        """Leave the backbone out, but still tell it from `others` that show the same one."""
        named = self.distinguishing.intersection(re.findall(r"(\w+)=", self.label))
        if named.isdisjoint(BACKBONE):
            return self.label
        needed = differing(other.settings for other in others) & self.distinguishing
        label = short_label(self.algorithm, self.settings, (named - BACKBONE) | needed)
        return label + _step_suffix(self.step)

    @cached_property
    def searched(self) -> set[str]:
        """The hparams that differ between its draws."""
        drawn = [result.last.hparams or {} for result in self.results.values()]
        keys = set()
        for hparams in drawn:
            for key, value in hparams.items():
                if value != drawn[0].get(key):
                    keys.add(key)
        return keys

    def all_results(self) -> list[JobResult]:
        return [*self.results.values(), *self.unfinished]


@uncollected()
def entries_of(
    sweeps: Sweeps, data_folders: Mapping[int, str], tables: Mapping[int, str]
) -> list[Entry]:
    """Sort the jobs into rows. The two mappings name each job's data and table, by its `id`."""
    # Of two jobs in one slot the first counts, so finished jobs go first.
    results = sorted([*sweeps.results, *sweeps.unfinished], key=lambda result: not result.finished)
    all_settings = settings_of(results, data_folders)
    distinguishing = distinguishing_keys([result.job for result in results], all_settings)
    labels = short_labels(results, all_settings, distinguishing, sweeps.roots)

    left_out = set(map(id, sweeps.unfinished))
    labels_with_test_inputs = set()
    entries: dict[tuple[str, str], Entry] = {}
    repeats: list[Path] = []
    for result, settings, label in zip(results, all_settings, labels, strict=True):
        job = result.job
        table = tables[id(result)]
        if (table, label) not in entries:
            name = algorithm_name(job.algorithm)
            keys = distinguishing[name]
            entries[table, label] = Entry(table, job.dataset, name, label, settings, keys)
        entry = entries[table, label]
        if result.last.uses_test_inputs or job.task == "domain_adaptation":
            labels_with_test_inputs.add(label)
        if id(result) in left_out:
            entry.unfinished.append(result)
        elif job.slot in entry.results:
            repeats.append(result.folder)
        else:
            entry.results[job.slot] = result

    for entry in entries.values():
        entry.uses_test_inputs = entry.label in labels_with_test_inputs
        for failure in sweeps.failed:
            if failure.dataset == entry.dataset and failure.algorithm == entry.algorithm:
                entry.failed.append(failure)
    if repeats:
        remark = "run(s) skipped that repeat another's trial, draw, test envs and settings"
        sweeps.remarks[remark] = repeats
    return [entries[key] for key in sorted(entries)]


def _require_present(noun: str, wanted: Collection[str], present: set[str]) -> None:
    unknown = set(wanted) - present
    if unknown:
        raise unknown_name(f"{noun} in these runs:", min(unknown), present)


def only_datasets(entries: list[Entry], wanted: Collection[str]) -> list[Entry]:
    """Keep the rows of some datasets. Their labels stay as they are."""
    _require_present("dataset", wanted, {entry.dataset for entry in entries})
    return [entry for entry in entries if entry.dataset in wanted]


def only_algorithms(
    entries: list[Entry], asked: Collection[str], baseline: str | None, published: set[str]
) -> list[Entry]:
    """Keep the rows of some algorithms, and those of the baseline's.

    One that is among the `published` may be asked for although it was not run.
    """
    present = {entry.algorithm for entry in entries}
    wanted = set(map(algorithm_name, asked)) - (published - present)
    if not wanted:
        raise UserError(
            f"There are no runs of {', '.join(asked)} to set the published rows beside. Add "
            f"one of these to --algorithms: {', '.join(sorted(present))}."
        )
    _require_present("algorithm", wanted, present)
    if baseline:
        label, _ = split_step(baseline)
        wanted.update(entry.algorithm for entry in entries if entry.is_called(label))
    return [entry for entry in entries if entry.algorithm in wanted]
