"""DomainBed's training script, as the patches that it calls can reach it."""

import sys
from collections.abc import Mapping
from pathlib import Path
from types import FrameType
from typing import Any

import msgspec


def variables() -> Mapping[str, Any]:
    """Give the script's globals, which are all that it has; or none, if it is not our caller."""
    frame: FrameType | None = sys._getframe()
    while frame and Path(frame.f_code.co_filename).parts[-2:] != ("scripts", "train.py"):
        frame = frame.f_back
    return frame.f_globals if frame else {}


def note_in_records(name: str, value: object) -> None:
    """Set an argument of the job, which the script writes into every record."""
    if args := variables().get("args"):
        setattr(args, name, msgspec.to_builtins(value))
