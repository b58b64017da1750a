"""What a report says, apart from the format that it is written in."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from dare_domainbed.report.render.plot import Panel

LongRow = dict[str, Any]  # A line of CSV, or an object of JSON.


class Best(str):
    """A cell that each format marks in its own way."""


def marked(row: Sequence[str], escape: Callable[[str], str], best: str) -> list[str]:
    return [best % escape(cell) if isinstance(cell, Best) else escape(cell) for cell in row]


@dataclass(frozen=True)
class Table:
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
        groups = self.column_groups or [""] * len(self.headers)
        return [f"{g}: {name}" if g else name for g, name in zip(groups, self.headers, strict=True)]


@dataclass(frozen=True)
class Document:
    """A whole report."""

    title: str
    tables: Sequence[Table]
    rows: Sequence[LongRow]
    """The same numbers in long form, for CSV and JSON."""
    panels: Sequence[Panel]
    warnings: Sequence[str] = ()
    extras: dict[str, object] = field(default_factory=dict)
    """Further keys for JSON."""
    details: Mapping[str, Sequence[Table]] = field(default_factory=dict)
    """Tables that only HTML shows, folded away under these titles."""
    booktabs: bool = False
    """Whether a bare tabular may use that package."""
