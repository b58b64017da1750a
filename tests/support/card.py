"""Running the same code on the CPU and on a card: this machine's own, or else the stand-in."""

import os
import tempfile
from contextlib import contextmanager, nullcontext
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

from dare_domainbed import devices
from dare_domainbed.patching import swapped
from support.second_device import PRODUCTS, SecondDevice, telling_programs


def is_real():
    return torch.cuda.is_available()


def description():
    if is_real():
        name = torch.cuda.get_device_name()
        return f"{name}, with torch {torch.__version__} and cuDNN {torch.backends.cudnn.version()}"
    return f"a stand-in on the CPU. NO GPU WAS USED, since torch {torch.__version__} sees none"


class _Products(TorchFunctionMode):
    """Counts those on the card. A result that the CPU computed would pass any comparison."""

    count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if getattr(func, "__name__", "") in PRODUCTS and result.is_cuda:
            self.count += 1
        return result


@contextmanager
def _afresh():
    """Forget the chosen device, and the cached features, which may be another device's."""
    with tempfile.TemporaryDirectory() as folder:
        variables = {"DARE_DOMAINBED_CACHE": folder}
        devices.resolve_device.cache_clear()
        try:
            with mock.patch.dict(os.environ, variables):
                yield
        finally:
            devices.resolve_device.cache_clear()


@contextmanager
def on_cpu():
    with _afresh(), telling_programs("is_available", False):
        yield "cpu"


def real_or_stand_in():
    return nullcontext() if is_real() else SecondDevice(own_rounding=True).as_cuda()


@contextmanager
def on_card(tf32):
    with (
        _afresh(),
        swapped(torch.backends.cuda.matmul, "allow_tf32", tf32),
        swapped(torch.backends.cudnn, "allow_tf32", tf32),
        real_or_stand_in(),
        _Products() as products,
    ):
        yield "cuda"
    assert products.count, "The card computed nothing."


class Noisy:
    """Mixed in ahead of ERM, it draws from the card's generator and from one of its own there."""

    generator = None

    def update(self, minibatches, unlabeled=None):
        device = minibatches[0][0].device
        self.generator = self.generator or torch.Generator(device).manual_seed(0)
        noisy = [
            (torch.randn(x.shape, generator=self.generator, device=device) + x, y)
            for x, y in minibatches
        ]
        dropped = [(torch.nn.functional.dropout(x), y) for x, y in noisy]
        return super().update(dropped, unlabeled)
