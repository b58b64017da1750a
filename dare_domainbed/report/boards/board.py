"""What a leaderboard is made of: selection rules, and ranked rows of cells."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from dare_domainbed.evaluation.predictions import Predictions
from dare_domainbed.experiments.settings import grouped
from dare_domainbed.report.boards.rows import Entry
from dare_domainbed.report.statistics import Estimate
from dare_domainbed.store.records import Part, Record
from dare_domainbed.store.results import JobResult

AVERAGE = "Avg"
RULES = ("train_domain", "leave_one_out", "oracle")
PUBLISHED, USES_TEST_INPUTS = "published", "uses test inputs"  # Why a row is not ranked.

Line = dict[str, Any]  # A record in DomainBed's own layout.
SplitKey = tuple[int, Part]


@dataclass(frozen=True)
class Rule:
    """One of DomainBed's ways to select a model."""

    key: str
    title: str
    select: Callable[[list[Line], int], tuple[Line, int] | None]
    """(one trial's records, test env) -> the chosen record, and the number of draws."""
    validates_on: Callable[[JobResult, Record], list[Part]]
    """The splits of a job's record that it compares."""
    uses_pairs: bool = False
    """Whether it reads jobs that hold out two domains."""


class Scored(NamedTuple):
    """One split, under one record's model."""

    result: JobResult
    record: Record
    part: Part

    @property
    def key(self) -> SplitKey:
        return id(self.record), self.part


# It gives each split's predictions, or why there are none, in the order that suits it.
Predict = Callable[[Iterable[Scored]], Iterator[tuple[SplitKey, Predictions | str]]]


@dataclass(frozen=True)
class Cell:
    """One row's result on one held-out domain, or its average."""

    estimate: Estimate = field(default_factory=Estimate)
    draws: Sequence[int] = ()
    """How many draws each selection was made among."""
    selected: Mapping[int, Scored] = field(default_factory=dict)
    """By trial, the test split under the model that the rule selected."""
    why_empty: str = ""

    def test_sizes(self) -> set[int]:
        """Give the size of each trial's test split, where that is recorded."""
        return {
            record.job.n_test_rows(record.inputs.sizes[env])
            for _, record, (env, _) in self.selected.values()
            if record.inputs.sizes
        }


@dataclass
class Row:
    """One algorithm, in one setting."""

    label: str
    cells: list[Cell]
    unranked: str = ""
    """Why the row stands apart from the ranking, if it does."""
    entries: Sequence[Entry] = ()
    """Its jobs, on each dataset of the board. A published row has none."""

    @cached_property
    def average(self) -> Cell:
        estimate = Estimate.average([cell.estimate for cell in self.cells])
        why_empty = "" if estimate.n_trials else "an average needs a result in every column"
        return Cell(estimate, [n for cell in self.cells for n in cell.draws], why_empty=why_empty)

    def with_average(self) -> list[Cell]:
        return [*self.cells, self.average]


@dataclass
class Board:
    """One dataset under one rule; or the averages, with a column for each dataset."""

    rule: Rule
    dataset: str
    columns: Sequence[str]
    rows: list[Row]

    @property
    def is_averages(self) -> bool:
        return self.dataset == AVERAGE


def apart_from_the_average(name: str, noun: str) -> str:
    return f"{name} ({noun})" if name == AVERAGE else name


def _averages(boards: Sequence[Board]) -> Board:
    datasets, rows = [board.dataset for board in boards], []
    for label, pairs in grouped((r.label, (b.dataset, r)) for b in boards for r in b.rows).items():
        found = dict(pairs)
        cells = [found[name].average if name in found else Cell() for name in datasets]
        entries = [entry for row in found.values() for entry in row.entries]
        rows.append(Row(label, cells, pairs[0][1].unranked, entries))
    return Board(boards[0].rule, AVERAGE, datasets, rows)


def ranked_with_averages(boards: Sequence[Board], lower_is_better: bool) -> list[Board]:
    def rank(row: Row) -> tuple[str, bool, float]:
        mean = row.average.estimate.mean
        return row.unranked, mean is None, (mean or 0) * (1 if lower_is_better else -1)

    every = []
    for of_rule in grouped((board.rule.key, board) for board in boards).values():
        every += [*of_rule, _averages(of_rule)] if len(of_rule) > 1 else of_rule
    for board in every:
        board.rows.sort(key=rank)
    return every
