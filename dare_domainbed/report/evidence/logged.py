"""The losses and times that a job logged. No selection needs them, so a `Record` has none."""

import re
from collections.abc import Sequence
from typing import Any

from dare_domainbed.store.parsing import NoRecord, Parser, decode
from dare_domainbed.store.records import RESULTS, Record
from dare_domainbed.store.results import JobResult, lines_of

Logged = dict[str, float]  # By the names that the algorithm and the training script gave.
STEP_TIME = "step_time"
# What the training script says of its own progress. Any other number is the algorithm's.
TIMES = (STEP_TIME, "data_wait_share", "epoch", "mem_gb")
_STEP_OR_ACCURACY = re.compile(r"step|env\d+_(in|out)_acc")


def _numbers(raw: dict[str, Any]) -> Logged:
    numbers = {}
    for key, value in raw.items():
        if type(value) in (int, float) and not _STEP_OR_ACCURACY.fullmatch(key):
            numbers[key] = value
    return numbers


def _parsed(parser: Parser, line: bytes) -> tuple[Record, bytes] | None:
    """Give a line's record with its own text, which may follow half a record that a kill left."""
    for text in (line, line[line.rfind(b'{"args"') :]):
        try:
            return parser.parse(text), text
        except NoRecord:
            continue
    return None


def logged_by(result: JobResult) -> list[Logged]:
    """Give the numbers of each of a job's records, as its last attempt wrote them."""
    if result.last.source:  # A head that was fitted on stored features logs none.
        return [{} for _ in result.records]
    wanted = {record.step: record for record in result.records}
    by_step = {}
    parser = Parser()
    for line in lines_of(result.folder / RESULTS):
        parsed = _parsed(parser, line)
        if not parsed:
            continue
        record, text = parsed
        if record.step in wanted and _is_same(record, wanted[record.step]):
            by_step[record.step] = _numbers(decode(text))
    return [by_step.get(record.step, {}) for record in result.records]


def _is_same(record: Record, wanted: Record) -> bool:
    """Say whether two records of one step agree. A folder may hold several jobs and attempts."""
    return record.accuracies == wanted.accuracies and repr(record.job) == repr(wanted.job)


def training_seconds(records: Sequence[Record], logged: Sequence[Logged]) -> float | None:
    """Add up the time of a job's steps, or give None if a record lacks it.

    A record's `step_time` is the mean over the steps since the record before.
    """
    seconds = 0.0
    previous_step = -1
    for record, numbers in zip(records, logged, strict=True):
        if not 0 <= numbers.get(STEP_TIME, -1) < float("inf"):
            return None
        seconds += numbers[STEP_TIME] * (record.step - previous_step)
        previous_step = record.step
    return seconds
