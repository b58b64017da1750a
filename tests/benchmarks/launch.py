"""On a private Slurm: commands on `many` pending runs, and `--wait` under a submit `limit`."""

import os
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.measure import fresh_process, show, timed
from dare_domainbed.cluster import control
from dare_domainbed.cluster.ledger import Ledger
from dare_domainbed.cluster.options import SlurmOptions
from support import cheap_runs as cheap
from support.slurm_cluster import PrivateSlurm


def count_calls(folder):
    """Put a logging shim in front of each of Slurm's commands."""
    for name in ("sbatch", "squeue", "scontrol", "sacct", "scancel", "sinfo"):
        shim = f'#!/bin/sh\necho {name} >> {folder}/calls\nexec {shutil.which(name)} "$@"\n'
        (folder / name).write_text(shim)
        (folder / name).chmod(0o755)
    os.environ["PATH"] = f"{folder}{os.pathsep}{os.environ['PATH']}"
    return folder / "calls"


def many():
    rows = []
    with tempfile.TemporaryDirectory() as name, PrivateSlurm(False, array_size=1001) as cluster:
        folder = Path(name)
        calls = count_calls(folder)
        for n_runs in (1_000, 10_000):
            spec, sweep = folder / f"{n_runs}.toml", folder / str(n_runs)
            spec.write_text(
                'datasets = ["DebugDigits"]\nalgorithms = ["ERM", "ERM-probe", "DARE"]\nsteps = 1\n'
                f'n_trials = {n_runs // 100}\nn_hparams = 25\noutput_dir = "{sweep.name}"\n'
            )
            with cluster.in_use():
                cluster.hold()
                for step, words, said in [
                    ("plan", ["launch", spec, "--dry_run"], f"Slurm tasks: {n_runs:,}"),
                    ("submit", ["launch", spec], f"{n_runs:,} run(s) launched"),
                    ("status", ["status", sweep], f"{n_runs:,} queued"),
                    ("launch again", ["launch", spec], f"{n_runs:,} were already queued"),
                    ("cancel", ["cancel", sweep], f"Stopped {n_runs:,}"),
                ]:
                    calls.write_text("")
                    seconds, _, printed = fresh_process("-m", "dare_domainbed", *words)
                    assert said in printed, printed
                    rows.append([n_runs, step, seconds, len(calls.read_text().split())])
    show(["runs", "step", "s", "Slurm calls"], rows)


def _to_the_end(sweep, runs, options):
    left = cheap.launch(sweep, runs, options).left
    control.follow(
        Ledger(sweep), runs, left, lambda more: cheap.launch(sweep, more, options, topping_up=True)
    )
    cheap.assert_whole(sweep, runs)


def limit():
    """16 runs of 8 s on 4 cores, of which Slurm accepts 6 at a time."""
    rows, runs = [], cheap.runs(16, "sleep 8")
    with tempfile.TemporaryDirectory() as name, PrivateSlurm(True, array_size=1001) as cluster:
        cluster.limit_submissions(6)
        for cap in (None, 4):
            with cluster.in_use():
                options = SlurmOptions(max_concurrent=cap)
                seconds, _ = timed(partial(_to_the_end, Path(name, str(cap)), runs, options))
            rows.append([cap or "none", seconds])
    show(["max_concurrent", "s"], rows)


if __name__ == "__main__":
    for part in sys.argv[1:] or ["many", "limit"]:
        {"many": many, "limit": limit}[part]()
