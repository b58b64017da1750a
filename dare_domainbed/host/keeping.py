"""DomainBed's training script, keeping only the best checkpoint so far, or their running mean.

Queued tasks run this module: `python -m dare_domainbed.host.keeping selected,averaged ARGUMENTS`.
"""

import runpy
import sys
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch

from dare_domainbed.files import atomic_path
from dare_domainbed.host import training_script
from dare_domainbed.networks.averaging import RunningMean
from dare_domainbed.patching import swapped
from dare_domainbed.store import checkpoint_files
from dare_domainbed.store.results import read_folder

FORMAT = 1


class _Keeper:
    """Stands in for `torch.save`, which the script calls just after it has written a record."""

    def __init__(self, kinds: Collection[str]) -> None:
        self.kinds, self.save, self.mean = kinds, torch.save, RunningMean()
        self.best: Path | None = None

    def _write(self, content: Mapping[str, Any], path: Path) -> None:
        with atomic_path(path) as temporary, temporary.open("wb") as file:
            self.save(content, file)

    def __call__(self, content: Any, place: Any, *args: Any, **kwargs: Any) -> None:
        script = training_script.variables()
        step, last_step = script.get("step", -1), script.get("n_steps", 0) - 1
        path = Path(place) if isinstance(place, str) else Path()
        if path.name != checkpoint_files.step_file(step):
            return self.save(content, place, *args, **kwargs)
        if "averaged" in self.kinds and checkpoint_files.is_averaged(step, last_step):
            self.mean.add(content["model_dict"])
            if step == last_step:
                averaged = {**content, "model_dict": self.mean.mean(), "format": FORMAT}
                self._write(averaged, path.with_name(checkpoint_files.AVERAGED))
        records = read_folder(path.parent).jobs[0].records
        if "selected" in self.kinds and checkpoint_files.selected(records).step == step:
            if step != last_step:  # That one is model.pkl.
                self._write(content, path)
            if self.best:
                self.best.unlink(missing_ok=True)
            self.best = path


def train(kinds: Collection[str], arguments: list[str]) -> None:
    argv = ["train", *arguments, "--save_model_every_checkpoint"]
    with swapped(sys, "argv", argv), swapped(torch, "save", _Keeper(kinds)):
        runpy.run_module("domainbed.scripts.train", run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    train(sys.argv[1].split(","), sys.argv[2:])
