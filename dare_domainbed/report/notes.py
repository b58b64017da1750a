"""What a reader must know about a board, to stand below its table."""

from collections import defaultdict

from dare_domainbed.report.leaderboard import Board
from dare_domainbed.report.published import PUBLISHED
from dare_domainbed.report.statistics import CONFIDENCE

FULL_TRIALS, FULL_DRAWS = 3, 20


def notes_on(board: Board, baseline: str | None) -> list[str]:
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
    if variants := [
        f"{row.label} is {row.entry.long_label}"
        for row in ours
        if row.entry and row.label != row.entry.long_label
    ]:
        notes.append(f"In full: {'; '.join(variants)}.")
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
