"""Turning the lines of results.jsonl into records."""

import json
import re
from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple, TypeVar

import msgspec

from dare_domainbed.store import legacy
from dare_domainbed.store.inputs import FIT, INPUTS, FitSummary, RecordedInputs
from dare_domainbed.store.job import Job, plain
from dare_domainbed.store.records import Provenance, Record, accuracy_key

Stored = TypeVar("Stored", bound=msgspec.Struct)

_INVALID = "half-written, overlong or invalid lines, which were skipped"
_FOREIGN = (
    "records in another layout than DomainBed's, which were skipped: they have no env0_out_acc "
    "and the like, as SWAD's have test_in and train_out instead"
)
_OUT_OF_RANGE = "records that lack an accuracy from 0 to 1 which selection needs, and were skipped"
_ACCURACY_KEY = re.compile(r"env(\d{1,4})_(in|out)_acc")
# No loss that is still being minimised is this large.
_HUGE_LOSS = 1e15
_NUMBER = (float, int)


class NoRecord(ValueError):
    """A line is not a record. The message says what kind of line it is, in the plural."""


class _KeysOfLine(NamedTuple):
    """What the keys of a line say."""

    n_envs: int
    accuracies: list[str]
    losses: list[str]


@cache
def _sort_keys(keys: tuple[str, ...]) -> _KeysOfLine:
    """Pick out the keys of the accuracies and of the losses, and count the domains."""
    n_envs = 0
    accuracies = []
    for key in keys:
        match = _ACCURACY_KEY.fullmatch(key)
        if match:
            accuracies.append(key)
            n_envs = max(n_envs, int(match[1]) + 1)
    losses = [key for key in keys if "loss" in key.lower() or key == "nll"]
    return _KeysOfLine(n_envs, accuracies, losses)


@cache
def _keys_for_selection(n_envs: int, test_envs: tuple[int, ...]) -> frozenset[str]:
    """Give the keys of the accuracies without which no selection rule can use a record."""
    keys = set()
    for env in range(n_envs):
        split = "in" if env in test_envs else "out"
        keys.add(accuracy_key(env, split))
    return frozenset(keys)


def decode(line: bytes) -> Any:
    """Give the line's JSON, or None if it is no JSON."""
    try:
        return msgspec.json.decode(line)
    except (ValueError, RecursionError):
        pass
    try:
        return json.loads(line.decode(errors="replace"))  # Slower, but it takes NaN.
    except (ValueError, RecursionError):
        return None


def _convert(value: Any, kind: type[Stored]) -> Stored | None:
    """Give `value` as a `kind`, or None if it is absent or of another shape."""
    if value is None:
        return None
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError:  # A fork's own key of that name.
        return None


def _valid_accuracies(raw: Mapping[str, Any], keys: list[str]) -> dict[str, float]:
    """Give those of the line's accuracies that are numbers from 0 to 1."""
    accuracies = {}
    for key in keys:
        value = raw[key]
        if isinstance(value, _NUMBER) and 0 <= value <= 1:
            accuracies[key] = value
    return accuracies


def _has_diverged(raw: Mapping[str, Any], losses: list[str]) -> bool:
    """Say whether any of the line's losses is huge or NaN."""
    for key in losses:
        loss = raw[key]
        if isinstance(loss, float) and not abs(loss) < _HUGE_LOSS:
            return True
    return False


def _read_our_keys(raw: Mapping[str, Any], record: Record, earlier: Record | None) -> None:
    """Fill in what this package adds to a record. `earlier` has the same `args`, if given."""
    record.source = _convert(raw.get("source"), Provenance)
    record.uses_test_inputs = bool(raw.get("uses_test_inputs"))
    if earlier:
        record.inputs = earlier.inputs
    else:
        inputs = _convert(raw.get(INPUTS) or raw["args"].get(INPUTS), RecordedInputs)
        record.inputs = inputs or record.inputs
    fit = _convert(raw.get(FIT) or raw["args"].get(FIT), FitSummary)
    record.fit = fit or record.fit


class Parser:
    """Turns lines into records. Those of one job share its `Job` and hparams, to save memory."""

    def __init__(self) -> None:
        self._previous: Record | None = None
        self._previous_args: Any = None

    def parse(self, line: bytes) -> Record:
        """Give the line's record, or raise `NoRecord`."""
        raw = decode(line)
        if not isinstance(raw, dict):
            raise NoRecord(_INVALID)
        keys = _sort_keys(tuple(raw))
        if not keys.n_envs and ("step" in raw or "args" in raw):
            raise NoRecord(_FOREIGN)

        args: Any = raw.get("args")
        earlier = self._previous if args == self._previous_args else None
        job = earlier.job if earlier else Job.of_args(args)
        step = plain(raw.get("step"))
        if not job or keys.n_envs < 2 or not isinstance(step, int):
            raise NoRecord(_INVALID)
        accuracies = _valid_accuracies(raw, keys.accuracies)
        if not accuracies.keys() >= _keys_for_selection(keys.n_envs, job.test_envs):
            raise NoRecord(_OUT_OF_RANGE)

        record = Record(job, step, accuracies, keys.n_envs, epoch=raw.get("epoch"))
        record.loss_diverged = _has_diverged(raw, keys.losses)
        hparams = raw.get("hparams")
        if earlier and earlier.hparams == hparams:
            record.hparams = earlier.hparams
        elif isinstance(hparams, dict):
            record.hparams = hparams
        if earlier:
            record.data_dir = earlier.data_dir
        elif isinstance(args.get("data_dir"), str):
            record.data_dir = args["data_dir"]
        _read_our_keys(raw, record, earlier)
        legacy.upgrade(record, raw)

        self._previous = record
        self._previous_args = args
        return record
