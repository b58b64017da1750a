"""Build, fit, adapt and predict: for the shared route, the stock route and the diagnosis alike."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from dare_domainbed.data.features import Features
from dare_domainbed.data.splits import Holdout
from dare_domainbed.errors import UserError
from dare_domainbed.evaluation.predictions import Predictions
from dare_domainbed.evaluation.predictors import Layer, Predictor, predictor_of
from dare_domainbed.evaluation.source import FeatureSource
from dare_domainbed.heads import catalog
from dare_domainbed.heads.adjustment import adapt_many
from dare_domainbed.heads.base import Fitter
from dare_domainbed.notices import some, warn
from dare_domainbed.store.job import Hparams


@dataclass(frozen=True)
class Draws:
    """A head of the catalog, and the hparams of each of its draws."""

    head: str
    hparams: Sequence[Hparams]


class _Training:
    """The rows that heads learn from. A bad backbone must score badly rather than stop a job."""

    def __init__(self, rows: Features, n_classes: int, device: Any, balanced: bool) -> None:
        X, y, domain = rows.X, rows.y, rows.domain
        self.X, self.n_classes, self.device = X, n_classes, device
        self.constant: Layer | None = None
        if diverged := rows.have_diverged():
            warn("The backbone has diverged, so heads predict one class.")
        if diverged or len(np.unique(y)) < 2:
            bias = np.eye(1, n_classes, int(np.bincount(y).argmax()), np.float32)[0]
            self.constant = Layer(np.zeros((n_classes, X.shape[1]), np.float32), bias)
        if np.bincount(domain)[domain].min() < 2:
            # Doubling every row changes no mean, covariance or loss.
            X, y, domain = (np.repeat(array, 2, axis=0) for array in (X, y, domain))
        self.fitter = Fitter(X, y, domain, _balancing_weights(y, domain) if balanced else None)


def _balancing_weights(y: np.ndarray, domain: np.ndarray) -> np.ndarray:
    """Give each class of a domain the same weight, and leave the domain its total."""
    counts = np.zeros((domain.max() + 1, y.max() + 1))
    np.add.at(counts, (domain, y), 1)
    return counts.sum(1)[domain] / np.count_nonzero(counts, axis=1)[domain] / counts[domain, y]


@dataclass
class Evaluation:
    """The draws of one head. They are fitted on first use, so that one's failure is its own."""

    draws: Draws
    _features: Features
    _holdout: Holdout
    _training: _Training

    @cached_property
    def _heads(self) -> list[Any]:
        recipe, training = catalog.recipe(self.draws.head), self._training
        heads = [recipe.build(one, training.device) for one in self.draws.hparams]
        return [] if training.constant else training.fitter.fit(heads)

    def _predictors_of(self, heads: Sequence[Any]) -> list[Predictor]:
        if constant := self._training.constant:
            return [constant] * len(self.draws.hparams)
        return [predictor_of(head, self._training.n_classes, self._training.X) for head in heads]

    @cached_property
    def predictors(self) -> list[Predictor]:
        """One for each draw, before any adaptation."""
        return self._predictors_of(self._heads)

    def whitened_weight(self, draw: int) -> np.ndarray | None:
        """Give the weights that a head which adapts applies after whitening its target."""
        if not catalog.recipe(self.draws.head).adapts or not self._heads:
            return None
        unwhitened = copy.copy(self._heads[draw])
        unwhitened.coef_ = unwhitened.whitened_coef_
        return Layer.of(unwhitened, self._training.n_classes).weight

    def converged(self, draw: int) -> bool:
        return not self._heads or bool(getattr(self._heads[draw], "converged_", True))

    def predict(self, env: int, *row_sets: np.ndarray) -> Iterator[list[Predictions]]:
        """Give each draw's predictions for each set of rows, which must all be of domain `env`.

        They come a draw at a time, since on DomainNet each takes most of a gigabyte.
        """
        predictors = self.predictors
        if catalog.recipe(self.draws.head).adapts and self._heads:
            unlabelled = self._features.X[self._holdout.splits[env].in_rows]
            if len(unlabelled) > 1 and np.isfinite(unlabelled).all():
                predictors = self._predictors_of(adapt_many(self._heads, unlabelled))
        scored = list(map(self._features.take, row_sets))
        for predictor in predictors:
            yield [Predictions.of(predictor, rows) for rows in scored]


def evaluate(
    source: FeatureSource,
    holdout: Holdout,
    searches: Sequence[Draws],
    device: Any = None,
    augmented_passes: int = 0,
) -> list[Evaluation]:
    """Give an evaluation for each search. They share their rows and their decompositions."""
    if leaked := sorted(set(source.seen_domains) & set(holdout.test_envs)):
        raise UserError(
            f"{source.description} has seen env {some(leaked)}, which is held out here. A score "
            "on that domain would not be one of generalization."
        )
    features, members = source.features, holdout.training_rows()
    parts = [features.take(members)]
    for extra in map(source.augmented, range(1, augmented_passes + 1)):
        covered = np.flatnonzero(np.isin(features.domain, extra.domain))
        parts.append(extra.take(np.searchsorted(covered, members)))
    training = _Training(Features.joined(parts), features.n_classes, device, source.class_balanced)
    return [Evaluation(draws, features, holdout, training) for draws in searches]
