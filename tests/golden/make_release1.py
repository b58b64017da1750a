"""How `release1/` was made. With release 1 installed, run it from that commit's folder `tests`.

It works in /tmp/release1, which the tests replace with their own folder, as they do the two
placeholders for the interpreter and the checkout.
"""

import json
import os
import pickle
import shutil
import sys
from pathlib import Path

import numpy as np
import timm
import torch
from timm.models._hub import save_for_hf

from dare_domainbed import DAREClassifier, DARERegressor, LinearProbe, load_model
from dare_domainbed.host import checkout
from support import data, stock
from support.commands import cli
from support.slurm_cluster import PrivateSlurm

ROOT = Path("/tmp/release1")
SPEC = """datasets = ["DebugDigits"]
algorithms = ["ERM", "DARE"]
output_dir = "launched"
n_trials = 1
n_hparams = 2
backbone_draws = 1
steps = 21
checkpoint_freq = 10
cheating = true
cluster = "local"

[heads.DARE-exact]
head = "DARE"
dare_penalty = inf

[slurm]
time = "00:30:00"
"""
TINY = {"timm_backbone": "weights", "timm_input_size": 32, "loader_workers": 0}
FORMATS = ("text", "markdown", "latex", "csv", "json", "html")


def launched_sweep():
    """Three runs are finished, the cheating one too, and the last waits in Slurm's queue."""
    Path("spec.toml").write_text(SPEC)
    cli("launch", "spec.toml")
    for record in list(Path("launched").glob("*/results.jsonl")):
        if json.loads(record.read_text().splitlines()[0])["args"]["test_envs"] == [3]:
            shutil.move(record.parent, Path("after_the_queue", record.parent.name))
    with PrivateSlurm(accounting=False) as cluster, cluster.in_use():
        cluster.hold()
        cli("launch", "spec.toml", "--cluster", "slurm")
    for large in (
        "launched/**/model.pkl",
        "launched/_dare/features/*",
        "after_the_queue/*/model.pkl",
    ):
        for file in Path().glob(large):
            file.unlink()


def image_sweeps():
    data.image_folder(Path("images"), classes=("ant", "bee", "cow"), each=5)
    os.environ["DARE_DOMAINBED_DATASETS"] = f"Bugs={ROOT / 'images'}"
    arguments = {"channels": [8, 8, 8, 8], "stem_width": 8}
    torch.manual_seed(0)
    save_for_hf(
        timm.create_model("test_resnet", num_classes=0, **arguments),
        "weights",
        model_args=arguments,
        safe_serialization=True,
    )
    hparams = {**TINY, "batch_size": 8, "lr": 0.01}
    for env in range(3):
        stock.train(f"erm/{env}", "ERM", "Bugs", hparams, test_envs=env, steps=31, data_dir=".")
    stock.train("stock/dare", "DARE", "Bugs", hparams, hparams_seed=1, steps=31, data_dir=".")
    cli("fit-heads", "--input_dir", "erm", "--output_dir", "heads", "--n_hparams", 1)
    cli(
        *("fit-heads", "--pretrained", "weights", "--datasets", "Bugs", "--output_dir", "frozen"),
        *("--algorithms", "DARE-JIT", "ERM-probe", "--n_hparams", 1, "--n_trials", 2),
        *("--single_test_envs", "--hparams", '{"timm_input_size": 32}'),
    )
    cli("export", "stock/dare", "--output", "model.safetensors")
    model = load_model("model.safetensors")
    images = torch.stack([model.preprocess(file) for file in sorted(Path("images/a").glob("*/*"))])
    np.save("expected/logits.npy", model(images).detach().numpy())


def estimators():
    X, y, domain = data.domains()
    np.savez("features.npz", X=X, y=y, domain=domain, domain_names=["day", "dusk", "night"])
    heads = [kind().fit(X, y, domain) for kind in (DAREClassifier, LinearProbe, DARERegressor)]
    Path("estimators.pkl").write_bytes(pickle.dumps(heads))
    np.savez(
        "expected/estimators.npz",
        *(getattr(head, "decision_function", head.predict)(X) for head in heads),
        adapted=heads[0].adapt(X[:40]).decision_function(X),
    )


def reports():
    commands = {
        "collect": "collect --input_dir launched erm stock heads frozen --baseline ERM",
        "selected": "collect --input_dir erm heads --selection oracle --show_hparams",
        "diagnose": "diagnose --features features.npz --n_hparams 2",
        "sweep": "diagnose --input_dir erm heads --n_hparams 2 --skip_control",
    }
    Path("expected/commands.json").write_text(json.dumps(commands, indent=1))
    for name, command in commands.items():
        for style in FORMATS if name in ("collect", "diagnose") else ["json"]:
            text = cli(*command.split(), "--format", style).out
            # The plot inside the page changes with matplotlib's version.
            Path(f"expected/{name}.{style}").write_text(text.partition("<img")[0])


if __name__ == "__main__":
    (ROOT / "expected").mkdir(parents=True)
    os.chdir(ROOT)
    launched_sweep()
    image_sweeps()
    estimators()
    reports()
    for pattern in ("*.lock", "*.log", "*.sh", "out.txt", "err.txt"):
        for file in ROOT.rglob(pattern):
            file.unlink()
    for file in ROOT.rglob("tasks.json"):
        text = file.read_text().replace(sys.executable, "@PYTHON@")
        file.write_text(text.replace(str(checkout.root()), "@DOMAINBED@"))
