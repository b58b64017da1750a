"""A cache that cannot be used costs only time, and what waits for it holds only its own rows."""

import errno
import os
import pwd
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from torch import nn
from torchvision.transforms import Compose, Resize, ToTensor

from dare_domainbed.data.digests import files_digest
from dare_domainbed.networks.averaging import RunningMean
from dare_domainbed.networks.extraction import as_rows
from dare_domainbed.networks.image_features import ImageNetwork
from dare_domainbed.networks.timm_network import TimmFeaturizer
from dare_domainbed.networks.weights import TimmSource
from support import data


def fail_under(folder, number, monkeypatch):
    """Make every system call on a path in `folder` fail. Modes would not stop root."""

    def failing(real):
        def call(path=".", *args, **kwargs):
            if str(path).startswith(str(folder)):
                raise OSError(number, os.strerror(number), str(path))
            return real(path, *args, **kwargs)

        return call

    for name in ("stat", "scandir", "listdir", "mkdir", "open", "unlink"):
        monkeypatch.setattr(os, name, failing(getattr(os, name)))
    for name in ("open", "stat", "glob"):
        monkeypatch.setattr(Path, name, failing(getattr(Path, name)))


def lose_the_home(monkeypatch):
    for name in ("HOME", "XDG_CACHE_HOME", "DARE_DOMAINBED_CACHE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)


@pytest.mark.parametrize("fault", ["closed", "stale", "no home", "a file"])
def test_a_cache_that_cannot_be_used_changes_no_result(tmp_path, monkeypatch, fault):
    root = data.image_folder(tmp_path / "images", ["a"], ["ant", "bee"], each=2)
    paths = sorted(map(str, root.glob("*/*/*")))
    files = [(path, 0) for path in paths]
    network = ImageNetwork(nn.Flatten(), Compose([Resize((2, 2)), ToTensor()]))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DARE_DOMAINBED_CACHE", str(tmp_path / "cache"))
    expected, digest = network.features(paths)[0], files_digest(files)
    with monkeypatch.context() as patch:
        if fault == "no home":
            lose_the_home(patch)
        elif fault == "a file":
            patch.setenv("DARE_DOMAINBED_CACHE", paths[0])
        else:
            number = errno.EACCES if fault == "closed" else errno.ESTALE
            fail_under(tmp_path / "cache", number, patch)
        np.testing.assert_array_equal(network.features(paths)[0], expected)
        assert files_digest(files) == digest
    assert sorted(os.listdir(tmp_path)) == ["cache", "images"]


@pytest.mark.parametrize("n_images", [1, 3])
def test_rows_do_not_keep_the_other_tokens_alive(n_images):
    tokens = torch.randn(n_images, 257, 8)
    rows = as_rows(tokens[:, 0])
    np.testing.assert_array_equal(rows, tokens[:, 0])
    assert not np.shares_memory(rows, tokens.numpy())


@torch.no_grad()
def test_a_vits_features_hold_only_their_own_bytes():
    assert timm.is_model("test_vit")
    source = TimmSource("test_vit", arguments={"global_pool": "token"})
    features = TimmFeaturizer(source, (3, 32, 32), pretrained=False).eval()(
        torch.ones(2, 3, 32, 32)
    )
    assert features.untyped_storage().nbytes() == features.nbytes


def test_a_tensor_that_training_adds_late_is_not_shrunk_by_the_mean():
    mean = RunningMean()
    mean.add({"live": torch.tensor(1.0)})
    mean.add({"live": torch.tensor(3.0), "copy": torch.tensor(3.0)})
    assert mean.mean() == {"live": 2.0, "copy": 3.0}
