import enum
from datetime import date

import numpy as np
import pytest

from dare_domainbed import DAREClassifier, DARERegressor
from support import data

Colour = enum.Enum("Colour", "RED GREEN BLUE")


@pytest.mark.parametrize("container", [list, np.array, lambda labels: np.array(labels, object)])
@pytest.mark.parametrize(
    "names",
    [[5, 7, 9], [*"abc"], [b"a", b"b", b"c"], list(Colour), [date(2020, 1, d) for d in (1, 2, 3)]],
)
def test_labels_of_any_type_give_the_same_predictions(container, names):
    X, y, domain = data.domains()
    numbered, labels = DAREClassifier().fit(X, y, domain), container([names[k] for k in y])
    head = DAREClassifier().fit(X, labels, domain)
    assert head.predict(X).tolist() == [names[k] for k in numbered.predict(X)]
    assert head.score(X, labels) == numbered.score(X, y)


@pytest.mark.parametrize("container", [list, lambda labels: np.array(labels, object)])
@pytest.mark.parametrize("missing", [None, float("nan"), float("inf")])
@pytest.mark.parametrize(
    ("head", "kind"), [(DAREClassifier(), str), (DAREClassifier(), int), (DARERegressor(), float)]
)
def test_a_missing_label_is_refused(container, missing, head, kind):
    X, y, domain = data.domains()
    with pytest.raises(ValueError, match=r"missing|NaN|infinity"):
        head.fit(X, container([*map(kind, y[1:]), missing]), domain)
