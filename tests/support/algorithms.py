"""Running every algorithm of DomainBed's, and ours, cheaply, on the CPU."""

from functools import cache, partial

import pytest
import torch

from dare_domainbed.data import digits
from dare_domainbed.errors import UserError
from dare_domainbed.heads import registry
from dare_domainbed.host import declarations, modules
from dare_domainbed.patching import swapped

# Every change of phase comes by step 1, so that a save at step 2 holds what it made.
EARLY = {
    "batch_size": 6,
    "mlp_width": 16,
    "d_steps_per_g": 1,
    **dict.fromkeys(["linear_steps", "iters", "eqrm_burnin_iters", "penalty_anneal_iters"], 1),
    **{f"{name}_penalty_anneal_iters": 1 for name in ("irm", "vrex", "rdm", "ib")},
}


def stock_algorithms():
    try:
        heads = (name for name, head_spec in registry.head_specs().items() if not head_spec.adapts)
        return [*declarations.builtin_algorithms(), "LP-FT", *heads]
    except UserError:
        return ["ERM"]  # The test then skips.


@cache
def _few(rotated_digits):
    return [(x[:25], y[:25]) for x, y in rotated_digits()]


@pytest.fixture
def few_digits(monkeypatch):
    monkeypatch.setattr(digits, "rotated_digits", partial(list, _few(digits.rotated_digits)))


def _penalty(self, logits, labels, sizes):
    """It keeps Fishr's moving averages in play."""
    parts = zip(self.ema_per_domain, logits.split(sizes), strict=True)
    return sum(mean.update({"x": part.var(0)})["x"].sum() for mean, part in parts) / 1e4


def runnable(name, monkeypatch):
    algorithms = modules.load("algorithms")
    if name == "Fishr":  # Its penalty needs a version of backpack that predates this torch.
        monkeypatch.setattr(algorithms, "backpack", True)
        monkeypatch.setattr(algorithms, "extend", lambda module: module, raising=False)
        monkeypatch.setattr(algorithms.Fishr, "compute_fishr_penalty", _penalty)
    if name == "ERMPlusPlus":  # Its average would begin at step 600.
        averaging = modules.load("lib.misc").ErmPlusPlusMovingAvg
        real = averaging.__init__

        def average_from_the_start(self, network):
            real(self, network)
            self.sma_start_iter = 1

        monkeypatch.setattr(averaging, "__init__", average_from_the_start)
    return swapped(torch.Tensor, "cuda", lambda tensor, *_: tensor)  # TRM and RDM assume a GPU.
