"""Each class's accuracy, and which classes are taken for which."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product

from dare_domainbed.evaluation.predictions import Predictions
from dare_domainbed.experiments.settings import grouped
from dare_domainbed.report.boards.board import Board, Predict
from dare_domainbed.report.render.document import Best, Table
from dare_domainbed.report.views.view import View

_MOST_CLASSES_IN_A_MATRIX = 70
_COMMONEST_ERRORS = 30
_SUMMED = "Counts are summed over the trials. A class that the split lacks has no accuracy."


@dataclass(frozen=True)
class _Confusion:
    """How many rows of each true class were given each predicted class."""

    classes: Sequence[str]
    counts: Counter[tuple[int, int]]

    @classmethod
    def of(cls, found: Predictions) -> "_Confusion":
        counts = Counter(zip(found.labels.tolist(), found.predicted.tolist(), strict=True))
        n_classes = max(found.logits.shape[1], 1 + max(map(max, counts)))
        return cls(found.class_names or list(map(str, range(n_classes))), counts)

    def accuracies(self) -> dict[str, str]:
        by_class = grouped((true, count) for (true, _), count in self.counts.items())
        return {
            self.classes[k]: f"{100 * self.counts[k, k] / sum(by_class[k]):.1f}" for k in by_class
        }

    def table(self, name: str) -> Table:
        classes, counts, every = self.classes, self.counts, range(len(self.classes))
        if len(classes) > _MOST_CLASSES_IN_A_MATRIX:
            rows = [
                [classes[a], classes[b], str(n)] for (a, b), n in counts.most_common() if a != b
            ]
            headers = ["True class", "Predicted as", "Rows"]
            return Table(f"{name}: the commonest confusions", headers, rows[:_COMMONEST_ERRORS])
        rows = [
            [classes[a], *((Best if a == b else str)(counts[a, b]) for b in every)] for a in every
        ]
        return Table(f"{name}: confusion matrix", ["True class, predicted as", *classes], rows)


def _tables(trials_of: Mapping[str, Sequence[_Confusion | str]]) -> list[Table]:
    summed, notes = {}, [_SUMMED]
    for name, trials in trials_of.items():
        known = [one for one in trials if isinstance(one, _Confusion)]
        if reason := next((one for one in trials if isinstance(one, str)), None):
            notes.append(f"{name} is left out, because {reason}.")
        else:
            names = max((one.classes for one in known), key=len)
            summed[name] = _Confusion(names, sum((one.counts for one in known), Counter()))
    columns = [confusion.accuracies() for confusion in summed.values()]
    classes = dict.fromkeys(name for one in summed.values() for name in one.classes)
    rows = [[name, *(column.get(name, "") for column in columns)] for name in classes]
    first = Table("Accuracy for each class (%)", ["Class", *summed], rows, notes)
    return [first, *(summed[name].table(name) for name in summed)] if summed else []


def class_details(boards: Sequence[Board], view: View, predict: Predict) -> dict[str, list[Table]]:
    """Give tables for each held-out domain, if a row there has predictions."""
    runs = [
        (
            f"{board.dataset}, held-out domain {column.name}, by class ({board.rule.title})",
            name,
            run,
        )
        for board in boards
        for column, (row, name) in product(view.estimates_of(board), view.named_rows(board))
        for run in row.with_average()[column.at].selected.values()
    ]
    predicted = predict(run for *_, run in runs)
    found = {key: one if isinstance(one, str) else _Confusion.of(one) for key, one in predicted}
    by_domain = grouped((title, (name, found[run.key])) for title, name, run in runs)
    return {title: tables for title in by_domain if (tables := _tables(grouped(by_domain[title])))}
