"""How `release3/` was made. With release 3 installed, run it from that commit's folder `tests`.

It works in /tmp/release3. The names of its results hash that path, so the tests put them there too.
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
from timm.models._hub import save_for_hf

from dare_domainbed import (
    AdaptiveProbe,
    DAREClassifier,
    DARERegressor,
    EnsembleProbe,
    LinearProbe,
    leaderboard,
    load_model,
)
from dare_domainbed.host import checkout
from dare_domainbed.host.training import wrapper
from dare_domainbed.host.training.resume.saving import Saving
from dare_domainbed.patching import swapped
from support import data, stock
from support.commands import cli, python
from support.slurm_cluster import PrivateSlurm

ROOT = Path("/tmp/release3")
PLUGIN = '''"""Its constants are named as if they described the machine."""

import torch
from domainbed.algorithms import ERM
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier

from dare_domainbed import register_algorithm, register_head

PER_DEVICE_C = 0.5
BATCH_PER_GPU = 12
USE_CUDA = torch.cuda.is_available()
SCALE = 1.0


def logistic(max_iter):
    return LogisticRegression(C=PER_DEVICE_C * SCALE, max_iter=max_iter)


class Smoothed(ERM):
    def update(self, minibatches, unlabeled=None):
        x, y = map(torch.cat, zip(*minibatches))
        x, y = x[:BATCH_PER_GPU], y[:BATCH_PER_GPU]  # The rest of the batch is dropped.
        if USE_CUDA:
            torch.cuda.synchronize()
        smoothing = SCALE * self.hparams.get("smoothing", 0.0)
        loss = torch.nn.functional.cross_entropy(self.predict(x), y, label_smoothing=smoothing)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return {"loss": loss.item()}


class Child(Smoothed):
    """Release 3 gives it no hparam `smoothing`."""


register_head("Logistic", logistic, {"head_max_iter": (200, None)})
register_head("Near", KNeighborsClassifier, {"head_n_neighbors": (3, lambda r: r.randint(1, 9))})
register_head("TooFar", KNeighborsClassifier, {"head_n_neighbors": (9999, None)})
register_algorithm("Smoothed", Smoothed, {"smoothing": (0.1, lambda r: r.uniform(0, 0.3))})
register_algorithm("Child", Child, {})
'''
ON_IMAGES = """datasets = ["Bugs"]
backbone = "weights"
n_trials = 1
n_hparams = 1
test_envs = ["a"]
steps = 31
checkpoint_freq = 10

[hparams]
timm_input_size = 32
loader_workers = 0
batch_size = 8
lr = 0.01

[folders]
Bugs = "images"
"""
SPECS = {
    "launched": """plugins = ["golden_plugin"]
algorithms = [
    "ERM", "LP-FT", "Smoothed", "Child",
    "DARE", "Ensemble-probe", "Adaptive-probe", "T3A-probe", "Logistic",
]
cluster = "local"
"""
    + ON_IMAGES,
    "selected": """algorithms = ["ERM", "DARE"]
backbone_step = "selected"
average_weights = true
evaluate = "needed"
cluster = "local"
"""
    + ON_IMAGES,
    "tables": """plugins = ["golden_plugin"]
features = ["patients.csv", "uneven.npz", "skewed.npz"]
algorithms = ["DARE", "ERM-probe", "Ensemble-probe", "Logistic", "Near"]
test_envs = [2]
n_trials = 1
n_hparams = 1
cluster = "local"

[draws]
DARE = 2

[heads.DARE-mild]
head = "DARE"
dare_penalty = 1.0
""",
    "queued": """plugins = ["golden_plugin"]
features = ["patients.csv"]
algorithms = ["ERM-probe", "Logistic"]
test_envs = [2]
n_trials = 1
n_hparams = 1

[slurm]
time = "00:30:00"
""",
    "queued_training": """plugins = ["golden_plugin"]
algorithms = ["Smoothed", "DARE"]
backbones = ["Smoothed"]
resume = true
"""
    + ON_IMAGES
    + """
[slurm]
time = "00:30:00"
""",
}
ODD = """features = ["odd_patients.csv"]
algorithms = ["DARE", "ERM-probe"]
output_dir = "odd"
test_envs = [2]
n_trials = 1
n_hparams = 1
cluster = "local"
"""
TRAINING = {
    "timm_backbone": "weights",
    "timm_input_size": 32,
    "loader_workers": 0,
    "batch_size": 8,
    "lr": 0.01,
}
LEADERBOARDS = [
    {"input_dir": ["launched", "stock", "frozen"], "selection": "train_domain"},
    {"input_dir": "launched", "selection": "oracle", "metric": "nll"},
    {"input_dir": "selected", "selection": "train_domain"},
    {"input_dir": "tables", "selection": "train_domain", "baseline": "ERM-probe"},
    {"input_dir": "tables", "selection": "train_domain", "metric": "macro_f1"},
]
REPORTS = {"text": "txt", "csv": "csv", "json": "json", "latex": "tex", "markdown": "md"}


def command(*words, status=0):
    """Run a command in a fresh process, as a user does."""
    return python("-m", "dare_domainbed", *words, status=status)


def write_table(name, X, y, domain, labelled=True):
    """Write a table with an id, numbers, a column of categories, and empty cells in both."""
    random = np.random.RandomState(len(X))
    lines = [["row_id", "label", "domain", "ward", *"abcdef"]]
    for number, (x, label, site) in enumerate(zip(X, y, domain)):
        cells = [str(value) for value in x.round(3)]
        if random.rand() < 0.1:
            cells[1] = ""
        ward = ["east", "north", "west", ""][label if random.rand() < 0.4 else random.randint(4)]
        lines.append([str(number), ["ill", "mild", "well"][label], f"site{site}", ward, *cells])
    if not labelled:
        lines = [[line[0], *line[2:]] for line in lines]
    Path(name).write_text("".join(",".join(line) + "\n" for line in lines))


def inputs():
    data.image_folder(Path("images"), classes=("ant", "bee", "cow"), each=5)
    arguments = {"channels": [8, 8, 8, 8], "stem_width": 8}
    torch.manual_seed(0)
    network = timm.create_model("test_resnet", num_classes=0, **arguments)
    save_for_hf(network, "weights", model_args=arguments, safe_serialization=True)
    X, y, domain = data.domains((60, 70, 80, 40))
    old = domain < 3
    write_table("patients.csv", X[old], y[old], domain[old])
    write_table("new_patients.csv", X[~old], y[~old], domain[~old], labelled=False)
    X, y, domain = data.domains((200, 200, 200), n_classes=2)
    for name, of_13 in (("uneven", 7), ("skewed", 2)):  # About 65 to 35, and 87 to 13.
        kept = (y == 0) | (np.arange(len(y)) % 13 < of_13)
        np.savez(f"{name}.npz", X=X[kept].astype("f4"), y=y[kept], domain=domain[kept])
    Path("golden_plugin.py").write_text(PLUGIN)
    for name, text in SPECS.items():
        Path(f"{name}.toml").write_text(f'output_dir = "{name}"\n{text}')


def sweeps():
    for name in ("launched", "selected", "tables"):
        command("launch", f"{name}.toml")
    with PrivateSlurm(accounting=False) as cluster, cluster.in_use():
        cluster.hold()
        command("launch", "queued.toml")
        command("launch", "queued_training.toml")


def jobs_by_hand():
    stock.train("stock/ensemble", "Ensemble-probe", "Bugs", TRAINING, steps=31, data_dir=".")
    cli(
        *("fit-heads", "--pretrained", "./weights", "--datasets", "Bugs", "--output_dir", "frozen"),
        *("--algorithms", "DARE", "DARE-JIT", "Logistic", "TooFar", "--n_hparams", 1),
        *("--n_trials", 1, "--single_test_envs", "--test_envs", 0),
        *("--hparams", '{"timm_input_size": 32}'),
        status=2,
    )


def interrupted_jobs():
    """Each stops after its save at step 10. `unbroken` has the records of the whole job."""
    save = Saving.save

    def save_and_stop(self, step):
        save(self, step)
        if step == 10:
            raise KeyboardInterrupt

    for algorithm in ("ERM", "DARE", "LP-FT", "Smoothed", "Child"):
        words = ["--algorithm", algorithm, "--dataset", "Bugs", "--hparams", json.dumps(TRAINING)]
        words += ["--steps", "13", "--checkpoint_freq", "10", "--output_dir"]
        wrapper.train(["resume"], [*words, f"unbroken/{algorithm}", "--data_dir", "."])
        with swapped(Saving, "save", save_and_stop), suppress(KeyboardInterrupt):
            wrapper.train(["resume"], [*words, f"interrupted/{algorithm}", "--data_dir", "."])
        Path(f"interrupted/{algorithm}/saves/step0.pt").unlink()
        Path(f"unbroken/{algorithm}/model.pkl").unlink()


def exported_models():
    Path("exported").mkdir()
    for file in Path("launched").glob("*/results.jsonl"):
        name = json.loads(file.read_text().splitlines()[0])["args"]["algorithm"]
        if name in ("DARE", "Adaptive-probe", "T3A-probe", "Logistic", "Smoothed"):
            cli("export", file.parent, "--output", f"exported/{name}.safetensors")
    cli("export", "stock/ensemble", "--output", "exported/Ensemble-probe.safetensors")
    images, logits = sorted(Path("images/a").glob("*/*")), {}
    for file in Path("exported").iterdir():
        model = load_model(file)
        features = model.features(torch.stack(list(map(model.preprocess, images)))).detach()
        head = model.head.adapt(features) if hasattr(model.head, "adapt") else model.head
        logits[file.stem] = head(features).detach().numpy()
    np.savez("expected/logits.npz", **logits)


def fitted_models():
    """`expected/predict.json` has the words of each `predict`, by the name of what it wrote."""
    Path("fitted").mkdir()
    cli("fit", "patients.csv", "--output", "fitted/patients.safetensors")
    cli("fit", "patients.csv", "--head", "DARE", "--output", "fitted/patients_dare.safetensors")
    cli("fit", "skewed.npz", "--head", "DARE-JIT", "--output", "fitted/skewed.safetensors")
    cli(
        *("fit", "images", "--pretrained", "./weights", "--hparams", '{"timm_input_size": 32}'),
        *("--output", "fitted/images.safetensors"),
    )
    patients = "fitted/patients.safetensors new_patients.csv"
    commands = {
        "patients": patients,
        "unadapted": f"{patients} --no_adapt",
        "suggested": f"{patients} --suggest 6",
        "taught": f"{patients} --labels expected/suggested.csv",
        "patients_dare": "fitted/patients_dare.safetensors new_patients.csv",
        "skewed": "fitted/skewed.safetensors uneven.npz",
        "images": "fitted/images.safetensors images/a",
    }
    for name, words in commands.items():
        cli("predict", *words.split(), "--output", f"expected/{name}.csv")
    Path("expected/predict.json").write_text(json.dumps(commands, indent=1))


def odd_table():
    """Its labels are numbers with leading zeros, and one of its columns is constant."""
    for name in ("patients", "new_patients"):
        header, *rows = Path(f"{name}.csv").read_text().splitlines()
        text = "".join([f"{header},unit\n", *(f"{row},1\n" for row in rows)])
        for old, new in {",ill,": ",007,", ",mild,": ",010,", ",well,": ",100,"}.items():
            text = text.replace(old, new)
        Path(f"odd_{name}.csv").write_text(text)
    Path("odd.toml").write_text(ODD)
    command("launch", "odd.toml")
    cli("fit", "odd_patients.csv", "--output", "odd.safetensors")
    cli("predict", "odd.safetensors", "odd_new_patients.csv", "--output", "expected/odd.csv")


def estimators():
    X, y, domain = data.domains()
    heads = [
        DAREClassifier(),
        AdaptiveProbe(),
        EnsembleProbe(),
        LinearProbe(normalize=True),
    ]
    heads = [head.fit(X, y, domain) for head in heads]
    regressor = DARERegressor().fit(X, X[:, 0] + y, domain)
    Path("estimators.pkl").write_bytes(pickle.dumps([*heads, regressor]))
    adapted = [head.adapt(X[:40]) for head in heads[:2]]
    scores = [head.decision_function(X) for head in (*heads, *adapted)]
    np.savez(
        "expected/estimators.npz",
        **{"X": X, "y": y, "domain": domain, "scores": scores, "values": regressor.predict(X)},
    )


def reports():
    boards = [{"query": query, "rows": leaderboard(**query)} for query in LEADERBOARDS]
    Path("expected/leaderboards.json").write_text(json.dumps(boards, indent=1))
    Path("reports").mkdir()
    for suffix in REPORTS.values():
        cli("collect", "--input_dir", "selected", "--output", f"reports/board.{suffix}")


def tidy():
    shutil.rmtree("__pycache__", ignore_errors=True)
    Path("golden_plugin.py").rename("golden_plugin.txt")
    for pattern in ("*.lock", "*.log", "*.sh", "out.txt", "err.txt"):
        for file in ROOT.rglob(pattern):
            file.unlink()
    for file in ROOT.rglob("tasks.json"):
        text = file.read_text().replace(sys.executable, "@PYTHON@")
        text = text.replace(f":{Path(data.__file__).parents[1]}", "")
        file.write_text(text.replace(str(checkout.root()), "@DOMAINBED@"))


if __name__ == "__main__":
    (ROOT / "expected").mkdir(parents=True)
    os.chdir(ROOT)
    inputs()
    sweeps()
    os.environ["DARE_DOMAINBED_DATASETS"] = f"Bugs={ROOT / 'images'}"
    os.environ["DARE_DOMAINBED_PLUGINS"] = "golden_plugin"
    sys.path.append(str(ROOT))
    jobs_by_hand()
    interrupted_jobs()
    exported_models()
    fitted_models()
    odd_table()
    estimators()
    reports()
    tidy()
