"""The cheating experiment on one held-out domain and trial.

Every arm is scored on the test domain's out split. No function here hands those rows to a fit or
to a choice between fits: they are read in `HeldOutCase.score` alone.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from dare_domainbed.data.feature_checks import MIN_DOMAIN_ROWS
from dare_domainbed.data.features import Features
from dare_domainbed.data.splits import Holdout, Split, seed_hash
from dare_domainbed.errors import UserError
from dare_domainbed.evaluation.evaluate import Draws, Evaluation, evaluate
from dare_domainbed.evaluation.predictions import Predictions, Scorer
from dare_domainbed.evaluation.source import FeatureSource
from dare_domainbed.heads import registry
from dare_domainbed.store.job import Hparams

ERM, PROBE, DARE = "ERM", "ERM-probe", "DARE"
ENSEMBLE, T3A, ADAPTIVE = "Ensemble-probe", "T3A-probe", "Adaptive-probe"
BLIND_HEADS, ADAPTING_HEADS = (PROBE, DARE, ENSEMBLE), (T3A, ADAPTIVE)
HEADS = (*BLIND_HEADS, *ADAPTING_HEADS)
CHEATING_PROBE, CHEATING_FULL = "cheating-probe", "cheating-full"
_LABEL_COUNTS = (10, 30, 100, 300, 1_000, 3_000, 10_000, 30_000)
_TUNING_SHARE = 0.2  # Of the labelled rows, as DomainBed holds out of each domain.


@dataclass(frozen=True)
class HeldOutCase:
    """One source, with one domain held out in one trial."""

    source: FeatureSource
    splits: Sequence[Split]
    test_env: int
    trial: int
    device: Any = None

    @property
    def features(self) -> Features:
        return self.source.features

    @cached_property
    def labelled(self) -> np.ndarray:
        """The test-domain rows that a cheating arm may see, in a random order."""
        random = np.random.RandomState(seed_hash("labelled", self.trial, self.test_env))
        return random.permutation(self.splits[self.test_env].in_rows)

    def score(self, predictor: Scorer, features: Features | None = None) -> float:
        """Give a predictor's accuracy on the held-out domain's out split, in percent."""
        scored = (features or self.features).take(self.splits[self.test_env].out_rows)
        return 100 * Predictions.of(predictor, scored).accuracy()

    def _validation_rows(self) -> dict[int, np.ndarray]:
        rows = {env: split.out_rows for env, split in enumerate(self.splits)}
        del rows[self.test_env]
        return rows

    def validate(self, evaluation: Evaluation) -> np.ndarray:
        """Give each draw's mean accuracy on the training domains' out splits."""
        by_env = [
            _accuracies(evaluation, env, rows) for env, rows in self._validation_rows().items()
        ]
        return 100 * np.mean(by_env, axis=0)

    def chance(self) -> float:
        """Give what `validate` would for the best head that always names one class."""
        class_shares = []
        for rows in self._validation_rows().values():
            counts = np.bincount(self.features.y[rows], minlength=self.features.n_classes)
            class_shares.append(counts / len(rows))
        return 100 * float(np.mean(class_shares, axis=0).max())

    def evaluate(self, searches: Sequence[Draws], *revealed: np.ndarray) -> list[Evaluation]:
        """Fit heads on the training domains, and on any `revealed` rows of the held-out one."""
        holdout = Holdout(self.splits, [self.test_env], revealed)
        return evaluate(self.source, holdout, searches, self.device)

    def score_with_labels(self, probe: Hparams, revealed: np.ndarray) -> float:
        """Score a probe that is also fitted on these rows of the held-out domain."""
        [evaluation] = self.evaluate([Draws(PROBE, [probe])], revealed)
        return self.score(evaluation.predictors[0])


def _accuracies(evaluation: Evaluation, env: int, rows: np.ndarray) -> list[float]:
    return [predictions.accuracy() for [predictions] in evaluation.predict(env, rows)]


@dataclass
class Scores:
    """All in percent, but for `n_scored` and `geometry`."""

    arms: dict[str, float] = field(default_factory=dict)
    control: dict[str, float] = field(default_factory=dict)
    """The arms again, on the backbone before it was fine-tuned."""
    curve: dict[int, float] = field(default_factory=dict)
    """The number of labelled test-domain rows -> the probe's accuracy."""
    in_domain: float = 0.0
    """The probe's accuracy on the training domains' out splits."""
    chance: float = 0.0
    """The accuracy there of always naming their commonest class."""
    n_scored: int = 0
    geometry: dict[str, float] = field(default_factory=dict)


def _search(head: str, n_hparams: int, trial: int) -> Draws:
    """Give a head's draws. One that has nothing to draw gets a single one."""
    head_spec = registry.head_spec(head)
    if not any(draw for _, draw in head_spec.space.values()):
        n_hparams = 1
    return Draws(head, [head_spec.of_draw(draw, trial) for draw in range(n_hparams)])


def _last_of_the_best(values: np.ndarray) -> int:
    """Give the index of the largest value. Of equals, DomainBed takes the last."""
    return len(values) - 1 - int(values[::-1].argmax())


def _run_honest_heads(case: HeldOutCase, searches: Sequence[Draws], scores: Scores) -> Hparams:
    """Score each head's best draw by the training domains, and give the probe's hparams."""
    for evaluation in case.evaluate(searches):
        draws = evaluation.draws
        best = 0
        if draws.head == PROBE or len(draws.hparams) > 1:
            validation = case.validate(evaluation)
            best = _last_of_the_best(validation)
        scores.arms[draws.head] = case.score(evaluation.predictors_for(case.test_env)[best])
        if draws.head == PROBE:
            scores.in_domain = float(validation[best])
            probe_hparams = draws.hparams[best]
    return probe_hparams


def _tuned_with_labels(case: HeldOutCase, probes: Draws) -> Hparams:
    """Choose the cheating probe's draw on some of the labelled rows, having fitted on the rest."""
    n_tuning = max(int(len(case.labelled) * _TUNING_SHARE), 1)
    [evaluation] = case.evaluate([probes], case.labelled[n_tuning:])
    accuracies = _accuracies(evaluation, case.test_env, case.labelled[:n_tuning])
    return probes.hparams[int(np.argmax(accuracies))]


def run_arms(case: HeldOutCase, n_hparams: int, curve: bool = True) -> Scores:
    """Score every head and the cheating probe. With `curve`, also the probe with few labels."""
    if min(len(split.in_rows) + len(split.out_rows) for split in case.splits) < MIN_DOMAIN_ROWS:
        raise UserError(f"The diagnosis needs at least {MIN_DOMAIN_ROWS} rows in every domain.")
    searches = {head: _search(head, n_hparams, case.trial) for head in HEADS}
    scores = Scores(chance=case.chance(), n_scored=len(case.splits[case.test_env].out_rows))
    honest_probe = _run_honest_heads(case, list(searches.values()), scores)
    cheating_probe = _tuned_with_labels(case, searches[PROBE])
    scores.arms[CHEATING_PROBE] = case.score_with_labels(cheating_probe, case.labelled)

    if curve:  # With few labels there are none to tune on, so ERM-probe's own l2 serves.
        scores.curve[0] = scores.arms[PROBE]
        for count in _LABEL_COUNTS:
            if count <= len(case.labelled):
                scores.curve[count] = case.score_with_labels(honest_probe, case.labelled[:count])
    return scores
