"""One attempt at a job: going on from a save, and saving at each checkpoint."""

import os
from collections import deque
from collections.abc import Iterable, MutableMapping
from pathlib import Path
from typing import Any

from dare_domainbed.cluster.saves import SAVES, UNABLE
from dare_domainbed.files import set_aside, write_text
from dare_domainbed.host import code_names
from dare_domainbed.host.training import fast_job, train_script
from dare_domainbed.host.training.resume import files
from dare_domainbed.host.training.resume.graph import CannotSave
from dare_domainbed.host.training.resume.state import State
from dare_domainbed.notices import warn
from dare_domainbed.store.inputs import FIT, INPUTS
from dare_domainbed.store.job import PLACES
from dare_domainbed.store.records import RESULTS

# The algorithms that the launch found not to resume exactly, with commas between.
RESTARTING = "DARE_DOMAINBED_RESTARTING"
_INPUTS = "data or the file of weights"  # Release 2's saves do not state these.
_HEAD = "head's code"  # Nor do release 3's state this.

Script = MutableMapping[str, Any]
Batch = list[int]


class Unusable(Exception):
    """A sound save does not fit this job. The script must start over, since it is half restored."""


class Batches:
    """Takes the place of DomainBed's endless sampler, and gives the very same batches.

    Torch's samplers take all that they need from the global random state as a pass begins, so a
    pass can be drawn whole at that moment.
    """

    def __init__(self, sampler: Iterable[Batch], waiting: Iterable[Batch] = ()) -> None:
        self._sampler = sampler
        self._waiting = deque(waiting)
        self._with_workers: deque[Batch] = deque()

    def __iter__(self) -> "Batches":
        return self

    def __next__(self) -> Batch:
        if not self._waiting:
            self._waiting = deque(self._sampler)
        if not self._waiting:
            raise ValueError("A split has too few rows for one batch.")
        batch = self._waiting.popleft()
        self._with_workers.append(batch)
        return batch

    def begin(self) -> None:
        """Note how many batches the workers have taken, which is how far they will stay ahead."""
        self._with_workers = deque(self._with_workers, len(self._with_workers))

    def unused(self) -> list[Batch]:
        """Give the batches that have been drawn, and that training has not yet had."""
        return [*self._with_workers, *self._waiting]


def _identity(script: Script, options: Iterable[str], layout: str) -> dict[str, Any]:
    """Give all that must be the same for a job to go on from a save, under a name for the user."""
    settings = {key: str(value) for key, value in script["hparams"].items()}
    settings.pop("loader_workers", None)
    for key, value in vars(script["args"]).items():
        if key not in (*PLACES, "hparams", INPUTS, FIT):
            settings[key] = str(value)
    inputs = getattr(script["args"], INPUTS, {})
    return {
        **settings,
        "choice of weights and splits": sorted(options),
        "number of rows": [len(rows) for rows, _ in script["in_splits"]],
        _INPUTS: [inputs.get("data"), inputs.get("weights")],
        "algorithm's code": inputs.get("code"),
        _HEAD: code_names.revision_of_running_job(),
        "device": str(script["device"]),
        "algorithm's or torch's code": layout,
    }


class Saving:
    """Restores and saves one job.

    `last` is the save to go on from, if any. `options` are those of `host.training.wrapper`.
    """

    def __init__(self, job: Path, last: files.Header | None, options: Iterable[str]) -> None:
        self.folder = job / SAVES
        self._records = job / RESULTS
        self._last = last
        self._options = options
        self._loaders: list[Batches] = []
        self._state: State | None = None
        self._job: dict[str, Any] = {}

    def batches(self, sampler: Iterable[Batch]) -> Batches:
        """Give the next loader's sampler. The script builds them in the same order each time."""
        saved = self._last.batches[len(self._loaders) :] if self._last else []
        self._loaders.append(Batches(sampler, saved[0] if saved else ()))
        return self._loaders[-1]

    def give_up(self, reason: object) -> None:
        """Say once that the job cannot save, and leave the reason in its folder."""
        if not (self.folder / UNABLE).exists():
            warn(f"This job cannot save its state, so a restart repeats its work: {reason}.")
            write_text(self.folder / UNABLE, f"{reason}\n")

    def _find_state(self, script: Script, ours: str) -> None:
        """Find the objects that training will change, before it begins."""
        if script["args"].algorithm in os.environ.get(RESTARTING, "").split(","):
            raise CannotSave("the launch found that it does not resume exactly")
        if len(self._loaders) + len(fast_job.loaders()) < len(script["train_loaders"]):
            raise CannotSave("the script's loaders are not DomainBed's")
        self._state = State(script, {"algorithm", ours, *train_script.carried_variables()})
        self._job = _identity(script, self._options, self._state.layout)

    def _restore(self, last: files.Header) -> None:
        """Put the job in the state of a save, or raise `Unusable`."""
        if not self._state:
            raise Unusable("the job's state cannot be reached")
        for key in {**self._job, **last.job}:
            if key in (_INPUTS, _HEAD) and key not in last.job:
                continue
            if self._job.get(key) != last.job.get(key):
                raise Unusable(f"the {key} has changed")
        try:
            self._state.restore(files.read_snapshot(self.folder, last.step))
            for loader, position in zip(fast_job.loaders(), last.positions, strict=True):
                loader.position = position
        except (LookupError, TypeError, AttributeError, ValueError) as error:
            raise Unusable(repr(error)) from error
        print(f"Going on from the save at step {last.step}.")

    def begin(self, script: Script, ours: str) -> int:
        """Restore the state and the records, and give the first step to take.

        `ours` names a variable that we have given the script.
        """
        for loader in self._loaders:
            loader.begin()
        (self.folder / UNABLE).unlink(missing_ok=True)
        try:
            self._find_state(script, ours)
        except CannotSave as error:
            self.give_up(error)
        if self._last:
            self._restore(self._last)
        records = self._last.records if self._last else ""
        if not self._records.exists() or self._records.read_bytes() != records.encode():
            set_aside(self._records)
            if records:
                write_text(self._records, records)
        return self._last.step + 1 if self._last else 0

    def save(self, step: int) -> None:
        """Save the job as it is after `step`. A save that fails does not stop the job."""
        if not self._state:
            return
        batches = [loader.unused() for loader in self._loaders]
        positions = [loader.position for loader in fast_job.loaders()]
        try:
            header = files.Header(step, self._job, self._records.read_text(), batches, positions)
            files.write(self.folder, header, self._state.capture())
            (self.folder / UNABLE).unlink(missing_ok=True)
        except CannotSave as error:
            self.give_up(error)
        except (OSError, RuntimeError) as error:  # The latter is torch's word for a full disk.
            warn(f"Step {step} could not be saved: {error}")
