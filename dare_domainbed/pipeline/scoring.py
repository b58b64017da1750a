"""Selecting and scoring a cell by other metrics than the accuracy that its records hold."""

import math
from collections.abc import Sequence

import msgspec

from dare_domainbed.evaluation.metrics import METRICS
from dare_domainbed.notices import warn
from dare_domainbed.pipeline.stored_predictions import Part, PredictionReader, Unavailable
from dare_domainbed.report.leaderboard import EmptyCell, Rule, Scoring
from dare_domainbed.store.records import Record, accuracy_key
from dare_domainbed.store.results import JobResult


def _read_by(rule: Rule, record: Record, env: int) -> list[Part]:
    """Give the splits that this rule validates on, so that no other is computed."""
    others = [other for other in record.job.test_envs if other != env]
    if rule.key == "leave_one_out":
        return [(other, "in") for other in others]
    envs = [env] if rule.key == "oracle" else [e for e in range(record.n_envs) if e != env]
    return [] if others else [(e, "out") for e in envs]


class MetricScoring(Scoring):
    """Takes each number from predictions, unless it is an accuracy."""

    def __init__(self, reader: PredictionReader, metric: str, select_by: str) -> None:
        self.reader, self.metric, self.select_by = reader, metric, select_by

    def _values(
        self, name: str, result: JobResult, record: Record, parts: Sequence[Part]
    ) -> list[float]:
        try:
            found = self.reader.read(result, record)
            values = [METRICS[name](found.of(part)) for part in parts]
        except Unavailable as reason:
            raise EmptyCell(str(reason)) from reason
        if any(map(math.isnan, values)):
            raise EmptyCell(
                f"{name} is not defined, since a split has one class or a head gives NaN"
            )
        return values

    def _revalued(self, result: JobResult, record: Record, parts: Sequence[Part]) -> Record:
        sign = -1 if METRICS[self.select_by].lower_is_better else 1  # The rules take the largest.
        values = self._values(self.select_by, result, record, parts) if parts else []
        changed = {
            accuracy_key(*part): sign * value for part, value in zip(parts, values, strict=True)
        }
        return msgspec.structs.replace(record, accuracies={**record.accuracies, **changed})

    def candidates(self, result: JobResult, rule: Rule, env: int) -> Sequence[Record]:
        if self.select_by == "accuracy":
            return result.records
        kept, reason = [], None
        # The oracle reads the last step alone, and must not be handed another in its place.
        for record in result.records[-1:] if rule.key == "oracle" else result.records:
            try:
                kept.append(self._revalued(result, record, _read_by(rule, record, env)))
            except EmptyCell as error:
                reason = error
        if reason and not kept:
            raise reason
        if reason:
            warn(
                f"By {self.select_by}, {result.job.algorithm} is selected only among the steps whose features are stored."
            )
        return kept

    def value(self, result: JobResult, record: Record, env: int) -> float:
        if self.metric == "accuracy":
            return super().value(result, record, env)
        return (
            METRICS[self.metric].scale * self._values(self.metric, result, record, [(env, "in")])[0]
        )
