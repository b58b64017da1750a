"""Writing only a job's best checkpoint so far, or the running mean of its checkpoints."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch

from dare_domainbed.cluster.saves import SAVES, saved_steps
from dare_domainbed.files import atomic_path
from dare_domainbed.host.training import train_script
from dare_domainbed.networks.averaging import RunningMean
from dare_domainbed.store import checkpoint_files
from dare_domainbed.store.results import read_folder

FORMAT = 1


def drop_outdone(job: Path) -> None:
    """Remove each checkpoint that is the best neither now, nor at a save that the job may go to."""
    records = read_folder(job).jobs[0].records
    ends = [*saved_steps(job / SAVES), records[-1].step]
    best = set()
    for end in ends:
        so_far = [record for record in records if record.step <= end]
        if so_far:
            best.add(checkpoint_files.selected(so_far).step)
    for step in {record.step for record in records} - best:
        (job / checkpoint_files.step_file(step)).unlink(missing_ok=True)


class CheckpointWriter:
    """Stands in for `torch.save`, which the script calls just after it has written a record."""

    def __init__(self, options: Collection[str], mean: RunningMean) -> None:
        self.options = options
        self.save = torch.save
        self.mean = mean

    def _write(self, content: Mapping[str, Any], path: Path) -> None:
        with atomic_path(path) as temporary, temporary.open("wb") as file:
            self.save(content, file)

    def __call__(self, content: Any, place: Any, *args: Any, **kwargs: Any) -> None:
        script = train_script.variables()
        step = script.get("step", -1)
        last_step = script.get("n_steps", 0) - 1
        path = Path(place) if isinstance(place, str) else Path()
        if path.name != checkpoint_files.step_file(step):
            return self.save(content, place, *args, **kwargs)
        if "averaged" in self.options and checkpoint_files.is_averaged(step, last_step):
            self.mean.add(content["model_dict"])
            if step == last_step:
                averaged = {**content, "model_dict": self.mean.mean(), "format": FORMAT}
                self._write(averaged, path.with_name(checkpoint_files.AVERAGED))
        if "selected" in self.options:
            best = checkpoint_files.selected(read_folder(path.parent).jobs[0].records)
            if best.step == step and step != last_step:  # The last is model.pkl.
                self._write(content, path)
            drop_outdone(path.parent)
