"""The names in a job's folder of saves. A task reads them, without torch, to see its progress."""

from pathlib import Path

SAVES = "saves"
# A job that cannot save leaves this file, with the reason. It then restarts as any command does.
UNABLE = "unable.txt"


def save_file(folder: Path, step: int) -> Path:
    return folder / f"step{step}.pt"


def saved_steps(folder: Path) -> list[int]:
    """Give the steps of the saves in `folder`, oldest first."""
    steps = []
    for path in folder.glob("step*.pt"):
        number = path.stem.removeprefix("step")
        if number.isdecimal():
            steps.append(int(number))
    return sorted(steps)
