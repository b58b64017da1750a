"""Whether torch can really use a GPU. Where it cannot, DomainBed takes the CPU without a word."""

import os
import textwrap

import torch

from dare_domainbed.cluster.options import NEEDS_GPU
from dare_domainbed.errors import UserError


def gpu_fault() -> str | None:
    """A driver may be too old, or this torch may have no kernels for the card. So compute."""
    try:
        torch.ones(1, device="cuda").add(1).item()
    except (RuntimeError, AssertionError) as error:
        return textwrap.shorten(str(error), 300)
    return None


def require_gpu_if_asked_for() -> None:
    if os.environ.get(NEEDS_GPU) and (fault := gpu_fault()):
        raise UserError(
            f"This task asked for a GPU, but torch {torch.__version__} cannot use one on "
            f"{os.uname().nodename}: {fault}"
        )
