"""What a reader must know about a board, to stand below its table."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from dare_domainbed.report.boards.board import AVERAGE, Board, Row
from dare_domainbed.report.boards.published import PUBLISHED
from dare_domainbed.report.boards.warnings import inner_searches
from dare_domainbed.report.statistics import CONFIDENCE, span
from dare_domainbed.report.views.view import View, shared_columns

FULL_TRIALS, FULL_DRAWS = 3, 20


def _empty_cells(board: Board) -> Iterator[str]:
    empty: dict[tuple[str, str], list[str]] = defaultdict(list)
    for row in board.rows:
        columns_by_reason = defaultdict(list)
        for column, cell in zip(board.columns, row.cells, strict=True):
            if cell.why_empty:
                columns_by_reason[cell.why_empty].append(column)
        for reason, columns in columns_by_reason.items():
            empty[reason, ", ".join(columns)].append(row.label)
    for (reason, where), labels in empty.items():
        yield f"X for {', '.join(labels)} on {where}: {reason}."


def _protocol(ours: Sequence[Row]) -> Iterator[str]:
    trials = [{cell.estimate.n_trials for cell in row.cells} - {0} for row in ours]
    draws = [count for row in ours for count in row.draws]
    if ours and (min(set().union(*trials), default=0) < FULL_TRIALS or min(draws) < FULL_DRAWS):
        yield (
            f"Reduced protocol: smaller than DomainBed's {FULL_DRAWS} draws and "
            f"{FULL_TRIALS} trials."
        )
    if ragged := [r.label for r in ours if r.average.n_trials > 1 and r.average.stderr is None]:
        yield f"{', '.join(ragged)}: cells differ in their trials, so Avg has no error bar."
    if fixed := [f"{row.label}: {', '.join(row.fixed)}" for row in ours if row.fixed]:
        yield f"Fixed settings. {'; '.join(fixed)}."
    yield from inner_searches(ours)


def _own_choices(ours: Sequence[Row], columns: Sequence[str]) -> Iterator[str]:
    """A prior, or how far a head adapted, is part of its result. `--show_hparams` has the rest."""
    for row in (r for r in ours if r.unranked or not any(e.inner_fits for e in r.entries)):
        made: dict[str, Counter[str]] = defaultdict(Counter)
        for column, cell in zip(columns, row.cells, strict=True):
            for choice in cell.choices.values():
                made[choice.of_the_head][column] += 1
        total = sum(where.total() for where in made.values())
        parts = [
            f"({what}) in {where.total()} of {total} selected runs, on {', '.join(where)}"
            for what, where in sorted(made.items(), key=lambda pair: -pair[1].total())
            if what
        ]
        if parts:
            yield f"{row.label} chose {'; and '.join(parts)}."


def _comparison(
    ours: Sequence[Row], baseline: str, base: Row | None, columns: Sequence[str]
) -> Iterator[str]:
    if not base:
        yield f"The baseline {baseline} has no runs here."
        return
    yield (
        f"vs {baseline}: the difference in Avg, paired by trial, with its {CONFIDENCE:.0%} "
        "interval and a paired t-test, not corrected for multiple comparisons."
    )
    partly = defaultdict(list)
    for row in (row for row in ours if row.entries is not base.entries):
        if 0 < len(shared := shared_columns(row, base)) < len(columns):
            partly[", ".join(columns[at] for at in shared)].append(row.label)
    for where, labels in partly.items():
        yield f"For {', '.join(labels)}, it is over {where} alone, which both rows have."
    trials = base.average.by_trial.keys()
    uneven = [r.label for r in ours if r.average.by_trial and r.average.by_trial.keys() != trials]
    if trials and uneven:
        yield (
            f"{', '.join(uneven)}: the trials are not those of {baseline}. The difference uses "
            "the shared ones only, so it is not the gap between the two Avg cells."
        )


def notes_on(board: Board, view: View) -> list[str]:
    """They speak of the rows that are shown, and use the names that the layout gives."""
    name_of = view.layout.rows.flat_name
    rows = [replace(row, label=name_of(placed)) for row, placed in view.rows_of(board)]
    axis = view.columns_of(board)
    columns = [axis.name_of(column) for column in board.columns]
    ours = [row for row in rows if row.draws and row.unranked != PUBLISHED]
    notes = [*_empty_cells(replace(board, rows=rows, columns=columns)), *_protocol(ours)]
    sizes = [
        span(n for row in ours for n in row.cells[at].test_rows(at)) for at in range(len(columns))
    ]
    if known := [
        f"{name} {size}" for name, size in zip(columns, sizes, strict=True) if size != "0"
    ]:
        notes.append(f"Test rows: {', '.join(known)}.")
    named = {row.label: row.entries[0] for row in rows if row.entries}
    if full := [f"{n} is {e.long_label}" for n, e in named.items() if e.label != e.long_label]:
        notes.append(f"In full: {'; '.join(full)}.")
    if any(row.unranked not in ("", PUBLISHED) for row in rows):
        notes.append("Rows that use unlabelled test inputs are not domain generalization.")
    notes += _own_choices(ours, columns)
    if view.baseline:
        notes += _comparison(
            ours, view.layout.rows.name_of(view.baseline), view.base_of(board), columns
        )
    if view.metric.lower_is_better:
        gain = ", so a negative difference is a gain" if view.baseline else ""
        notes.append(f"Lower is better{gain}.")
    if hidden := [name for name in board.columns if name in axis.hide]:
        notes.append(f"{axis.name_of(AVERAGE)} still counts {', '.join(hidden)}.")
    return notes
