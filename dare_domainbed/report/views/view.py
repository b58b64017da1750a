"""What the user asked to see of the boards."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import msgspec

from dare_domainbed.errors import unknown_name
from dare_domainbed.evaluation.metrics import ACCURACY, Metric
from dare_domainbed.experiments.settings import algorithm_name
from dare_domainbed.notices import warn
from dare_domainbed.report.boards.board import AVERAGE, PUBLISHED, Board, Row
from dare_domainbed.report.boards.labels import short_value
from dare_domainbed.report.boards.rows import Entry
from dare_domainbed.report.statistics import Difference, Estimate
from dare_domainbed.report.views.layout import Axis, Layout, Placed, TableColumns
from dare_domainbed.store.records import FEATURES_FILE

BACKBONE_COLUMN = "Backbone"


def _backbone_of(entry: Entry) -> str:
    name = entry.settings["backbone"]
    if entry.settings["fine_tuned"] == "false" and name != FEATURES_FILE:
        return f"{name} (frozen)"
    return name


def backbones(board: Board) -> dict[str, str]:
    """Give each row's backbone by its label, or nothing if each dataset's rows have the same."""
    by_label = defaultdict(list)
    by_table = defaultdict(set)
    for row in board.rows:
        for entry in row.entries:
            by_label[row.label].append(_backbone_of(entry))
            by_table[entry.table].add(_backbone_of(entry))
    if all(len(names) == 1 for names in by_table.values()):
        return {}
    return {label: ", ".join(dict.fromkeys(names)) for label, names in by_label.items()}


def shared_columns(row: Row, baseline: Row) -> list[int]:
    """Give the places of the held-out domains on which two rows have a trial in common."""
    shared = []
    for index, (ours, theirs) in enumerate(zip(row.cells, baseline.cells, strict=True)):
        if ours.estimate.by_trial.keys() & theirs.estimate.by_trial.keys():
            shared.append(index)
    return shared


def _short_labels(rows: Sequence[Row]) -> dict[str, str]:
    """Map each name by which a user may call one of our rows to its short label."""
    short = {}
    for row in rows:
        for entry in row.entries:
            short[entry.long_label] = row.label
    for row in rows:  # Where one row's long label is another's short one, the latter has it.
        if row.unranked != PUBLISHED:
            short[row.label] = row.label
    return short


@dataclass(frozen=True)
class View:
    """How the boards are shown, and in which metrics."""

    baseline: str | None = None
    show_hparams: bool = False
    layout: Layout = field(default_factory=Layout)
    metric: Metric = ACCURACY
    select_by: Metric = ACCURACY

    def on(self, boards: Sequence[Board]) -> "View":
        """Give the view that knows each row by its short label. Refuse names the boards lack."""
        rows = []
        for board in boards:
            rows += [*board.rows, *board.redundant_rows]
        short_labels = _short_labels(rows)
        for name, short in short_labels.items():
            if short in self.layout.rows.rename and name.startswith(f"{short} ("):
                warn(
                    f"The layout renames {short}, which here is {name}. A further run in its "
                    "folder could take that short name, so use the long one."
                )
        layout = msgspec.structs.replace(
            self.layout, rows=self.layout.rows.translated(short_labels)
        )
        view = replace(self, layout=layout)
        if self.baseline:
            if algorithm_name(self.baseline) not in short_labels:
                raise unknown_name("baseline", self.baseline, short_labels.values())
            view = replace(view, baseline=short_labels[algorithm_name(self.baseline)])
        tables = [
            TableColumns(board.dataset, board.columns, view.headers(board)) for board in boards
        ]
        layout.check([row.label for row in rows], tables)
        return view

    @property
    def digits(self) -> int:
        return self.metric.decimals if self.layout.decimals is None else self.layout.decimals

    def title(self, board: Board) -> str:
        """Name a board's dataset and rule, and any metric other than accuracy."""
        parts = ["Averages" if board.is_averages else board.dataset]
        if self.metric is not ACCURACY:
            parts.append(self.metric.name)
        parts.append(f"model selection: {board.rule.title}")
        if self.select_by is not ACCURACY:
            parts.append(f"by {self.select_by.name}")
        return ", ".join(parts)

    def headers(self, board: Board) -> list[str]:
        """Give the columns after the rows' names, as they are without a layout."""
        headers = [*board.columns, AVERAGE, "Trials", "Draws"]
        if backbones(board):
            headers.insert(0, BACKBONE_COLUMN)
        if self.baseline:
            headers.append(f"vs {self.baseline}")
        return headers

    def rows_of(self, board: Board) -> list[tuple[Row, Placed]]:
        """Give the rows that the layout shows, in its order."""
        arranged = self.layout.rows.arrange([row.label for row in board.rows])
        return [(board.rows[placed.index_before], placed) for placed in arranged]

    def named_rows(self, board: Board) -> list[tuple[Row, str]]:
        """Give the rows with names that need no group's title."""
        rows = self.rows_of(board)
        shown = [placed for _, placed in rows]
        return [(row, self.layout.rows.flat_name(placed, shown)) for row, placed in rows]

    def shortened_labels(self, board: Board) -> dict[str, str]:
        """Map each label that would repeat the Backbone column to what a table shows instead."""
        if BACKBONE_COLUMN in self.columns_of(board).hide:
            return {}
        backbone_by_label = backbones(board)
        look_alike = defaultdict(list)
        for row in board.rows:
            if row.label in backbone_by_label:
                entry = row.entries[0]
                look_alike[entry.algorithm, short_value(backbone_by_label[row.label])].append(entry)
        shortened = {}
        for entries in look_alike.values():
            for entry in entries:
                label = entry.label_beside_backbone(entries)
                if label != entry.label and entry.label not in self.layout.rows.rename:
                    shortened[entry.label] = label
        return shortened

    def columns_of(self, board: Board) -> Axis:
        """Give the layout of a board's columns. That of differences follows its baseline's name."""
        axis = self.layout.columns.within(board.dataset)
        if self.baseline:
            header = f"vs {self.layout.rows.name_of(self.baseline)}"
            axis.rename.setdefault(f"vs {self.baseline}", header)
        return axis

    def estimates_of(self, board: Board) -> list[Placed]:
        """Give the columns that stand for a row's cells and its average."""
        return self.columns_of(board).arrange([*board.columns, AVERAGE])

    def baseline_of(self, board: Board) -> Row | None:
        """Give the row that the others are compared with, which need not be shown."""
        for row in (*board.rows, *board.redundant_rows):
            if row.label == self.baseline:
                return row
        return None

    def differences(self, board: Board, row: Row) -> list[Difference] | None:
        """Give a row's difference from the baseline in each cell, and then on average."""
        baseline = self.baseline_of(board)
        if baseline is None or baseline is row or row.unranked == PUBLISHED:
            return None
        differences = []
        for ours, theirs in zip(row.cells, baseline.cells, strict=True):
            differences.append(Difference.paired(ours.estimate, theirs.estimate))
        shared = shared_columns(row, baseline)
        our_average = Estimate.average([row.cells[index].estimate for index in shared])
        their_average = Estimate.average([baseline.cells[index].estimate for index in shared])
        return [*differences, Difference.paired(our_average, their_average)]
