"""Our collector against the stock one, on sweeps of made-up records."""

import itertools
import random
import tempfile
from pathlib import Path

from benchmarks.measure import fresh_process, show
from dare_domainbed.host import modules
from dare_domainbed.store.job import held_out_sets
from support.fake_sweeps import record, write_job


def write_algorithm(sweep, name):
    """Write one algorithm's 600 runs of 18 checkpoints, with records of the real size."""
    hparams = modules.load("hparams_registry").default_hparams("ERM", "PACS")
    args = {"data_dir": "/data", "output_dir": "/sweep/" + 32 * "0", "seed": 1, "steps": None}
    args.update(holdout_fraction=0.2, uda_holdout_fraction=0, task="domain_generalization")
    args.update(hparams=None, checkpoint_freq=None, skip_model_save=False)
    for trial, draw, envs in itertools.product(range(3), range(20), held_out_sets(4, pairs=True)):
        records = (
            record(
                name, envs, 300 * step, lambda *_: random.random(), trial=trial, draw=draw, **args
            )
            for step in range(18)
        )
        write_job(sweep, [{**one, "hparams": hparams, "epoch": 1.0} for one in records])


def main():
    random.seed(0)
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for count in range(1, 25):
            write_algorithm(Path(folder), f"Method{count}")
            commands = {"ours": ["dare_domainbed", "collect"]} if count in (6, 12, 24) else {}
            if count == 12:
                commands["stock"] = ["domainbed.scripts.collect_results"]
            for name, words in commands.items():
                found = fresh_process("-m", *words, "--input_dir", folder)
                rows.append([name, 600 * count, *found[:2]])
    show(["collector", "runs", "s", "peak GB"], rows)


if __name__ == "__main__":
    main()
