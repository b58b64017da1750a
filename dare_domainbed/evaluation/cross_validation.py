"""Tuning a head across domains, and scoring it on domains that had no part in that."""

from collections.abc import Collection, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np

from dare_domainbed.data.splits import Holdout, Split, split_domains
from dare_domainbed.evaluation.evaluate import Draws, Evaluation, evaluate
from dare_domainbed.evaluation.source import FeatureSource
from dare_domainbed.heads import registry
from dare_domainbed.store.job import Hparams

MAX_FOLDS = 5
N_DRAWS = 20
DomainSet = frozenset[int]


def _distinct_draws(head: str, fixed: Hparams) -> list[Hparams]:
    """Give the head's first draws with the `fixed` hparams, less those that come out alike."""
    distinct: dict[str, Hparams] = {}
    for draw in range(N_DRAWS):
        hparams = {**registry.head_spec(head).of_draw(draw, 0), **fixed}
        distinct[repr(hparams)] = hparams
    return list(distinct.values())


def _folds(n_domains: int, seen_domains: Collection[int]) -> list[DomainSet]:
    """Deal the domains that the features have not seen into folds. A single domain has none."""
    if n_domains < 2:
        return []
    unseen = [env for env in range(n_domains) if env not in seen_domains]
    n_folds = min(len(unseen), MAX_FOLDS)
    return [frozenset(unseen[first::n_folds]) for first in range(n_folds)]


class CrossValidation:
    """One head on every row of a source. Its `folds` are the sets of domains that are held out."""

    def __init__(self, source: FeatureSource, head: str, fixed: Hparams, device: Any) -> None:
        self.source = source
        self.head = head
        self.device = device
        self.draws = _distinct_draws(head, fixed)
        domain = source.features.domain
        self.rows = [np.flatnonzero(domain == env) for env in range(domain.max() + 1)]
        self.folds = _folds(len(self.rows), source.seen_domains)
        self._whole_domains = [Split(rows, rows[:0]) for rows in self.rows]
        # One fit without two folds serves to tune for either of them on the other.
        self._held_out_accuracies = cache(self._score_held_out_domains)

    def _evaluate(
        self, splits: Sequence[Split], held_out: DomainSet, draws: Sequence[Hparams]
    ) -> Evaluation:
        holdout = Holdout(splits, held_out)
        return evaluate(self.source, holdout, [Draws(self.head, draws)], self.device)[0]

    def _accuracies(
        self, splits: Sequence[Split], held_out: DomainSet, scored: Mapping[int, np.ndarray]
    ) -> dict[int, list[float]]:
        """Fit every draw, and give each one's accuracy on the `scored` rows of each domain."""
        evaluation = self._evaluate(splits, held_out, self.draws)
        accuracies = {}
        for env, rows in scored.items():
            by_draw = evaluation.predict(env, rows)
            accuracies[env] = [predictions.accuracy() for [predictions] in by_draw]
        return accuracies

    def _score_held_out_domains(self, held_out: DomainSet) -> dict[int, list[float]]:
        scored = {env: self.rows[env] for env in held_out}
        return self._accuracies(self._whole_domains, held_out, scored)

    def _validation(self, held_out: DomainSet) -> list[list[float]]:
        """Give each draw's accuracy on the other folds, or else on a fifth of the training rows."""
        accuracies = []
        for fold in self.folds:
            both = held_out | fold
            if both != held_out and len(both) < len(self.rows):
                for env in fold:
                    accuracies.append(self._held_out_accuracies(both)[env])
        if accuracies:
            return accuracies
        splits = split_domains(self.source.features.domain, trial=0)
        scored = {}
        for env, split in enumerate(splits):
            if env not in held_out and len(split.out_rows):
                scored[env] = split.out_rows
        return list(self._accuracies(splits, held_out, scored).values())

    def tuned(self, held_out: DomainSet = frozenset()) -> Evaluation:
        """Give the best draw, chosen and fitted on all rows of the other domains."""
        accuracies = self._validation(held_out) if len(self.draws) > 1 else []
        best = int(np.mean(accuracies, axis=0).argmax()) if accuracies else 0
        return self._evaluate(self._whole_domains, held_out, [self.draws[best]])
