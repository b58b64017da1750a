"""Rows that a fitted model is to label. Their columns are matched to its own by name."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from dare_domainbed.data.columns import among
from dare_domainbed.data.doubts import Doubt, refuse_unless_allowed
from dare_domainbed.data.feature_files import is_table, read_unlabelled
from dare_domainbed.data.features import LARGEST_VALUE
from dare_domainbed.data.tabular.cells import NameFinder, identity, missing_marks
from dare_domainbed.data.tabular.csv_layout import column_key
from dare_domainbed.data.tabular.encoding import Encoding
from dare_domainbed.data.tabular.reading import read_table
from dare_domainbed.data.tabular.table import Table, TextColumn
from dare_domainbed.errors import UserError
from dare_domainbed.model.column_summaries import Summaries
from dare_domainbed.model.new_site import doubts_of_new_rows, new_missing_codes
from dare_domainbed.notices import abridged, warn

# One of several new domains is checked by itself if it has this many rows.
_ROWS_OF_A_SITE = 30


@dataclass(frozen=True)
class NewRows:
    """Rows as a head takes them, with the other columns that came with them, as text."""

    X: np.ndarray
    others: dict[str, np.ndarray]
    table: Table | None
    """Where they came from, unless that was an array."""


def other_columns(table: Table, used: Sequence[str]) -> dict[str, int]:
    """Give the places of a table's other columns by name, less those with no name and no cells."""
    used_places = set(map(table.place, used))
    others: dict[str, int] = {}
    for place, name in enumerate(table.names):
        if place in used_places or not (name or any(table.typed(place))):
            continue
        if column_key(name) == "domain":
            name = "domain"
        others[name if name and name not in others else f"Unnamed: {place}"] = place
    return others


def domain_cells(others: dict[str, np.ndarray], name: str, n_rows: int) -> np.ndarray:
    """Give each row's domain by the column `name`, or "" for all if there is no such column."""
    for other, cells in others.items():
        if column_key(other) == column_key(name):
            column = TextColumn.of(cells)
            return column.renamed(list(map(identity, column.values))).cells()
    return np.full(n_rows, "", object)


def _doubt_of_words(table: Table, place: int) -> Doubt:
    """Name the words in a column of numbers. A few may be allowed, but most mean a wrong column."""
    column = table.text(place)
    counts = column.counts()
    n_words = counts[column.words].sum()
    problem = table.first_word(place)
    if n_words > 1:
        problem += f", nor are {n_words - 1:,} more of its cells"
    if n_words > counts[~np.isnan(column.numbers)].sum():
        return Doubt(f"{problem}. Give the numbers that this column had in training.")
    return Doubt(
        f"{problem}. Correct that, or allow it, and such cells count as empty.", "not-a-number"
    )


@dataclass(frozen=True)
class RowReader:
    """Turns new rows into a model's features, and refuses those that it could not be trusted on."""

    encoding: Encoding
    summaries: Summaries
    domain_column: str
    allowed: Collection[str] = ()

    def read(self, data: Path | pd.DataFrame, as_typed: bool = False) -> NewRows:
        """Read a table or an array. With `as_typed`, a table keeps the text of its numbers too."""
        if isinstance(data, Path) and not is_table(data):
            return self._read_array(data)
        numbers = set() if as_typed else set(map(column_key, self.encoding.numbers))
        table = read_table(data, dict.fromkeys(self.encoding.columns, ""), numbers.__contains__)
        if not len(table):
            raise UserError(f"{table.source} has no rows below its header.")
        if table.first_gap:  # It may be a row or a gap, which changes the later rows' numbers.
            raise UserError(
                f"{table.source}, line {table.first_gap}: all its cells are empty. Remove it, or "
                "write NA in one."
            )
        others = {}
        for name, place in other_columns(table, self.encoding.columns).items():
            others[name] = table.typed(place)
        domain = domain_cells(others, self.domain_column, len(table))
        return NewRows(self.features_of(table, domain), others, table)

    def _read_array(self, path: Path) -> NewRows:
        """Read an array, whose columns are matched by their places."""
        X, others = read_unlabelled(path)
        width = self.encoding.n_unnamed
        if not width:
            raise UserError(
                f"{path} does not name its columns, and this model matches them by name. Save a "
                f"CSV file with the header {abridged(self.encoding.columns, 8)}."
            )
        if X.shape[1] != width:
            raise UserError(
                f"{path} has {X.shape[1]:,} columns, but the model's data had {width:,}."
            )
        is_used = among(list(map(str, range(width))), self.encoding.numbers)
        for place in np.flatnonzero(~is_used):
            others[str(place)] = X[:, place].astype(str)
        numbers = np.array(X if is_used.all() else X[:, is_used], np.result_type(X, np.float32))
        domain = domain_cells(others, "domain", len(X))
        return NewRows(self._checked(path, numbers, [], domain, []), others, None)

    def features_of(self, table: Table, domain: np.ndarray | None) -> np.ndarray:
        """Give the features of a table that has the model's columns.

        `domain` has each row's domain. Without it the rows are chosen ones, which need not be like
        the training rows as a whole.
        """
        places = list(map(table.place, self.encoding.numbers))
        X = table.numbers(places)
        # A model needs all its columns, so no flag can leave one out.
        faults = [replace(doubt, column=None) for doubt in table.doubts_of_decimals(places)]
        for place in places:
            if table.has_words(place):
                faults.append(_doubt_of_words(table, place))
        texts = []
        for name, known in zip(self.encoding.texts, self.encoding.categories, strict=True):
            texts.append(self._as_known(name, table.text(table.place(name)), known))
        return self._checked(table.source, X, texts, domain, faults)

    def _as_known(self, name: str, column: TextColumn, known: Sequence[str]) -> np.ndarray:
        """Give a column's cells, spelled as the training rows spelled their categories."""
        finder = NameFinder(known)
        # A model that was fitted before columns were summarized has NA as a category of its own.
        marks = missing_marks([*known, *column.values]) if name in self.summaries else set()
        names = []
        for value in column.values:
            place = finder.find(value)
            if place is not None:
                names.append(known[place])
            else:
                names.append("" if value in marks else value)
        return column.renamed(names).cells()

    def _blank_missing_codes(self, X: np.ndarray) -> list[Doubt]:
        """Empty the cells with a code for a missing value, and give a doubt for each new one."""
        doubts = []
        for name, column in zip(self.encoding.numbers, X.T, strict=True):
            summary = self.summaries.get(name)
            if summary is None or "extreme-value" in self.allowed:
                continue
            if summary.missing_codes:
                known_codes = np.array(summary.missing_codes, np.float32)
                column[np.isin(column.astype(np.float32), known_codes)] = np.nan
            if summary.numbers is None:
                continue
            for code in new_missing_codes(column, summary.numbers):
                text = (
                    f"the column {name} has {code:.7g} in {(column == code).sum():,} row(s), but "
                    f"in training it ran from about {summary.numbers.low:.4g} to "
                    f"{summary.numbers.high:.4g}. If that stands for a missing value, empty those "
                    "cells, or allow it, and they will count as empty."
                )
                doubts.append(Doubt(text, "missing-code"))
                column[column == code] = np.nan
        return doubts

    def _blank_huge_values(self, X: np.ndarray) -> list[Doubt]:
        """Empty the cells that no head could take, and give a fault for each column of them."""
        is_huge = abs(X) >= np.float64(LARGEST_VALUE)
        faults = []
        for place in np.flatnonzero(is_huge.any(0)):
            text = (
                f"row {is_huge[:, place].argmax()} has infinity or a huge value in the column "
                f"{self.encoding.numbers[place]}. Correct it."
            )
            faults.append(Doubt(text))
        X[is_huge] = np.nan
        return faults

    def _doubts_of_sites(
        self, X: np.ndarray, texts: list[np.ndarray], domain: np.ndarray
    ) -> list[Doubt]:
        """Check all rows together, and then each large domain, which the others could hide."""
        doubts = doubts_of_new_rows(X, texts, self.encoding, self.summaries)
        sites = TextColumn.of(domain)
        if doubts or len(sites.values) == 1:
            return doubts
        for site in np.flatnonzero(sites.counts() >= _ROWS_OF_A_SITE):
            rows = sites.codes == site
            of_site = [cells[rows] for cells in texts]
            for doubt in doubts_of_new_rows(X[rows], of_site, self.encoding, self.summaries):
                text = f"in the domain {sites.values[site]}, {doubt.text}"
                doubts.append(replace(doubt, text=text))
        return doubts

    def _warn_of_stand_ins(self, source: object, X: np.ndarray, texts: list[np.ndarray]) -> None:
        """Say which cells get a value that is not their own."""
        encoding = self.encoding
        newly_empty = np.setdiff1d(np.flatnonzero(np.isnan(X).any(0)), encoding.marked)
        if len(newly_empty):
            names = abridged(encoding.numbers[place] for place in newly_empty)
            warn(
                f"In {source}, there are empty cells in {names}, where the training rows had none. "
                "They get the training rows' median."
            )
        for name, cells, known in zip(encoding.texts, texts, encoding.categories, strict=True):
            unseen = sorted(set(cells) - set(known))
            if unseen:
                warn(
                    f"In {source}, the column {name} has {abridged(map(repr, unseen))}, which no "
                    f"training row had. Such a cell counts as none of {abridged(map(repr, known))}."
                )

    def _checked(
        self,
        source: object,
        X: np.ndarray,
        texts: list[np.ndarray],
        domain: np.ndarray | None,
        faults: list[Doubt],
    ) -> np.ndarray:
        """Refuse once with the `faults` and every further finding, or else encode the rows."""
        faults = faults + self._blank_huge_values(X)
        doubts = self._blank_missing_codes(X)
        if domain is not None:
            doubts += self._doubts_of_sites(X, texts, domain)
        if any(not fault.code for fault in faults):  # Such columns were emptied here.
            doubts = [doubt for doubt in doubts if doubt.code != "empty-column"]
        refuse_unless_allowed(source, faults + doubts, self.allowed)
        self._warn_of_stand_ins(source, X, texts)
        return self.encoding.apply(X, texts)
