"""Other metrics than accuracy, on 7,200 made-up heads of 30 backbones, at PACS's size."""

import itertools
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import safetensors.numpy

from benchmarks.measure import fresh_process, show
from dare_domainbed.data.features import Features
from dare_domainbed.data.stored_features import save_stored
from dare_domainbed.store import features as feature_store
from dare_domainbed.store.job import Job, held_out_sets
from dare_domainbed.store.records import Provenance, Record, accuracy_key

SIZES, N_CLASSES, WIDTH = (2048, 2344, 1670, 3929), 7, 512
HEADS = list(itertools.product([f"Head{n}" for n in range(12)], range(20)))
FLAGS = [
    "--metric accuracy",
    "--metric balanced_accuracy",
    "--metric auroc",
    "--metric balanced_accuracy --select_by balanced_accuracy",
]


def write_backbone(sweep, job, features, weights):
    origin = {"weights": job.name}
    path = sweep / "_dare" / "features" / f"{job.name}-0.safetensors"
    save_stored(path, features, {**origin, "augmented_pass": 0})
    source = Provenance(origin=feature_store.origin_digest(origin, class_balanced=False))
    logits = (features.X @ weights.reshape(-1, WIDTH).T).reshape(-1, len(HEADS), N_CLASSES)
    right, scored = logits.argmax(2) == features.y[:, None], job.holdout(features.domain).scored()
    for at, (name, draw) in enumerate(HEADS):
        head = replace(job, algorithm=name, hparams_seed=draw)
        accuracies = {accuracy_key(*part): right[rows, at].mean() for part, rows in scored.items()}
        (folder := sweep / head.name).mkdir()
        record = Record(head, 0, {k: float(v) for k, v in accuracies.items()}, 4, source=source)
        (folder / "results.jsonl").write_text(record.as_line(folder))
        layer = {"weight": weights[at], "bias": np.zeros(N_CLASSES, np.float32)}
        safetensors.numpy.save_file(layer, folder / "head.safetensors", {"format": "1"})
        (folder / "done").touch()


def write_sweep(sweep):
    random = np.random.default_rng(0)
    y, domain = random.integers(N_CLASSES, size=sum(SIZES)), np.repeat(range(4), SIZES)
    centres = 0.1 * random.standard_normal((N_CLASSES, WIDTH), np.float32)
    X = centres[y] + random.standard_normal((len(y), WIDTH), np.float32)
    for trial, envs in itertools.product(range(3), held_out_sets(4, pairs=True)):
        weights = centres + 0.1 * random.standard_normal((len(HEADS), *centres.shape), np.float32)
        write_backbone(sweep, Job("PACS", "ERM", envs, trial), Features(X, y, domain), weights)


def main():
    with tempfile.TemporaryDirectory() as folder:
        write_sweep(Path(folder))
        rows = []
        for flags in FLAGS:
            command = ["-m", "dare_domainbed", "collect", "--input_dir", folder, *flags.split()]
            seconds, gigabytes, printed = fresh_process(*command)
            assert "X for" not in printed, printed
            rows.append([f"`{flags}`", seconds, gigabytes])
    show(["flags", "s", "peak GB"], rows)


if __name__ == "__main__":
    main()
