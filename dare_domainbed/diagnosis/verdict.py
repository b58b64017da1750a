"""What a study means, in plain words."""

from dataclasses import dataclass

from dare_domainbed.diagnosis.arms import CHEATING_FULL, CHEATING_PROBE, DARE, ERM, PROBE
from dare_domainbed.diagnosis.study import Study
from dare_domainbed.report.statistics import CONFIDENCE, Difference, Estimate

# Below this many points, a share of a gap is mostly noise.
_NEGLIGIBLE = 1.0


@dataclass(frozen=True)
class Verdict:
    bottleneck: str
    """One of head, features and neither; or unknown, when a held-out domain is missing."""
    sentences: list[str]
    separated: bool = False
    """Whether the trials tell the two shares apart."""
    head: Difference | None = None
    features: Difference | None = None
    dare: Difference | None = None


def _points(difference: Difference) -> str:
    if difference.low is None:
        return f"{difference.mean:+.1f} points (no interval from {difference.n_pairs} trial(s))"
    interval = f"{CONFIDENCE:.0%} interval {difference.low:+.1f} to {difference.high:+.1f}"
    return f"{difference.mean:+.1f} points ({interval})"


def _less(a: Estimate, b: Estimate) -> Estimate:
    shared = a.by_trial.keys() & b.by_trial.keys()
    return Estimate.of({trial: a.by_trial[trial] - b.by_trial[trial] for trial in shared})


def _labels_needed(study: Study, target: float) -> str:
    means = {count: study.curve(count)[-1].mean for count in study.label_counts()}
    reached = {count: mean for count, mean in means.items() if mean is not None}
    start = reached.pop(0, target)
    if not reached or target - start < _NEGLIGIBLE:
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


def verdict(study: Study) -> Verdict:
    present = {arm for measures in study.measures.values() for arm in measures.arms}
    base_name = ERM if ERM in present else PROBE
    base, cheating, dare = (study.arm(name)[-1] for name in (base_name, CHEATING_PROBE, DARE))
    ceiling, ceiling_name = study.arm(CHEATING_FULL)[-1], CHEATING_FULL
    stand_in = not ceiling.by_trial.keys() & cheating.by_trial.keys()
    if stand_in:
        ceiling = study.estimates(lambda measures: measures.in_domain)[-1]
        ceiling_name = "the probe's accuracy on the training domains"
    head, features = Difference.paired(cheating, base), Difference.paired(ceiling, cheating)
    gain = Difference.paired(dare, base)
    if head.mean is None or features.mean is None or gain.mean is None:
        return Verdict("unknown", ["No verdict: no trial has every held-out domain."])

    lead = Difference.paired(_less(cheating, base), _less(ceiling, cheating))
    separated = lead.low is not None and lead.high is not None and lead.low * lead.high > 0
    if max(head.mean, features.mean) < _NEGLIGIBLE:
        bottleneck, headline = "neither", "There is next to no gap to explain."
    else:
        bottleneck = "head" if head.mean > features.mean else "features"
        doubt = "" if separated else ", though these trials cannot tell the two shares apart"
        headline = f"More of the gap lies in the {bottleneck}{doubt}."
    recovered = ""
    if head.mean >= _NEGLIGIBLE:
        share = f"{gain.mean / head.mean:.0%}" if gain.mean > 0 else "none"
        recovered = f", so it recovers {share} of the head's share"
    sentences = [
        headline,
        f"The head's share, from {base_name} to {CHEATING_PROBE}: {_points(head)}.",
        f"The features' share, from {CHEATING_PROBE} to {ceiling_name}: {_points(features)}.",
        f"{DARE} against {base_name}: {_points(gain)}{recovered}.",
        _labels_needed(study, cheating.mean or 0),
    ]
    if stand_in:
        sentences.append(
            f"With no {CHEATING_FULL} network the features' share is rough: it also counts a test "
            "domain that is simply harder, and misses features that are poor in every domain."
        )
    return Verdict(bottleneck, list(filter(None, sentences)), separated, head, features, gain)
