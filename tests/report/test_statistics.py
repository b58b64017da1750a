import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from dare_domainbed.report.statistics import Difference, Estimate


@given(seed=st.integers(0, 999), n_trials=st.integers(2, 6))
def test_a_difference_is_scipys_paired_test_over_the_shared_trials(seed, n_trials):
    ours, theirs = np.random.RandomState(seed).uniform(0, 100, (2, n_trials))
    found = Difference.paired(
        Estimate.of(dict(enumerate([*ours, 99]))), Estimate.of(dict(enumerate(theirs)))
    )
    judge = stats.ttest_rel(ours, theirs)
    assert [found.low, found.high, found.p_value] == pytest.approx(
        [*judge.confidence_interval(), judge.pvalue]
    )


def test_the_error_bar_divides_the_population_deviation():
    assert Estimate.of({0: 70, 1: 74}).text(2) == "72.00 ± 1.41"
    assert Estimate.of({0: 70}).text() == "70.0"


def test_an_average_needs_every_part_and_has_an_error_bar_only_over_like_trials():
    both, one = Estimate.of({0: 70, 1: 74}), Estimate.of({0: 60})
    assert Estimate.average([both, both]).text() == "72.0 ± 1.4"
    assert Estimate.average([both, one]).text() == "66.0"
    assert Estimate.average([both, Estimate()]).text() == "X"
