"""One backbone's results on one dataset, and their gap cut into two shares."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from dare_domainbed.diagnosis.arms import CHEATING_FULL, CHEATING_PROBE, ERM, PROBE, Scores
from dare_domainbed.report.statistics import Estimate


@dataclass
class Study:
    """The results of every held-out domain and trial."""

    dataset: str
    envs: Sequence[str]
    scores: dict[tuple[int, int], Scores] = field(default_factory=dict)
    """By (test env, trial)."""
    notes: list[str] = field(default_factory=list)

    def estimates(self, pick: Callable[[Scores], float | None]) -> list[Estimate]:
        """Give one estimate for each held-out domain, and then their average."""
        by_env: list[dict[int, float]] = [{} for _ in self.envs]
        for (env, trial), scores in self.scores.items():
            value = pick(scores)
            if value is not None:
                by_env[env][trial] = value
        cells = list(map(Estimate.of, by_env))
        return [*cells, Estimate.average(cells)]

    def arm(self, name: str) -> list[Estimate]:
        return self.estimates(lambda scores: scores.arms.get(name))

    def control(self, name: str) -> list[Estimate]:
        return self.estimates(lambda scores: scores.control.get(name))

    def curve(self, count: int) -> list[Estimate]:
        return self.estimates(lambda scores: scores.curve.get(count))

    def geometry(self, name: str) -> list[Estimate]:
        return self.estimates(lambda scores: scores.geometry.get(name))

    def label_counts(self) -> list[int]:
        """Give the numbers of labelled rows at which the curve has a point."""
        counts: set[int] = set()
        for scores in self.scores.values():
            counts.update(scores.curve)
        return sorted(counts)


@dataclass(frozen=True)
class Shares:
    """The gap to the cheating arms in points, for each held-out domain and then their average."""

    head: list[Estimate]
    features: list[Estimate]
    base: str
    """The arm at which the gap starts."""
    rough: bool
    """Whether the probe's accuracy on the training domains stands in for cheating-full."""


def _gaps(upper: list[Estimate], lower: list[Estimate]) -> list[Estimate]:
    """Subtract two arms on each held-out domain. Their averages, which come last, are left out."""
    return list(map(Estimate.minus, upper[:-1], lower[:-1]))


def _at_least_zero(share: Estimate) -> Estimate:
    if share.mean is not None and share.mean < 0:
        return Estimate.of(dict.fromkeys(share.by_trial, 0.0))
    return share


def shares_of(study: Study) -> Shares:
    """Cut the gap in two: up to the cheating probe, and from there to the cheating network."""
    base = ERM if any(ERM in scores.arms for scores in study.scores.values()) else PROBE
    cheating = study.arm(CHEATING_PROBE)
    head = _gaps(cheating, study.arm(base))
    features = _gaps(study.arm(CHEATING_FULL), cheating)
    rough = not Estimate.average(features).by_trial
    if rough:
        # A bad domain lowers this ceiling whenever it is a training domain. With their signs, those
        # negative shares would cancel its own in the average.
        ceiling = study.estimates(lambda scores: scores.in_domain)
        features = list(map(_at_least_zero, _gaps(ceiling, cheating)))
    return Shares(
        [*head, Estimate.average(head)], [*features, Estimate.average(features)], base, rough
    )
