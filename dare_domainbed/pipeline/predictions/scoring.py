"""Metrics and confusions of many jobs, from their predictions."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial

from dare_domainbed.data.features import Features
from dare_domainbed.evaluation.metrics import METRICS, Metric, Value
from dare_domainbed.evaluation.predictions import Outcomes
from dare_domainbed.pipeline.predictions.stored import (
    PredictionReader,
    Unavailable,
    reading_order,
)
from dare_domainbed.progress import progress_bar
from dare_domainbed.report.boards.board import ACCURACY, Measure, Scored
from dare_domainbed.report.views.classes import Confusion
from dare_domainbed.store.records import Part

_Key = tuple[int, Part]
_ROWS_AT_ONCE, _SPLITS_AT_ONCE = 100_000, 200


def _key(split: Scored) -> _Key:
    return id(split.record), split.part


def _predicted(
    reader: PredictionReader, wanted: Sequence[Scored], lacks: dict[_Key, str]
) -> Iterator[tuple[_Key, Outcomes, Features]]:
    """Yield each split once, in the order that reads least. `lacks` gets the others' reasons."""
    distinct = {_key(one): one for one in wanted}.values()
    ordered = sorted(distinct, key=lambda one: (reading_order(one.result), id(one.record)))
    found = None
    for split in progress_bar(ordered, "Predictions", leave=False, unit="split"):
        try:
            if not found or found.record is not split.record:
                found = reader.read(split.result, split.record)
            yield _key(split), found.of(split.part), found.rows.features
        except Unavailable as reason:
            lacks[_key(split)] = str(reason)


def _values(reader: PredictionReader, metric: Metric, wanted: Sequence[Scored]) -> list[Value]:
    lacks: dict[_Key, str] = {}
    values: dict[_Key, Value] = {}
    waiting: dict[_Key, Outcomes] = {}

    def score_those_waiting() -> None:
        values.update(zip(waiting, metric.of(list(waiting.values())), strict=True))
        waiting.clear()

    for key, outcomes, _ in _predicted(reader, wanted, lacks):
        waiting[key] = outcomes
        n_rows = sum(len(one.labels) for one in waiting.values())
        if n_rows > _ROWS_AT_ONCE or len(waiting) == _SPLITS_AT_ONCE:
            score_those_waiting()
    score_those_waiting()
    values.update(lacks)
    return [values[_key(one)] for one in wanted]


def measure(name: str, reader: PredictionReader) -> Measure:
    if name == ACCURACY.name:
        return ACCURACY
    metric = METRICS[name]
    compute = partial(_values, reader, metric)
    return Measure(name, metric.title, metric.lower_is_better, metric.decimals, compute)


def _confusion(outcomes: Outcomes, features: Features) -> Confusion:
    # A feature file of release 1 has no names, and may lack a class that a head names.
    numbers = map(str, range(max(features.n_classes, outcomes.predicted.max() + 1)))
    pairs = zip(outcomes.labels.tolist(), outcomes.predicted.tolist(), strict=True)
    return Confusion(features.class_names or list(numbers), Counter(pairs))


def confusions(reader: PredictionReader, wanted: Sequence[Scored]) -> list[Confusion | str]:
    lacks: dict[_Key, str] = {}
    found = {key: _confusion(one, rows) for key, one, rows in _predicted(reader, wanted, lacks)}
    return [found.get(key) or lacks[key] for key in map(_key, wanted)]
