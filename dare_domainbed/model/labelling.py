"""Labelling inputs with a head, each domain apart, and choosing the inputs to ask about."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dare_domainbed.errors import UserError
from dare_domainbed.evaluation.predictions import softmax
from dare_domainbed.heads.layer import Layer
from dare_domainbed.model.inputs import NewInputs
from dare_domainbed.notices import abridged, one_line, suggest

ELSEWHERE = -1  # The place of a labelled row that is not among the inputs.
_ROWS_AT_ONCE = 4_096
_ROWS_TO_EXPECT_A_CLASS = 5  # With fewer for each class, one may well be absent by chance.


@dataclass(frozen=True)
class GivenLabels:
    """Labelled rows. `places` has each one's place among the inputs, or `ELSEWHERE`."""

    X: np.ndarray
    y: np.ndarray
    domain: np.ndarray
    places: np.ndarray


@dataclass(frozen=True)
class Guesses:
    """Each input's likeliest class and its probability, and if asked for, that of every class."""

    labels: np.ndarray
    probability: np.ndarray
    by_class: np.ndarray | None

    def fill(self, layer: Layer, X: np.ndarray, rows: np.ndarray) -> None:
        """Let `layer` label these rows, a block at a time, since there may be many classes."""
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            block = rows[start : start + _ROWS_AT_ONCE]
            probabilities = softmax(layer.logits(X[block]))
            if np.isnan(probabilities).any():
                raise UserError("The model gives NaN. Its backbone may have diverged.")
            self.labels[block] = probabilities.argmax(1)
            self.probability[block] = probabilities.max(1)
            if self.by_class is not None:
                self.by_class[block] = probabilities

    def keep(self, given: GivenLabels) -> None:
        """Give each input that the user labelled that label, with certainty."""
        is_an_input = given.places != ELSEWHERE
        rows, labels = given.places[is_an_input], given.y[is_an_input]
        self.labels[rows] = labels
        self.probability[rows] = 1
        if self.by_class is not None:
            self.by_class[rows] = 0
            self.by_class[rows, labels] = 1


def _rows_by_domain(inputs: NewInputs) -> dict[str, np.ndarray]:
    names, codes = np.unique(inputs.domain.astype(str), return_inverse=True)
    groups = np.split(np.argsort(codes, kind="stable"), np.cumsum(np.bincount(codes))[:-1])
    return dict(zip(names.tolist(), groups, strict=True))


def _these(inputs: NewInputs, domain: str, rows: np.ndarray) -> str:
    """Name one domain's rows in a message."""
    these = f"these {len(rows):,} {inputs.noun}"
    return f"{these} of {one_line(domain)}" if domain else these


def _features_of(inputs: NewInputs, rows: np.ndarray) -> np.ndarray:
    return inputs.X if len(rows) == len(inputs.X) else inputs.X[rows]


def _adapted(
    layer: Layer, X: np.ndarray, these: str, given: GivenLabels | None, domain: str
) -> Layer:
    """Give the layer for one domain's rows, and say what it did. `these` names those rows."""
    if given is not None and domain in given.domain:
        own = given.domain == domain
        suggest(f"note: the head learns from {own.sum():,} label(s), and adapts to {these}.")
        return layer.adapt(X, labelled=(given.X[own], given.y[own]))
    adapted = layer.adapt(X)
    sample = X[:: len(X) // _ROWS_AT_ONCE + 1]
    if np.allclose(softmax(layer.logits(sample)), softmax(adapted.logits(sample)), atol=1e-4):
        suggest(f"note: the head can adapt, but chose to stay as it is for {these}.")
    else:
        suggest(f"note: the head adapted to {these}, so each label depends on the others.")
    return adapted


def guess(
    layer: Layer, inputs: NewInputs, given: GivenLabels | None, *, adapt: bool, every_class: bool
) -> Guesses:
    """Label every input. One that the user labelled keeps its label."""
    n_rows = len(inputs.X)
    by_class = np.empty((n_rows, len(layer.bias))) if every_class else None
    guesses = Guesses(np.empty(n_rows, int), np.empty(n_rows), by_class)
    if not adapt or not layer.config.adapter:
        guesses.fill(layer, inputs.X, np.arange(n_rows))
        return guesses
    for domain, rows in _rows_by_domain(inputs).items():
        these = _these(inputs, domain, rows)
        try:
            adapted = _adapted(layer, _features_of(inputs, rows), these, given, domain)
        except ValueError as error:
            raise UserError(f"The head cannot adapt to {these}: {error} Try --no_adapt.") from error
        guesses.fill(adapted, inputs.X, rows)
    if given is not None:
        guesses.keep(given)
    return guesses


def note_missing_classes(inputs: NewInputs, guesses: Guesses, classes: Sequence[str]) -> None:
    """Name the classes that no input of a domain got, which is often how a model fails on it."""
    for domain, rows in _rows_by_domain(inputs).items():
        counts = np.bincount(guesses.labels[rows], minlength=len(classes))
        if counts.all() or len(rows) < _ROWS_TO_EXPECT_A_CLASS * len(classes):
            continue
        numbers = np.flatnonzero(counts == 0).tolist()
        missing = abridged(one_line(classes[number]) for number in numbers)
        suggest(
            f"note: none of {_these(inputs, domain, rows)} got the label(s) {missing}. If you "
            "expect those here, check some labels by hand."
        )


def _equal_shares(count: int, available: list[int]) -> list[int]:
    """Deal `count` out in turns, and give nobody more than is available."""
    shares = [0] * len(available)
    remaining = min(count, sum(available))
    while remaining:
        for place, most in enumerate(available):
            if remaining and shares[place] < most:
                shares[place] += 1
                remaining -= 1
    return shares


def suggestions(
    layer: Layer, inputs: NewInputs, count: int, given: GivenLabels | None
) -> np.ndarray:
    """Give `count` inputs that have no label yet, with as many from each domain as may be."""
    is_open = np.ones(len(inputs.X), bool)
    if given is not None:
        is_open[given.places[given.places != ELSEWHERE]] = False
    domains = list(_rows_by_domain(inputs).values())
    shares = _equal_shares(count, [int(is_open[rows].sum()) for rows in domains])
    chosen: list[int] = []
    for rows, share in zip(domains, shares, strict=True):
        if share:
            # Asking for the labelled rows too makes a second round go on where the first ended.
            n_labelled = int((~is_open[rows]).sum())
            ranked = rows[layer.suggest(_features_of(inputs, rows), share + n_labelled)]
            chosen += ranked[is_open[ranked]][:share].tolist()
    return np.array(chosen, int)
