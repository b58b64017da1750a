import warnings

import numpy as np
import pytest

from dare_domainbed import DAREClassifier, LinearProbe
from dare_domainbed.data.label_sets import label_mismatch
from support import data


@pytest.mark.parametrize(
    ("usual", "odd", "said"),
    [
        ([0, 1, 2], [-1], "label -1"),
        ([0, 1], [-1], "label -1"),
        ([0, 1, 2], [-1, 0, 1, 2], "label -1"),
        (["cat", "dog"], ["-1"], "label -1"),
        ([0, 1], [-1, 1], "label -1"),
        ([0, 1, 2], np.array([1, 2, 3]), "labels 1, 2, 3"),
        ([0, 1], [1, 2], "labels 1, 2"),
        ([1, 2, 3], [0, 1, 2], "has 0, 1, 2"),
        (["0", "1", "2"], ["1", "2", "3"], "'1', '2', '3'"),
        (["cat", "dog"], ["cat", "Dog"], "'Dog'"),
        (["alarm_clock", "bed"], ["alarm clock", "bed"], "'alarm clock'"),
        (["cat", "dog", "horse"], ["cat", "dogs", "horse"], "'dogs'"),
        (["cat", "dog"], ["chat", "chien"], "'chat', 'chien'"),
    ],
)
@pytest.mark.parametrize("others", ["a", "abc"])
def test_a_domain_with_other_labels_is_named(usual, odd, said, others):
    message = label_mismatch({**dict.fromkeys(others, usual), "odd": odd})
    assert "'odd'" in message
    assert said in message


@pytest.mark.parametrize(
    "sets",
    [
        [[0, 1, 2], [0, 1], [1, 2]],
        [[0, 1, 2, 3], [1, 2, 3], [1, 2, 3]],
        [[0, 1], [1, 2], [0, 2]],
        [[0], [1], [2]],
        [[-1, 1], [-1, 1], [1], [-1]],
        [[-1, 0, 1], [-1, 0, 1], [0, 1]],
        [["a", "A"], ["a"], ["A"]],
        [["cat", "dog", "cow"], ["cat", "dog", "hen"]],
        [[-1, 0, 1]],
    ],
    ids=str,
)
def test_a_domain_that_lacks_a_class_is_ordinary(sets):
    assert label_mismatch(dict(enumerate(sets))) is None


@pytest.mark.parametrize("head", [DAREClassifier(), LinearProbe()], ids=repr)
def test_fit_warns_of_an_unlabelled_domain_unless_it_has_no_weight(head):
    X, y, domain = data.domains()
    y = np.where(domain == 2, -1, y)
    with pytest.warns(UserWarning, match="Domain 2 has the label -1") as caught:
        head.fit(X, y, domain)
    assert caught[0].filename == __file__
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert head.fit(X, y, domain, y >= 0).classes_.tolist() == [0, 1, 2]
