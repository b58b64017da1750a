"""Tuning a head across domains, and scoring it on domains that had no part in that."""

from collections.abc import Mapping, Sequence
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
Domains = frozenset[int]


class CrossValidation:
    """One head on every row of a source. Its `folds` are the sets of domains that are held out."""

    def __init__(self, source: FeatureSource, head: str, fixed: Hparams, device: Any) -> None:
        self.source, self.head, self.device = source, head, device
        drawn = ({**registry.head_spec(head).of_draw(draw, 0), **fixed} for draw in range(N_DRAWS))
        self.draws = list({repr(one): one for one in drawn}.values())
        domain = source.features.domain
        self.rows = [np.flatnonzero(domain == env) for env in range(domain.max() + 1)]
        self._whole = [Split(rows, rows[:0]) for rows in self.rows]
        unseen = [env for env in range(len(self.rows)) if env not in source.seen_domains]
        count = min(len(unseen), MAX_FOLDS) if len(self.rows) > 1 else 0
        self.folds = [frozenset(unseen[first::count]) for first in range(count)]
        # One fit without two folds serves to tune for either of them on the other.
        self._on_held_out = cache(self._on_held_out_domains)

    def _evaluate(self, splits: Sequence[Split], held_out: Domains, draws: Any) -> Evaluation:
        holdout = Holdout(splits, held_out)
        return evaluate(self.source, holdout, [Draws(self.head, draws)], self.device)[0]

    def _accuracies(
        self, splits: Sequence[Split], held_out: Domains, scored: Mapping[int, np.ndarray]
    ) -> dict[int, list[float]]:
        evaluation = self._evaluate(splits, held_out, self.draws)
        return {
            env: [one.accuracy() for [one] in evaluation.predict(env, rows)]
            for env, rows in scored.items()
        }

    def _on_held_out_domains(self, held_out: Domains) -> dict[int, list[float]]:
        return self._accuracies(self._whole, held_out, {env: self.rows[env] for env in held_out})

    def _validation(self, held_out: Domains) -> list[list[float]]:
        """Give each draw's accuracy on the other folds, or else on a fifth of the training rows."""
        others = [
            fold for fold in self.folds if len(held_out) < len(held_out | fold) < len(self.rows)
        ]
        if others:
            return [self._on_held_out(held_out | fold)[env] for fold in others for env in fold]
        splits = split_domains(self.source.features.domain, trial=0)
        out = {e: s.out_rows for e, s in enumerate(splits) if e not in held_out and len(s.out_rows)}
        return list(self._accuracies(splits, held_out, out).values())

    def tuned(self, held_out: Domains = frozenset()) -> Evaluation:
        """Give the best draw, chosen and fitted on all rows of the other domains."""
        accuracies = self._validation(held_out) if len(self.draws) > 1 else []
        best = int(np.mean(accuracies, axis=0).argmax()) if accuracies else 0
        return self._evaluate(self._whole, held_out, [self.draws[best]])
