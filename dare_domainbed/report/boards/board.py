"""What a leaderboard is made of: rules, measures, and ranked rows of cells."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from dare_domainbed.report.boards.rows import Entry
from dare_domainbed.report.statistics import Estimate
from dare_domainbed.store.records import Part, Record
from dare_domainbed.store.results import JobResult

AVERAGE = "Avg"
RULES = ("train_domain", "leave_one_out", "oracle")


Line = dict[str, Any]  # A record in DomainBed's own layout.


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


@dataclass(frozen=True)
class Measure:
    """What cells show, or what rules validate on."""

    name: str = "accuracy"
    title: str = "Accuracy (%)"
    lower_is_better: bool = False
    decimals: int = 1
    compute: Callable[[Sequence[Scored]], Sequence[float | str]] | None = None
    """Gives each split's value, or why it has none. Accuracy needs none: records hold it."""


ACCURACY = Measure()


@dataclass(frozen=True)
class Choice:
    """What a rule selected in one trial."""

    result: JobResult
    record: Record
    n_draws: int

    @property
    def of_the_head(self) -> str:
        """What the head chose for itself, if it tunes itself."""
        return self.record.fit.choice

    def tested_on(self, env: int) -> Scored:
        return Scored(self.result, self.record, (env, "in"))


@dataclass(frozen=True)
class Cell:
    """One row on one held-out domain, with the choice behind each trial."""

    estimate: Estimate
    choices: Mapping[int, Choice] = field(default_factory=dict)
    why_empty: str = ""

    def test_rows(self, env: int) -> set[int]:
        """Give the size of the split that each trial was scored on, where that is known."""
        known = (one.record for one in self.choices.values() if one.record.inputs.sizes)
        return {record.job.n_test_rows(record.inputs.sizes[env]) for record in known}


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
    entries: Sequence[Entry] = ()
    """Its jobs, on each dataset of the board. A published row has none."""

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


def apart_from_the_average(name: str, kind: str) -> str:
    return f"{name} ({kind})" if name == AVERAGE else name


def average_board(boards: Sequence[Board]) -> Board:
    by_label = [{row.label: row for row in board.rows} for board in boards]
    rows = []
    for label, model in {label: row for found in by_label for label, row in found.items()}.items():
        cells, draws, entries = [], [], []
        for found in by_label:
            if label not in found:
                cells.append(Cell(Estimate(), why_empty="it has no runs on that dataset"))
                continue
            average = found[label].average
            why = "domains are missing; see that dataset's table" if average.mean is None else ""
            cells.append(Cell(average, why_empty=why))
            draws += list(found[label].draws)
            entries += list(found[label].entries)
        average = Estimate.average([cell.estimate for cell in cells])
        rows.append(Row(label, model.algorithm, cells, average, model.unranked, draws, (), entries))
    return Board(boards[0].rule, AVERAGE, [board.dataset for board in boards], rows, True)
