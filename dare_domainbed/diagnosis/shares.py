"""The gap to the cheating arms, cut into the head's share and the features'."""

from dataclasses import dataclass

from dare_domainbed.diagnosis.arms import CHEATING_FULL, CHEATING_PROBE, ERM, PROBE
from dare_domainbed.diagnosis.study import Study
from dare_domainbed.report.statistics import Estimate

# Below this many points, a share of a gap is mostly noise.
NEGLIGIBLE = 1.0


@dataclass(frozen=True)
class Shares:
    """In points, for each held-out domain and then their average."""

    head: list[Estimate]
    features: list[Estimate]
    base: str
    """The arm at which the gap starts."""
    rough: bool
    """Whether the probe's accuracy on the training domains stands in for cheating-full."""


def _steps(upper: list[Estimate], lower: list[Estimate]) -> list[Estimate]:
    return list(map(Estimate.minus, upper[:-1], lower[:-1]))


def _at_least_zero(share: Estimate) -> Estimate:
    return share if (share.mean or 0) >= 0 else Estimate.of(dict.fromkeys(share.by_trial, 0.0))


def shares_of(study: Study) -> Shares:
    base = ERM if any(ERM in measures.arms for measures in study.measures.values()) else PROBE
    cheating = study.arm(CHEATING_PROBE)
    head, features = _steps(cheating, study.arm(base)), _steps(study.arm(CHEATING_FULL), cheating)
    rough = not Estimate.average(features).by_trial
    if rough:
        # A bad domain lowers this ceiling whenever it is a training domain. With their signs, those
        # negative shares would cancel its own in the average.
        ceiling = study.estimates(lambda measures: measures.in_domain)
        features = list(map(_at_least_zero, _steps(ceiling, cheating)))
    return Shares(
        [*head, Estimate.average(head)], [*features, Estimate.average(features)], base, rough
    )
