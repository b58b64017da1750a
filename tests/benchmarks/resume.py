"""What saving costs and what `evaluate = "needed"` spares, in DomainBed's script on PACS.

Name the folder that holds all of PACS, and optionally one part: `interval` or `sizes`.
"""

import io
import json
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack, redirect_stderr, redirect_stdout
from pathlib import Path

from benchmarks.measure import show
from dare_domainbed.cluster.saves import save_file
from dare_domainbed.host import checkout, declarations, modules
from dare_domainbed.host.training import train_script, wrapper
from dare_domainbed.host.training.resume.saving import Saving
from dare_domainbed.patching import swapped

FREQUENCY = declarations.default_checkpoint_freq("PACS")


def job(data_dir, options, algorithm, hparams, steps, frequency=FREQUENCY, scores=True):
    """Give the seconds of the last interval's steps and evaluation, and each save's, and bytes."""
    misc, evaluations, saves = modules.load("lib.misc"), defaultdict(float), []
    real_accuracy, real_save = misc.accuracy, Saving.save

    def accuracy(*arguments):
        start, result = time.perf_counter(), real_accuracy(*arguments) if scores else 0.0
        evaluations[train_script.variables()["step"]] += time.perf_counter() - start
        return result

    def save(self, step):
        start = time.perf_counter()
        real_save(self, step)
        saves.append((time.perf_counter() - start, save_file(self.folder, step).stat().st_size))

    flags = {"dataset": "PACS", "data_dir": data_dir, "algorithm": algorithm, "steps": steps}
    flags |= {"checkpoint_freq": frequency, "hparams": json.dumps({"loader_workers": 0, **hparams})}
    with ExitStack() as stack:
        flags["output_dir"] = folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        stack.enter_context(swapped(misc, "accuracy", accuracy))
        stack.enter_context(swapped(Saving, "save", save))
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            wrapper.train(options, [f"--{name}={value}" for name, value in flags.items()])
        last = json.loads((folder / "results.jsonl").read_text().splitlines()[-1])
    return last["step_time"] * frequency, evaluations[steps - 1], saves


def interval(data_dir):
    """One whole interval between checkpoints, with the default batch and a small network."""
    small = {"timm_backbone": "resnet18.a1_in1k", "timm_input_size": 64}
    training, of_all, [(saving, _)] = job(data_dir, ["resume"], "ERM", small, FREQUENCY + 1)
    _, of_needed, _ = job(data_dir, ["needed"], "ERM", small, 1)
    parts = {
        f"{FREQUENCY} steps": training,
        "evaluation of all splits": of_all,
        "evaluation of needed splits": of_needed,
        "spared by needed": of_all - of_needed,
        "a save": saving,
    }
    rows = [[name, s, 100 * s / (training + of_all)] for name, s in parts.items()]
    show(["part", "s", "% of DomainBed's own interval"], rows)


def gpu_step_seconds():
    """DomainBed ships the records of a sweep that its authors ran on GPUs, with a ResNet-50."""
    files = (checkout.root() / "domainbed/misc/test_sweep_data").glob("*/results.jsonl")
    records = [json.loads(line) for file in files for line in file.read_text().splitlines()]
    return statistics.median(record["step_time"] for record in records if record["step"])


def sizes(data_dir):
    """Saves of full size. That does not depend on the batch, and nothing is scored."""
    hparams, step = {"timm_backbone": "resnet50.a1_in1k", "batch_size": 2}, gpu_step_seconds()
    rows = []
    for algorithm, options in [("ERM", []), ("ERM", ["averaged"]), ("DANN", [])]:
        *_, saves = job(data_dir, ["resume", *options], algorithm, hparams, 6, 1, scores=False)
        seconds, n_bytes = statistics.median(s for s, _ in saves), saves[-1][1]
        label = " ".join([algorithm, *options])
        rows.append([label, round(n_bytes / 1e6), seconds, 100 * seconds / (FREQUENCY * step)])
    show(["ResNet-50", "MB", "s a save", f"% of {FREQUENCY} steps of {step:.2f} s"], rows)


if __name__ == "__main__":
    for part in sys.argv[2:] or ["interval", "sizes"]:
        {"interval": interval, "sizes": sizes}[part](Path(sys.argv[1]).expanduser())
