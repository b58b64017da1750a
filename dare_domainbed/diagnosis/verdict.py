"""What a study means, and which head to try, in plain words."""

from dataclasses import dataclass, field

from dare_domainbed.diagnosis.arms import (
    ADAPTING_HEADS,
    BLIND_HEADS,
    CHEATING_FULL,
    CHEATING_PROBE,
    DARE,
    ENSEMBLE,
    HEADS,
    PROBE,
)
from dare_domainbed.diagnosis.study import Shares, Study, shares_of
from dare_domainbed.report.statistics import CONFIDENCE, Difference, Estimate, ratio_interval

# Below this many points, a share of a gap is mostly noise.
NEGLIGIBLE = 1.0
# No gap is said to be absent while an interval reaches this many points.
_SIZEABLE = 3.0
# A probe has learnt little unless it removes this part of the errors of a constant guess.
_ABOVE_CHANCE = 0.1


@dataclass(frozen=True)
class Advice:
    """A head for an unseen domain, and one for a domain whose inputs are at hand, if that pays."""

    head: str
    gain: float
    """That head's points over the arm at which the gap starts."""
    adapting_head: str | None

    def sentence(self) -> str:
        adapting = (
            f"If the target's unlabelled inputs are at hand, try {self.adapting_head}."
            if self.adapting_head
            else "Adapting to the target's unlabelled inputs gains under a point more."
        )
        caveat = ", though no head gains much without the target" if self.gain < NEGLIGIBLE else ""
        return (
            f"Try {self.head}{caveat}. {adapting} This advice has seen the held-out domains' "
            "labels, so a paper on these domains should report every head."
        )


def advice(study: Study, base: str) -> Advice:
    """Prefer the head that chooses for itself, unless another is clearly ahead."""
    means = {arm: study.arm(arm)[-1].mean for arm in (base, *BLIND_HEADS, *ADAPTING_HEADS)}
    scores = {arm: mean for arm, mean in means.items() if mean is not None}
    head = max(
        (arm for arm in scores if arm not in ADAPTING_HEADS),
        key=lambda arm: scores[arm] + NEGLIGIBLE * (arm == ENSEMBLE),
    )
    ahead = [arm for arm in ADAPTING_HEADS if scores.get(arm, 0) >= scores[head] + NEGLIGIBLE]
    return Advice(
        head, scores[head] - scores[base], max(ahead, key=scores.__getitem__, default=None)
    )


@dataclass(frozen=True)
class Verdict:
    """Which part fails, and the differences that say so."""

    bottleneck: str
    """One of head, features, neither and unknown."""
    sentences: list[str]
    separated: bool = False
    """Whether the trials tell the two shares apart."""
    head: Difference | None = None
    features: Difference | None = None
    dare: Difference | None = None
    gains: dict[str, Difference] = field(default_factory=dict)
    """Each head's points over the arm at which the gap starts."""
    advice: Advice | None = None


def _points(share: Difference) -> str:
    if share.low is not None:
        spread = f"{CONFIDENCE:.0%} interval {share.low:+.1f} to {share.high:+.1f}"
    else:
        spread = "one trial, so no interval" if share.n_pairs < 2 else "the same in every trial"
    return f"{share.mean:+.1f} points ({spread})"


def _may_be_sizeable(share: Difference) -> bool:
    return share.n_pairs < 2 or (share.high or 0) >= _SIZEABLE


def _near_chance(study: Study) -> str:
    probe = study.estimates(lambda scores: scores.in_domain)[-1].mean or 0
    chance = study.estimates(lambda scores: scores.chance)[-1].mean or 0
    if not chance or probe - chance >= _ABOVE_CHANCE * (100 - chance):
        return ""
    return (
        f"No verdict: even on its training domains the probe gets {probe:.0f}%, and always naming "
        f"the commonest class gets {chance:.0f}%."
    )


def _recovered(gain: Estimate, head: Estimate) -> str:
    if gain.mean is None or head.mean is None or head.mean < NEGLIGIBLE:
        return ""
    part = f"That is {gain.mean / head.mean:.0%} of the head's share"
    if len(head.by_trial) < 2:
        return f"{part}."
    if (interval := ratio_interval(gain, head)) is None:
        return "The head's share is too uncertain to say what part of it that is."
    return f"{part} ({CONFIDENCE:.0%} interval {interval[0]:.0%} to {interval[1]:.0%})."


def _labels_needed(study: Study, target: float) -> str:
    means = {count: study.curve(count)[-1].mean for count in study.label_counts()}
    reached = {count: mean for count, mean in means.items() if mean is not None}
    start = reached.pop(0, target)
    if not reached or target - start < NEGLIGIBLE:
        return ""
    answers = []
    for share, words in ((0.5, "half"), (0.9, "nine tenths")):
        enough = [n for n, mean in reached.items() if mean - start >= share * (target - start)]
        answers.append(
            f"{words} with " + (f"{enough[0]:,}" if enough else f"over {max(reached):,}")
        )
    return (
        f"Labelled test-domain rows close the gap from {PROBE} to {CHEATING_PROBE}: "
        f"{', and '.join(answers)}."
    )


def _cautions(shares: Shares) -> list[str]:
    cautions = []
    if len(shares.head[-1].by_trial) == 2:
        cautions.append("The intervals rest on two trials, which can agree by luck. Run a third.")
    if (shares.head[-1].mean or 0) <= -NEGLIGIBLE:
        cautions.append(
            f"{CHEATING_PROBE} is below {shares.base}, though it saw more labels. That overstates "
            f"the features' share, so the verdict counts it from {shares.base}."
        )
    if (shares.features[-1].mean or 0) <= -NEGLIGIBLE:
        cautions.append(
            f"{CHEATING_FULL} is below {CHEATING_PROBE}, so it may have been trained too briefly. "
            "That understates the features' share."
        )
    if shares.rough:
        cautions.append(
            f"With no {CHEATING_FULL} network the features' share is rough. It counts a held-out "
            "domain that is simply harder, is zero for an easier one, and misses features that are "
            "poor in every domain."
        )
    return cautions


def verdict(study: Study) -> Verdict:
    shares = shares_of(study)
    of_head, of_features = shares.head[-1], shares.features[-1]
    base = study.arm(shares.base)[-1]
    over_base = {arm: study.arm(arm)[-1].minus(base) for arm in HEADS if arm != shares.base}
    gains = {arm: Difference.of(gain) for arm, gain in over_base.items() if gain.by_trial}
    head, features = Difference.of(of_head), Difference.of(of_features)
    if head.mean is None or features.mean is None or DARE not in gains:
        return Verdict("unknown", ["No verdict: no trial has every held-out domain."])
    if shares.rough and (near_chance := _near_chance(study)):
        return Verdict("unknown", [near_chance])

    lead = Difference.paired(of_head, of_features)
    separated = lead.low is not None and lead.high is not None and lead.low * lead.high > 0
    # What a cheating probe loses against the base is no fault of the features.
    if max(head.mean, features.mean + min(head.mean, 0)) < NEGLIGIBLE:
        unsure = _may_be_sizeable(head) or _may_be_sizeable(features)
        caveat = ", though these trials cannot rule one out" if unsure else ""
        bottleneck, headline = "neither", f"There is next to no gap to explain{caveat}."
        separated = False
    else:
        bottleneck = "head" if head.mean > features.mean else "features"
        caveat = "" if separated else ", though these trials cannot tell the two shares apart"
        headline = f"More of the gap lies in the {bottleneck}{caveat}."
    ceiling = "the probe's accuracy on the training domains" if shares.rough else CHEATING_FULL
    advised = advice(study, shares.base)
    sentences = [
        headline,
        f"The head's share, from {shares.base} to {CHEATING_PROBE}: {_points(head)}.",
        f"The features' share, from {CHEATING_PROBE} to {ceiling}: {_points(features)}.",
        *(
            f"{arm} against {shares.base}: {_points(gain)}. {_recovered(over_base[arm], of_head)}"
            for arm, gain in gains.items()
        ),
        advised.sentence(),
        _labels_needed(study, study.arm(CHEATING_PROBE)[-1].mean or 0),
        *_cautions(shares),
    ]
    said = [sentence.strip() for sentence in sentences if sentence]
    return Verdict(bottleneck, said, separated, head, features, gains[DARE], gains, advised)
