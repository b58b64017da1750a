"""What the user asked to see of the boards."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import msgspec

from dare_domainbed.errors import unknown_name
from dare_domainbed.evaluation.metrics import ACCURACY, Metric
from dare_domainbed.experiments.settings import algorithm_name, grouped
from dare_domainbed.notices import warn
from dare_domainbed.report.boards.board import AVERAGE, PUBLISHED, Board, Row
from dare_domainbed.report.boards.labels import short_value
from dare_domainbed.report.statistics import Difference, Estimate
from dare_domainbed.report.views.layout import Axis, Layout, Placed
from dare_domainbed.store.records import FEATURES_FILE


def backbones(board: Board) -> dict[str, str]:
    """Give each row's backbone by its label, or nothing if all rows have the same."""
    found: dict[str, dict[str, str]] = defaultdict(dict)  # By label, and then by dataset.
    for row in board.rows:
        for entry in row.entries:
            name = entry.settings["backbone"]
            frozen = entry.settings["fine_tuned"] == "false" and name != FEATURES_FILE
            found[row.label][entry.table] = name + " (frozen)" * frozen
    pairs = {pair for names in found.values() for pair in names.items()}
    if len(pairs) == len(dict(pairs)):
        return {}
    return {label: ", ".join(dict.fromkeys(names.values())) for label, names in found.items()}


def shared_columns(row: Row, base: Row) -> list[int]:
    """Give the places of the held-out domains on which two rows have a trial in common."""
    pairs = enumerate(zip(row.cells, base.cells, strict=True))
    return [at for at, (a, b) in pairs if a.estimate.by_trial.keys() & b.estimate.by_trial.keys()]


@dataclass(frozen=True)
class View:
    """How the boards are shown, and in which metrics."""

    baseline: str | None = None
    show_hparams: bool = False
    layout: Layout = field(default_factory=Layout)
    metric: Metric = ACCURACY
    select_by: Metric = ACCURACY

    def on(self, boards: Sequence[Board]) -> "View":
        """Refuse names that the boards lack, and know each row by its short label."""
        rows = [row for board in boards for row in board.rows]
        labels = {row.label: row.label for row in rows if row.unranked != PUBLISHED}
        known = {entry.long_label: row.label for row in rows for entry in row.entries} | labels
        for full, short in known.items():
            if short in self.layout.rows.rename and full.startswith(f"{short} ("):
                warn(
                    f"The layout renames {short}, which here is {full}. A further run in its "
                    "folder could take that short name, so use the long one."
                )
        layout = msgspec.structs.replace(self.layout, rows=self.layout.rows.translated(known))
        view = replace(self, layout=layout)
        if self.baseline:
            if algorithm_name(self.baseline) not in known:
                raise unknown_name("baseline", self.baseline, labels)
            view = replace(view, baseline=known[algorithm_name(self.baseline)])
        layout.check(
            [row.label for row in rows],
            [(one.dataset, one.columns, view.headers(one)) for one in boards],
        )
        return view

    @property
    def digits(self) -> int:
        return self.metric.decimals if self.layout.decimals is None else self.layout.decimals

    def title(self, board: Board) -> str:
        name = "Averages" if board.is_averages else board.dataset
        metric = "" if self.metric is ACCURACY else f", {self.metric.name}"
        by = "" if self.select_by is ACCURACY else f", by {self.select_by.name}"
        return f"{name}{metric}, model selection: {board.rule.title}{by}"

    def headers(self, board: Board) -> list[str]:
        """Give the columns after the rows' names, as they are without a layout."""
        first = ["Backbone"] if backbones(board) else []
        last = [f"vs {self.baseline}"] if self.baseline else []
        return [*first, *board.columns, AVERAGE, "Trials", "Draws", *last]

    def rows_of(self, board: Board) -> list[tuple[Row, Placed]]:
        placed = self.layout.rows.arrange([row.label for row in board.rows])
        return [(board.rows[one.at], one) for one in placed]

    def named_rows(self, board: Board) -> list[tuple[Row, str]]:
        """Give the rows with names that need no group's title."""
        return [(row, self.layout.rows.flat_name(placed)) for row, placed in self.rows_of(board)]

    def shortened_labels(self, board: Board) -> dict[str, str]:
        """Map each label that would repeat the Backbone column to what a table shows instead."""
        networks = {} if "Backbone" in self.columns_of(board).hide else backbones(board)
        entries = (row.entries[0] for row in board.rows if row.label in networks)
        alike = grouped(((e.algorithm, short_value(networks[e.label])), e) for e in entries)
        shown = {e.label: e.label_beside_backbone(same) for same in alike.values() for e in same}
        renamed = self.layout.rows.rename
        return {old: new for old, new in shown.items() if new != old and old not in renamed}

    def columns_of(self, board: Board) -> Axis:
        axis = self.layout.columns.within(board.dataset)
        if self.baseline:
            header = {f"vs {self.baseline}": f"vs {self.layout.rows.name_of(self.baseline)}"}
            axis.rename = header | axis.rename
        return axis

    def estimates_of(self, board: Board) -> list[Placed]:
        """Give the columns that stand for a row's cells and its average."""
        return self.columns_of(board).arrange([*board.columns, AVERAGE])

    def base_of(self, board: Board) -> Row | None:
        return next((row for row in board.rows if row.label == self.baseline), None)

    def differences(self, board: Board, row: Row) -> list[Difference] | None:
        base = self.base_of(board)
        if base is None or base is row or row.unranked == PUBLISHED:
            return None
        pairs = zip(row.cells, base.cells, strict=True)
        cells = [Difference.paired(ours.estimate, theirs.estimate) for ours, theirs in pairs]
        shared = shared_columns(row, base)
        averages = (
            Estimate.average([one.cells[at].estimate for at in shared]) for one in (row, base)
        )
        return [*cells, Difference.paired(*averages)]
