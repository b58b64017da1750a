"""How `release2/` was made. With release 2 installed, run it from that commit's folder `tests`.

It works in /tmp/release2, which the tests replace with their own folder.
"""

import json
import os
import pickle
import shutil
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import timm
import torch
from dare_domainbed.host.resume.saving import Saving
from timm.models._hub import save_for_hf

from dare_domainbed import (
    AdaptiveProbe,
    DAREClassifier,
    EnsembleProbe,
    LinearProbe,
    leaderboard,
    load_model,
)
from dare_domainbed.host import checkout, keeping
from dare_domainbed.patching import swapped
from support import data, stock
from support.commands import cli, python
from support.slurm_cluster import PrivateSlurm

ROOT = Path("/tmp/release2")
SPEC = """datasets = ["Bugs"]
algorithms = ["ERM", "DARE", "Ensemble-probe", "Adaptive-probe", "T3A-probe", "DARE-JIT"]
backbone = "weights"
output_dir = "launched"
n_trials = 1
n_hparams = 1
test_envs = ["a"]
steps = 31
checkpoint_freq = 10
average_weights = true
resume = true
cluster = "local"

[hparams]
timm_input_size = 32
loader_workers = 0
batch_size = 8
lr = 0.01

[folders]
Bugs = "images"
"""
QUEUED = """features = ["table.csv"]
algorithms = ["ERM-probe"]
output_dir = "queued"
n_trials = 1
n_hparams = 1

[slurm]
time = "00:30:00"
"""
LAYOUT = """caption = "Bugs"

[rows]
order = ["DARE", "ERM"]
rename = { DARE = "Ours" }
"""
HEADS = """from sklearn.neighbors import KNeighborsClassifier

from dare_domainbed import register_head

register_head("Near", KNeighborsClassifier, {"head_n_neighbors": (3, None)})
register_head("TooFar", KNeighborsClassifier, {"head_n_neighbors": (9999, None)})
"""
TINY = {"timm_backbone": "weights", "timm_input_size": 32, "loader_workers": 0}
TRAINING = {**TINY, "batch_size": 8, "lr": 0.01}
LEADERBOARDS = [
    {"input_dir": ["launched", "stock", "frozen"], "selection": "train_domain"},
    {"input_dir": "launched", "selection": "oracle", "metric": "nll", "layout": "layout.toml"},
    {"input_dir": "tables", "selection": "train_domain", "baseline": "ERM-probe"},
    {"input_dir": "tables", "selection": "train_domain", "metric": "macro_f1"},
]


def image_sweeps():
    data.image_folder(Path("images"), classes=("ant", "bee", "cow"), each=5)
    os.environ["DARE_DOMAINBED_DATASETS"] = f"Bugs={ROOT / 'images'}"
    arguments = {"channels": [8, 8, 8, 8], "stem_width": 8}
    torch.manual_seed(0)
    network = timm.create_model("test_resnet", num_classes=0, **arguments)
    save_for_hf(network, "weights", model_args=arguments, safe_serialization=True)
    Path("spec.toml").write_text(SPEC)
    Path("layout.toml").write_text(LAYOUT)
    cli("launch", "spec.toml")
    stock.train("stock/ensemble", "Ensemble-probe", "Bugs", TRAINING, steps=31, data_dir=".")
    cli(
        *("fit-heads", "--pretrained", "./weights", "--datasets", "Bugs", "--output_dir", "frozen"),
        *("--algorithms", "DARE", "ERM-probe", "--n_hparams", 1, "--n_trials", 1),
        *("--single_test_envs", "--hparams", '{"timm_input_size": 32}'),
    )


def interrupted_jobs():
    """Each stops after its save at step 10. `unbroken` has the records of the whole job."""
    save = Saving.save

    def save_and_stop(self, step):
        save(self, step)
        if step == 10:
            raise KeyboardInterrupt

    for algorithm in ("ERM", "DARE"):
        hparams = {**TRAINING, "head_store_size": 8} if algorithm == "DARE" else TRAINING
        words = ["--algorithm", algorithm, "--dataset", "Bugs", "--hparams", json.dumps(hparams)]
        words += ["--steps", "13", "--checkpoint_freq", "10", "--output_dir"]
        keeping.train(["resume"], [*words, f"unbroken/{algorithm}", "--data_dir", "."])
        with swapped(Saving, "save", save_and_stop), suppress(KeyboardInterrupt):
            keeping.train(["resume"], [*words, f"interrupted/{algorithm}", "--data_dir", "."])
        Path(f"interrupted/{algorithm}/saves/step0.pt").unlink()
        Path(f"unbroken/{algorithm}/model.pkl").unlink()


def exported_models():
    images = sorted(Path("images/a").glob("*/*"))
    for file in Path("launched").glob("*/results.jsonl"):
        name = json.loads(file.read_text().splitlines()[0])["args"]["algorithm"]
        if name in ("Adaptive-probe", "T3A-probe"):
            cli("export", file.parent, "--output", f"{name}.safetensors")
    cli("export", "stock/ensemble", "--output", "Ensemble-probe.safetensors")
    logits = {}
    for file in Path().glob("*.safetensors"):
        model = load_model(file)
        features = model.features(torch.stack(list(map(model.preprocess, images)))).detach()
        head = model.head.adapt(features) if hasattr(model.head, "adapt") else model.head
        logits[file.stem] = head(features).detach().numpy()
    np.savez("expected/logits.npz", **logits)


def tables():
    """In `skewed.npz`, 85% of the rows are of one class."""
    X, y, domain = data.domains()
    rows = ([n, a, b, *x.round(4)] for n, (a, b, x) in enumerate(zip(y, domain, X, strict=True)))
    lines = [["row_id", "label", "domain", *"abcdef"], *rows]
    Path("table.csv").write_text("".join(",".join(map(str, line)) + "\n" for line in lines))
    X, y, domain = data.domains((200, 200, 200), n_classes=2)
    kept = (y == 0) | (np.arange(len(y)) % 6 == 0)
    np.savez("skewed.npz", X=X[kept], y=y[kept], domain=domain[kept])
    Path("my_heads.py").write_text(HEADS)
    python(
        *("-m", "dare_domainbed", "fit-heads", "--features", "table.csv", "skewed.npz"),
        *("--algorithms", "DARE", "ERM-probe", "Adaptive-probe", "Near", "TooFar"),
        *("--output_dir", "tables", "--n_hparams", 1, "--n_trials", 2, "--single_test_envs"),
        *("--test_envs", 2),
        status=2,
        env={**os.environ, "DARE_DOMAINBED_HEADS": "my_heads"},
    )
    Path("my_heads.py").rename("my_heads.txt")
    Path("queued.toml").write_text(QUEUED)
    with PrivateSlurm(accounting=False) as cluster, cluster.in_use():
        cluster.hold()
        cli("launch", "queued.toml")


def estimators():
    X, y, domain = data.domains()
    heads = [
        DAREClassifier(normalize=True, class_weight="balanced"),
        LinearProbe(normalize=True),
        EnsembleProbe(),
        AdaptiveProbe(),
    ]
    heads = [head.fit(X, y, domain) for head in heads]
    Path("estimators.pkl").write_bytes(pickle.dumps(heads))
    adapted = [heads[at].adapt(X[:40]) for at in (0, 3)]
    scores = [head.decision_function(X) for head in (*heads, *adapted)]
    np.savez("expected/estimators.npz", X=X, y=y, domain=domain, scores=scores)


if __name__ == "__main__":
    (ROOT / "expected").mkdir(parents=True)
    os.chdir(ROOT)
    image_sweeps()
    interrupted_jobs()
    exported_models()
    tables()
    estimators()
    boards = [{"query": query, "rows": leaderboard(**query)} for query in LEADERBOARDS]
    Path("expected/leaderboards.json").write_text(json.dumps(boards, indent=1))
    shutil.rmtree("__pycache__", ignore_errors=True)
    for pattern in ("*.lock", "*.log", "*.sh", "*_submitted.pkl", "out.txt", "err.txt"):
        for file in ROOT.rglob(pattern):
            file.unlink()
    for file in ROOT.rglob("tasks.json"):
        text = file.read_text().replace(sys.executable, "@PYTHON@")
        file.write_text(text.replace(str(checkout.root()), "@DOMAINBED@"))
