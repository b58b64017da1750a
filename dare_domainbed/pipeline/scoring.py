"""Metrics and confusions of many jobs, from their predictions."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from typing import TypeVar

from dare_domainbed.evaluation.metrics import METRICS, Metric, Undefined
from dare_domainbed.pipeline.stored_predictions import (
    JobPredictions,
    PredictionReader,
    Unavailable,
    reading_order,
)
from dare_domainbed.progress import progress_bar
from dare_domainbed.report.classes import Confusion
from dare_domainbed.report.leaderboard import ACCURACY, Measure, Scored
from dare_domainbed.store.records import Part

Value = TypeVar("Value")


def _each(
    reader: PredictionReader,
    function: Callable[[JobPredictions, Part], Value],
    wanted: Sequence[Scored],
) -> list[Value | str]:
    """Give each split's value, or the reason why it has none."""
    values: dict[tuple[int, Part], Value | str] = {}
    ordered = sorted(wanted, key=lambda one: (reading_order(one.result), id(one.record)))
    bar = progress_bar(ordered, "Predictions", leave=False, unit="split")
    for key, group in groupby(bar, lambda one: id(one.record)):
        splits = list(group)
        try:
            found = reader.read(splits[0].result, splits[0].record)
        except Unavailable as reason:
            values.update({(key, one.part): str(reason) for one in splits})
            continue
        for part in {one.part for one in splits}:
            try:
                values[key, part] = function(found, part)
            except (Unavailable, Undefined) as reason:
                values[key, part] = str(reason)
    return [values[id(one.record), one.part] for one in wanted]


def _value(metric: Metric, found: JobPredictions, part: Part) -> float:
    return metric.scale * metric(found.of(part))


def measure(name: str, reader: PredictionReader) -> Measure:
    if name == ACCURACY.name:
        return ACCURACY
    metric = METRICS[name]
    compute = partial(_each, reader, partial(_value, metric))
    return Measure(name, metric.title, metric.lower_is_better, metric.decimals, compute)


def _confusion(found: JobPredictions, part: Part) -> Confusion:
    outcomes, names = found.of(part), found.rows.features.class_names
    # A feature file of release 1 has no names, and may lack a class that a head names.
    count = max(found.rows.features.n_classes, outcomes.predicted.max() + 1)
    pairs = zip(outcomes.labels.tolist(), outcomes.predicted.tolist(), strict=True)
    return Confusion(names or list(map(str, range(count))), Counter(pairs))


def confusions(reader: PredictionReader, wanted: Sequence[Scored]) -> list[Confusion | str]:
    return _each(reader, _confusion, wanted)
