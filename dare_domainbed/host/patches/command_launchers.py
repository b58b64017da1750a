"""Adds our launcher to DomainBed's sweep script."""

from collections.abc import Sequence
from typing import Any


def _submitit(commands: Sequence[str]) -> None:
    from dare_domainbed.sweep.stock_launcher import launch  # It imports torch.

    launch(commands)


def add_submitit(launchers: Any) -> None:
    """Add `--command_launcher submitit`, since no stock launcher knows Slurm."""
    launchers.REGISTRY.setdefault("submitit", _submitit)


PATCHES = {add_submitit: "REGISTRY"}
