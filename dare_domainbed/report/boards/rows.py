"""Sorting jobs into the rows of a leaderboard, and keeping the rows that the user asks for."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from dare_domainbed.errors import UserError, unknown_name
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
from dare_domainbed.store.results import JobResult
from dare_domainbed.store.sweeps import Sweeps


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
    results: dict[tuple[int, int, frozenset[int]], JobResult] = field(default_factory=dict)
    """By the jobs' slots."""
    unfinished: list[JobResult] = field(default_factory=list)
    failed: list[Failure] = field(default_factory=list)
    uses_test_inputs: bool = False
    """Whether any job of the row does, on any dataset."""

    @property
    def long_label(self) -> str:
        return full_label(self.algorithm, self.settings, self.distinguishing)

    def label_beside_backbone(self, others: Iterable["Entry"]) -> str:
        """Leave the backbone out, but still tell it from `others` that show the same one."""
        named = self.distinguishing.intersection(re.findall(r"(\w+)=", self.label))
        if named.isdisjoint(BACKBONE):
            return self.label
        needed = differing(other.settings for other in others) & self.distinguishing
        return short_label(self.algorithm, self.settings, (named - BACKBONE) | needed)

    @cached_property
    def searched(self) -> set[str]:
        """The hparams that differ between its draws."""
        drawn = [result.last.hparams or {} for result in self.results.values()]
        return {key for one in drawn for key in one if one[key] != drawn[0].get(key)}

    def all_results(self) -> list[JobResult]:
        return [*self.results.values(), *self.unfinished]


@uncollected()
def entries_of(
    sweeps: Sweeps, data_folders: Mapping[int, str], tables: Mapping[int, str]
) -> list[Entry]:
    every = sorted([*sweeps.results, *sweeps.unfinished], key=lambda result: not result.finished)
    settings = settings_of(every, data_folders)
    distinguishing = distinguishing_keys([result.job for result in every], settings)
    labels = short_labels(every, settings, distinguishing, sweeps.roots)
    left_out, adapting = set(map(id, sweeps.unfinished)), set()
    entries: dict[tuple[str, str], Entry] = {}
    repeats: list[Path] = []
    for result, own, label in zip(every, settings, labels, strict=True):
        job, table, name = result.job, tables[id(result)], algorithm_name(result.job.algorithm)
        if (table, label) not in entries:
            entries[table, label] = Entry(
                table, job.dataset, name, label, own, distinguishing[name]
            )
        if result.last.uses_test_inputs or job.task == "domain_adaptation":
            adapting.add(label)
        if id(result) in left_out:
            entries[table, label].unfinished.append(result)
        elif entries[table, label].results.setdefault(job.slot, result) is not result:
            repeats.append(result.folder)
    for entry in entries.values():
        entry.uses_test_inputs, row = entry.label in adapting, (entry.dataset, entry.algorithm)
        entry.failed = [one for one in sweeps.failed if (one.dataset, one.algorithm) == row]
    if repeats:
        remark = "run(s) skipped that repeat another's trial, draw, test envs and settings"
        sweeps.remarks[remark] = repeats
    return [entries[key] for key in sorted(entries)]


def only(entries: list[Entry], attribute: str, wanted: Collection[str]) -> list[Entry]:
    """Keep the rows of some datasets or algorithms. Their labels stay as they are."""
    present = {getattr(entry, attribute) for entry in entries}
    if unknown := set(wanted) - present:
        raise unknown_name(f"{attribute} in these runs:", min(unknown), present)
    return [entry for entry in entries if getattr(entry, attribute) in wanted]


def only_algorithms(
    entries: list[Entry], asked: Collection[str], baseline: str | None, published: set[str]
) -> list[Entry]:
    """The baseline stays too. A published algorithm may be asked for although it was not run."""
    present = {entry.algorithm for entry in entries}
    if not (wanted := set(map(algorithm_name, asked)) - (published - present)):
        raise UserError(
            f"There are no runs of {', '.join(asked)} to set the published rows beside. Add "
            f"one of these to --algorithms: {', '.join(sorted(present))}."
        )
    base = algorithm_name(baseline or "")
    wanted |= {entry.algorithm for entry in entries if base in (entry.label, entry.long_label)}
    return only(entries, "algorithm", wanted)
