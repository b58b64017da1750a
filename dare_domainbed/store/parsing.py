"""Turning the lines of results.jsonl into records."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from typing import Annotated, Any, TypeVar

import msgspec

from dare_domainbed.store.inputs import FIT, INPUTS, FitSummary, RecordedInputs
from dare_domainbed.store.job import Job, plain
from dare_domainbed.store.records import Provenance, Record, accuracy_key

Stored = TypeVar("Stored", bound=msgspec.Struct)


class NoRecord(ValueError):
    """A line is not a record. The message says what kind of line it is, in the plural."""


_INVALID = "half-written, overlong or invalid lines, which were skipped"
_FOREIGN = (
    "records in another layout than DomainBed's, which were skipped: they have no env0_out_acc "
    "and the like, as SWAD's have test_in and train_out instead"
)
_OUT_OF_RANGE = "records that lack an accuracy from 0 to 1 which selection needs, and were skipped"
_HUGE_LOSS = 1e15
_NUMBER = float, int
# All that a record is made of, apart from its step, epoch, accuracies and losses.
_OF_THE_JOB = ("args", "hparams", "source", "uses_test_inputs", "head_converged", "inner_fits")


@cache
def _layout(keys: tuple[str, ...]) -> tuple[int, tuple[str, ...], tuple[str, ...]]:
    """Give the number of domains, the keys of the accuracies, and those of the losses."""
    found = list(filter(None, (re.fullmatch(r"env(\d{1,4})_(in|out)_acc", key) for key in keys)))
    n_envs = max((int(one[1]) + 1 for one in found), default=0)
    losses = tuple(key for key in keys if "loss" in key.lower() or key == "nll")
    return n_envs, tuple(one[0] for one in found), losses


@cache
def _needed(n_envs: int, test_envs: tuple[int, ...]) -> frozenset[str]:
    return frozenset(accuracy_key(e, "in" if e in test_envs else "out") for e in range(n_envs))


def _decode(line: bytes) -> Any:
    try:
        return msgspec.json.decode(line)
    except (ValueError, RecursionError):
        pass
    try:
        return json.loads(line.decode(errors="replace"))  # Slower, but it takes NaN.
    except (ValueError, RecursionError):
        return None


def _struct(value: Any, kind: type[Stored]) -> Stored | None:
    try:
        return None if value is None else msgspec.convert(value, kind)
    except msgspec.ValidationError:  # A fork's own key of that name.
        return None


def _read_ours(raw: Mapping[str, Any], record: Record, twin: Record | None) -> None:
    """Read what this package adds to a record. Format 1 kept parts of that in other places."""
    record.source = _struct(raw.get("source"), Provenance)
    record.uses_test_inputs = bool(raw.get("uses_test_inputs"))
    source = raw["source"] if record.source else {}
    if twin:
        record.inputs = twin.inputs
    elif inputs := _struct(raw.get(INPUTS) or raw["args"].get(INPUTS), RecordedInputs):
        record.inputs = inputs
    elif record.source:
        record.inputs = RecordedInputs(
            tuple(source.get("domains", ())), data=record.source.data or ""
        )
    if fit := _struct(raw.get(FIT) or raw["args"].get(FIT), FitSummary):
        record.fit = fit
    elif source or "head_converged" in raw or "inner_fits" in raw:
        candidates = int(source.get("inner_fits") or raw.get("inner_fits") or 0)
        converged = raw.get("head_converged") is not False
        record.fit = FitSummary(0, converged, candidates, source.get("choice", ""))


def _has_diverged(loss: Any) -> bool:
    return isinstance(loss, float) and not abs(loss) < _HUGE_LOSS


class _Schema:
    """Decodes lines with just these keys. It is far quicker than a check of each value here."""

    def __init__(self, keys: tuple[str, ...]) -> None:
        _, self._accuracies, losses = _layout(keys)
        fixed = [key for key in keys if key in (*_OF_THE_JOB, INPUTS, FIT)]
        kinds: dict[str, Any] = {
            **dict.fromkeys(self._accuracies, Annotated[float, msgspec.Meta(ge=0, le=1)]),
            **dict.fromkeys(fixed, msgspec.Raw),
            **dict.fromkeys(losses, Any),
        }
        self._fixed = slice(len(self._accuracies), len(self._accuracies) + len(fixed))
        self._losses = slice(self._fixed.stop, len(kinds))
        kinds |= {key: Any for key in keys if key not in kinds} | {"step": int}
        names = {key if key in ("step", "epoch") else f"f{at}": key for at, key in enumerate(kinds)}
        fields = [(name, kinds[key]) for name, key in names.items()]
        line = msgspec.defstruct("Line", fields, rename=names, forbid_unknown_fields=True, gc=False)
        self._decode: Any = msgspec.json.Decoder(line).decode

    def of_the_job(self, line: bytes) -> tuple[msgspec.Raw, ...]:
        return msgspec.structs.astuple(self._decode(line))[self._fixed]

    def following(self, line: bytes, previous: Record, of_its_job: Any) -> Record | None:
        """Give the line's record, if it differs from `previous` only as a later step does."""
        values = msgspec.structs.astuple(found := self._decode(line))
        if values[self._fixed] != of_its_job:
            return None
        return msgspec.structs.replace(
            previous,
            step=found.step,
            epoch=getattr(found, "epoch", None),
            accuracies=dict(zip(self._accuracies, values, strict=False)),
            loss_diverged=any(map(_has_diverged, values[self._losses])),
        )


_schema = cache(_Schema)


class Parser:
    """Turns lines into records. Those of one job share its `Job` and hparams, to save memory."""

    def __init__(self) -> None:
        self._args: Any = None
        self._previous: Record | None = None
        self._model: tuple[_Schema, Record, Any] | None = None

    def parse(self, line: bytes) -> Record:
        if self._model:
            schema, previous, of_its_job = self._model
            try:
                if record := schema.following(line, previous, of_its_job):
                    return record
            except (ValueError, RecursionError):
                pass
        return self._parse_any(line)

    def _parse_any(self, line: bytes) -> Record:
        if not isinstance(raw := _decode(line), dict):
            raise NoRecord(_INVALID)
        n_envs, keys, losses = _layout(tuple(raw))
        if not n_envs and ("step" in raw or "args" in raw):
            raise NoRecord(_FOREIGN)
        args, hparams, step = raw.get("args"), raw.get("hparams"), plain(raw.get("step"))
        twin = self._previous if args == self._args else None
        job = twin.job if twin else Job.of_args(args)
        if not job or n_envs < 2 or not isinstance(step, int):
            raise NoRecord(_INVALID)
        accuracies = {k: v for k in keys if isinstance(v := raw[k], _NUMBER) and 0 <= v <= 1}
        if not accuracies.keys() >= _needed(n_envs, job.test_envs):
            raise NoRecord(_OUT_OF_RANGE)
        record = Record(job, step, accuracies, n_envs, epoch=raw.get("epoch"))
        if isinstance(hparams, dict):
            record.hparams = twin.hparams if twin and twin.hparams == hparams else hparams
        if isinstance(data_dir := raw["args"].get("data_dir"), str):
            record.data_dir = twin.data_dir if twin else data_dir
        _read_ours(raw, record, twin)
        record.loss_diverged = any(_has_diverged(raw[key]) for key in losses)
        self._args, self._previous, self._model = args, record, None
        if not record.source:  # A head has no later step.
            with suppress(ValueError):
                self._model = (schema := _schema(tuple(raw))), record, schema.of_the_job(line)
        return record
