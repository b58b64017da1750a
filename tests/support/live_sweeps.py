"""Made-up sweeps that count as running, with records and clocks that a test chooses."""

import json
import os
import time
from contextlib import contextmanager

from dare_domainbed.cluster import control, local
from dare_domainbed.cluster.ledger import Attempt, Context, Finish, Ledger, Run, Stage
from dare_domainbed.locks import this_node

HELD_OUT = 0.7319  # Every accuracy of a held-out domain.


def run(name, algorithm="ERM", steps=1001, resumes=False, heads=False):
    label = f"dataset=PACS algorithm={algorithm} test_envs=0 trial_seed=0 hparams_seed={name}"
    records = f"{name}/results.jsonl"
    stages = [Stage(["true"], [f"{name}/done"], records, steps - 1, resumes=resumes)]
    if heads:
        stages.append(Stage(["true"], [f"{name}-head/done"]))
    return Run(str(name), label, stages)


def record(step, test_envs=(0,), **more):
    content = {"step": step, "epoch": 1.0, "loss": 0.25, "step_time": 0.5, "mem_gb": 0.0}
    for env, accuracy in enumerate([0.2, 0.4, 0.6, 0.8]):
        for split in ("in", "out", "uda"):
            content[f"env{env}_{split}_acc"] = HELD_OUT if env in test_envs else accuracy
    content["args"] = {
        **{"dataset": "PACS", "algorithm": "ERM", "trial_seed": 0, "hparams_seed": 0},
        **{"test_envs": list(test_envs), "checkpoint_freq": 100, **more.pop("args", {})},
    }
    content["hparams"] = {f"hparam{number}": 0.001 for number in range(30)}
    return json.dumps({**content, **more}, sort_keys=True) + "\n"


def write(path, text, ago=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    os.utime(path, (time.time() - ago,) * 2)


class LiveSweep:
    def __init__(self, ledger, token):
        self.ledger = ledger
        self.token = token

    def _attempt(self, name, ago, log, *facts, **more):
        self.ledger.save_attempt(str(name), Attempt(self.token, *facts, **more))
        os.utime(self.ledger.run_file(name, "json"), (time.time() - ago,) * 2)
        write(self.ledger.run_file(name, "log"), f"--- {time.ctime()} on node\n{log}")

    def start(self, name, ago, records=(), written_ago=0, log=""):
        self._attempt(name, ago, log, "running")
        if records:
            write(self.ledger.sweep / f"{name}/results.jsonl", "".join(records), written_ago)

    def finish(self, name, seconds, heads=0, log="", last=None):
        write(self.ledger.sweep / f"{name}/results.jsonl", record(900) + (last or record(1000)))
        write(self.ledger.sweep / f"{name}/done", "done", ago=heads)
        if heads:
            write(self.ledger.sweep / f"{name}-head/done", "done")
        self._attempt(name, 0, log, "stopped", finish=Finish(this_node(), time.time(), seconds))

    def fail(self, name, log):
        self._attempt(name, 0, log, "failed", "it exited with status 1")


@contextmanager
def live_sweep(folder, runs):
    """Its runs are queued until they are started, finished or failed."""
    ledger = Ledger(folder)
    ledger.save_plan(control.plan_of(runs))
    with local.hold(ledger, runs, Context(str(folder), {})) as submission:
        yield LiveSweep(ledger, submission.token)
