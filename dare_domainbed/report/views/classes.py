"""Each class's accuracy, and which classes are taken for which."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product

from dare_domainbed.report.boards.board import Board, Scored
from dare_domainbed.report.render.document import Best, Table
from dare_domainbed.report.views.view import View

_MOST_CLASSES_IN_A_MATRIX = 70
_COMMONEST_ERRORS = 30
_SUMMED = "Counts are summed over the trials. A class that the split lacks has no accuracy."


@dataclass(frozen=True)
class Confusion:
    """How many rows of each true class were given each predicted class."""

    classes: Sequence[str]
    counts: Counter[tuple[int, int]]

    def accuracies(self) -> dict[str, float]:
        sizes: Counter[int] = Counter()
        for (true, _), count in self.counts.items():
            sizes[true] += count
        return {self.classes[k]: 100 * self.counts[k, k] / sizes[k] for k in sizes}


def _matrix(name: str, confusion: Confusion) -> Table:
    classes, counts = confusion.classes, confusion.counts
    if len(classes) <= _MOST_CLASSES_IN_A_MATRIX:
        every = range(len(classes))
        rows = [
            [
                classes[true],
                *((Best if said == true else str)(counts[true, said]) for said in every),
            ]
            for true in every
        ]
        return Table(f"{name}: confusion matrix", ["True class, predicted as", *classes], rows)
    errors = [[classes[a], classes[b], str(n)] for (a, b), n in counts.most_common() if a != b]
    headers = ["True class", "Predicted as", "Rows"]
    return Table(f"{name}: the commonest confusions", headers, errors[:_COMMONEST_ERRORS])


def _tables(confusions: Mapping[str, Confusion], notes: Sequence[str]) -> Iterator[Table]:
    columns = [confusion.accuracies() for confusion in confusions.values()]
    classes = dict.fromkeys(name for one in confusions.values() for name in one.classes)
    rows = [[k, *(f"{one[k]:.1f}" if k in one else "" for one in columns)] for k in classes]
    yield Table("Accuracy for each class (%)", ["Class", *confusions], rows, [_SUMMED, *notes])
    yield from map(_matrix, confusions, confusions.values())


def class_details(
    boards: Sequence[Board],
    view: View,
    confusions_of: Callable[[Sequence[Scored]], Sequence[Confusion | str]],
) -> dict[str, list[Table]]:
    """Give tables for each held-out domain, if a row there has predictions."""
    places, wanted = [], []
    for board in boards:
        for column, (row, placed) in product(view.estimates_of(board), view.rows_of(board)):
            title = f"{board.dataset}, held-out domain {column.name}, by class ({board.rule.title})"
            for choice in (
                row.cells[column.at].choices.values() if column.at < len(row.cells) else ()
            ):
                places.append((title, view.layout.rows.flat_name(placed)))
                wanted.append(choice.tested_on(column.at))
    trials: dict[str, dict[str, list[Confusion | str]]] = defaultdict(lambda: defaultdict(list))
    for (title, name), found in zip(places, confusions_of(wanted), strict=True):
        trials[title][name].append(found)
    details = {}
    for title, by_row in trials.items():
        summed, notes = {}, []
        for name, every in by_row.items():
            known = [one for one in every if isinstance(one, Confusion)]
            if reason := next((one for one in every if isinstance(one, str)), None):
                notes.append(f"{name} is left out: {reason}.")
            else:
                summed[name] = Confusion(
                    max((c.classes for c in known), key=len),
                    sum((c.counts for c in known), Counter()),
                )
        if summed:
            details[title] = list(_tables(summed, notes))
    return details
