"""Each class's accuracy, and which classes are taken for which."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from dare_domainbed.evaluation.predictions import Predictions
from dare_domainbed.report.boards.board import Board, Predict, Scored, SplitKey
from dare_domainbed.report.render.document import Best, ReportTable
from dare_domainbed.report.views.view import View

_MOST_CLASSES_IN_A_MATRIX = 70  # OfficeHome's 65 still fit.
_COMMONEST_ERRORS = 30
_SUMMED = "Counts are summed over the trials. A class that the split lacks has no accuracy."


@dataclass(frozen=True)
class _Confusion:
    """How many rows of each true class were given each predicted class."""

    classes: Sequence[str]
    counts: Counter[tuple[int, int]]

    @classmethod
    def of(cls, predictions: Predictions) -> "_Confusion":
        pairs = zip(predictions.labels.tolist(), predictions.predicted.tolist(), strict=True)
        counts = Counter(pairs)
        n_classes = max(predictions.logits.shape[1], 1 + max(map(max, counts)))
        return cls(predictions.class_names or list(map(str, range(n_classes))), counts)

    @classmethod
    def summed(cls, trials: Sequence["_Confusion"]) -> "_Confusion":
        counts: Counter[tuple[int, int]] = Counter()
        for trial in trials:
            counts += trial.counts
        return cls(max((trial.classes for trial in trials), key=len), counts)

    def accuracies(self) -> dict[str, str]:
        """Give the percentage that is right of each class that has rows."""
        sizes: Counter[int] = Counter()
        for (true, _), count in self.counts.items():
            sizes[true] += count
        found = {}
        for true, size in sizes.items():
            found[self.classes[true]] = f"{100 * self.counts[true, true] / size:.1f}"
        return found

    def _commonest_errors(self, name: str) -> ReportTable:
        rows = []
        for (true, predicted), count in self.counts.most_common():
            if true != predicted:
                rows.append([self.classes[true], self.classes[predicted], str(count)])
        headers = ["True class", "Predicted as", "Rows"]
        return ReportTable(f"{name}: the commonest confusions", headers, rows[:_COMMONEST_ERRORS])

    def table(self, name: str) -> ReportTable:
        """Give the confusion matrix, or the commonest errors where that would be too large."""
        if len(self.classes) > _MOST_CLASSES_IN_A_MATRIX:
            return self._commonest_errors(name)
        rows = []
        for true, class_name in enumerate(self.classes):
            cells = [str(self.counts[true, predicted]) for predicted in range(len(self.classes))]
            cells[true] = Best(cells[true])
            rows.append([class_name, *cells])
        headers = ["True class, predicted as", *self.classes]
        return ReportTable(f"{name}: confusion matrix", headers, rows)


def _tables_of_domain(
    runs_by_row: Mapping[str, Sequence[Scored]], confusions: Mapping[SplitKey, _Confusion | str]
) -> list[ReportTable]:
    """Give one table of every row's accuracy by class, and then each row's confusions."""
    summed = {}
    notes = [_SUMMED]
    for name, runs in runs_by_row.items():
        trials = []
        for run in runs:
            confusion = confusions[run.key]
            if isinstance(confusion, str):
                notes.append(f"{name} is left out, because {confusion}.")
                break
            trials.append(confusion)
        if len(trials) == len(runs):
            summed[name] = _Confusion.summed(trials)
    if not summed:
        return []

    classes: list[str] = []
    for confusion in summed.values():
        classes += confusion.classes
    columns = [confusion.accuracies() for confusion in summed.values()]
    rows = []
    for class_name in dict.fromkeys(classes):
        rows.append([class_name, *(column.get(class_name, "") for column in columns)])
    tables = [ReportTable("Accuracy for each class (%)", ["Class", *summed], rows, notes)]
    for name, confusion in summed.items():
        tables.append(confusion.table(name))
    return tables


def class_details(
    boards: Sequence[Board], view: View, predict: Predict
) -> dict[str, list[ReportTable]]:
    """Give tables for each held-out domain, under its title, if a row there has predictions."""
    runs_by_title: dict[str, dict[str, list[Scored]]] = defaultdict(dict)
    all_runs = []
    for board in boards:
        for column in view.estimates_of(board):
            title = f"{board.dataset}, held-out domain {column.name}, by class ({board.rule.title})"
            for row, name in view.named_rows(board):
                for run in row.with_average()[column.index_before].selected.values():
                    runs_by_title[title].setdefault(name, []).append(run)
                    all_runs.append(run)

    confusions: dict[SplitKey, _Confusion | str] = {}
    for key, found in predict(all_runs):
        confusions[key] = found if isinstance(found, str) else _Confusion.of(found)
    details = {}
    for title, runs_by_row in runs_by_title.items():
        tables = _tables_of_domain(runs_by_row, confusions)
        if tables:
            details[title] = tables
    return details
