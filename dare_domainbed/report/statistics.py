"""Means with DomainBed's error bar, and differences paired by trial."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

CONFIDENCE = 0.95
TIE = 1e-9  # Numbers closer than this differ only by rounding.


def span(counts: Iterable[int]) -> str:
    """Give the range of the counts that are not zero, as "3" or "2-3"."""
    present = sorted(set(counts) - {0}) or [0]
    if len(present) == 1:
        return str(present[0])
    return f"{present[0]}-{present[-1]}"


@dataclass(frozen=True)
class Estimate:
    """A mean over trials. Without any, it is an empty cell."""

    mean: float | None = None
    stderr: float | None = None
    n_trials: int = 0
    by_trial: Mapping[int, float] = field(default_factory=dict)

    @classmethod
    def of(cls, by_trial: Mapping[int, float]) -> "Estimate":
        """Give the mean of these trials' values, with an error bar if there are several."""
        values = [by_trial[trial] for trial in sorted(by_trial)]
        if not values:
            return cls()
        # DomainBed's error bar divides the population deviation, not the sample's, by root n.
        stderr = float(np.std(values) / np.sqrt(len(values))) if len(values) > 1 else None
        return cls(float(np.mean(values)), stderr, len(values), by_trial)

    @classmethod
    def average(cls, parts: Sequence["Estimate"]) -> "Estimate":
        """Average over domains or datasets. There is no average if one is missing."""
        means = [part.mean for part in parts if part.mean is not None]
        if not parts or len(means) < len(parts):
            return cls()
        shared = set.intersection(*(set(part.by_trial) for part in parts))
        by_trial = {}
        for trial in shared:
            by_trial[trial] = float(np.mean([part.by_trial[trial] for part in parts]))
        if shared and all(part.n_trials == len(shared) for part in parts):
            return cls.of(by_trial)
        return cls(float(np.mean(means)), None, min(part.n_trials for part in parts), by_trial)

    def minus(self, other: "Estimate") -> "Estimate":
        """Subtract trial by trial, over the trials that both have."""
        shared = self.by_trial.keys() & other.by_trial.keys()
        return Estimate.of(
            {trial: self.by_trial[trial] - other.by_trial[trial] for trial in shared}
        )

    def text(self, digits: int = 1) -> str:
        """Give the mean and its error bar, or X for an empty cell."""
        if self.mean is None:
            return "X"
        error = "" if self.stderr is None else f" ± {self.stderr:.{digits}f}"
        return f"{self.mean:.{digits}f}{error}"


@dataclass(frozen=True)
class Difference:
    """A paired difference, with its interval and t-test if the trials allow them."""

    mean: float | None
    n_pairs: int
    low: float | None = None
    high: float | None = None
    p_value: float | None = None

    @classmethod
    def paired(cls, ours: Estimate, baseline: Estimate) -> "Difference":
        return cls.of(ours.minus(baseline))

    @classmethod
    def of(cls, gap: Estimate) -> "Difference":
        """Test the trials' differences against zero, unless they are too few or all alike."""
        values = [gap.by_trial[trial] for trial in sorted(gap.by_trial)]
        mean = Estimate.of(gap.by_trial).mean
        if len(values) < 2 or np.ptp(values) < TIE:
            return cls(mean, len(values))
        from scipy import stats  # It takes most of a second to import.

        test = stats.ttest_1samp(values, 0)
        low, high = map(float, test.confidence_interval(CONFIDENCE))
        return cls(mean, len(values), low, high, float(test.pvalue))

    def text(self, digits: int = 1) -> str:
        """Give the signed mean with its interval and p-value, or with why it has none."""
        if self.mean is None:
            return "no shared trial"
        if self.p_value is None:
            reason = "too few trials to test" if self.n_pairs < 2 else "the same in every trial"
            return f"{self.mean:+.{digits}f} ({reason})"
        mean, low, high = (f"{value:+.{digits}f}" for value in (self.mean, self.low, self.high))
        return f"{mean} [{low}, {high}] p={self.p_value:.2g}"


def ratio_interval(numerator: Estimate, denominator: Estimate) -> tuple[float, float] | None:
    """Give Fieller's interval for the ratio of two paired means, or None if it has no ends."""
    trials = sorted(numerator.by_trial.keys() & denominator.by_trial.keys())
    if len(trials) < 2:
        return None
    from scipy import stats

    above = [numerator.by_trial[trial] for trial in trials]
    below = [denominator.by_trial[trial] for trial in trials]
    pairs = np.array([above, below])
    means = pairs.mean(1)
    critical_t = stats.t.ppf((1 + CONFIDENCE) / 2, len(trials) - 1)
    noise = critical_t**2 * np.cov(pairs) / len(trials)
    # The ends are the r at which a t-test of numerator - r * denominator just rejects zero.
    [[constant, linear], [_, square]] = np.outer(means, means) - noise
    if square <= 0:
        return None
    half = np.sqrt(max(linear**2 - square * constant, 0))
    return float((linear - half) / square), float((linear + half) / square)
