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
        """Give the advice in words."""
        first = f"Try {self.head}."
        if self.gain < NEGLIGIBLE:
            first = f"Try {self.head}, though no head gains much without the target."
        if self.adapting_head:
            second = f"If the target's unlabelled inputs are at hand, try {self.adapting_head}."
        else:
            second = "Adapting to the target's unlabelled inputs gains under a point more."
        return (
            f"{first} {second} This advice has seen the held-out domains' labels, so a paper on "
            "these domains should report every head."
        )


def advice(study: Study, base: str) -> Advice:
    """Recommend the head that chooses for itself, unless another is clearly ahead."""
    means = {}
    for arm in (base, *BLIND_HEADS, *ADAPTING_HEADS):
        mean = study.arm(arm)[-1].mean
        if mean is not None:
            means[arm] = mean

    def merit(arm: str) -> float:
        return means[arm] + NEGLIGIBLE if arm == ENSEMBLE else means[arm]

    head = max((arm for arm in means if arm not in ADAPTING_HEADS), key=merit)
    ahead = [arm for arm in ADAPTING_HEADS if means.get(arm, 0) >= means[head] + NEGLIGIBLE]
    return Advice(head, means[head] - means[base], max(ahead, key=merit, default=None))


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
    """Give a difference in points, with its interval or why it has none."""
    if share.low is not None:
        spread = f"{CONFIDENCE:.0%} interval {share.low:+.1f} to {share.high:+.1f}"
    elif share.n_pairs < 2:
        spread = "one trial, so no interval"
    else:
        spread = "the same in every trial"
    return f"{share.mean:+.1f} points ({spread})"


def _may_be_sizeable(share: Difference) -> bool:
    return share.n_pairs < 2 or (share.high or 0) >= _SIZEABLE


def _near_chance(study: Study) -> str:
    """Say that the probe has learnt too little for a verdict, or give nothing if it has not."""
    probe = study.estimates(lambda scores: scores.in_domain)[-1].mean or 0
    chance = study.estimates(lambda scores: scores.chance)[-1].mean or 0
    if not chance or probe - chance >= _ABOVE_CHANCE * (100 - chance):
        return ""
    return (
        f"No verdict: even on its training domains the probe gets {probe:.0f}%, and always naming "
        f"the commonest class gets {chance:.0f}%."
    )


def _recovered(gain: Estimate, head: Estimate) -> str:
    """Say what part of the head's share a gain is, if there is a share to speak of."""
    if gain.mean is None or head.mean is None or head.mean < NEGLIGIBLE:
        return ""
    part = f"That is {gain.mean / head.mean:.0%} of the head's share"
    if len(head.by_trial) < 2:
        return f"{part}."
    interval = ratio_interval(gain, head)
    if interval is None:
        return "The head's share is too uncertain to say what part of it that is."
    return f"{part} ({CONFIDENCE:.0%} interval {interval[0]:.0%} to {interval[1]:.0%})."


def _labels_needed(study: Study) -> str:
    """Say how many labelled rows close the gap to the cheating probe, if there is one."""
    target = study.arm(CHEATING_PROBE)[-1].mean or 0
    means = {}
    for count in study.label_counts():
        mean = study.curve(count)[-1].mean
        if mean is not None:
            means[count] = mean
    start = means.pop(0, target)
    if not means or target - start < NEGLIGIBLE:
        return ""
    answers = []
    for share, words in ((0.5, "half"), (0.9, "nine tenths")):
        enough = [count for count in means if means[count] - start >= share * (target - start)]
        if enough:
            answers.append(f"{words} with {enough[0]:,}")
        else:
            answers.append(f"{words} with over {max(means):,}")
    return (
        f"Labelled test-domain rows close the gap from {PROBE} to {CHEATING_PROBE}: "
        f"{', and '.join(answers)}."
    )


def _cautions(shares: Shares) -> list[str]:
    """Say what may make the two shares misleading."""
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


def _gains_over(study: Study, base: str) -> dict[str, Estimate]:
    """Give each head's points over the arm `base`, averaged over the held-out domains."""
    gains = {}
    for arm in HEADS:
        gain = study.arm(arm)[-1].minus(study.arm(base)[-1])
        if arm != base and gain.by_trial:
            gains[arm] = gain
    return gains


def _larger_share(head: Estimate, features: Estimate) -> tuple[str, bool, str]:
    """Give the bottleneck, whether the trials tell the shares apart, and a sentence on both."""
    assert head.mean is not None
    assert features.mean is not None
    # What a cheating probe loses against the base is no fault of the features.
    if max(head.mean, features.mean + min(head.mean, 0)) < NEGLIGIBLE:
        is_unsure = any(_may_be_sizeable(Difference.of(share)) for share in (head, features))
        caveat = ", though these trials cannot rule one out" if is_unsure else ""
        return "neither", False, f"There is next to no gap to explain{caveat}."
    bottleneck = "head" if head.mean > features.mean else "features"
    lead = Difference.paired(head, features)
    separated = lead.low is not None and lead.high is not None and lead.low * lead.high > 0
    caveat = "" if separated else ", though these trials cannot tell the two shares apart"
    return bottleneck, separated, f"More of the gap lies in the {bottleneck}{caveat}."


def verdict(study: Study) -> Verdict:
    """Say which part fails, by how much, and which head to try."""
    shares = shares_of(study)
    # Only the trials that have every held-out domain count.
    head_share = Estimate.of(shares.head[-1].by_trial)
    features_share = Estimate.of(shares.features[-1].by_trial)
    over_base = _gains_over(study, shares.base)
    if head_share.mean is None or features_share.mean is None or DARE not in over_base:
        return Verdict("unknown", ["No verdict: no trial has every held-out domain."])
    if shares.rough and _near_chance(study):
        return Verdict("unknown", [_near_chance(study)])

    bottleneck, separated, headline = _larger_share(head_share, features_share)
    head = Difference.of(head_share)
    features = Difference.of(features_share)
    gains = {arm: Difference.of(gain) for arm, gain in over_base.items()}
    advised = advice(study, shares.base)
    ceiling = "the probe's accuracy on the training domains" if shares.rough else CHEATING_FULL
    sentences = [
        headline,
        f"The head's share, from {shares.base} to {CHEATING_PROBE}: {_points(head)}.",
        f"The features' share, from {CHEATING_PROBE} to {ceiling}: {_points(features)}.",
    ]
    for arm, gain in gains.items():
        recovered = _recovered(over_base[arm], shares.head[-1])
        sentences.append(f"{arm} against {shares.base}: {_points(gain)}. {recovered}".strip())
    sentences += [advised.sentence(), _labels_needed(study), *_cautions(shares)]
    sentences = [sentence for sentence in sentences if sentence]
    return Verdict(bottleneck, sentences, separated, head, features, gains[DARE], gains, advised)
