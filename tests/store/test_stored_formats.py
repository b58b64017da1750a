"""Version 1 of each format, spelled out. Every later release must still read these."""

import hashlib
import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from dare_domainbed import load_model
from dare_domainbed.cluster.ledger import Ledger
from dare_domainbed.data.stored_features import save_stored
from dare_domainbed.probing.search import HeadRow, Search
from dare_domainbed.store import features
from dare_domainbed.store.job import Job
from support.cheap_runs import states

ORIGIN = {"weights": "abc"}


def write_features(path, version="1"):
    arrays = {"X": np.eye(2, dtype=np.float32), "y": np.array([0, 1]), "domain": np.array([0, 0])}
    content = b"".join(f"{k} {a.dtype} {a.shape}".encode() + a.tobytes() for k, a in arrays.items())
    metadata = {"origin": json.dumps(ORIGIN), "sha256": hashlib.sha256(content).hexdigest()}
    safetensors.numpy.save_file(arrays, path, {"format": version, **metadata})
    return path


def test_a_feature_file(tmp_path):
    path = write_features(tmp_path / "features.safetensors")
    assert features.load(path, ORIGIN).X.tolist() == [[1, 0], [0, 1]]
    with pytest.warns(UserWarning, match="stale"):
        assert features.load(path, {"weights": "other"}) is None
    with pytest.raises(ValueError, match="newer"):
        features.load(write_features(path, "2"), ORIGIN)


def test_a_saved_file_loads_and_has_ordinary_permissions(tmp_path):
    (tmp_path / "ordinary").touch()
    save_stored(tmp_path / "new", features.load(write_features(tmp_path / "old"), ORIGIN), ORIGIN)
    assert features.load(tmp_path / "new", ORIGIN).y.tolist() == [0, 1]
    assert (tmp_path / "new").stat().st_mode == (tmp_path / "ordinary").stat().st_mode


def test_folder_names():
    job = Job.swept("PACS", "ERM", [0], 1, 0, overrides={"lr": 0.1}, steps=9)
    search = Search([HeadRow("DARE", "DARE", {"dare_penalty": 0})], n_hparams=1)
    assert job.name == "a56c0a93b5e8510ad10a7a03386328ca"
    assert search.folders(Path(), job, fine_tuned=True) == [{0: "e3175efc71569f720ca1c2cecf2c23ba"}]


def test_sweep_state(tmp_path):
    run = {"name": "a", "label": "A", "stages": [{"argv": ["false"], "markers": ["a/done"]}]}
    submission = {"token": "t", "cluster": "local", "sweep": str(tmp_path), "user": 0}
    context = {"cwd": "/", "environment": {}}
    for name, content in {
        "plan.json": {"runs": {"a": {"label": "A", "markers": ["a/done"], "owner": "s.toml"}}},
        "submissions/t/tasks.json": {**submission, "tasks": [[run]], "context": context},
        "runs/a.json": {"token": "t", "state": "failed", "reason": "it exited"},
    }.items():
        path = Ledger(tmp_path).folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({"format": 1, **content}))
    assert states(tmp_path) == {"failed": 1}


def test_an_exported_model(tmp_path):
    shapes = {"0": (16, 1, 5, 5), "1": (16,), "3": (32, 16, 3, 3), "4": (32,), "7": (128, 1568)}
    arrays = {"head.weight": np.zeros((2, 128)), "head.bias": np.array([0.0, 3.0])}
    for layer, shape in shapes.items():
        parts = ["weight", "bias", *(["running_mean", "running_var"] if len(shape) == 1 else [])]
        for part in parts:
            size = shape if part == "weight" else shape[0]
            arrays[f"featurizer.network.{layer}.{part}"] = np.ones(size)
    described = {"kind": "digits", "architecture": "", "input_shape": [1, 28, 28]}
    model = json.dumps({**described, "input_size": None, "classes": ["no", "yes"]})
    safetensors.numpy.save_file(arrays, tmp_path / "model", {"format": "1", "model": model})
    loaded = load_model(tmp_path / "model")
    assert (loaded.classes, loaded.head.bias.tolist()) == (["no", "yes"], [0, 3])
