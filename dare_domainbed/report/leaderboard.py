"""Runs and selection rules -> ranked rows of cells."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from dare_domainbed.report import variants
from dare_domainbed.report.labels import short_labels
from dare_domainbed.report.statistics import Estimate
from dare_domainbed.report.unlike import settings_of
from dare_domainbed.store.failures import Failure
from dare_domainbed.store.records import Record
from dare_domainbed.store.results import JobResult
from dare_domainbed.store.sweeps import Sweeps

AVERAGE = "Avg"
RULES = ("train_domain", "leave_one_out", "oracle")


@dataclass(frozen=True)
class Rule:
    """One of DomainBed's ways to select a model."""

    key: str
    title: str
    select: Callable[[list[Record], int], tuple[Record, int] | None]
    """(one trial's records, test env) -> the chosen record, and the number of draws."""


class EmptyCell(Exception):
    """A cell can have no number. The message says why."""


class Scoring:
    """Where the numbers come from: here, the accuracies in the records."""

    def candidates(self, result: JobResult, rule: Rule, env: int) -> Sequence[Record]:
        """Give the records that `rule` chooses among, with the values that it validates on."""
        return result.records

    def value(self, result: JobResult, record: Record, env: int) -> float:
        return 100 * record.accuracy(env, "in")


@dataclass(frozen=True)
class Choice:
    """What a rule selected in one trial."""

    result: JobResult
    step: int
    n_draws: int

    @property
    def record(self) -> Record:
        return next(record for record in self.result.records if record.step == self.step)


@dataclass(frozen=True)
class Cell:
    """One row on one held-out domain, with the choice behind each trial."""

    estimate: Estimate
    choices: Mapping[int, Choice] = field(default_factory=dict)
    why_empty: str = ""


@dataclass
class Row:
    """One algorithm, in one setting."""

    label: str
    algorithm: str
    cells: list[Cell]
    average: Estimate
    unranked: str = ""
    """Why the row stands apart from the ranking, if it does."""
    draws: Sequence[int] = ()
    fixed: Sequence[str] = ()
    entry: "Entry | None" = None
    """Its jobs, unless it is an average or was published."""

    def estimates(self) -> list[Estimate]:
        return [*(cell.estimate for cell in self.cells), self.average]


@dataclass
class Board:
    """One dataset under one rule; or the averages, with a column for each dataset."""

    rule: Rule
    dataset: str
    columns: Sequence[str]
    rows: list[Row]
    is_averages: bool = False

    def rank(self, lower_is_better: bool = False) -> None:
        sign = 1 if lower_is_better else -1
        self.rows.sort(
            key=lambda r: (r.unranked, r.average.mean is None, sign * (r.average.mean or 0))
        )


@dataclass
class Entry:
    """The jobs of one row on one dataset."""

    algorithm: str
    settings: variants.Settings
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
        return variants.label(self.algorithm, self.settings, self.shown)

    @cached_property
    def searched(self) -> set[str]:
        """The hparams that differ between its draws."""
        drawn = [result.last.hparams or {} for result in self.results.values()]
        return {key for one in drawn for key in one if one[key] != drawn[0].get(key)}

    def all_results(self) -> list[JobResult]:
        return [*self.results.values(), *self.unfinished]


def entries_by_dataset(sweeps: Sweeps, data_folders: Mapping[int, str]) -> dict[str, list[Entry]]:
    every = sorted([*sweeps.results, *sweeps.unfinished], key=lambda result: not result.finished)
    settings = settings_of(every, data_folders)
    telling = variants.telling_keys([result.job for result in every], settings)
    left_out = set(map(id, sweeps.unfinished))
    entries: dict[str, dict[str, Entry]] = defaultdict(dict)
    repeats: list[Path] = []
    adapting = set()
    labels = short_labels(every, settings, telling, sweeps.roots)
    for result, one, label in zip(every, settings, labels, strict=True):
        name = variants.algorithm_name(result.job.algorithm)
        entry = entries[result.job.dataset].setdefault(
            label, Entry(name, one, telling[name], label)
        )
        if result.last.uses_test_inputs or result.job.task == "domain_adaptation":
            adapting.add(entry.label)
        if id(result) in left_out:
            entry.unfinished.append(result)
        elif entry.results.setdefault(result.job.slot, result) is not result:
            repeats.append(result.folder)
    for dataset, rows in entries.items():
        for label, entry in rows.items():
            entry.uses_test_inputs = label in adapting
            row = dataset, entry.algorithm
            entry.failed = [one for one in sweeps.failed if (one.dataset, one.algorithm) == row]
    if repeats:
        remark = "run(s) skipped that repeat another's trial, draw, test envs and settings"
        sweeps.remarks[remark] = repeats
    return {name: [rows[label] for label in sorted(rows)] for name, rows in sorted(entries.items())}


def _why_empty(entry: Entry, env: int, rule: Rule) -> str:
    if failure := next((one for one in entry.failed if env in one.test_envs), None):
        return f"its head could not be fitted ({failure.reason})"
    if any(env in result.job.test_envs for result in entry.unfinished):
        return "runs are unfinished; finish them, or pass --include_unfinished"
    if not any(test_envs == {env} for _, _, test_envs in entry.results):
        return "no run holds out that domain alone; launch one with it as the only test env"
    if rule.key == "oracle":
        return "the records lack the accuracy on that domain's out split, which the oracle needs"
    return (
        "leave-one-out needs the two-env runs of the same draw and step; sweep without "
        "--single_test_envs, or list leave_one_out in the spec"
    )


def _cell(entry: Entry, env: int, rule: Rule, scoring: Scoring) -> Cell:
    by_trial: dict[int, list[Record]] = defaultdict(list)
    values, choices = {}, {}
    try:
        for (trial, _, test_envs), result in entry.results.items():
            if env in test_envs:
                by_trial[trial] += scoring.candidates(result, rule, env)
        for trial, records in sorted(by_trial.items()):
            if selected := rule.select(records, env):
                choice = choices[trial] = Choice(
                    entry.results[selected[0].job.slot], selected[0].step, selected[1]
                )
                values[trial] = scoring.value(choice.result, choice.record, env)
    except EmptyCell as reason:  # A mean over the other trials would pass for the cell's.
        return Cell(Estimate(), why_empty=str(reason))
    return Cell(Estimate.of(values), choices, "" if choices else _why_empty(entry, env, rule))


def apart_from_the_average(name: str, kind: str) -> str:
    return f"{name} ({kind})" if name == AVERAGE else name


def dataset_board(
    rule: Rule, dataset: str, envs: Sequence[str], entries: list[Entry], scoring: Scoring
) -> Board:
    rows = []
    for entry in entries:
        cells = [_cell(entry, env, rule, scoring) for env in range(len(envs))]
        average = Estimate.average([cell.estimate for cell in cells])
        unranked = "uses test inputs" if entry.uses_test_inputs else ""
        draws = [choice.n_draws for cell in cells for choice in cell.choices.values()]
        fixed = variants.fixed_for(entry.settings, entry.shown)
        rows.append(
            Row(entry.label, entry.algorithm, cells, average, unranked, draws, fixed, entry)
        )
    return Board(rule, apart_from_the_average(dataset, "dataset"), envs, rows)


def average_board(boards: Sequence[Board]) -> Board:
    by_label = [{row.label: row for row in board.rows} for board in boards]
    rows = []
    for label, model in {label: row for found in by_label for label, row in found.items()}.items():
        cells, draws = [], []
        for found in by_label:
            if label not in found:
                cells.append(Cell(Estimate(), why_empty="it has no runs on that dataset"))
                continue
            average = found[label].average
            why = "domains are missing; see that dataset's table" if average.mean is None else ""
            cells.append(Cell(average, why_empty=why))
            draws += list(found[label].draws)
        average = Estimate.average([cell.estimate for cell in cells])
        rows.append(Row(label, model.algorithm, cells, average, model.unranked, draws))
    return Board(boards[0].rule, AVERAGE, [board.dataset for board in boards], rows, True)
