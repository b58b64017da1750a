"""The choice of a device. A card that torch has no kernels for is simulated."""

import os

import numpy as np
import pytest
import torch

from dare_domainbed import devices
from dare_domainbed.heads.training_set import TrainingSet
from support import data
from support.commands import cli, leaderboard, refusal

ONCE = ("--single_test_envs", "--n_trials", 1, "--n_hparams", 1)


@pytest.fixture
def fit(tmp_path):
    X, y, domain = data.domains()
    np.savez(tmp_path / "f.npz", X=X, y=y, domain=domain)
    return ("fit-heads", "--features", tmp_path / "f.npz", *ONCE, "--output_dir")


@pytest.fixture
def _unusable_card(monkeypatch):
    real = torch.ones

    def ones(*sizes, device=None, **options):
        if str(device).startswith("cuda"):
            raise RuntimeError("CUDA error: no kernel image is available for execution.")
        return real(*sizes, device=device, **options)

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "ones", ones)
    devices.resolve_device.cache_clear()
    yield
    devices.resolve_device.cache_clear()


@pytest.mark.usefixtures("_unusable_card")
def test_a_card_with_no_kernels_is_passed_over_unless_it_is_asked_for(fit, tmp_path):
    assert cli(*fit, tmp_path / "auto").err.count("so the CPU is used") == 1
    assert "CPU" not in cli(*fit, tmp_path / "cpu", "--device", "cpu").err
    assert "no kernel image" in refusal(*fit, tmp_path / "cuda", "--device", "cuda")
    assert "Choose auto, cpu or cuda" in refusal(*fit, tmp_path / "other", "--device", "card")


@pytest.mark.domainbed
@pytest.mark.usefixtures("_unusable_card")
def test_a_local_launch_checks_the_card_before_it_starts(tmp_path):
    spec = tmp_path / "spec.toml"
    spec.write_text('datasets = "DebugDigits"\nalgorithms = "ERM"\noutput_dir = "out"\n')
    os.environ["CUDA_VISIBLE_DEVICES"] = "0"
    said = refusal("launch", spec, "--cluster", "local")
    assert "no kernel image" in said
    assert "--device cpu" in said


@pytest.mark.domainbed
def test_a_head_is_fitted_on_the_cpu_if_the_card_runs_out_of_memory(fit, tmp_path, monkeypatch):
    cli(*fit, tmp_path / "plain")
    real = TrainingSet.of.__func__

    def of(cls, head, *inputs):
        if str(head.device) == "meta":
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return real(cls, head, *inputs)

    monkeypatch.setattr(TrainingSet, "of", classmethod(of))
    monkeypatch.setattr(devices, "gpu_fault", lambda name: None)
    said = cli(*fit, tmp_path / "small", "--device", "meta").err
    devices.resolve_device.cache_clear()
    assert "so the CPU fits it" in said
    assert leaderboard(tmp_path / "small") == leaderboard(tmp_path / "plain")
