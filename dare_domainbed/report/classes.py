"""Each class's accuracy, and which classes are taken for which."""

from collections.abc import Mapping, Sequence

import numpy as np

from dare_domainbed.report.document import Table

_MOST_CLASSES_IN_A_MATRIX = 70
_COMMONEST_ERRORS = 30


def _confusion(title: str, counts: np.ndarray, classes: Sequence[str]) -> Table:
    if len(classes) <= _MOST_CLASSES_IN_A_MATRIX:
        rows = [[name, *map(str, row)] for name, row in zip(classes, counts, strict=True)]
        return Table(f"{title}: confusion matrix", ["True class, predicted as", *classes], rows)
    errors = counts * ~np.eye(len(classes), dtype=bool)
    places = zip(
        *np.unravel_index(np.argsort(-errors, None)[:_COMMONEST_ERRORS], errors.shape), strict=True
    )
    rows = [[classes[true], classes[said], str(errors[true, said])] for true, said in places]
    return Table(f"{title}: the commonest confusions", ["True class", "Predicted as", "Rows"], rows)


def class_tables(confusions: Mapping[str, np.ndarray], classes: Sequence[str]) -> list[Table]:
    """`confusions` has each row's counts (true class, predicted class), summed over its trials."""
    rows = [
        [
            name,
            *(
                f"{100 * row[k] / row.sum():.1f}" if row.any() else ""
                for k, row in enumerate(counts)
            ),
        ]
        for name, counts in confusions.items()
    ]
    note = "Counts are summed over the trials. A class that the split lacks has no accuracy."
    matrices = (_confusion(name, counts, classes) for name, counts in confusions.items())
    return [Table("Accuracy for each class (%)", ["Algorithm", *classes], rows, [note]), *matrices]
