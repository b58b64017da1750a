"""DomainBed's training script, run with options that it lacks.

A launch runs this module with `OPTION,OPTION ARGUMENTS`. The options are `selected`, `averaged`,
`resume`, `needed` and `tensorboard`.
"""

import argparse
import runpy
import shutil
import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import torch

from dare_domainbed.cluster.saves import SAVES
from dare_domainbed.errors import UserError
from dare_domainbed.files import remove_partials_in, set_aside
from dare_domainbed.host import modules
from dare_domainbed.host.training import checkpoints, train_script
from dare_domainbed.host.training.resume import files
from dare_domainbed.host.training.resume.saving import Saving, Script, Unusable
from dare_domainbed.networks.averaging import RunningMean
from dare_domainbed.notices import plain_warnings, warn
from dare_domainbed.patching import swapped
from dare_domainbed.store.records import RESULTS

_MEAN = "dare_running_mean"  # A variable that we give the script, so that its saves hold the mean.
Update = Callable[[], None]


def _skip_unread_splits(script: Script) -> None:
    """Take the training domains' in splits off the script's lists of what it scores."""
    envs = range(len(script["in_splits"]))
    unread = {f"env{env}_in" for env in envs if env not in script["args"].test_envs}
    kept = [at for at, name in enumerate(script["eval_loader_names"]) if name not in unread]
    for variable in train_script.EVALUATED:
        script[variable] = [script[variable][at] for at in kept]
    train_script.note_in_records("evaluate", "needed")


def _with_curves(steps: Iterable[int], script: Script, update: Update) -> Iterator[int]:
    """Give the steps, and update the curves before the first and after each checkpoint."""
    for number, step in enumerate(steps):
        if number == 0:  # Only now are the records those of the save.
            update()
        yield step
        # The script writes `done` after its last step, and by then the curves must be whole.
        if step % script["checkpoint_freq"] == 0 or step == script["n_steps"] - 1:
            update()


class _Range:
    """Stands in for `range` in the script alone, so that we can act between its steps."""

    def __init__(
        self, skips_unread_splits: bool, saving: Saving | None, update_curves: Update | None
    ) -> None:
        self.skips_unread_splits = skips_unread_splits
        self.saving = saving
        self.update_curves = update_curves
        self.script: Script = {}

    def __call__(self, *bounds: int) -> Iterable[int]:
        script: Any = train_script.variables()
        is_the_training_loop = bounds == (script.get("start_step"), script.get("n_steps"))
        if self.script or not is_the_training_loop:
            return range(*bounds)
        self.script = script
        if self.skips_unread_splits:
            _skip_unread_splits(script)
        steps = self._steps(script, self.saving) if self.saving else range(*bounds)
        if self.update_curves:
            return _with_curves(steps, script, self.update_curves)
        return steps

    def _steps(self, script: Script, saving: Saving) -> Iterator[int]:
        """Give the steps that are left, and save after each checkpoint but the last."""
        first_step = saving.begin(script, _MEAN)
        for step in range(first_step, script["n_steps"]):
            yield step
            if step % script["checkpoint_freq"] == 0 and step < script["n_steps"] - 1:
                saving.save(step)


def _run_script(
    options: Collection[str], arguments: list[str], saving: Saving | None, update: Update | None
) -> None:
    """Run DomainBed's script once in this process, with our stand-ins in place."""
    mean = RunningMean()
    more_weights = "selected" in options or "averaged" in options
    flags = ["--save_model_every_checkpoint"] if more_weights else []
    with ExitStack() as stack:
        stack.enter_context(swapped(sys, "argv", ["train", *arguments, *flags]))
        for stream in ("stdout", "stderr"):  # The script wraps them, and may run a second time.
            stack.enter_context(swapped(sys, stream, getattr(sys, stream)))
        if more_weights:
            stack.enter_context(swapped(torch, "save", checkpoints.CheckpointWriter(options, mean)))
        if saving:
            loaders = modules.load("lib.fast_data_loader")
            stack.enter_context(swapped(loaders, "_InfiniteSampler", saving.batches))
        steps = _Range("needed" in options, saving, update)
        # Left to the garbage collector, each of the loaders' workers would take 5 s to stop.
        stack.callback(lambda: steps.script.clear())
        given = {"range": steps, _MEAN: mean}
        runpy.run_module("domainbed.scripts.train", given, "__main__", alter_sys=True)


def _resume(
    options: Collection[str], arguments: list[str], job: Path, update: Update | None
) -> None:
    """Run the script from the newest sound save, or from the start if that does not fit."""
    last = next(files.sound_headers(job / SAVES), None)
    of_saves = set(options) - {"tensorboard"}  # A save fits with curves and without them.
    try:
        return _run_script(options, arguments, Saving(job, last, of_saves), update)
    except Unusable as reason:
        warn(f"This job starts again at step 0, since its save does not fit it: {reason}.")
    shutil.rmtree(job / SAVES)
    _run_script(options, arguments, Saving(job, None, of_saves), update)


def train(options: Collection[str], arguments: list[str]) -> None:
    """Run one job, given these options of ours and the arguments of DomainBed's script."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--output_dir", type=Path, required=True)
    job = parser.parse_known_args(arguments)[0].output_dir
    if "tensorboard" not in options:
        return _train(options, arguments, job, None)
    from dare_domainbed.host.training.curves import Curves  # TensorBoard is an optional extra.

    with closing(Curves(job)) as curves:
        # Where we cannot step into the script's loop, the curves come once it has ended.
        _train(options, arguments, job, None if train_script.fault() else curves.update)
        curves.update()


def _train(
    options: Collection[str], arguments: list[str], job: Path, update: Update | None
) -> None:
    """Run the script for the `job`, from a save if it may, and clear up after it."""
    remove_partials_in(job)  # A killed attempt may have left half a checkpoint.
    enters_the_loop = "needed" in options or "resume" in options
    fault = train_script.fault() if enters_the_loop else None
    if "needed" in options and fault:
        raise UserError(f'This DomainBed cannot have evaluate = "needed": {fault}.')
    if "resume" not in options:
        _run_script(options, arguments, None, update)
    elif fault:
        Saving(job, None, options).give_up(fault)
        set_aside(job / RESULTS)
        _run_script(options, arguments, None, update)
    else:
        _resume(options, arguments, job, update)
    shutil.rmtree(job / SAVES, ignore_errors=True)
    if "selected" in options:
        checkpoints.drop_outdone(job)


if __name__ == "__main__":
    try:
        with plain_warnings():
            train(sys.argv[1].split(","), sys.argv[2:])
    except UserError as error:
        sys.exit(f"error: {error}")
