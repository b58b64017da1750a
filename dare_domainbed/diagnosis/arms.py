"""The cheating experiment on one held-out domain and trial.

Every arm is scored on the test domain's out split. No function here hands those rows to a fit or
to a choice between fits: they are read in `Case.score` alone.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from dare_domainbed.errors import UserError
from dare_domainbed.features import Features
from dare_domainbed.heads import catalog
from dare_domainbed.heads.layers import Layer, LayerFitter, accuracies
from dare_domainbed.splits import Split, seed_hash, training_rows

ERM, PROBE, DARE = "ERM", "ERM-probe", "DARE"
CHEATING_PROBE, CHEATING_FULL = "cheating-probe", "cheating-full"
_LABEL_COUNTS = (10, 30, 100, 300, 1_000, 3_000, 10_000, 30_000)
_TUNING_SHARE = 0.2
MIN_DOMAIN_ROWS = 10


@dataclass(frozen=True)
class Case:
    rows: Features
    splits: Sequence[Split]
    test_env: int
    trial: int
    n_classes: int
    device: Any = None

    @cached_property
    def training(self) -> np.ndarray:
        return training_rows(self.splits, [self.test_env])

    @cached_property
    def labelled(self) -> np.ndarray:
        """The test-domain rows that a cheating arm may see, in a random order."""
        random = np.random.RandomState(seed_hash("labelled", self.trial, self.test_env))
        return random.permutation(self.splits[self.test_env].in_rows)

    def score(self, layer: Layer, rows: Features | None = None) -> float:
        scored = (rows or self.rows).rows(self.splits[self.test_env].out_rows)
        return 100 * layer.accuracy(scored.X, scored.y)

    def _validation_rows(self) -> list[np.ndarray]:
        return [s.out_rows for env, s in enumerate(self.splits) if env != self.test_env]

    def validate(self, layers: Sequence[Layer]) -> np.ndarray:
        """Give each layer's mean accuracy on the training domains' out splits."""
        X, y = self.rows.X, self.rows.y
        by_env = [accuracies(layers, X[rows], y[rows]) for rows in self._validation_rows()]
        return 100 * np.mean(by_env, axis=0)

    def chance(self) -> float:
        """Give what `validate` would for the best layer that always names one class."""
        labels = (self.rows.y[rows] for rows in self._validation_rows())
        by_env = [np.bincount(y, minlength=self.n_classes) / len(y) for y in labels]
        return 100 * float(np.mean(by_env, axis=0).max())

    def fitter(self, cheat: np.ndarray | None = None) -> LayerFitter:
        members = self.training if cheat is None else np.concatenate([self.training, cheat])
        seen = self.rows.rows(members)
        return LayerFitter(seen.X, seen.y, seen.domain, self.n_classes)


@dataclass
class Measures:
    """All in percent, but for `n_scored` and `geometry`."""

    arms: dict[str, float] = field(default_factory=dict)
    curve: dict[int, float] = field(default_factory=dict)
    """The number of labelled test-domain rows -> the probe's accuracy."""
    in_domain: float = 0.0
    """The probe's accuracy on the training domains' out splits."""
    chance: float = 0.0
    """The accuracy there of always naming their commonest class."""
    n_scored: int = 0
    geometry: dict[str, float] = field(default_factory=dict)


def run_arms(case: Case, n_hparams: int, curve: bool = True) -> Measures:
    if min(len(s.in_rows) + len(s.out_rows) for s in case.splits) < MIN_DOMAIN_ROWS:
        raise UserError(f"The diagnosis needs at least {MIN_DOMAIN_ROWS} rows in every domain.")
    drawn = {
        name: [catalog.recipe(name).of_draw(draw, case.trial) for draw in range(n_hparams)]
        for name in (PROBE, DARE)
    }

    def fit(fitter: LayerFitter, name: str, draws: Sequence[dict[str, Any]]) -> list[Layer]:
        return fitter.fit([catalog.recipe(name).build(one, case.device) for one in draws])

    measures = Measures(chance=case.chance(), n_scored=len(case.splits[case.test_env].out_rows))
    honest, chosen = case.fitter(), {}
    for name, draws in drawn.items():
        layers = fit(honest, name, draws)
        validation = case.validate(layers)
        # Of equals, DomainBed takes the last draw.
        best = len(layers) - 1 - int(validation[::-1].argmax())
        measures.arms[name], chosen[name] = case.score(layers[best]), draws[best]
        if name == PROBE:
            measures.in_domain = float(validation[best])
    del honest

    n_tuning = max(int(len(case.labelled) * _TUNING_SHARE), 1)
    tuning = case.rows.rows(case.labelled[:n_tuning])
    layers = fit(case.fitter(case.labelled[n_tuning:]), PROBE, drawn[PROBE])
    best = int(np.argmax(accuracies(layers, tuning.X, tuning.y)))
    [layer] = fit(case.fitter(case.labelled), PROBE, [drawn[PROBE][best]])
    measures.arms[CHEATING_PROBE] = case.score(layer)

    if curve:  # With few labels there are none to tune on, so ERM-probe's own l2 serves.
        measures.curve[0] = measures.arms[PROBE]
        for count in (count for count in _LABEL_COUNTS if count <= len(case.labelled)):
            [layer] = fit(case.fitter(case.labelled[:count]), PROBE, [chosen[PROBE]])
            measures.curve[count] = case.score(layer)
    return measures
