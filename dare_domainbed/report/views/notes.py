"""What a reader must know about the tables. Each note is given once, after the last table."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from dare_domainbed.experiments.settings import grouped, stated_settings
from dare_domainbed.notices import abridged
from dare_domainbed.report.boards.board import AVERAGE, USES_TEST_INPUTS, Board, Row
from dare_domainbed.report.boards.labels import short_value
from dare_domainbed.report.boards.published import FULL_DRAWS, FULL_TRIALS
from dare_domainbed.report.boards.selection import NOT_HELD_OUT
from dare_domainbed.report.statistics import CONFIDENCE, span
from dare_domainbed.report.views.view import View, shared_columns

_MOST_CHOICES = 3


class _Note(NamedTuple):
    """A sentence about a table, or one around a row's name. Rows with the same one share it."""

    start: str
    row: str = ""
    end: str = ""
    of_the_row: bool = False
    """Whether it describes the row, and so needs no table's name if it holds wherever that is."""


def _empty_cells(rows: Mapping[str, Row], columns: Sequence[str]) -> Iterator[_Note]:
    left_out = [
        column
        for at, column in enumerate(columns)
        if {row.cells[at].why_empty for row in rows.values()} == {NOT_HELD_OUT}
    ]
    if left_out:
        yield _Note(
            f"No run tests on {abridged(left_out)}, so there is no result there and no Avg."
        )
    for name, row in rows.items():
        reasons = zip((cell.why_empty for cell in row.cells), columns, strict=True)
        for why, where in grouped(pair for pair in reasons if pair[1] not in left_out).items():
            if why:
                yield _Note("There is an X for ", name, f" on {abridged(where)}, because {why}.")


def _extent(rows: Sequence[Row], columns: Sequence[str]) -> Iterator[_Note]:
    filled = [cell for row in rows for cell in row.cells if cell.selected]
    if any(len(cell.selected) < FULL_TRIALS or min(cell.draws) < FULL_DRAWS for cell in filled):
        yield _Note(
            f"This is a reduced protocol, with fewer than DomainBed's {FULL_DRAWS} hparam draws "
            f"or {FULL_TRIALS} trials."
        )
    sizes = [
        f"{span(known)} for domain {column}"
        for at, column in enumerate(columns)
        if (known := [size for row in rows for size in row.cells[at].test_sizes()])
    ]
    if sizes:
        yield _Note(f"The number of test examples is {abridged(sizes, 8)}.")


def _of_row(name: str, row: Row, columns: Sequence[str]) -> Iterator[_Note]:
    [entry] = row.entries
    settings = stated_settings(entry.settings, entry.distinguishing)
    if unsaid := [f"{k}={short_value(v)}" for k, v in settings.items() if f"{k}={v}" not in name]:
        yield _Note("The runs of ", name, f" have {abridged(unsaid, 5)}.", of_the_row=True)
    if row.unranked == USES_TEST_INPUTS:
        why = "using the test domain's unlabelled inputs is not domain generalization"
        yield _Note("There is no rank for ", name, f", because {why}.", of_the_row=True)
    if candidates := {result.last.fit.candidates for result in entry.results.values()} - {0}:
        among = f"chooses among {span(candidates)} candidates, by the training data alone"
        yield _Note("Inside each draw of ", name, f", the head {among}.", of_the_row=True)
    # A prior, or how far a head adapted, is part of its result. `--show_hparams` has the rest.
    if row.unranked or not candidates:
        yield from _own_choices(name, row, columns)


def _own_choices(name: str, row: Row, columns: Sequence[str]) -> Iterator[_Note]:
    made = [
        (one.record.fit.choice, column)
        for column, cell in zip(columns, row.cells, strict=True)
        for one in cell.selected.values()
    ]
    where = grouped(made)
    for choice, count in Counter(choice for choice, _ in made if choice).most_common(_MOST_CHOICES):
        domains = abridged(dict.fromkeys(where[choice]))
        runs = f"{count} of {len(made)} selected runs, with test domain {domains}"
        yield _Note("", name, f' chose "{choice}" in {runs}.')


def _against(base: Row, name: str, row: Row, columns: Sequence[str]) -> Iterator[_Note]:
    if row is not base and 0 < len(shared := shared_columns(row, base)) < len(columns):
        where = abridged(columns[at] for at in shared)
        yield _Note("The difference for ", name, f" is over {where} alone, which both rows have.")
    ours, theirs = (one.average.estimate.by_trial.keys() for one in (row, base))
    if ours and theirs and ours != theirs:
        yield _Note(
            "The difference for ",
            name,
            " uses only the trials shared with the baseline, so it is not the gap in Avg.",
        )


def _of_board(board: Board, view: View, rows: Mapping[str, Row]) -> Iterator[_Note]:
    axis, base = view.columns_of(board), view.base_of(board)
    columns = list(map(axis.name_of, board.columns))
    if not board.is_averages:
        yield from _empty_cells(rows, columns)
        yield from _extent(list(rows.values()), columns)
    elif any(row.average.why_empty for row in rows.values()):
        yield _Note("An X means that the row has no average on that dataset.")
    shortened = view.shortened_labels(board)
    for name, row in rows.items():
        if not board.is_averages:
            yield from _of_row(name, row, columns)
        if row.label in shortened:
            start = "Notes, --baseline and layouts name a row with its backbone, as in "
            yield _Note(start, name, ".", of_the_row=True)
        if row.average.estimate.n_trials > 1 and row.average.estimate.stderr is None:
            yield _Note("The Avg of ", name, " has no error bar, as its cells differ in trials.")
        if base:
            yield from _against(base, name, row, columns)
    if view.baseline and not base:
        yield _Note("The baseline has no runs to compare with.")
    if hidden := [name for name in board.columns if name in axis.hide]:
        yield _Note(
            f"{axis.name_of(AVERAGE)} still counts {abridged(hidden)}, which the layout hides."
        )


def _scope(found: Sequence[Board], possible: Sequence[Board]) -> str:
    """Name the tables that a note is true of, unless those are all that it could be."""
    n_rules, datasets = len({one.rule.key for one in possible}), {one.dataset for one in possible}
    rules_of = grouped(("Averages" if b.is_averages else b.dataset, b.rule.key) for b in found)
    places = []
    for rules, names in grouped((tuple(keys), name) for name, keys in rules_of.items()).items():
        words = [] if datasets <= set(names) else [abridged(names)]
        words += [] if len(rules) == n_rules else [f"{' and '.join(rules)} selection"]
        places.append(", ".join(words))
    return f"{'; '.join(places)}: " if any(places) else ""


def notes_on(boards: Sequence[Board], view: View) -> list[str]:
    """They speak of the rows that are shown, and use the names that the layout gives."""
    notes, showing = [], []
    for board in boards:
        rows = {name: row for row, name in view.named_rows(board) if row.entries}
        notes += [(note, board) for note in _of_board(board, view, rows)]
        showing += [] if board.is_averages else [(name, board) for name in ("", *rows)]
    possible = grouped(showing)
    shared = grouped(
        (
            (_scope(found, possible[note.row if note.of_the_row else ""]), note.start, note.end),
            note.row,
        )
        for note, found in grouped(notes).items()
    )
    sentences = [
        f"{scope}{start}{abridged(shared[scope, start, end], 4)}{end}"
        for scope, start, end in sorted(shared, key=lambda key: key[0])
    ]
    if view.baseline:
        sentences.append(
            f"The column vs {view.layout.rows.name_of(view.baseline)} is the difference in Avg, "
            f"paired by trial, with its {CONFIDENCE:.0%} interval and a paired t-test that is not "
            "corrected for multiple comparisons."
        )
    if view.metric.lower_is_better:
        gain = ", so a negative difference is a gain" if view.baseline else ""
        sentences.append(f"Lower is better{gain}.")
    return sentences
