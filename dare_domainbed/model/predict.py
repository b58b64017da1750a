"""Labelling images or rows with a model, each domain apart, and choosing rows to ask about."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from dare_domainbed.errors import UserError
from dare_domainbed.evaluation.predictions import softmax
from dare_domainbed.files import atomic_path
from dare_domainbed.heads.layer import Layer
from dare_domainbed.model.inputs import Inputs
from dare_domainbed.model.known import ELSEWHERE, Known
from dare_domainbed.notices import one_line, suggest
from dare_domainbed.report.render.formats import csv_line

_ROWS_AT_ONCE = 4_096


def _guesses(layer: Layer, X: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Give each row's likeliest class, and its probability."""
    blocks = (X[start : start + _ROWS_AT_ONCE] for start in range(0, len(X), _ROWS_AT_ONCE))
    best = [(one.argmax(1), one.max(1)) for one in map(softmax, map(layer.logits, blocks))]
    labels, probabilities = map(np.concatenate, zip(*best, strict=True))
    if np.isnan(probabilities).any():
        raise UserError("The model gives NaN. Its backbone may have diverged.")
    return labels, probabilities


def _adapted(layer: Layer, X: np.ndarray, these: str, known: Known | None, domain: str) -> Layer:
    if known and (own := known.domain == domain).any():
        suggest(f"note: the head learns from {own.sum():,} label(s), and adapts to {these}.")
        return layer.adapt(X, labelled=(known.X[own], known.y[own]))
    adapted, sample = layer.adapt(X), X[:: len(X) // _ROWS_AT_ONCE + 1]
    if np.allclose(softmax(layer.logits(sample)), softmax(adapted.logits(sample)), atol=1e-4):
        suggest(f"note: the head can adapt, but chose to stay as it is for {these}.")
    else:
        suggest(f"note: the head adapted to {these}, so each label depends on the others.")
    return adapted


def predict(
    layer: Layer, inputs: Inputs, adapt: bool, known: Known | None
) -> tuple[np.ndarray, np.ndarray]:
    """Give each input's class and its probability. A row that the user labelled keeps its label."""
    if not adapt or not layer.config.adapter:
        return _guesses(layer, inputs.X)
    domains = inputs.domain
    labels, probabilities = np.empty(len(domains), int), np.empty(len(domains))
    for name in np.unique(domains):
        X = inputs.X if (rows := domains == name).all() else inputs.X[rows]
        these = one_line(f"these {len(X):,} {inputs.noun}" + (f" of {name}" if name else ""))
        try:
            adapted = _adapted(layer, X, these, known, name)
        except ValueError as error:
            raise UserError(f"The head cannot adapt to {these}: {error} Try --no_adapt.") from error
        labels[rows], probabilities[rows] = _guesses(adapted, X)
    if known:
        own = known.places != ELSEWHERE
        labels[known.places[own]], probabilities[known.places[own]] = known.y[own], 1
    return labels, probabilities


def suggestions(layer: Layer, inputs: Inputs, count: int, known: Known | None) -> list[int]:
    """Give `count` inputs that have no label yet, with as many from each domain as may be."""
    _, domain = np.unique(inputs.domain, return_inverse=True)
    is_open = ~np.isin(np.arange(len(domain)), known.places if known else ())
    turns = sorted(
        (turn, env) for env, n in enumerate(np.bincount(domain[is_open])) for turn in range(n)
    )
    chosen: list[int] = []
    for env, share in enumerate(np.bincount([env for _, env in turns[:count]])):
        rows = np.flatnonzero(domain == env)
        X = inputs.X if len(rows) == len(domain) else inputs.X[rows]
        # Asking for the labelled rows too makes a second round go on where the first ended.
        ranked = rows[layer.suggest(X, int(share + (~is_open[rows]).sum()))] if share else rows[:0]
        chosen += ranked[is_open[ranked]][:share].tolist()
    return chosen


def write(
    path: Path, inputs: Inputs, rows: Sequence[int], labels: np.ndarray, probabilities: np.ndarray
) -> None:
    header = [inputs.key, "label", "probability", *map(inputs.output_name, inputs.carried)]
    with (
        atomic_path(path, overwrite=False) as temporary,
        temporary.open("w", encoding="utf-8", errors="surrogateescape", newline="") as file,
    ):
        file.write(csv_line(header))
        for row in rows:
            guess = inputs.names[row], str(labels[row]), round(float(probabilities[row]), 6)
            file.write(csv_line([*guess, *(cells[row] for cells in inputs.carried.values())]))
