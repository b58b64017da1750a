"""What only a card would bring out, and the benchmark. These never use a real one."""

import os
import re

import numpy as np
import pytest
import torch
from sklearn.dummy import DummyClassifier
from torchvision.transforms.functional import to_tensor

from benchmarks import gpu
from dare_domainbed import devices
from dare_domainbed.devices import resolve_device
from dare_domainbed.heads import adapter, registry
from dare_domainbed.heads.contract import TrainingData
from dare_domainbed.networks.image_features import ImageNetwork
from support import card, data


@pytest.fixture(autouse=True)
def _stand_in(monkeypatch):
    monkeypatch.setattr(card, "is_real", lambda: False)


def test_the_benchmark_gives_each_heads_memory_and_says_that_it_had_no_gpu(capsys):
    gpu.main([*registry.head_specs(), "DARERegressor"])
    printed = capsys.readouterr().out
    assert "NO GPU WAS USED" in printed
    peaks = dict(re.findall(r"^\| (\S+) .* (\d\S*) +\|$", printed, re.MULTILINE))
    assert list(peaks) == [*registry.head_specs(), "DARERegressor"]
    assert min(map(float, peaks.values())) > 0


@pytest.mark.domainbed
def test_the_benchmark_times_steps_with_each_loader(capsys):
    gpu.main(["loaders"])
    rows = re.findall(r"\| (\w+) +\| +[\d,]+ \| \d+% +\|", capsys.readouterr().out)
    assert rows == ["stock", "fast"]


def test_a_cards_batch_of_images_does_not_hold_a_file_open_for_each(tmp_path):
    """Eight workers' waiting batches would pass the usual limit of 1,024."""
    paths = sorted(map(str, data.image_folder(tmp_path, "a", each=32).rglob("*.png")))
    network = torch.nn.Sequential(torch.nn.Conv2d(3, 2, 1), torch.nn.AdaptiveAvgPool2d(1))
    open_files = []
    network.register_forward_hook(lambda *_: open_files.append(len(os.listdir("/dev/fd"))))
    with card.on_card(tf32=False):
        ImageNetwork(network, to_tensor, resolve_device("auto")).features(paths, workers=1)
    before, with_the_batch = open_files
    assert with_the_batch - before < len(paths) / 2


def test_a_head_that_draws_on_the_card_is_seeded_and_leaves_no_mark():
    class Drawing(DummyClassifier):
        def fit(self, X, y):
            self.drawn_ = (torch.randn(2, 2, device="cuda") @ torch.eye(2).cuda()).tolist()

    def drawn(seed):
        adapter.fit_all(
            [head := Drawing()], TrainingData(np.eye(2), np.arange(2), None, None), seed
        )
        return head.drawn_

    with card.on_card(tf32=False):
        before = torch.cuda.get_rng_state()
        first = drawn(1)
        assert torch.equal(torch.cuda.get_rng_state(), before)
        torch.cuda.manual_seed(7)
        assert first == drawn(1) != drawn(2)


def test_the_card_that_is_named_becomes_torchs_current_one():
    current = []
    with card.real_or_stand_in():
        torch.cuda.set_device = current.append  # The stand-in puts the real one back.
        devices.resolve_device.__wrapped__("cuda:1")
    assert current == ["cuda:1"]
