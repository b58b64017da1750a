import numpy as np
import pytest

from dare_domainbed import AdaptiveProbe, DAREClassifier, EnsembleProbe, LinearProbe, fit_many
from dare_domainbed.data.features import Features
from dare_domainbed.data.label_sets import label_mismatch
from dare_domainbed.data.splits import Holdout, split_domains
from dare_domainbed.evaluation.evaluate import Draws, evaluate
from dare_domainbed.evaluation.source import GivenFeatures
from dare_domainbed.heads import registry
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


CLASSIFIERS = [DAREClassifier, LinearProbe, EnsembleProbe, AdaptiveProbe]


@pytest.mark.parametrize("cls", CLASSIFIERS)
def test_fit_refuses_an_unlabelled_domain_unless_it_has_no_weight(cls):
    X, y, domain = data.domains()
    y, head = np.where(domain == 2, -1, y), cls()
    with pytest.raises(ValueError, match=r"Domain 2 has the label -1.*check_labels=False"):
        head.fit(X, y, domain)
    assert not hasattr(head, "classes_")
    assert head.fit(X, y, domain, y >= 0).classes_.tolist() == [0, 1, 2]


@pytest.mark.parametrize("cls", CLASSIFIERS)
def test_labels_that_the_user_vouches_for_are_fitted_as_they_are(cls):
    X, y, domain = data.domains()
    head = cls(check_labels=False).fit(X, y + (domain == 2), domain)
    assert head.classes_.tolist() == [0, 1, 2, 3]


def test_one_head_that_does_not_check_lets_no_other_through():
    X, y, domain = data.domains()
    heads = [LinearProbe(check_labels=False), LinearProbe()]
    with pytest.raises(ValueError, match="seems to count from 1"):
        fit_many(heads, X, y + (domain == 2), domain)


class _Wrapping:
    def fit(self, X, y, sample_domain=None):
        self.inner = LinearProbe().fit(X, y, sample_domain)
        return self

    def predict(self, X):
        return self.inner.predict(X)


@pytest.mark.parametrize("head", ["ERM-probe", "Wrapping"])
def test_a_sweep_does_not_take_absent_classes_for_shifted_labels(head, monkeypatch):
    monkeypatch.setitem(registry._SPECS, "Wrapping", registry.HeadSpec({}, _Wrapping, version=""))
    X, y, domain = data.domains()
    kept = y != np.array([2, 0, -1])[domain]  # The training domains have 0, 1 and 1, 2.
    rows = Features(X[kept].astype(np.float32), y[kept], domain[kept])
    holdout = Holdout(split_domains(rows.domain, 0), [2])
    [evaluation] = evaluate(GivenFeatures(rows, ()), holdout, [Draws(head, [{}])])
    assert set(evaluation.predictors[0].logits(rows.X).argmax(1)) == {0, 1, 2}
    assert not evaluation.fit_summary(0).warnings
    trained = rows.take(holdout.training_rows())
    with pytest.raises(ValueError, match="seems to count from 1"):
        LinearProbe().fit(trained.X, trained.y, trained.domain)
