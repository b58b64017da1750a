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

StockRecord = dict[str, Any]  # A record in DomainBed's own layout.
SplitKey = tuple[int, Part]


@dataclass(frozen=True)
class Rule:
    """One of DomainBed's ways to select a model."""

    key: str
    title: str
    select: Callable[[list[StockRecord], int], tuple[StockRecord, int] | None]
    """(one trial's records, test env) -> the chosen record, and the number of draws."""
    validates_on: Callable[[Record, bool], list[Part]]
    """(a record, whether no later one of its job competes) -> the splits that it compares."""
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

    @property
    def percent_correct(self) -> float:
        return 100 * self.record.accuracy(*self.part)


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
    backbone_scores: dict[int, float] = field(default_factory=dict)
    """By trial, the own score of the network under the selected head, where that is known."""

    def test_sizes(self) -> set[int]:
        """Give the size of each trial's test split, where that is recorded."""
        sizes = set()
        for _, record, (env, _) in self.selected.values():
            if record.inputs.sizes:
                sizes.add(record.job.n_test_rows(record.inputs.sizes[env]))
        return sizes


@dataclass
class Row:
    """One algorithm, in one setting."""

    label: str
    cells: list[Cell]
    unranked: str = ""
    """Why the row stands apart from the ranking, if it does."""
    entries: Sequence[Entry] = ()
    """Its jobs, on each dataset of the board. A published row has none."""
    is_redundant: bool = False
    """Whether it is a backbone's row at the heads' step that adds nothing to this board."""

    @cached_property
    def average(self) -> Cell:
        estimate = Estimate.average([cell.estimate for cell in self.cells])
        draws: list[int] = []
        for cell in self.cells:
            draws += cell.draws
        why_empty = "" if estimate.n_trials else "an average needs a result in every column"
        return Cell(estimate, draws, why_empty=why_empty)

    def with_average(self) -> list[Cell]:
        return [*self.cells, self.average]


@dataclass
class Board:
    """One dataset under one rule; or the averages, with a column for each dataset."""

    rule: Rule
    dataset: str
    columns: Sequence[str]
    rows: list[Row]
    redundant_rows: list[Row] = field(default_factory=list)
    """These are not shown, but each can still be the baseline."""

    @property
    def is_averages(self) -> bool:
        return self.dataset == AVERAGE

    def cells(self) -> Iterator[Cell]:
        """Give the cells of every row, without their averages."""
        for row in self.rows:
            yield from row.cells


def apart_from_the_average(name: str, noun: str) -> str:
    """Give the name to show for a dataset or a domain, which a user may have called Avg."""
    return f"{name} ({noun})" if name == AVERAGE else name


def _board_of_averages(boards: Sequence[Board]) -> Board:
    """Give a board with each row's average on each dataset."""
    datasets = [board.dataset for board in boards]
    by_label: dict[str, dict[str, Row]] = {}
    for board in boards:
        for row in board.rows:
            by_label.setdefault(row.label, {})[board.dataset] = row

    rows = []
    for label, by_dataset in by_label.items():
        cells = []
        for dataset in datasets:
            cells.append(by_dataset[dataset].average if dataset in by_dataset else Cell())
        parts = list(by_dataset.values())
        entries = [part.entries[0] for part in parts if part.entries]
        is_redundant = all(part.is_redundant for part in parts)
        rows.append(Row(label, cells, parts[0].unranked, entries, is_redundant))
    return Board(boards[0].rule, AVERAGE, datasets, rows)


def ranked_with_averages(boards: Sequence[Board], lower_is_better: bool) -> list[Board]:
    """Add each rule's averages over the datasets, sort the rows, and put redundant ones away."""

    def rank(row: Row) -> tuple[str, bool, float]:
        mean = row.average.estimate.mean
        if mean is None:
            return row.unranked, True, 0
        return row.unranked, False, mean if lower_is_better else -mean

    all_boards = []
    for of_rule in grouped((board.rule.key, board) for board in boards).values():
        all_boards += of_rule
        if len(of_rule) > 1:
            all_boards.append(_board_of_averages(of_rule))
    for board in all_boards:
        board.redundant_rows = [row for row in board.rows if row.is_redundant]
        board.rows = sorted((row for row in board.rows if not row.is_redundant), key=rank)
    return all_boards
