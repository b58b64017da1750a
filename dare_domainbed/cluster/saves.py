"""The names in a job's folder of saves. A task reads them, without torch, to see its progress."""

from pathlib import Path

SAVES = "saves"
# A job that cannot save leaves this file, with the reason. It then restarts as any command does.
UNABLE = "unable.txt"


def save_file(folder: Path, step: int) -> Path:
    return folder / f"step{step}.pt"


def saved_steps(folder: Path) -> list[int]:
    """Give them oldest first."""
    steps = (path.stem.removeprefix("step") for path in folder.glob("step*.pt"))
    return sorted(int(step) for step in steps if step.isdecimal())
