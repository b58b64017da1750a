"""Reading one job's results.jsonl, whatever crashes, restarts and editors did to it."""

import codecs
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import msgspec

MAX_RECORD_BYTES = 1 << 20
RESULTS = "results.jsonl"
Record = dict[str, Any]


@dataclass
class Run:
    folder: Path
    finished: bool
    last: Record = field(default_factory=dict)
    """The last record, whole."""
    checkpoints: list[Record] = field(default_factory=list)
    """The last attempt's records, cut down to what selection reads."""
    n_envs: int = 0
    bad_lines: int = 0
    restarted: bool = False

    @property
    def args(self) -> Record:
        return self.last["args"]

    @property
    def is_stock_head(self) -> bool:
        """Whether the job fitted one of our heads itself, from its store of inputs."""
        hparams = self.last.get("hparams")
        return isinstance(hparams, dict) and "head_store_size" in hparams


def parse_overrides(text: Any) -> Record:
    """Give the value of a job's `--hparams` as a dict."""
    try:
        overrides = json.loads(text) if isinstance(text, str) and text else text or {}
    except ValueError:
        overrides = None
    return overrides if isinstance(overrides, dict) else {"hparams": text}


@cache
def _accuracy_keys(n_envs: int) -> tuple[str, ...]:
    return tuple(f"env{env}_{split}_acc" for env in range(n_envs) for split in ("in", "out"))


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


def _has_valid_args(args: Any) -> bool:
    return (
        isinstance(args, dict)
        and all(isinstance(args.get(key), str) for key in ("dataset", "algorithm"))
        and all(isinstance(args.get(key), int) for key in ("trial_seed", "hparams_seed"))
        and isinstance(envs := args.get("test_envs"), list)
        and all(isinstance(env, int) for env in envs)
        and len(set(envs)) == len(envs)
    )


def _add(run: Run, record: Any) -> bool:
    """Take `record` into `run`, or say that it is no valid record."""
    if not isinstance(record, dict) or not isinstance(record.get("step"), int):
        return False
    same_job = bool(run.last) and record.get("args") == run.args
    if not same_job and not _has_valid_args(record.get("args")):
        return False
    n_envs = run.n_envs if same_job else 0
    while f"env{n_envs}_out_acc" in record:
        n_envs += 1
    try:
        checkpoint = {key: record[key] for key in _accuracy_keys(n_envs)}
        if n_envs < 2 or not all(0 <= accuracy <= 1 for accuracy in checkpoint.values()):
            return False
    except (KeyError, TypeError):
        return False
    while run.checkpoints and (not same_job or run.checkpoints[-1]["step"] >= record["step"]):
        run.checkpoints.pop()
        run.restarted = True
    if same_job:
        record["args"] = run.args  # One copy a run.
    checkpoint.update(step=record["step"], args=record["args"])
    run.checkpoints.append(checkpoint)
    run.last, run.n_envs = record, n_envs
    return True


def read_run(folder: Path) -> Run:
    run = Run(folder, finished=(folder / "done").is_file())
    furthest = 0
    for line in _lines(folder / RESULTS):
        args_before = run.last.get("args")
        if not _add(run, _decode(line)):
            run.bad_lines += 1
            # A restart appends its first record to the half-written line that the kill left.
            if (start := line.rfind(b'{"args"')) > 0:
                _add(run, _decode(line[start:]))
        if run.last:
            furthest = max(furthest if run.args is args_before else 0, run.last["step"])
    # A `done` that an earlier attempt left says nothing of a later one that stopped short.
    run.finished &= bool(run.last) and run.last["step"] == furthest
    return run
