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


# cuBLAS and cuSOLVER allocate for themselves, outside torch's cache, and torch passes their status
# on in a plain RuntimeError. With no room for a handle they name other statuses, such as
# CUBLAS_STATUS_NOT_INITIALIZED and CUSOLVER_STATUS_INTERNAL_ERROR, so that call itself is a sign.
_SIGNS_OF_NO_MEMORY = (
    "CUBLAS_STATUS_ALLOC_FAILED",
    "CUSOLVER_STATUS_ALLOC_FAILED",
    "when calling `cublasCreate(",
    "when calling `cublasLtCreate(",
    "when calling `cusolverDnCreate(",
    "CUDA error: out of memory",
)


def is_out_of_memory(error: RuntimeError) -> bool:
    """Say whether torch raised this because a GPU has too little memory."""
    if isinstance(error, torch.OutOfMemoryError):
        return True
    return any(sign in str(error) for sign in _SIGNS_OF_NO_MEMORY)


def gpu_fault(name: str = "cuda") -> str | None:
    """Give the reason why a device cannot compute, or None if it can.

    Only a trial tells: a driver may be too old, or this torch may have no kernels for the card.
    """
    try:
        torch.ones(1, device=name).add(1).item()
    except (RuntimeError, AssertionError) as error:
        return textwrap.shorten(str(error), 300)
    return None


def _best_device() -> torch.device:
    """Give the GPU if there is one that can compute, and else the CPU."""
    if not torch.cuda.is_available():
        return CPU
    fault = gpu_fault()
    if fault:
        warn(f"torch cannot use this machine's GPU, so the CPU is used: {fault}")
        return CPU
    return torch.device("cuda")


@cache
def resolve_device(name: str) -> torch.device:
    """Give the device that `--device` names, or refuse one that cannot compute."""
    if name == "auto":
        return _best_device()
    fault = gpu_fault(name)
    if fault:
        raise UserError(f"The device {name} cannot be used: {fault} Choose auto, cpu or cuda.")
    if name.startswith("cuda:"):  # Else pinned memory and seeds would go to the first card.
        torch.cuda.set_device(name)
    return torch.device(name)


@contextmanager
def random_state_kept() -> Iterator[None]:
    """Leave every global random generator as it was, a GPU's too."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    try:
        with torch.random.fork_rng(gpus):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def require_gpu_if_asked_for() -> None:
    """Stop a task that lacks the GPU that it asked for. DomainBed would silently take the CPU."""
    if not os.environ.get(NEEDS_GPU):
        return
    fault = gpu_fault()
    if fault:
        raise UserError(
            f"This task asked for a GPU, but torch {torch.__version__} cannot use one on "
            f"{os.uname().nodename}: {fault}"
        )
