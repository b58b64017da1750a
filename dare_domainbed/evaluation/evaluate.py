"""Build, fit, adapt and predict: for the shared route, the stock route and the diagnosis alike."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from sklearn.exceptions import ConvergenceWarning

from dare_domainbed.data.features import Features
from dare_domainbed.data.splits import Holdout
from dare_domainbed.data.tabular.encoding import Encoding
from dare_domainbed.errors import UserError, unknown_name
from dare_domainbed.evaluation.predictions import Predictions
from dare_domainbed.evaluation.source import FeatureSource
from dare_domainbed.heads import adapter, registry
from dare_domainbed.heads.adapter import Predictor
from dare_domainbed.heads.contract import TrainingData
from dare_domainbed.heads.training_set import labels_known_to_match
from dare_domainbed.notices import abridged, is_ours, suggest, warn, warnings_noted
from dare_domainbed.patching import swapped
from dare_domainbed.store.inputs import FitSummary
from dare_domainbed.store.job import Hparams


@dataclass(frozen=True)
class Draws:
    """A head of the registry, and the hparams of each of its draws."""

    head: str
    hparams: Sequence[Hparams]
    seed: int = 0
    """For a head that is random."""


class _OneClass:
    """Stands in for heads where there is nothing to learn, so that a bad backbone stops no job."""

    def __init__(self, rows: Features, n_classes: int) -> None:
        self.classes_ = np.arange(n_classes)
        self.coef_ = np.zeros((n_classes, rows.X.shape[1]))
        self.intercept_ = 1.0 * (self.classes_ == np.bincount(rows.y).argmax())


def _training_data(rows: Features, balanced: bool) -> TrainingData:
    X, y, domain = rows.X, rows.y, rows.domain
    if np.bincount(domain)[domain].min() < 2:
        # Doubling every row changes no mean, covariance or loss.
        X, y, domain = (np.repeat(array, 2, axis=0) for array in (X, y, domain))
    return TrainingData(X, y, domain, _balancing_weights(y, domain) if balanced else None)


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
    features: Features
    """As the heads take them, which is after the `encoding` of a table that needs one."""
    encoding: Encoding | None
    _holdout: Holdout
    _data: TrainingData
    _device: Any
    _fallback: _OneClass | None
    _warnings: Sequence[str] = ()
    _unconverged: list[Any] = field(default_factory=list)

    @property
    def _spec(self) -> registry.HeadSpec:
        return registry.head_spec(self.draws.head)

    def _fit_together(self, heads: list[Any]) -> None:
        """A warning is the only sign that a library did not converge. Ours say so head by head."""
        show, is_batch = warnings.showwarning, hasattr(heads[0], "fit_batch")

        def note(text: Any, category: type[Warning], file: str, *rest: Any) -> None:
            if issubclass(category, ConvergenceWarning) and not (is_batch and is_ours(file)):
                self._unconverged += heads
                reason = str(text).partition("\n")[0].rstrip(":")
                text = f"{self.draws.head} did not converge: {reason}"
            show(text, category, file, *rest)

        with warnings.catch_warnings(), swapped(warnings, "showwarning", note):
            warnings.simplefilter("always", ConvergenceWarning)
            # The source has checked its own labels. These are codes, of a part of its rows.
            with labels_known_to_match():
                adapter.fit_all(heads, self._data, self.draws.seed)

    def _fit_on(self, device: Any) -> list[Any]:
        """Give a head for each draw. Draws that are alike share one."""
        own = [
            self._spec.own(_with_coded_classes(one, self.features)) for one in self.draws.hparams
        ]
        heads = {repr(one): self._spec.build(one, device, self.draws.seed) for one in own}
        if not self._fallback:
            every = list(heads.values())
            for batch in [every] if hasattr(every[0], "fit_batch") else [[one] for one in every]:
                self._fit_together(batch)
        return [self._fallback or heads[repr(one)] for one in own]

    def _predictors_of(self, heads: Sequence[Any]) -> list[Predictor]:
        n_classes, adapts = self.features.n_classes, self._spec.adapts and not self._fallback
        return [Predictor(one, n_classes, self._data.X, adapts, self.draws.seed) for one in heads]

    @cached_property
    def predictors(self) -> list[Predictor]:
        """One for each draw, before any adaptation."""
        with warnings_noted() as self._warnings:
            with suppress(torch.OutOfMemoryError):
                return _once_each(self._predictors_of, self._fit_on(self._device))
            suggest(f"The GPU has too little memory for {self.draws.head}, so the CPU fits it.")
            self._data.shared.clear()
            return _once_each(self._predictors_of, self._fit_on("cpu"))

    def fit(self, draw: int) -> FitSummary:
        """Say how the fit of one draw went."""
        info = adapter.fit_info(head := self.predictors[draw].head)
        converged = bool(info.converged) and not any(head is one for one in self._unconverged)
        noted = tuple(dict.fromkeys(self._warnings))
        rest = int(info.candidates), str(info.choice), noted, self._spec.revision
        return FitSummary(len(self._data.y), converged, *rest)

    def predictors_for(self, env: int) -> list[Predictor]:
        """One for each draw. A head that adapts has seen the inputs of that domain's in split."""
        if not self.predictors[0].adapts:
            return self.predictors
        rows = self.features.X[self._holdout.splits[env].in_rows]
        if len(rows) < 2 or not np.isfinite(rows).all():
            return self.predictors

        def adapted(heads: list[Any]) -> list[Predictor]:
            return self._predictors_of(adapter.adapt_all(heads, rows, self.draws.seed))

        return _once_each(adapted, [one.head for one in self.predictors])

    def predict(self, env: int, *row_sets: np.ndarray) -> Iterator[list[Predictions]]:
        """Give each draw's predictions for each set of rows, which must all be of domain `env`.

        They come a draw at a time, since on DomainNet each takes most of a gigabyte.
        """
        scored, last, predictions = list(map(self.features.take, row_sets)), None, []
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
            f"{source.description} has seen env {abridged(leaked)}, which is held out here. A "
            "score on that domain would not be one of generalization."
        )
    features, members, encoding = source.features, holdout.training_rows(), None
    if features.categories is not None:
        encoding = Encoding.fitted(features.take(members))
        features = encoding.encode(features)
    parts = [features.take(members)]
    for extra in map(source.augmented, range(1, augmented_passes + 1)):
        covered = np.flatnonzero(np.isin(features.domain, extra.domain))
        parts.append(extra.take(np.searchsorted(covered, members)))
    rows = Features.joined(parts)
    if diverged := rows.have_diverged():
        warn("The backbone has diverged, so heads predict one class.")
    hopeless = diverged or len(np.unique(rows.y)) < 2
    fallback = _OneClass(rows, features.n_classes) if hopeless else None
    data = _training_data(rows, source.class_balanced)
    return [
        Evaluation(one, features, encoding, holdout, data, device, fallback) for one in searches
    ]
