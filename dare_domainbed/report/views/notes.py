"""What a reader must know about the tables. Each note is given once, after the last table."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from dare_domainbed.experiments.settings import SMALL_NETWORK, grouped, stated_settings
from dare_domainbed.notices import abridged
from dare_domainbed.report.boards.board import AVERAGE, USES_TEST_INPUTS, Board, Row
from dare_domainbed.report.boards.labels import short_value
from dare_domainbed.report.boards.published import FULL_DRAWS, FULL_TRIALS
from dare_domainbed.report.boards.selection import NOT_HELD_OUT
from dare_domainbed.report.statistics import CONFIDENCE, span
from dare_domainbed.report.views.view import View, shared_columns

_MOST_CHOICES = 3  # Of one head, so that the notes stay shorter than the table.
NamedRows = Mapping[str, Row]  # By the names that the layout gives.


class _Note(NamedTuple):
    """A sentence about a table, or one around a row's name. Rows with the same one share it."""

    start: str
    row: str = ""
    end: str = ""
    describes_the_row: bool = False
    """If so, it needs no table's name as long as it holds in every table that has the row."""


def _empty_cells(rows: NamedRows, columns: Sequence[str]) -> Iterator[_Note]:
    """Say why cells are empty. Domains that no run tests on share one note."""
    untested = []
    for index, column in enumerate(columns):
        if {row.cells[index].why_empty for row in rows.values()} == {NOT_HELD_OUT}:
            untested.append(column)
    if untested:
        yield _Note(
            f"No run tests on {abridged(untested)}, so there is no result there and no Avg."
        )
    for name, row in rows.items():
        columns_by_reason = defaultdict(list)
        for column, cell in zip(columns, row.cells, strict=True):
            if cell.why_empty and column not in untested:
                columns_by_reason[cell.why_empty].append(column)
        for reason, where in columns_by_reason.items():
            yield _Note("There is an X for ", name, f" on {abridged(where)}, because {reason}.")


def _is_reduced(row: Row) -> bool:
    """Say whether a cell has fewer trials or draws than DomainBed's protocol asks for."""
    for cell in row.cells:
        if cell.selected and (len(cell.selected) < FULL_TRIALS or min(cell.draws) < FULL_DRAWS):
            return True
    return False


def _sizes(rows: NamedRows, columns: Sequence[str]) -> Iterator[_Note]:
    """Say if the sweep is small, and how many test rows each column has."""
    if any(map(_is_reduced, rows.values())):
        yield _Note(
            f"This is a reduced protocol, with fewer than DomainBed's {FULL_DRAWS} hparam draws "
            f"or {FULL_TRIALS} trials."
        )
    phrases = []
    for index, column in enumerate(columns):
        sizes: set[int] = set()
        for row in rows.values():
            sizes |= row.cells[index].test_sizes()
        if sizes:
            phrases.append(f"{span(sizes)} for domain {column}")
    if phrases:
        yield _Note(f"The number of test examples is {abridged(phrases, 8)}.")


def _batch_norm(rows: NamedRows) -> Iterator[_Note]:
    """Name the rows that were trained with frozen batch norm, if others were not."""
    frozen = []
    moving = []
    for name, row in rows.items():
        [entry] = row.entries
        if entry.settings["fine_tuned"] == "false":
            continue
        # DomainBed's own algorithms apply the hparam only to their large networks.
        is_obeyed = entry.freezes_by_design or entry.settings["backbone"] != SMALL_NETWORK
        if entry.settings["freeze_bn"] == "true" and is_obeyed:
            frozen.append(name)
        else:
            moving.append(name)
    if not moving:
        return
    end = f", but not in {abridged(sorted(moving), 4)}."
    for name in frozen:
        yield _Note("Batch norm is frozen (freeze_bn) in ", name, end, describes_the_row=True)


def _own_choices(name: str, row: Row, columns: Sequence[str]) -> Iterator[_Note]:
    """Say what a head most often chose for itself in the selected runs."""
    n_runs = 0
    counts: Counter[str] = Counter()
    columns_by_choice = defaultdict(list)
    for column, cell in zip(columns, row.cells, strict=True):
        for run in cell.selected.values():
            n_runs += 1
            if run.record.fit.choice:
                counts[run.record.fit.choice] += 1
                columns_by_choice[run.record.fit.choice].append(column)
    for choice, count in counts.most_common(_MOST_CHOICES):
        domains = abridged(dict.fromkeys(columns_by_choice[choice]))
        runs = f"{count} of {n_runs} selected runs, with test domain {domains}"
        yield _Note("", name, f' chose "{choice}" in {runs}.')


def _of_row(name: str, row: Row, columns: Sequence[str]) -> Iterator[_Note]:
    """Say what a row's name leaves out: its settings, its step, and what its head does."""
    [entry] = row.entries
    unsaid = []
    for key, value in stated_settings(entry.settings, entry.distinguishing).items():
        if f"{key}={value}" not in name:
            unsaid.append(f"{key}={short_value(value)}")
    if unsaid:
        yield _Note("The runs of ", name, f" have {abridged(unsaid, 5)}.", describes_the_row=True)
    if entry.settings.get("loader") == "fast" and "loader=fast" not in name:
        end = ' have loader = "fast", which augments as DomainBed\'s own loader does.'
        yield _Note("The runs of ", name, end, describes_the_row=True)
    if entry.step:
        start = f"Heads fitted on a backbone's {entry.step} step should be compared with "
        end = ", that network's own score at the same step."
        yield _Note(start, name, end, describes_the_row=True)
    if row.unranked == USES_TEST_INPUTS:
        why = "using the test domain's unlabelled inputs is not domain generalization"
        yield _Note("There is no rank for ", name, f", because {why}.", describes_the_row=True)
    candidates = {result.last.fit.candidates for result in entry.results.values()} - {0}
    if candidates:
        end = f", the head chooses among {span(candidates)} candidates, by the training data alone."
        yield _Note("Inside each draw of ", name, end, describes_the_row=True)
    # A prior, or how far a head adapted, is part of its result. `--show_hparams` has the rest.
    if row.unranked or not candidates:
        yield from _own_choices(name, row, columns)


def _against(baseline: Row, name: str, row: Row, columns: Sequence[str]) -> Iterator[_Note]:
    """Say if a row's difference from the baseline covers only some domains or trials."""
    shared = shared_columns(row, baseline)
    if row is not baseline and 0 < len(shared) < len(columns):
        where = abridged(columns[index] for index in shared)
        yield _Note("The difference for ", name, f" is over {where} alone, which both rows have.")
    our_trials = row.average.estimate.by_trial.keys()
    their_trials = baseline.average.estimate.by_trial.keys()
    if our_trials and their_trials and our_trials != their_trials:
        end = " uses only the trials shared with the baseline, so it is not the gap in Avg."
        yield _Note("The difference for ", name, end)


def _of_board(board: Board, view: View, rows: NamedRows) -> Iterator[_Note]:
    """Give every note that holds for one table."""
    axis = view.columns_of(board)
    columns = [axis.name_of(column) for column in board.columns]
    if not board.is_averages:
        yield from _empty_cells(rows, columns)
        yield from _sizes(rows, columns)
        yield from _batch_norm(rows)
    elif any(row.average.why_empty for row in rows.values()):
        yield _Note("An X means that the row has no average on that dataset.")

    baseline = view.baseline_of(board)
    shortened = view.shortened_labels(board)
    for name, row in rows.items():
        if not board.is_averages:
            yield from _of_row(name, row, columns)
        if row.label in shortened:
            start = "Notes, --baseline and layouts name a row with its backbone, as in "
            yield _Note(start, name, ".", describes_the_row=True)
        if row.average.estimate.n_trials > 1 and row.average.estimate.stderr is None:
            yield _Note("The Avg of ", name, " has no error bar, as its cells differ in trials.")
        if baseline:
            yield from _against(baseline, name, row, columns)

    if view.baseline and not baseline:
        yield _Note("The baseline has no runs to compare with.")
    if baseline and baseline.is_redundant:
        name = view.layout.rows.name_of(baseline.label)
        yield _Note("There is no row for ", name, ", since it would repeat its backbone's.")
    hidden = [name for name in board.columns if name in axis.hide]
    if hidden:
        yield _Note(
            f"{axis.name_of(AVERAGE)} still counts {abridged(hidden)}, which the layout hides."
        )


def _scope(found: Sequence[Board], possible: Sequence[Board]) -> str:
    """Name the tables that a note is true of, unless those are all that it could be."""
    all_rules = {board.rule.key for board in possible}
    all_datasets = {board.dataset for board in possible}
    rules_by_dataset = defaultdict(list)
    for board in found:
        rules_by_dataset["Averages" if board.is_averages else board.dataset].append(board.rule.key)
    datasets_by_rules = grouped((tuple(rules), name) for name, rules in rules_by_dataset.items())

    places = []
    for rules, datasets in datasets_by_rules.items():
        words = []
        if not all_datasets <= set(datasets):
            words.append(abridged(datasets))
        if len(rules) != len(all_rules):
            words.append(f"{' and '.join(rules)} selection")
        places.append(", ".join(words))
    return f"{'; '.join(places)}: " if any(places) else ""


def _merged_notes(boards: Sequence[Board], view: View) -> list[str]:
    """Give each note once, with all the rows and tables that it is true of."""
    boards_by_note = defaultdict(list)
    boards_by_row = defaultdict(list)
    for board in boards:
        rows = {name: row for row, name in view.named_rows(board) if row.entries}
        for note in _of_board(board, view, rows):
            boards_by_note[note].append(board)
        if not board.is_averages:
            for name in rows:
                boards_by_row[name].append(board)
    of_datasets = [board for board in boards if not board.is_averages]

    rows_by_sentence = defaultdict(list)
    for note, found in boards_by_note.items():
        possible = boards_by_row[note.row] if note.describes_the_row else of_datasets
        rows_by_sentence[_scope(found, possible), note.start, note.end].append(note.row)
    sentences = []
    for scope, start, end in sorted(rows_by_sentence, key=lambda sentence: sentence[0]):
        sentences.append(f"{scope}{start}{abridged(rows_by_sentence[scope, start, end], 4)}{end}")
    return sentences


def notes_on(boards: Sequence[Board], view: View) -> list[str]:
    """Give the notes on the rows that are shown, with the names that the layout gives."""
    sentences = _merged_notes(boards, view)
    if view.baseline:
        has_averages = any(
            row.average.estimate.mean is not None for board in boards for row in board.rows
        )
        difference = "difference in Avg" if has_averages else "mean difference"
        sentences.append(
            f"The column vs {view.layout.rows.name_of(view.baseline)} is the {difference}, "
            f"paired by trial, with its {CONFIDENCE:.0%} interval and a paired t-test that is not "
            "corrected for multiple comparisons."
        )
    if view.metric.lower_is_better:
        gain = ", so a negative difference is a gain" if view.baseline else ""
        sentences.append(f"Lower is better{gain}.")
    return sentences
