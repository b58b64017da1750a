"""What a line of results.jsonl holds, and how it is written and parsed."""

import json
import os
import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from dare_domainbed.data.columns import Columns
from dare_domainbed.store.inputs import FIT, INPUTS, Fit, Inputs
from dare_domainbed.store.job import Hparams, Job, plain

FORMAT = 1
FEATURES_FILE = "features file"  # The `backbone` of heads that have no network.
RESULTS, DONE, CHECKPOINT = "results.jsonl", "done", "model.pkl"
NEEDS_NO_PRIOR = "needs_no_prior"  # Marks a stored DARE head that `auto` would fit alike.
Stored = TypeVar("Stored", bound=msgspec.Struct)
Part = tuple[int, str]  # An env, and its "in" or "out" split.


class Provenance(msgspec.Struct, frozen=True):
    """What a head of the shared route was fitted on. A record holds it under `source`."""

    format: int = FORMAT
    head: str | None = None
    revision: str = ""
    backbone: str = ""
    """The source's name on the leaderboard, if the hparams do not tell it."""
    checkpoint: str = ""
    sha256: str | None = None
    origin: str | None = None
    """A hash of all that decides the features. `sha256` and `data` are two parts of it."""
    data: str | None = None
    fine_tuned: bool = True
    matches_its_job: bool = True
    """Only stored heads can have False here: such a fit is now refused."""
    backbone_draws: int | None = None
    augmented_passes: int = 0
    diverged: bool = False
    class_balanced: bool = False
    """Whether the fit weighed the classes equally."""
    weights: str = "last"
    """Which of a job's weights: "last", "selected" or "averaged". With no network, "none"."""
    step: int | None = None
    """The selected step. The record itself stands at the last, where leave-one-out can pair it."""
    columns: Columns = Columns()
    """How a features file was read."""

    def find_checkpoint(self, head_folder: Path) -> Path | None:
        """Look where it was, and then beside the head, since a sweep may have moved."""
        recorded = Path(self.checkpoint)
        beside = head_folder.parent / recorded.parent.name / recorded.name
        return next(filter(os.path.isfile, (recorded, beside)), None)


class Record(msgspec.Struct, gc=False):
    """One line of results.jsonl: a job's accuracies at one step."""

    job: Job
    step: int
    accuracies: dict[str, float]
    """By DomainBed's keys, such as `env0_in_acc`. Those that no rule needs may be absent."""
    n_envs: int
    hparams: Hparams | None = None
    epoch: float | None = None
    data_dir: str | None = None
    source: Provenance | None = None
    uses_test_inputs: bool = False
    loss_diverged: bool = False
    inputs: Inputs = Inputs()
    fit: Fit = Fit()

    @property
    def is_stock_head(self) -> bool:
        """Whether the job fitted one of our heads itself."""
        return "head_store_size" in (self.hparams or {})

    @property
    def saw_recent_inputs(self) -> bool:
        """Whether its head was fitted on a store of the last batches, and not on every row."""
        return self.is_stock_head and not self.fit.rows

    def accuracy(self, env: int, split: str) -> float:
        return self.accuracies[accuracy_key(env, split)]

    def as_line(self, folder: Path) -> str:
        args = {**self.job.as_args(), "data_dir": self.data_dir, "output_dir": str(folder)}
        rest = ("step", "hparams", "epoch", "uses_test_inputs")
        content = {"args": args, **self.accuracies, **{key: getattr(self, key) for key in rest}}
        content["source"] = {**msgspec.to_builtins(self.source), "choice": self.fit.choice}
        content.update({INPUTS: self.inputs, FIT: self.fit, "head_converged": self.fit.converged})
        return json.dumps(content, sort_keys=True, default=msgspec.to_builtins) + "\n"


def accuracy_key(env: int, split: str) -> str:
    return f"env{env}_{split}_acc"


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
    elif inputs := _struct(raw.get(INPUTS) or raw["args"].get(INPUTS), Inputs):
        record.inputs = inputs
    elif record.source:
        record.inputs = Inputs(tuple(source.get("domains", ())), data=record.source.data or "")
    if fit := _struct(raw.get(FIT) or raw["args"].get(FIT), Fit):
        record.fit = fit
    elif source or "head_converged" in raw or "inner_fits" in raw:
        candidates = int(source.get("inner_fits") or raw.get("inner_fits") or 0)
        converged = raw.get("head_converged") is not False
        record.fit = Fit(0, converged, candidates, source.get("choice", ""))


class Parser:
    """Turns lines into records. Those of one job share its `Job` and hparams, to save memory."""

    def __init__(self) -> None:
        self._args: Any = None
        self._previous: Record | None = None

    def parse(self, line: bytes) -> Record:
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
        for key in losses:
            if isinstance(loss := raw[key], float) and not abs(loss) < _HUGE_LOSS:
                record.loss_diverged = True
        self._args, self._previous = args, record
        return record
