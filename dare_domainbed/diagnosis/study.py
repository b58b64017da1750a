"""The measures of every held-out domain and trial of one backbone on one dataset."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from dare_domainbed.diagnosis.arms import Case, Measures, run_arms
from dare_domainbed.diagnosis.geometry import measure_geometry
from dare_domainbed.errors import UserError
from dare_domainbed.report.statistics import Estimate


def measure(cases: Sequence[Case], n_hparams: int) -> Iterator[Measures]:
    """Measure cases that differ only in the domain that they hold out."""
    geometry = None
    try:
        for case in cases:
            measures = run_arms(case, n_hparams)
            geometry = geometry or measure_geometry(case)
            measures.geometry = geometry[case.test_env]
            yield measures
    except UserError:
        raise
    except ValueError as error:
        largest = np.maximum(case.features.X.max(0), -case.features.X.min(0))
        raise UserError(
            f"The heads cannot be fitted. The largest feature is column {largest.argmax()}, which "
            f"reaches {largest.max():.3g}. {error}"
        ) from error


@dataclass
class Study:
    """The measures of one backbone on one dataset."""

    dataset: str
    envs: Sequence[str]
    measures: dict[tuple[int, int], Measures] = field(default_factory=dict)
    """By (test env, trial)."""
    notes: list[str] = field(default_factory=list)

    def estimates(self, pick: Callable[[Measures], float | None]) -> list[Estimate]:
        """Give one estimate for each held-out domain, and then their average."""
        by_env: list[dict[int, float]] = [{} for _ in self.envs]
        for (env, trial), measures in self.measures.items():
            if (value := pick(measures)) is not None:
                by_env[env][trial] = value
        cells = list(map(Estimate.of, by_env))
        return [*cells, Estimate.average(cells)]

    def arm(self, name: str) -> list[Estimate]:
        return self.estimates(lambda measures: measures.arms.get(name))

    def control(self, name: str) -> list[Estimate]:
        return self.estimates(lambda measures: measures.control.get(name))

    def curve(self, count: int) -> list[Estimate]:
        return self.estimates(lambda measures: measures.curve.get(count))

    def geometry(self, name: str) -> list[Estimate]:
        return self.estimates(lambda measures: measures.geometry.get(name))

    def label_counts(self) -> list[int]:
        return sorted({count for measures in self.measures.values() for count in measures.curve})
