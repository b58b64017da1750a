import numpy as np
import pytest
from scipy import stats

from dare_domainbed.diagnosis.arms import HEADS, Scores
from dare_domainbed.diagnosis.study import Study
from dare_domainbed.diagnosis.verdict import verdict
from dare_domainbed.report.statistics import Estimate, ratio_interval


def made_up(dare, cheating_probe, cheating_full):
    """Each arm's points above ERM, by trial."""
    study = Study("made up", ["a"])
    for trial, gains in enumerate(zip(dare, cheating_probe, cheating_full, strict=True)):
        arms = dict(zip(("DARE", "cheating-probe", "cheating-full"), gains, strict=True))
        study.scores[0, trial] = Scores({"ERM": 60, **{k: 60 + v for k, v in arms.items()}})
    return study


def test_the_shares_and_the_labels_needed_are_the_right_differences():
    study = made_up([5], [20], [24])
    study.scores[0, 0].curve = {0: 60, 10: 69, 30: 71, 100: 77}
    text = " ".join(verdict(study).sentences)
    for said in ("cheating-probe: +20.0", "cheating-full: +4.0", "25% of the head", "no interval"):
        assert said in text
    assert "half with 30, and nine tenths with over 100" in text
    study.envs = ["a", "b"]
    assert verdict(study).bottleneck == "unknown"


@pytest.mark.parametrize(
    ("dare", "probe", "full", "bottleneck", "said"),
    [
        ([0, 0, 0], [-6, -6.1, -6.2], [-0.2, 0, -0.3], "neither", "cheating-probe is below ERM"),
        ([0, 0, 0], [9, 10, 11], [3, 4, 4], "head", "trained too briefly"),
        ([0, 0, 0], [-15, 1, 15], [-15, 1, 15], "neither", "cannot rule one out"),
        ([0, 0, 0], [0.1, 0.2, 0.3], [0.3, 0.3, 0.3], "neither", "no gap to explain."),
        ([-4, 2, 8], [-1, 1, 4], [-1, 1, 4], "head", "too uncertain to say what part"),
        (
            [1, 2, 3],
            [10, 10, 10],
            [10, 10, 10],
            "head",
            "20% of the head's share (95% interval -5% to 45%)",
        ),
        ([1, 2], [10, 10.1], [10, 10.2], "head", "rest on two trials"),
        ([1, 1, 1], [2, 3, 2], [20, 21, 22], "features", "+1.0 points (the same in every trial)"),
    ],
)
def test_the_words_follow_the_signs_and_the_intervals(dare, probe, full, bottleneck, said):
    found = verdict(made_up(dare, probe, full))
    assert found.bottleneck == bottleneck
    assert said in " ".join(found.sentences)
    assert ("two trials" in " ".join(found.sentences)) == (len(dare) == 2)


@pytest.mark.parametrize(
    ("points", "head", "adapting_head"),
    [
        ((0, 2.5, 2, 2.9, 1), "Ensemble-probe", None),
        ((0, 4, 2, 4.5, 8), "DARE", "Adaptive-probe"),
        ((-3, -5, -2, 2, 1), "ERM", "T3A-probe"),
    ],
)
def test_each_heads_share_is_given_and_one_is_advised(points, head, adapting_head):
    study = made_up([0], [20], [24])
    study.scores[0, 0].arms.update(zip(HEADS, np.add(60, points), strict=True))
    found = verdict(study)
    assert (found.advice.head, found.advice.adapting_head) == (head, adapting_head)
    doubt = ", though no head gains much" if head == "ERM" else "."
    assert f"Try {head}{doubt}" in " ".join(found.sentences)
    for arm, gain in zip(HEADS, points, strict=True):
        [said] = [one for one in found.sentences if one.startswith(f"{arm} against ERM")]
        assert f"That is {gain / 20:.0%} of the head's share" in said


@pytest.mark.parametrize("seed", range(10))
def test_a_t_test_just_rejects_each_end_of_a_ratios_interval(seed):
    random = np.random.RandomState(seed)
    top, bottom = random.randn(5), 1 + random.randn(5)
    ends = ratio_interval(*(Estimate.of(dict(enumerate(side))) for side in (top, bottom)))
    assert (ends is None) == (stats.ttest_1samp(bottom, 0).pvalue > 0.05)
    for end in ends or ():
        assert stats.ttest_1samp(top - end * bottom, 0).pvalue == pytest.approx(0.05)
