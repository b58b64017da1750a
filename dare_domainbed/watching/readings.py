"""What may be watched of a job's records. A held-out domain's accuracy never leaves this module.

It imports no NumPy, unlike the reader of whole results, so that `status` starts at once.
"""

import json
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

_OUT_ACCURACY = re.compile(r"env(\d{1,4})_out_acc")
# A fork or an algorithm may record scores of the held-out domain under names of its own.
_MAY_BE_A_SCORE = re.compile(r"env\d|acc|test|target|oracle", re.IGNORECASE)
_NOT_FROM_THE_ALGORITHM = ("step", "epoch", "step_time", "data_wait_share", "mem_gb")
_MAIN_LOSSES = ("loss", "total_loss", "nll")
_HUGE_LOSS = 1e15  # As in `store.parsing`: no loss that is still being minimised is this large.
# The first holds two usual records, and the second two of the longest.
_TAIL_BYTES = (8192, 4_194_304)


@dataclass(frozen=True)
class Reading:
    """A training job at one checkpoint."""

    step: int
    validation: float | None
    """The mean accuracy on the training domains' out splits, in percent.

    A job that holds no domain out has none, since it is scored on those very rows.
    """
    values: dict[str, float]
    """What the algorithm's `update` gave, as a mean since the checkpoint before."""
    step_time: float | None
    data_wait_share: float | None
    mem_gb: float | None
    checkpoint_freq: int | None
    loader: str | None

    @property
    def losses(self) -> dict[str, float]:
        """Those of the values that are named as losses."""
        return {key: value for key, value in self.values.items() if _is_a_loss(key)}

    @property
    def loss_name(self) -> str | None:
        """The name of the value that best stands for the loss."""
        for name in (*_MAIN_LOSSES, *self.losses, *self.values):
            if name in self.values:
                return name
        return None

    @property
    def loss_diverged(self) -> bool:
        """Whether any loss is huge or NaN."""
        return not all(abs(loss) < _HUGE_LOSS for loss in self.losses.values())


def _is_a_loss(key: str) -> bool:
    return "loss" in key.lower() or key == "nll"


def _validation(numbers: Mapping[str, float], test_envs: list[int]) -> float | None:
    """Give the mean accuracy of the domains that the job trains on, if it holds any other out."""
    trained_on = []
    holds_any_out = False
    for key, accuracy in numbers.items():
        match = _OUT_ACCURACY.fullmatch(key)
        if match and int(match[1]) in test_envs:
            holds_any_out = True
        elif match:
            trained_on.append(accuracy)
    return 100 * fmean(trained_on) if trained_on and holds_any_out else None


def _reading(record: Mapping[str, Any]) -> Reading:
    """Pick out what may be watched of a record."""
    numbers = {key: float(value) for key, value in record.items() if type(value) in (int, float)}
    values = {}
    for key, value in numbers.items():
        if key not in _NOT_FROM_THE_ALGORITHM and not _MAY_BE_A_SCORE.search(key):
            values[key] = value
    args = record["args"]
    return Reading(
        step=int(record["step"]),
        validation=_validation(numbers, args["test_envs"]),
        values=values,
        step_time=numbers.get("step_time"),
        data_wait_share=numbers.get("data_wait_share"),
        mem_gb=numbers.get("mem_gb"),
        checkpoint_freq=int(args.get("checkpoint_freq") or 0) or None,
        loader=args.get("loader"),
    )


def readings_of(lines: Iterable[bytes]) -> list[Reading]:
    """Read lines of results.jsonl. One that is half written, or is no record, is skipped."""
    readings = []
    for line in lines:
        try:
            readings.append(_reading(json.loads(line)))
        except (ValueError, LookupError, TypeError, AttributeError, OverflowError):
            continue
    return readings


def tail(path: Path, n_bytes: int) -> list[bytes]:
    """Give the lines that start within a file's last `n_bytes`. An unreadable file has none."""
    try:
        with path.open("rb") as file:
            start = max(file.seek(0, os.SEEK_END) - n_bytes, 0)
            file.seek(start)
            lines = file.read(n_bytes).splitlines()
    except OSError:
        return []
    return lines[1:] if start else lines


def last_readings(records: Path) -> list[Reading]:
    """Give a job's last two checkpoints, or as many as it has, from the end of its records."""
    for n_bytes in _TAIL_BYTES:
        readings = readings_of(tail(records, n_bytes)[-3:])  # The last may be half written.
        if len(readings) >= 2:
            break
    return readings[-2:]
