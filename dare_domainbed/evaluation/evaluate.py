"""Build, fit, adapt and predict: for the shared route, the stock route and the diagnosis alike."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from dare_domainbed.data.features import Features
from dare_domainbed.data.splits import Holdout
from dare_domainbed.data.tabular.encoding import Encoding
from dare_domainbed.devices import is_out_of_memory
from dare_domainbed.errors import UserError, unknown_name
from dare_domainbed.evaluation.predictions import Predictions
from dare_domainbed.evaluation.source import FeatureSource
from dare_domainbed.heads import adapter, registry
from dare_domainbed.heads.adapter import Predictor
from dare_domainbed.heads.contract import TrainingData
from dare_domainbed.heads.recipes import recipe_of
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
        self.intercept_ = np.zeros(n_classes)
        self.intercept_[np.bincount(rows.y).argmax()] = 1


def _training_data(rows: Features, balanced: bool) -> TrainingData:
    """Give the arguments of a head's `fit`. If `balanced`, each domain's classes weigh equally."""
    if np.bincount(rows.domain)[rows.domain].min() < 2:
        # A head needs two rows of each domain. Doubling all changes no mean, covariance or loss.
        rows = rows.take(np.arange(len(rows.y)).repeat(2))
    weights = _balancing_weights(rows.y, rows.domain) if balanced else None
    return TrainingData(rows.X, rows.y, rows.domain, weights)


def _balancing_weights(y: np.ndarray, domain: np.ndarray) -> np.ndarray:
    """Give each class of a domain the same weight, and leave the domain its total."""
    counts = np.zeros((domain.max() + 1, y.max() + 1))
    np.add.at(counts, (domain, y), 1)
    return counts.sum(1)[domain] / np.count_nonzero(counts, axis=1)[domain] / counts[domain, y]


def _with_coded_classes(hparams: Hparams, features: Features) -> Hparams:
    """Give the hparams with the class names in `head_class_weight` replaced by their places."""
    weights = hparams.get("head_class_weight")
    if not isinstance(weights, Mapping):
        return hparams
    names = features.class_names or [str(code) for code in range(features.n_classes)]
    by_name = {str(name): weight for name, weight in weights.items()}
    unknown = by_name.keys() - set(names)
    if unknown:
        raise unknown_name("class in head_class_weight:", min(unknown), names)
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
        """Fit the heads in one call, and note them as unconverged if a library warns of that.

        A warning is the only sign that a library did not converge. Ours say so head by head.
        """
        show = warnings.showwarning
        is_batch = hasattr(heads[0], "fit_batch")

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
        """Give a fitted head for each draw. Draws that are alike share one."""
        heads = []
        distinct: dict[str, Any] = {}
        for drawn in self.draws.hparams:
            hparams = self._spec.own(_with_coded_classes(drawn, self.features))
            key = repr(hparams)
            if key not in distinct:
                distinct[key] = self._spec.build(hparams, device, self.draws.seed)
            heads.append(distinct[key])
        if self._fallback:
            return [self._fallback] * len(heads)
        if hasattr(heads[0], "fit_batch"):
            self._fit_together(list(distinct.values()))
        else:
            for head in distinct.values():
                self._fit_together([head])
        return heads

    def _fit_where_there_is_room(self) -> list[Any]:
        """Fit on the device, or on the CPU if the device runs out of memory."""
        try:
            return self._fit_on(self._device)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
        # Only out here does the traceback let go of the tensors that filled the device.
        suggest(f"The GPU has too little memory for {self.draws.head}, so the CPU fits it.")
        self._data.shared.clear()
        return self._fit_on("cpu")

    def _predictors_of(self, heads: Sequence[Any]) -> list[Predictor]:
        n_classes = self.features.n_classes
        adapts = self._spec.adapts and not self._fallback
        return [Predictor(head, n_classes, self._data.X, adapts, self.draws.seed) for head in heads]

    @cached_property
    def predictors(self) -> list[Predictor]:
        """One for each draw, before any adaptation."""
        with warnings_noted() as self._warnings:
            return _once_each(self._predictors_of, self._fit_where_there_is_room())

    def fit_summary(self, draw: int) -> FitSummary:
        """Say how the fit of one draw went."""
        head = self.predictors[draw].head
        info = adapter.fit_info(head)
        library_warned = any(head is unconverged for unconverged in self._unconverged)
        return FitSummary(
            rows=len(self._data.y),
            converged=bool(info.converged) and not library_warned,
            candidates=int(info.candidates),
            choice=str(info.choice),
            warnings=tuple(dict.fromkeys(self._warnings)),
            revision=self._spec.revision,
            recipe=recipe_of(self.draws.head, self.draws.hparams[draw]),
        )

    def predictors_for(self, env: int) -> list[Predictor]:
        """Give one for each draw. A head that adapts has seen the inputs of that env's in split."""
        if not self.predictors[0].adapts:
            return self.predictors
        rows = self.features.X[self._holdout.splits[env].in_rows]
        if len(rows) < 2 or not np.isfinite(rows).all():
            return self.predictors

        def adapted(heads: list[Any]) -> list[Predictor]:
            return self._predictors_of(adapter.adapt_all(heads, rows, self.draws.seed))

        return _once_each(adapted, [predictor.head for predictor in self.predictors])

    def predict(self, env: int, *row_sets: np.ndarray) -> Iterator[list[Predictions]]:
        """Yield each draw's predictions for each set of rows, which must all be of domain `env`.

        They come a draw at a time, since on DomainNet each takes most of a gigabyte.
        """
        scored = [self.features.take(rows) for rows in row_sets]
        previous = None
        predictions: list[Predictions] = []
        for predictor in self.predictors_for(env):
            if predictor is not previous:
                predictions = [Predictions.of(predictor, rows) for rows in scored]
                previous = predictor
            yield predictions


def _once_each(work: Callable[[list[Any]], Sequence[Any]], items: Sequence[Any]) -> list[Any]:
    """Give `work(items)`, but hand it an object only once however often that occurs."""
    distinct = {id(item): item for item in items}
    results = dict(zip(distinct, work(list(distinct.values())), strict=True))
    return [results[id(item)] for item in items]


def _with_augmented_passes(
    source: FeatureSource, features: Features, training_rows: np.ndarray, n_passes: int
) -> Features:
    """Give the training rows, followed by the same rows of each augmented pass."""
    parts = [features.take(training_rows)]
    for number in range(1, n_passes + 1):
        augmented = source.augmented(number)
        # A pass has only the domains that heads may train on, so its rows have other numbers.
        covered = np.flatnonzero(np.isin(features.domain, augmented.domain))
        parts.append(augmented.take(np.searchsorted(covered, training_rows)))
    return Features.joined(parts)


def evaluate(
    source: FeatureSource,
    holdout: Holdout,
    searches: Sequence[Draws],
    device: Any = None,
    augmented_passes: int = 0,
) -> list[Evaluation]:
    """Give an evaluation for each search. They share their rows and their decompositions."""
    leaked = sorted(set(source.seen_domains) & set(holdout.test_envs))
    if leaked:
        raise UserError(
            f"{source.description} has seen env {abridged(leaked)}, which is held out here. A "
            "score on that domain would not be one of generalization."
        )
    features = source.features
    training_rows = holdout.training_rows()
    encoding = None
    if features.categories is not None:
        encoding = Encoding.fitted(features.take(training_rows))
        features = encoding.encode(features)
    rows = _with_augmented_passes(source, features, training_rows, augmented_passes)

    diverged = rows.have_diverged()
    if diverged:
        warn("The backbone has diverged, so heads predict one class.")
    fallback = None
    if diverged or len(np.unique(rows.y)) < 2:
        fallback = _OneClass(rows, features.n_classes)
    data = _training_data(rows, source.class_balanced)
    return [
        Evaluation(draws, features, encoding, holdout, data, device, fallback) for draws in searches
    ]
