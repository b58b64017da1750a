"""Boards as a document: tables with the notes that a reader needs, and long-form rows."""

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence

from dare_domainbed.errors import unknown_name
from dare_domainbed.report.document import Best, Document, LongRow, Table
from dare_domainbed.report.leaderboard import AVERAGE, Board, Row
from dare_domainbed.report.plot import Panel
from dare_domainbed.report.published import PUBLISHED
from dare_domainbed.report.statistics import CONFIDENCE, Difference
from dare_domainbed.report.variants import algorithm_name

FULL_TRIALS, FULL_DRAWS = 3, 20


def span(counts: Iterable[int]) -> str:
    present = sorted(set(counts) - {0}) or [0]
    return str(present[0]) if len(present) == 1 else f"{present[0]}-{present[-1]}"


def _title(board: Board) -> str:
    name = "Averages" if board.is_averages else board.dataset
    return f"{name}, model selection: {board.rule.title}"


def _baseline_label(boards: Sequence[Board], name: str) -> str:
    labels = {row.label for board in boards for row in board.rows if row.unranked != PUBLISHED}
    if algorithm_name(name) not in labels:
        raise unknown_name("baseline", name, labels)
    return algorithm_name(name)


def _differences(board: Board, row: Row, baseline: str | None) -> list[Difference] | None:
    base = next((other for other in board.rows if other.label == baseline), None)
    if base is None or base is row or row.unranked == PUBLISHED:
        return None
    return list(map(Difference.paired, row.estimates(), base.estimates()))


def _notes(board: Board, baseline: str | None) -> list[str]:
    notes = []
    empty: dict[tuple[str, str], list[str]] = defaultdict(list)
    for row in board.rows:
        columns_by_reason = defaultdict(list)
        for column, cell in zip(board.columns, row.cells, strict=True):
            if cell.why_empty:
                columns_by_reason[cell.why_empty].append(column)
        for reason, columns in columns_by_reason.items():
            empty[reason, ", ".join(columns)].append(row.label)
    for (reason, where), labels in empty.items():
        notes.append(f"X for {', '.join(labels)} on {where}: {reason}.")
    ours = [row for row in board.rows if row.draws and row.unranked != PUBLISHED]
    trials = [{cell.estimate.n_trials for cell in row.cells} - {0} for row in ours]
    draws = [count for row in ours for count in row.draws]
    if ours and (min(set().union(*trials), default=0) < FULL_TRIALS or min(draws) < FULL_DRAWS):
        notes.append(
            f"Reduced protocol: smaller than DomainBed's {FULL_DRAWS} draws and "
            f"{FULL_TRIALS} trials."
        )
    if ragged := [r.label for r in ours if r.average.n_trials > 1 and r.average.stderr is None]:
        notes.append(f"{', '.join(ragged)}: cells differ in their trials, so Avg has no error bar.")
    if fixed := [f"{row.label}: {', '.join(row.fixed)}" for row in ours if row.fixed]:
        notes.append(f"Fixed settings. {'; '.join(fixed)}.")
    if any(row.unranked not in ("", PUBLISHED) for row in board.rows):
        notes.append("Rows that use unlabelled test inputs are not domain generalization.")
    if baseline and any(row.label == baseline for row in board.rows):
        notes.append(
            f"vs {baseline}: the difference in Avg, paired by trial, with its {CONFIDENCE:.0%} "
            "interval and a paired t-test, not corrected for multiple comparisons."
        )
        trials_of = {row.label: row.average.by_trial.keys() for row in ours if row.average.by_trial}
        base = trials_of.get(baseline)
        if base and (uneven := [label for label, own in trials_of.items() if own != base]):
            notes.append(
                f"{', '.join(uneven)}: the trials are not those of {baseline}. The difference uses "
                "the shared ones only, so it is not the gap between the two Avg cells."
            )
    elif baseline:
        notes.append(f"The baseline {baseline} has no runs here.")
    return notes


def _table(board: Board, baseline: str | None) -> Table:
    ranked = [row for row in board.rows if not row.unranked]
    rivals = [
        [e.mean for e in column if e.mean is not None]
        for column in zip(*(row.estimates() for row in ranked), strict=True)
    ]
    rows, breaks = [], []
    for index, row in enumerate(board.rows):
        if index and row.unranked != board.rows[index - 1].unranked:
            breaks.append(index)
        cells: list[str] = [
            row.label if row.unranked in ("", PUBLISHED) else f"{row.label} (unranked)"
        ]
        for column, estimate in enumerate(row.estimates()):
            contested = not row.unranked and len(rivals[column]) > 1 and estimate.mean is not None
            best = contested and max(rivals[column]) - (estimate.mean or 0) < 1e-9
            cells.append(Best(estimate.text()) if best else estimate.text())
        cells += [span(cell.estimate.n_trials for cell in row.cells), span(row.draws)]
        if baseline:
            differences = _differences(board, row, baseline)
            cells.append(differences[-1].text() if differences else "")
        rows.append(cells)
    headers = ["Algorithm", *board.columns, AVERAGE, "Trials", "Draws"]
    headers += [f"vs {baseline}"] if baseline else []
    return Table(_title(board), headers, rows, _notes(board, baseline), breaks)


def _selected(row: Row, column: int) -> list[LongRow]:
    if column == len(row.cells):
        return []
    cell = row.cells[column]
    return [
        {
            "trial": trial,
            "accuracy": cell.estimate.by_trial[trial],
            "folder": str(choice.result.folder),
            "step": choice.result.backbone_step(choice.step),
            "hparams_seed": choice.result.job.hparams_seed,
            "hparams": choice.result.last.hparams,
        }
        for trial, choice in cell.choices.items()
    ]


def _hparams_table(board: Board) -> Table:
    rows = [
        [
            *(row.label, env, str(one["trial"]), f"{one['accuracy']:.1f}", str(one["step"])),
            *(str(one["hparams_seed"]), one["folder"], json.dumps(one["hparams"], sort_keys=True)),
        ]
        for row in board.rows
        for column, env in enumerate(board.columns)
        for one in _selected(row, column)
    ]
    headers = ["Algorithm", "Test env", "Trial", "Accuracy", "Step", "Draw", "Folder", "Hparams"]
    return Table(f"Selected runs. {_title(board)}", headers, rows, listing=True)


def _long_rows(board: Board, baseline: str | None, show_hparams: bool) -> Iterable[LongRow]:
    for row in board.rows:
        differences = _differences(board, row, baseline)
        for column, (env, estimate) in enumerate(
            zip([*board.columns, AVERAGE], row.estimates(), strict=True)
        ):
            cell = row.cells[column] if column < len(row.cells) else None
            if cell and board.is_averages:
                continue  # It is that dataset's own Avg.
            draws = (
                [c.n_draws for c in cell.choices.values()] if cell and cell.choices else row.draws
            )
            why_empty = cell.why_empty if cell else "a cell is missing"
            line: LongRow = {
                "selection": board.rule.key,
                "dataset": board.dataset,
                "algorithm": row.label,
                "test_env": env,
                "mean": estimate.mean,
                "stderr": estimate.stderr,
                "n_trials": estimate.n_trials,
                "n_draws": min(draws) if estimate.n_trials else 0,
                "note": why_empty if estimate.mean is None else row.unranked,
            }
            if baseline:
                found = differences[column] if differences else Difference(None, 0)
                line.update(difference=found.mean, difference_low=found.low)
                line.update(
                    difference_high=found.high, p_value=found.p_value, n_pairs=found.n_pairs
                )
            if show_hparams:
                line["selected"] = _selected(row, column)
            yield line


def _panel(board: Board) -> Panel:
    series = {
        row.label + (f" ({row.unranked})" if row.unranked not in ("", PUBLISHED) else ""): (
            row.estimates()
        )
        for row in board.rows
        if any(estimate.mean is not None for estimate in row.estimates())
    }
    axis = "Dataset" if board.is_averages else "Held-out domain"
    return Panel(_title(board), axis, [*board.columns, AVERAGE], series)


def leaderboard_document(
    boards: Sequence[Board], warnings: list[str], baseline: str | None, show_hparams: bool
) -> Document:
    baseline = _baseline_label(boards, baseline) if baseline else None
    tables = []
    for board in boards:
        tables.append(_table(board, baseline))
        if show_hparams and (selected := _hparams_table(board)).rows:
            tables.append(selected)
    rows = [line for board in boards for line in _long_rows(board, baseline, show_hparams)]
    panels = [panel for panel in map(_panel, boards) if panel.series]
    return Document("DomainBed leaderboard", tables, rows, panels, warnings)
