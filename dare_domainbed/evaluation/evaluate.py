"""Build, fit, adapt and predict: for the shared route, the stock route and the diagnosis alike."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch

from dare_domainbed.data.features import Features
from dare_domainbed.data.splits import Holdout
from dare_domainbed.errors import UserError, unknown_name
from dare_domainbed.evaluation.predictions import Predictions
from dare_domainbed.evaluation.predictors import Layer, Predictor, predictor_of
from dare_domainbed.evaluation.source import FeatureSource
from dare_domainbed.heads import catalog
from dare_domainbed.heads.base import Fitter, LinearClassifier
from dare_domainbed.notices import some, suggest, warn, warnings_noted
from dare_domainbed.store.inputs import Fit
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


def _with_coded_classes(hparams: Hparams, features: Features) -> Hparams:
    """The user names the classes of `head_class_weight`, and heads know them by their places."""
    if not isinstance(weights := hparams.get("head_class_weight"), Mapping):
        return hparams
    names = features.class_names or [str(code) for code in range(features.n_classes)]
    by_name = {str(name): weight for name, weight in weights.items()}
    for name in sorted(by_name.keys() - set(names)):
        raise unknown_name("class in head_class_weight:", name, names)
    coded = {code: by_name.get(name, 1.0) for code, name in enumerate(names)}
    return {**hparams, "head_class_weight": coded}


@dataclass
class Evaluation:
    """The draws of one head. They are fitted on first use, so that one's failure is its own."""

    draws: Draws
    _features: Features
    _holdout: Holdout
    _training: _Training
    _warnings: Sequence[str] = ()

    @cached_property
    def _heads(self) -> list[Any]:
        """One for each draw. Draws of a head that tunes itself are alike, and share one fit."""
        with warnings_noted() as self._warnings:
            try:
                return self._fit_on(self._training.device)
            except torch.OutOfMemoryError:
                suggest(f"The GPU has too little memory for {self.draws.head}, so the CPU fits it.")
            self._training.fitter.release()
            return self._fit_on("cpu")

    def _fit_on(self, device: Any) -> list[Any]:
        recipe, training = catalog.recipe(self.draws.head), self._training
        coded = (_with_coded_classes(one, self._features) for one in self.draws.hparams)
        heads = [recipe.build(one, device) for one in coded]
        if training.constant:
            return []
        if isinstance(heads[0], LinearClassifier) and heads[0].inner_fits:
            firsts: dict[str, Any] = {}
            heads = [firsts.setdefault(repr(head.get_params()), head) for head in heads]
        return _once_each(training.fitter.fit, heads)

    def _predictors_of(self, heads: Sequence[Any], adapts: bool) -> list[Predictor]:
        training = self._training
        if training.constant:
            return [training.constant] * len(self.draws.hparams)
        of_head = partial(predictor_of, n_classes=training.n_classes, trained_on=training.X)
        return _once_each(lambda some: [of_head(one, adapts=adapts) for one in some], heads)

    @cached_property
    def predictors(self) -> list[Predictor]:
        """One for each draw, before any adaptation."""
        return self._predictors_of(self._heads, catalog.recipe(self.draws.head).adapts)

    def fit(self, draw: int) -> Fit:
        """Say how the fit of one draw went."""
        head = self._heads[draw] if self._heads else None
        return Fit(
            len(self._training.X),
            bool(getattr(head, "converged_", True)),
            getattr(head, "inner_fits", 0),
            getattr(head, "choice_", ""),
            tuple(dict.fromkeys(self._warnings)),
        )

    def predictors_for(self, env: int) -> list[Predictor]:
        """One for each draw. A head that adapts has seen the inputs of that domain's in split."""
        if catalog.recipe(self.draws.head).adapts and (heads := self._heads):
            unlabelled = self._features.X[self._holdout.splits[env].in_rows]
            if len(unlabelled) > 1 and np.isfinite(unlabelled).all():
                adapted = _once_each(lambda some: some[0]._adapt_many(some, unlabelled), heads)
                return self._predictors_of(adapted, adapts=False)
        return self.predictors

    def predict(self, env: int, *row_sets: np.ndarray) -> Iterator[list[Predictions]]:
        """Give each draw's predictions for each set of rows, which must all be of domain `env`.

        They come a draw at a time, since on DomainNet each takes most of a gigabyte.
        """
        scored, last, predictions = list(map(self._features.take, row_sets)), None, []
        for predictor in self.predictors_for(env):
            if predictor is not last:
                last, predictions = predictor, [Predictions.of(predictor, rows) for rows in scored]
            yield predictions


def _once_each(work: Callable[[list[Any]], Sequence[Any]], items: Sequence[Any]) -> list[Any]:
    """Give `work(items)`, but hand it an object only once however often that occurs."""
    distinct = {id(item): item for item in items}
    results = dict(zip(distinct, work(list(distinct.values())), strict=True))
    return [results[id(item)] for item in items]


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
