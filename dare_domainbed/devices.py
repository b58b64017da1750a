"""Finding a device that can compute."""

import os
import random
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import numpy as np
import torch

from dare_domainbed.allocation import NEEDS_GPU
from dare_domainbed.errors import UserError
from dare_domainbed.notices import warn

CPU = torch.device("cpu")


def gpu_fault(name: str = "cuda") -> str | None:
    """A driver may be too old, or this torch may have no kernels for the card. So compute."""
    try:
        torch.ones(1, device=name).add(1).item()
    except (RuntimeError, AssertionError) as error:
        return textwrap.shorten(str(error), 300)
    return None


@cache
def resolve_device(name: str) -> torch.device:
    """Give the device that `--device` names, or refuse one that cannot compute."""
    if name != "auto":
        if fault := gpu_fault(name):
            raise UserError(f"The device {name} cannot be used: {fault} Choose auto, cpu or cuda.")
        if name.startswith("cuda:"):  # Else pinned memory and seeds would go to the first card.
            torch.cuda.set_device(name)
        return torch.device(name)
    if not torch.cuda.is_available():
        return torch.device("cpu")
    if fault := gpu_fault():
        warn(f"torch cannot use this machine's GPU, so the CPU is used: {fault}")
    return torch.device("cpu" if fault else "cuda")


@contextmanager
def random_state_kept() -> Iterator[None]:
    """Leave every global random generator as it was, a GPU's too."""
    of_python, of_numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(
            [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
        ):
            yield
    finally:
        random.setstate(of_python)
        np.random.set_state(of_numpy)


def require_gpu_if_asked_for() -> None:
    """Where torch cannot use the GPU, DomainBed would take the CPU without a word."""
    if os.environ.get(NEEDS_GPU) and (fault := gpu_fault()):
        raise UserError(
            f"This task asked for a GPU, but torch {torch.__version__} cannot use one on "
            f"{os.uname().nodename}: {fault}"
        )
