"""Boards as a document: tables with the notes that a reader needs, and long-form rows."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import product

from dare_domainbed.errors import UserError, unknown_name
from dare_domainbed.report.document import Best, Document, LongRow, Table
from dare_domainbed.report.labels import short_value
from dare_domainbed.report.layout import Layout, Placed
from dare_domainbed.report.leaderboard import AVERAGE, Board, Row
from dare_domainbed.report.notes import notes_on
from dare_domainbed.report.plot import Panel
from dare_domainbed.report.published import PUBLISHED
from dare_domainbed.report.statistics import Difference
from dare_domainbed.report.variants import algorithm_name
from dare_domainbed.store.records import FEATURES_FILE


@dataclass(frozen=True)
class View:
    """What the user asked to see of the boards."""

    baseline: str | None = None
    show_hparams: bool = False
    layout: Layout = field(default_factory=Layout)
    metric: str = "accuracy"
    select_by: str = "accuracy"
    measure: str = "Accuracy (%)"
    lower_is_better: bool = False
    decimals: int = 1

    @property
    def digits(self) -> int:
        return self.decimals if self.layout.decimals is None else self.layout.decimals

    def rows_of(self, board: Board) -> list[tuple[Row, Placed]]:
        placed = self.layout.rows.arrange([row.label for row in board.rows])
        return [(board.rows[one.at], one) for one in placed]


def span(counts: Iterable[int]) -> str:
    present = sorted(set(counts) - {0}) or [0]
    return str(present[0]) if len(present) == 1 else f"{present[0]}-{present[-1]}"


def _title(board: Board, view: View) -> str:
    name = "Averages" if board.is_averages else board.dataset
    metric = "" if view.metric == "accuracy" else f", {view.metric}"
    by = "" if view.select_by == "accuracy" else f", by {view.select_by}"
    return f"{name}{metric}, model selection: {board.rule.title}{by}"


def _baseline_label(boards: Sequence[Board], name: str) -> str:
    rows = [row for board in boards for row in board.rows if row.unranked != PUBLISHED]
    labels = {row.label: row.label for row in rows}
    known = {**{row.entry.long_label: row.label for row in rows if row.entry}, **labels}
    if algorithm_name(name) not in known:
        raise unknown_name("baseline", name, labels)
    return known[algorithm_name(name)]


def _differences(board: Board, row: Row, baseline: str | None) -> list[Difference] | None:
    base = next((other for other in board.rows if other.label == baseline), None)
    if base is None or base is row or row.unranked == PUBLISHED:
        return None
    return list(map(Difference.paired, row.estimates(), base.estimates()))


def _backbone(row: Row) -> str:
    if not row.entry:
        return ""
    frozen = (
        row.entry.settings["fine_tuned"] == "false"
        and row.entry.settings["backbone"] != FEATURES_FILE
    )
    return row.entry.settings["backbone"] + " (frozen)" * frozen


def _backbones_differ(board: Board) -> bool:
    return len({_backbone(row) for row in board.rows if row.entry}) > 1


def _headers(board: Board, view: View) -> list[str]:
    first = ["Backbone"] if _backbones_differ(board) else []
    last = [f"vs {view.baseline}"] if view.baseline else []
    return [*first, *board.columns, AVERAGE, "Trials", "Draws", *last]


def _cells(board: Board, row: Row, ranked: Sequence[Row], view: View) -> list[str]:
    cells = [short_value(_backbone(row))] if _backbones_differ(board) else []
    for column, estimate in enumerate(row.estimates()):
        rivals = [mean for other in ranked if (mean := other.estimates()[column].mean) is not None]
        contested = not row.unranked and len(rivals) > 1 and estimate.mean is not None
        best = (
            contested
            and abs((min if view.lower_is_better else max)(rivals) - (estimate.mean or 0)) < 1e-9
        )
        cells.append(Best(estimate.text(view.digits)) if best else estimate.text(view.digits))
    cells += [span(cell.estimate.n_trials for cell in row.cells), span(row.draws)]
    if view.baseline:
        differences = _differences(board, row, view.baseline)
        cells.append(differences[-1].text(view.digits) if differences else "")
    return cells


def _table(board: Board, view: View, only_one: bool) -> Table:
    shown, axis = view.rows_of(board), view.layout.columns
    ranked, columns = (
        [row for row, _ in shown if not row.unranked],
        axis.arrange(_headers(board, view)),
    )
    rows, breaks, headings, before = [], [], {}, None
    for index, (row, placed) in enumerate(shown):
        breaks += [index] if before and before != (row.unranked, placed.group) else []
        if placed.group and (not before or before[1] != placed.group):
            headings[index] = placed.group
        before, cells = (row.unranked, placed.group), _cells(board, row, ranked, view)
        name = placed.name if row.unranked in ("", PUBLISHED) else f"{placed.name} (unranked)"
        rows.append([name, *(cells[column.at] for column in columns)])
    renamed = replace(board, rows=[replace(row, label=placed.name) for row, placed in shown])
    notes = notes_on(renamed, view.layout.rows.rename.get(view.baseline or "", view.baseline))
    notes += ["Lower is better."] * view.lower_is_better
    if hidden := [name for name in board.columns if name in map(str, axis.hide)]:
        notes.append(f"{AVERAGE} still counts {', '.join(hidden)}.")
    title, caption = _title(board, view), view.layout.caption
    return Table(
        (caption if only_one else f"{caption} ({title})") if caption else title,
        [axis.rename.get("Algorithm", "Algorithm"), *(column.name for column in columns)],
        rows,
        notes,
        breaks,
        headings=headings,
        column_groups=["", *(column.group for column in columns)] if axis.groups else (),
    )


def _selected(row: Row, column: int, view: View) -> list[LongRow]:
    if column == len(row.cells):
        return []
    cell = row.cells[column]
    return [
        {
            "trial": trial,
            view.metric: cell.estimate.by_trial[trial],
            "folder": str(choice.result.folder),
            "step": choice.result.backbone_step(choice.step),
            "hparams_seed": choice.result.job.hparams_seed,
            "hparams": choice.result.last.hparams,
        }
        for trial, choice in cell.choices.items()
    ]


def _hparams_table(board: Board, view: View) -> Table:
    rows = []
    for (row, placed), (column, env) in product(view.rows_of(board), enumerate(board.columns)):
        for one in _selected(row, column, view) if row.entry else ():
            assert row.entry
            searched = {k: v for k, v in (one["hparams"] or {}).items() if k in row.entry.searched}
            numbers = (
                one["trial"],
                f"{one[view.metric]:.{view.digits}f}",
                one["step"],
                one["hparams_seed"],
            )
            rows.append(
                [
                    placed.name,
                    env,
                    *map(str, numbers),
                    one["folder"],
                    json.dumps(searched, sort_keys=True),
                ]
            )
    headers = [
        "Algorithm",
        "Test env",
        "Trial",
        view.metric.capitalize(),
        "Step",
        "Draw",
        "Folder",
        "Hparams",
    ]
    return Table(f"Selected runs. {_title(board, view)}", headers, rows, listing=True)


def _long_row(board: Board, row: Row, column: int, view: View) -> LongRow:
    """Give the fields that follow the names of a cell, or of the row's average."""
    estimate, cell = row.estimates()[column], row.cells[column] if column < len(row.cells) else None
    draws = [c.n_draws for c in cell.choices.values()] if cell and cell.choices else row.draws
    why_empty = cell.why_empty if cell else "a cell is missing"
    line: LongRow = {
        "mean": estimate.mean,
        "stderr": estimate.stderr,
        "n_trials": estimate.n_trials,
        "n_draws": min(draws) if estimate.n_trials else 0,
        "note": why_empty if estimate.mean is None else row.unranked,
    }
    if view.baseline:
        differences = _differences(board, row, view.baseline)
        found = differences[column] if differences else Difference(None, 0)
        line.update(difference=found.mean, difference_low=found.low, difference_high=found.high)
        line.update(p_value=found.p_value, n_pairs=found.n_pairs)
    if view.show_hparams:
        line["selected"] = _selected(row, column, view)
    if (view.metric, view.select_by) != ("accuracy", "accuracy"):
        line.update(metric=view.metric, select_by=view.select_by)
    return line


def _long_rows(boards: Sequence[Board], view: View) -> Iterable[LongRow]:
    has_variants = any(row.entry and row.entry.shown for board in boards for row in board.rows)
    has_backbones = any(map(_backbones_differ, boards))
    for board in boards:
        columns = view.layout.columns.arrange([*board.columns, AVERAGE])
        for (row, placed), column in product(view.rows_of(board), columns):
            if board.is_averages and column.at < len(row.cells):
                continue  # It is that dataset's own Avg.
            yield {
                "selection": board.rule.key,
                "dataset": board.dataset,
                "algorithm": placed.name,
                "test_env": column.name,
                **_long_row(board, row, column.at, view),
                **({"backbone": _backbone(row)} if has_backbones else {}),
                **({"settings": row.entry.long_label if row.entry else ""} if has_variants else {}),
            }


def _panel(board: Board, view: View) -> Panel:
    columns, series = view.layout.columns.arrange([*board.columns, AVERAGE]), {}
    for row, placed in view.rows_of(board):
        estimates = [row.estimates()[column.at] for column in columns]
        if any(estimate.mean is not None for estimate in estimates):
            apart = f" ({row.unranked})" if row.unranked not in ("", PUBLISHED) else ""
            series[placed.name + apart] = estimates
    axis = "Dataset" if board.is_averages else "Held-out domain"
    return Panel(
        _title(board, view), axis, [column.name for column in columns], series, measure=view.measure
    )


def leaderboard_document(
    boards: Sequence[Board], warnings: Sequence[str], view: View, last_notes: Sequence[str] = ()
) -> Document:
    view = replace(view, baseline=_baseline_label(boards, view.baseline) if view.baseline else None)
    view.layout.rows.check("row", {row.label for board in boards for row in board.rows})
    view.layout.columns.check(
        "column", {"Algorithm", *(n for one in boards for n in _headers(one, view))}
    )
    tables = []
    for board in boards:
        table = _table(board, view, len(boards) == 1)
        tables.append(
            replace(table, notes=[*table.notes, *last_notes]) if board is boards[-1] else table
        )
        if view.show_hparams and (selected := _hparams_table(board, view)).rows:
            tables.append(selected)
    if not (rows := list(_long_rows(boards, view))):
        raise UserError("The layout hides every cell.")
    panels = [panel for board in boards if (panel := _panel(board, view)).series]
    return Document(
        "DomainBed leaderboard", tables, rows, panels, warnings, booktabs=view.layout.booktabs
    )
