"""A job's results.jsonl: written here, and read whatever crashes, restarts and editors did."""

import codecs
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import msgspec

from dare_domainbed.store.job import Hparams, Job

FORMAT = 1
MAX_RECORD_BYTES = 1 << 20
RESULTS, DONE, CHECKPOINT = "results.jsonl", "done", "model.pkl"


class Lineage(msgspec.Struct, frozen=True):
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
    backbone_draws: int | None = None
    augmented_passes: int = 0


class Record(msgspec.Struct, gc=False):
    """One line of results.jsonl: a job's accuracies at one step."""

    job: Job
    step: int
    accuracies: dict[str, float]
    """By DomainBed's keys, such as `env0_in_acc`."""
    hparams: Hparams | None = None
    epoch: float = 0
    data_dir: str | None = None
    source: Lineage | None = None
    head_converged: bool = True
    uses_test_inputs: bool = False

    @property
    def n_envs(self) -> int:
        return len(self.accuracies) // 2

    @property
    def is_stock_head(self) -> bool:
        """Whether the job fitted one of our heads itself, from its store of inputs."""
        return "head_store_size" in (self.hparams or {})

    def accuracy(self, env: int, split: str) -> float:
        return self.accuracies[accuracy_key(env, split)]

    def as_line(self, folder: Path) -> str:
        args = {**self.job.as_args(), "data_dir": self.data_dir, "output_dir": str(folder)}
        rest = ("step", "hparams", "epoch", "source", "head_converged", "uses_test_inputs")
        content = {"args": args, **self.accuracies, **{key: getattr(self, key) for key in rest}}
        return json.dumps(content, sort_keys=True, default=msgspec.to_builtins) + "\n"


@dataclass
class JobResult:
    """What a job left in its folder: the records of its last attempt, by step."""

    folder: Path
    finished: bool = False
    records: list[Record] = field(default_factory=list)
    bad_lines: int = 0
    restarted: bool = False

    @property
    def last(self) -> Record:
        return self.records[-1]

    @property
    def job(self) -> Job:
        return self.records[-1].job


def accuracy_key(env: int, split: str) -> str:
    return f"env{env}_{split}_acc"


@cache
def _accuracy_keys(n_envs: int) -> tuple[str, ...]:
    return tuple(accuracy_key(env, split) for env in range(n_envs) for split in ("in", "out"))


def _decode(line: bytes) -> Any:
    try:
        return msgspec.json.decode(line)
    except (ValueError, RecursionError):
        pass
    try:
        return json.loads(line.decode(errors="replace"))  # Slower, but it takes NaN.
    except (ValueError, RecursionError):
        return None


def _lines(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        while line := file.readline(MAX_RECORD_BYTES):
            if len(line) == MAX_RECORD_BYTES:
                while line and not line.endswith(b"\n"):
                    line = file.readline(MAX_RECORD_BYTES)
                yield b"too long"
            else:
                yield from filter(bytes.strip, line.removeprefix(codecs.BOM_UTF8).splitlines())


class _Parser:
    """Turns lines into records. Those of one job share its `Job` and hparams, to save memory."""

    def __init__(self) -> None:
        self.args: Any = None
        self.previous: Record | None = None

    def parse(self, line: bytes) -> Record | None:
        raw = _decode(line)
        if not isinstance(raw, dict) or not isinstance(raw.get("step"), int):
            return None
        args, hparams = raw.get("args"), raw.get("hparams")
        twin = self.previous if args == self.args else None
        job, n_envs = (twin.job, twin.n_envs) if twin else (Job.of_args(args), 0)
        while accuracy_key(n_envs, "out") in raw:
            n_envs += 1
        try:
            accuracies = {key: raw[key] for key in _accuracy_keys(n_envs)}
            if not job or n_envs < 2 or not all(0 <= one <= 1 for one in accuracies.values()):
                return None
            record = Record(job, raw["step"], accuracies, epoch=raw.get("epoch", 0))
            if isinstance(raw.get("source"), dict):
                record.source = msgspec.convert(raw["source"], Lineage)
        except (KeyError, TypeError, msgspec.ValidationError):
            return None
        if isinstance(hparams, dict):
            record.hparams = twin.hparams if twin and twin.hparams == hparams else hparams
        record.data_dir = twin.data_dir if twin else raw["args"].get("data_dir")
        record.head_converged = raw.get("head_converged") is not False
        record.uses_test_inputs = bool(raw.get("uses_test_inputs"))
        self.args, self.previous = args, record
        return record


def read_result(folder: Path) -> JobResult:
    result, parser, furthest = JobResult(folder), _Parser(), 0
    for line in _lines(folder / RESULTS):
        if not (record := parser.parse(line)):
            result.bad_lines += 1
            # A restart appends its first record to the half-written line that the kill left.
            if not (record := parser.parse(line[line.rfind(b'{"args"') :])):
                continue
        same_job = bool(result.records) and record.job is result.job
        furthest = max(furthest if same_job else 0, record.step)
        while result.records and (not same_job or result.last.step >= record.step):
            result.records.pop()
            result.restarted = True
        result.records.append(record)
    # A `done` that an earlier attempt left says nothing of a later one that stopped short.
    complete = bool(result.records) and result.last.step == furthest
    result.finished = complete and (folder / DONE).is_file()
    return result
