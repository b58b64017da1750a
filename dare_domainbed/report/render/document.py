"""What a report says, apart from the format that it is written in."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from dare_domainbed.report.render.charts import ChartGroup
from dare_domainbed.report.render.plot import Panel

LongRow = Mapping[str, Any]  # A line of CSV, or an object of JSON. Each report types its own.


class Best(str):
    """A cell that each format marks in its own way."""


def marked(row: Sequence[str], escape: Callable[[str], str], best: str) -> list[str]:
    """Escape a row's cells, and put each that is `Best` in the place of the %s in `best`."""
    cells = []
    for cell in row:
        cells.append(best % escape(cell) if isinstance(cell, Best) else escape(cell))
    return cells


@dataclass(frozen=True)
class ReportTable:
    """Cells as text, with the notes that stand below them."""

    title: str
    headers: Sequence[str]
    rows: Sequence[Sequence[str]]
    notes: Sequence[str] = ()
    breaks: Sequence[int] = ()
    """The rows that start a group set apart from those above."""
    listing: bool = False
    """Whether cells are long text that must wrap, rather than numbers."""
    headings: Mapping[int, str] = field(default_factory=dict)
    """The title of the group that starts at each of these rows."""
    column_groups: Sequence[str] = ()
    """If given, the title above each header, or nothing."""

    def flat_headers(self) -> list[str]:
        """Give each header after its group's title, for formats with one line of headers."""
        headers = list(self.headers)
        for index, group in enumerate(self.column_groups):
            if group:
                headers[index] = f"{group}: {headers[index]}"
        return headers

    def marks_a_best(self) -> bool:
        return any(Best in map(type, row) for row in self.rows)


@dataclass(frozen=True)
class ChartSection:
    """Charts of one kind, with a note that says how to read them."""

    title: str
    note: str
    groups: Mapping[str, Sequence[ChartGroup]]
    """By dataset."""


@dataclass(frozen=True)
class ReportEvidence:
    """What stands behind a leaderboard's numbers."""

    sections: Sequence[ChartSection]
    cost: ReportTable
    protocol: str


@dataclass(frozen=True)
class Document:
    """A whole report."""

    title: str
    tables: Sequence[ReportTable]
    rows: Sequence[LongRow]
    """The same numbers in long form, for CSV and JSON."""
    panels: Sequence[Panel]
    warnings: Sequence[str] = ()
    extras: dict[str, object] = field(default_factory=dict)
    """Further keys for JSON."""
    details: Mapping[str, Sequence[ReportTable]] = field(default_factory=dict)
    """Tables that only HTML shows, folded away under these titles."""
    booktabs: bool = False
    """Whether a bare tabular may use that package."""
    evidence: ReportEvidence | None = None
    """Only HTML shows it."""
