"""Sorting jobs into the rows of a leaderboard."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from dare_domainbed.experiments.grouping import settings_of
from dare_domainbed.experiments.settings import (
    Settings,
    algorithm_name,
    distinguishing_keys,
    full_label,
)
from dare_domainbed.report.boards.labels import short_labels
from dare_domainbed.store.failures import Failure
from dare_domainbed.store.results import JobResult
from dare_domainbed.store.sweeps import Sweeps


@dataclass
class Entry:
    """The jobs of one row on one dataset."""

    dataset: str
    algorithm: str
    settings: Settings
    shown: Collection[str]
    """The settings in which its algorithm's rows differ."""
    label: str
    results: dict[tuple[int, int, frozenset[int]], JobResult] = field(default_factory=dict)
    """By the jobs' slots."""
    unfinished: list[JobResult] = field(default_factory=list)
    failed: list[Failure] = field(default_factory=list)
    uses_test_inputs: bool = False
    """Whether any job of the row does, on any dataset."""

    @property
    def long_label(self) -> str:
        """It spells out every setting in which the algorithm's rows differ."""
        return full_label(self.algorithm, self.settings, self.shown)

    @cached_property
    def searched(self) -> set[str]:
        """The hparams that differ between its draws."""
        drawn = [result.last.hparams or {} for result in self.results.values()]
        return {key for one in drawn for key in one if one[key] != drawn[0].get(key)}

    @cached_property
    def inner_fits(self) -> set[int]:
        """The numbers of candidates that its heads chose among inside one draw."""
        lasts = (result.last for result in self.results.values())
        return {last.fit.candidates for last in lasts} - {0}

    def all_results(self) -> list[JobResult]:
        return [*self.results.values(), *self.unfinished]


def entries_by_dataset(
    sweeps: Sweeps, data_folders: Mapping[int, str], tables: Mapping[int, str]
) -> dict[str, list[Entry]]:
    every = sorted([*sweeps.results, *sweeps.unfinished], key=lambda result: not result.finished)
    settings = settings_of(every, data_folders)
    distinguishing = distinguishing_keys([result.job for result in every], settings)
    left_out = set(map(id, sweeps.unfinished))
    entries: dict[str, dict[str, Entry]] = defaultdict(dict)
    repeats: list[Path] = []
    adapting = set()
    labels = short_labels(every, settings, distinguishing, sweeps.roots)
    for result, one, label in zip(every, settings, labels, strict=True):
        name = algorithm_name(result.job.algorithm)
        if not (entry := entries[dataset := tables[id(result)]].get(label)):
            entry = entries[dataset][label] = Entry(dataset, name, one, distinguishing[name], label)
        if result.last.uses_test_inputs or result.job.task == "domain_adaptation":
            adapting.add(entry.label)
        if id(result) in left_out:
            entry.unfinished.append(result)
        elif entry.results.setdefault(result.job.slot, result) is not result:
            repeats.append(result.folder)
    for rows in entries.values():
        for label, entry in rows.items():
            entry.uses_test_inputs = label in adapting
            row = entry.all_results()[0].job.dataset, entry.algorithm
            entry.failed = [one for one in sweeps.failed if (one.dataset, one.algorithm) == row]
    if repeats:
        remark = "run(s) skipped that repeat another's trial, draw, test envs and settings"
        sweeps.remarks[remark] = repeats
    return {name: [rows[label] for label in sorted(rows)] for name, rows in sorted(entries.items())}
