"""The cheating experiment on one held-out domain and trial.

Every arm is scored on the test domain's out split. No function here hands those rows to a fit or
to a choice between fits: they are read in `Case.score` alone.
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
_TUNING_SHARE = 0.2


@dataclass(frozen=True)
class Case:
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
        scored = (features or self.features).take(self.splits[self.test_env].out_rows)
        return 100 * Predictions.of(predictor, scored).accuracy()

    def _validation_rows(self) -> dict[int, np.ndarray]:
        return {env: s.out_rows for env, s in enumerate(self.splits) if env != self.test_env}

    def validate(self, evaluation: Evaluation) -> np.ndarray:
        """Give each draw's mean accuracy on the training domains' out splits."""
        by_env = [_accuracies(evaluation, *one) for one in self._validation_rows().items()]
        return 100 * np.mean(by_env, axis=0)

    def chance(self) -> float:
        """Give what `validate` would for the best head that always names one class."""
        labels = (self.features.y[rows] for rows in self._validation_rows().values())
        by_env = [np.bincount(y, minlength=self.features.n_classes) / len(y) for y in labels]
        return 100 * float(np.mean(by_env, axis=0).max())

    def evaluate(self, searches: Sequence[Draws], *revealed: np.ndarray) -> list[Evaluation]:
        holdout = Holdout(self.splits, [self.test_env], revealed)
        return evaluate(self.source, holdout, searches, self.device)

    def score_with_labels(self, probe: Hparams, revealed: np.ndarray) -> float:
        return self.score(self.evaluate([Draws(PROBE, [probe])], revealed)[0].predictors[0])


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
    head_spec = registry.head_spec(head)
    drawn = any(draw for _, draw in head_spec.space.values())
    return Draws(
        head, [head_spec.of_draw(draw, trial) for draw in range(n_hparams if drawn else 1)]
    )


def _last_of_the_best(values: np.ndarray) -> int:
    """Of equals, DomainBed takes the last."""
    return len(values) - 1 - int(values[::-1].argmax())


def run_arms(case: Case, n_hparams: int, curve: bool = True) -> Scores:
    if min(len(s.in_rows) + len(s.out_rows) for s in case.splits) < MIN_DOMAIN_ROWS:
        raise UserError(f"The diagnosis needs at least {MIN_DOMAIN_ROWS} rows in every domain.")
    searches = {head: _search(head, n_hparams, case.trial) for head in HEADS}
    probes = searches[PROBE]
    scores = Scores(chance=case.chance(), n_scored=len(case.splits[case.test_env].out_rows))
    for evaluation in case.evaluate(list(searches.values())):
        best = 0
        if evaluation.draws is probes or len(evaluation.draws.hparams) > 1:
            best = _last_of_the_best(validation := case.validate(evaluation))
        predictor = evaluation.predictors_for(case.test_env)[best]
        scores.arms[evaluation.draws.head] = case.score(predictor)
        if evaluation.draws is probes:
            scores.in_domain, chosen = float(validation[best]), probes.hparams[best]

    tuning, rest = np.split(case.labelled, [max(int(len(case.labelled) * _TUNING_SHARE), 1)])
    [evaluation] = case.evaluate([probes], rest)
    tuned = probes.hparams[int(np.argmax(_accuracies(evaluation, case.test_env, tuning)))]
    del evaluation  # It holds a copy of the training rows.
    scores.arms[CHEATING_PROBE] = case.score_with_labels(tuned, case.labelled)

    if curve:  # With few labels there are none to tune on, so ERM-probe's own l2 serves.
        scores.curve[0] = scores.arms[PROBE]
        for count in (count for count in _LABEL_COUNTS if count <= len(case.labelled)):
            scores.curve[count] = case.score_with_labels(chosen, case.labelled[:count])
    return scores
