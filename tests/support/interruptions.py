"""A job imports this as a plugin. It logs each step, and waits twice to be stopped."""

import time
from pathlib import Path

import torch

from dare_domainbed.host.training import train_script

WAITS_AT_STEP, WAITS_WHILE_SAVING = 20, 200
_step, _save = torch.optim.Adam.step, torch.save


def _job():
    script = train_script.variables()
    if script and script["args"].test_envs == [0]:
        return Path(script["args"].output_dir), script["step"]
    return None, None


def _wait_once(marker):
    if not marker.exists():
        marker.touch()
        time.sleep(300)


def _logged_step(self):
    folder, step = _job()
    if folder:
        with (folder / "steps").open("a") as file:
            print(step, file=file)
        if step == WAITS_AT_STEP:
            _wait_once(folder / "training")
    return _step(self)


def _halting_save(content, file):
    folder, step = _job()
    _save(content, file)
    if step == WAITS_WHILE_SAVING and not (folder / "saving").exists():
        file.truncate(file.tell() // 2)
        _wait_once(folder / "saving")


torch.optim.Adam.step, torch.save = _logged_step, _halting_save
