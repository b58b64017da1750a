"""The share of a job's time that it spends waiting for its loaders."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from dare_domainbed.host.training import train_script

WAIT_SHARE = "data_wait_share"  # Its key in a record.
_VARIABLE = "dare_waiting"  # The script's global that holds the clock.


@dataclass
class _Clock:
    """It starts when the first batch is asked for. A resumed job has a new one."""

    start: float
    waited: float = 0.0


def timed(batches: Iterator[Any]) -> Iterator[Any]:
    """Give a loader's batches, and count the time that each takes to come."""
    script: Any = train_script.variables()
    clock = script.setdefault(_VARIABLE, _Clock(time.perf_counter()))
    while True:
        asked = time.perf_counter()
        batch = next(batches, None)
        clock.waited += time.perf_counter() - asked
        if batch is None:
            return
        yield batch


def note_share() -> None:
    """Put the share so far into the record that the script is making."""
    script = train_script.variables()
    clock = script.get(_VARIABLE)
    record = script.get("results")
    if clock and isinstance(record, dict) and "step_time" in record:
        record[WAIT_SHARE] = round(clock.waited / (time.perf_counter() - clock.start), 3)
